"""Wrong addresses, the helper job's protocol and following a log. These tests need no cluster."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from recording import recording
from workspace import free_port

from schuss.cluster import launcher
from schuss.cluster.errors import ClusterUnavailable
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.launching import driver, helper, reading
from schuss.orchestrator.launching.location import ClusterLocation
from schuss.orchestrator.storage.files import files_under
from schuss.orchestrator.storage.stored_study import storage_of


@pytest.fixture
def web():
    """Serve `body` to every request. Like Ray without authentication, answer a token with 401."""

    class FixedResponse(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if "Authorization" in self.headers else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(server.body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), FixedResponse) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("http://127.0.0.1:{port}", "no Ray Jobs API answers at the address"),
        ("ray://127.0.0.1:{port}", "wrong address"),
        ("http://127.0.0.1:port", "wrong address"),
        ("auto", "wrong address"),
        ("http://me:hunter2@127.0.0.1:{port}", "no user or password"),
    ],
)
def test_a_wrong_address_is_reported(laptop, address, words):
    error = laptop.schuss("submit", "--address", address.format(port=free_port()), status=2).stderr
    assert words in error
    assert "hunter2" not in error


def test_another_server_and_an_old_ray_are_reported(laptop, web):
    laptop.setenv(RAY_AUTH_TOKEN="for-another-cluster")
    web.body = "<html>"
    assert "is not Ray's Jobs API" in laptop.schuss("submit", "--address", web.address, status=2).stderr
    for version in ("2.9.0", "2.62.0"):
        web.body = json.dumps({"ray_version": version})
        error = laptop.schuss("submit", "--address", web.address, status=2).stderr
        assert f"wrong Ray version: the cluster runs Ray {version}" in error
    assert "no TLS" in laptop.schuss("submit", "--address", f"https://{web.address}", status=2).stderr


@pytest.mark.parametrize("command", ["submit", "status", "logs", "stop"])
def test_a_command_without_a_cluster_asks_for_one(laptop, command):
    assert "--address" in laptop.schuss(command, status=2).stderr


def record_run(study):
    """Store a study that has one run and no trials."""
    with recording(study):
        pass


def test_the_later_of_a_local_run_and_a_submission_is_shown(laptop, monkeypatch):
    study, notes = laptop.study, []
    record_run(study)
    local = storage_of(study).read().id
    time.sleep(0.01)  # the journal keeps milliseconds
    ClusterLocation(f"http://127.0.0.1:{free_port()}").save(study)
    assert reading.find(study, notes.append).history.id == local
    assert "Using the earlier run" in notes[0]
    assert "it is on the cluster" in laptop.schuss("ui", status=2).stderr

    monkeypatch.setattr(reading, "_read_on_cluster", lambda *_: "the cluster's")
    assert reading.find(study, notes.append) == "the cluster's"
    time.sleep(0.01)
    record_run(study)
    assert reading.find(study, notes.append).history.id == local


def test_a_journal_survives_a_log_and_a_truncated_one_is_refused():
    records = [{"event": "reports", "value": float("inf"), "text": f"é\n{n**9}\udc80"} for n in range(1000)]
    first, *others = helper.respond(SimpleNamespace(exists=lambda: True, records=lambda: records), "journal")
    log = "".join(["Running entrypoint\n", first, *others, "Done"])
    assert helper.HelperClient(lambda *_: log, 0).read_journal() == records
    with pytest.raises(InputError, match="truncated the log that carried the study's journal"):
        helper.HelperClient(lambda *_: "".join(others), 0).read_journal()


@pytest.mark.parametrize("lost", [None, 0, 1, -1])
def test_files_survive_a_log_and_truncated_ones_are_refused(laptop, tmp_path, lost):
    storage, content = laptop.storage, bytes(range(256)) * 40
    (storage.folder / "kept/é").mkdir(parents=True)
    for name in ("é/weights", os.fsdecode(b"odd\xff")):
        (storage.folder / "kept" / name).write_bytes(content)

    def run(*arguments):
        lines = list(helper.respond(storage, *arguments))
        if lost is not None:
            del lines[lost]
        return "".join(lines)

    with nullcontext() if lost is None else pytest.raises(InputError, match=r"truncated .* study's files"):
        assert helper.HelperClient(run, 30_000).download_folders(["kept"], tmp_path / "copy") == []
    copy = tmp_path / "copy/kept"
    copies = {name: (copy / name).read_bytes() for name in files_under(copy)}
    assert copies == (dict.fromkeys(["é/weights", "odd\ufffd"], content) if lost is None else {})


@pytest.mark.parametrize(("checkpoint_bytes", "jobs"), [(5_000, 1), (15_000, 2)])
def test_folders_share_a_helper_job_and_one_that_is_too_large_is_reported(
    laptop, tmp_path, checkpoint_bytes, jobs
):
    storage, requests = laptop.storage, []
    sizes = {"outputs": 10_000, "large": 20_001, "checkpoint": checkpoint_bytes, "artifacts": 1}
    for name, size in sizes.items():
        (storage.folder / name).mkdir(parents=True)
        (storage.folder / name / "file").write_bytes(bytes(size))

    def run(*arguments):
        requests.append(arguments)
        return "".join(helper.respond(storage, *arguments))

    copy = tmp_path / "copy"
    (message,) = helper.HelperClient(run, 20_000).download_folders([*sizes, "missing"], copy)
    assert f"{storage.address}/large holds" in message
    assert "can return at most 0.02 MB" in message
    assert sorted(files_under(copy)) == ["artifacts/file", "checkpoint/file", "outputs/file"]
    assert len(requests) == jobs


def test_a_restarted_job_applies_keep_results_only_until_it_has_recorded_a_run(laptop):
    record_run(laptop.study)
    assert driver.is_first_run_of_launch(laptop.study, "one")
    assert driver.is_first_run_of_launch(laptop.study, "one")
    time.sleep(0.01)  # the journal keeps milliseconds
    record_run(laptop.study)
    assert not driver.is_first_run_of_launch(laptop.study, "one")
    assert driver.is_first_run_of_launch(laptop.study, "another")


@pytest.mark.parametrize(("failures", "lines"), [(2, ["last line"]), (100, [])])
def test_the_last_lines_are_waited_for_but_not_forever(monkeypatch, failures, lines):
    monkeypatch.setattr(launcher, "POLL_SECONDS", 0)
    outages, shown = list(range(failures)), []

    def log():
        if outages:
            outages.pop()
            raise ClusterUnavailable("gone")
        return "last line"

    ended = SimpleNamespace(status=lambda: launcher.JobStatus("has failed", 1), log=log)
    assert launcher.follow(ended, lambda _: None, shown.append) == 1
    assert shown == lines


def test_local_commands_load_nothing_of_clusters(laptop):
    record_run(laptop.study)
    script = """if True:
        import sys
        from schuss.orchestrator.cli import app
        for words in (["--help"], ["check", "study.yaml"], ["trials", "study.yaml"]):
            app(words, standalone_mode=False)
        sys.exit(" ".join({"ray", "mlflow", "torch", "kubernetes", "requests"} & set(sys.modules)) or 0)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=laptop.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
