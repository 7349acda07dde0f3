"""Studies in a real S3-compatible server."""

import os
import signal
import uuid

import pytest
from recording import recording
from services import s3_server
from trial_code import RESUMABLE, assert_each_epoch_was_trained_once, held
from workspace import Workspace, wait_for

from schuss.orchestrator import InputError
from schuss.orchestrator.storage.storage import Recorder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def bucket(server, monkeypatch, new_machine):
    for name, value in server.items():
        monkeypatch.setenv(name, value)
    new_machine()
    return f"s3://tuning/{uuid.uuid4().hex}"


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def folder(tmp_path, bucket):
    return Workspace(tmp_path).write("def fit(config): pass", storage=bucket, name="é 1")


def test_a_new_machine_resumes_from_the_bucket_alone(workspace, bucket, new_machine):
    (workspace.folder / "hold").touch()
    process = workspace.write(RESUMABLE, storage=bucket, trials=3, parallel=1).start()
    wait_for(lambda: held(workspace))
    os.killpg(process.pid, signal.SIGKILL)
    workspace.finish(process, -signal.SIGKILL)

    new_machine()
    process = workspace.start()
    wait_for(lambda: len(workspace.trials()[2].attempts) == 2)
    (workspace.folder / "hold").unlink()
    workspace.finish(process)
    assert_each_epoch_was_trained_once(workspace.folder, trials=3)
    workspace.assert_mlflow_equals_journal()
    assert len(workspace.client().list_artifacts(workspace.trials()[2].run_id)) == 5
    assert b"hunter2" not in workspace.storage.journal.read_bytes()


def test_a_second_machine_is_refused_and_cannot_write_even_without_the_lease(folder, new_machine):
    with recording(folder.study) as first:
        new_machine()
        with pytest.raises(InputError, match="being run by another process"), recording(folder.study):
            pass
        second = Recorder(folder.storage)
        first.trial([1.0])
        with pytest.raises(InputError, match="being run by another process"):
            second.record("stop", state="failed", reason="")
        second.close()
    assert (len(folder.trials()), folder.history().stop) == (1, {})


def test_starting_over_sets_the_study_aside_whole(folder, tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(12_000_000))
    with recording(folder.study) as run:
        run.trial([1.0])
        folder.storage.files.upload(tmp_path / "large", "trials/0/artifacts/a [1]#%.pt")
    with recording(folder.study, fresh=True) as run:
        assert not run.history.trials
        assert not folder.storage.files.names("trials")
    aside = folder.write(name=run.notices[0].partition(" aside as ")[2].rstrip("."))
    assert [trial.value for trial in aside.trials()] == [1.0]
    with aside.storage.files.on_disk("trials/0/artifacts") as copy:
        assert (copy / "a [1]#%.pt").read_bytes() == (tmp_path / "large").read_bytes()


def test_wrong_credentials_are_named_and_not_shown(folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
    refusal = folder.schuss(status=2).stderr
    assert "cannot be reached" in refusal
    assert "hunter3" not in refusal
