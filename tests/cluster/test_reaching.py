"""Clusters that are not what they should be, and studies that are not where they should be."""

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
from workspace import free_port

from schuss.cluster import job
from schuss.cluster.errors import Unreachable
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.launching import errand, file_errand, journal_dump, reading
from schuss.orchestrator.launching.place import Place
from schuss.orchestrator.storage.files import files_under
from schuss.orchestrator.study.definition import describe


@pytest.fixture
def web():
    """Answers every request with its `body`, but one that has a token with 401, as an open Ray does."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if "Authorization" in self.headers else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(server.body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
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
def test_a_wrong_address_is_named(laptop, address, words):
    error = laptop.schuss("submit", "--address", address.format(port=free_port()), status=2).stderr
    assert words in error
    assert "hunter2" not in error


def test_another_server_and_a_ray_that_is_too_old_or_too_new_are_named(laptop, web):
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
    with study.storage.locked(), study.storage.recording() as recorder:
        recorder.record("run", settings=describe(study), commit=None)


def test_the_later_of_a_local_run_and_a_submission_is_shown(laptop, monkeypatch):
    study, notes = laptop.study, []
    record_run(study)
    local = study.history().id
    time.sleep(0.01)  # the journal keeps milliseconds
    Place(f"http://127.0.0.1:{free_port()}").remember(study)
    assert reading.find(study, notes.append).history.id == local
    assert "Going by the earlier run" in notes[0]
    assert "it is on the cluster" in laptop.schuss("ui", status=2).stderr

    monkeypatch.setattr(reading, "_on_cluster", lambda *_: "the cluster's")
    assert reading.find(study, notes.append) == "the cluster's"
    time.sleep(0.01)
    record_run(study)
    assert reading.find(study, notes.append).history.id == local


def test_a_journal_survives_a_log_and_a_cut_one_is_refused():
    records = [{"event": "reports", "value": float("inf"), "text": f"é\n{n**9}\udc80"} for n in range(1000)]
    first, *others = errand.as_lines("journal", journal_dump.encode(records))
    assert journal_dump.decode("".join(["Running entrypoint\n", first, *others, "Done"])) == records
    with pytest.raises(InputError, match="cut the journal short"):
        journal_dump.decode("".join(others))


@pytest.mark.parametrize("lost", [None, 0, 1, -1])
def test_files_survive_a_log_and_cut_ones_are_refused(laptop, tmp_path, lost):
    storage, content = laptop.study.storage, bytes(range(256)) * 40
    (storage.folder / "kept/é").mkdir(parents=True)
    for name in ("é/weights", os.fsdecode(b"odd\xff")):
        (storage.folder / "kept" / name).write_bytes(content)

    def run(*words):
        lines = list(errand.as_lines("files", file_errand.work(storage, *words)))
        if lost is not None:
            del lines[lost]
        return "".join(lines)

    with pytest.raises(InputError, match=r"can bring at most 0\.02 MB"):
        file_errand.ClusterFiles(run, 20_000).download_folder("kept", tmp_path / "copy")
    with nullcontext() if lost is None else pytest.raises(InputError, match="cut the files short"):
        file_errand.ClusterFiles(run, 30_000).download_folder("kept", tmp_path / "copy")
    copies = {name: (tmp_path / "copy" / name).read_bytes() for name in files_under(tmp_path / "copy")}
    assert copies == (dict.fromkeys(["é/weights", "odd\ufffd"], content) if lost is None else {})


@pytest.mark.parametrize(("failures", "lines"), [(2, ["last words"]), (100, [])])
def test_the_last_lines_are_waited_for_but_not_for_ever(monkeypatch, failures, lines):
    monkeypatch.setattr(job, "POLL_SECONDS", 0)
    outages, shown = list(range(failures)), []

    def log():
        if outages:
            outages.pop()
            raise Unreachable("gone")
        return "last words"

    ended = SimpleNamespace(standing=lambda: job.JobStatus("has failed", 1), log=log)
    assert job.follow(ended, lambda _: None, shown.append) == 1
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
