"""`schuss submit` on a cluster of three hosts that has no Schuss."""

import json
import os
import selectors
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from workspace import wait_for

from schuss.cluster.parcel import Parcel
from schuss.cluster.ray_api import RayApi
from schuss.cluster.ray_job import RayJob
from schuss.orchestrator import Study
from schuss.orchestrator.storage.storage import Storage

NAME = "étude $(touch x) `y` 'z'"
SECRET = 'hunter2 ${HOME} "$(id)"'
TRIAL = f"""
def fit(config):
    import extra
    wait_at_gate()
    assert os.environ["TOKEN"] == {SECRET[::-1]!r}[::-1] and os.environ["TYPED"] == "hunter" + "3"
    assert sorted(set(os.listdir()) - {{"__pycache__", "study.yaml"}}) == [".gitignore", "train.py", "wheels"]
    pathlib.Path(os.environ["SCHUSS_ARTIFACTS"], "weights").write_text(repr(config["x"]))
    return config["x"] + extra.OFFSET
"""


@pytest.fixture
def laptop(laptop, cluster):
    laptop.setenv(RAY_AUTH_TOKEN=cluster.token)
    return laptop


class Relay:
    """The network between the laptop and the head, which a test can cut."""

    def __init__(self, target):
        self._target, self._listener, self.is_cut = target, socket.create_server(("127.0.0.1", 0)), False
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        while True:
            try:
                near = self._listener.accept()[0]
            except OSError:
                return
            with near, socket.create_connection(self._target) as far, selectors.DefaultSelector() as ends:
                ends.register(near, selectors.EVENT_READ, far)
                ends.register(far, selectors.EVENT_READ, near)
                with suppress(OSError):
                    while not self.is_cut and (data := (end := ends.select()[0][0]).fileobj.recv(2**16)):
                        end.data.sendall(data)


def write_wheel(path):
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("extra.py", "OFFSET = 10\n")
        wheel.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        wheel.writestr(
            "extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("extra-1.dist-info/RECORD", "")


def submissions(cluster, name):
    jobs = RayApi(cluster.address).ask("GET", "jobs/")
    return [job for job in jobs if (job["metadata"] or {}).get("schuss.study") == name]


def test_a_study_is_submitted_watched_stopped_changed_and_resumed(laptop, cluster, gate, tmp_path):
    wheel = "wheels/extra-1-py3-none-any.whl"
    write_wheel(laptop.folder / wheel)
    for name, text in {".gitignore": "*.ckpt", "old.ckpt": "", ".env": "KEY=1"}.items():
        (laptop.folder / name).write_text(text)
    laptop.write(gate.code + TRIAL, name=NAME, searcher="random", env={"TOKEN": SECRET}, requirements=[wheel])
    typed = ("--set", "env.TYPED=hunter3")

    first = laptop.schuss("submit", "--address", cluster.address, "--no-wait", *typed).stderr
    assert "old.ckpt (in .gitignore)" in first
    assert ".env (may hold secrets)" in first
    assert "kept in ~/.schuss on the head" in first
    assert "already running" in laptop.schuss("submit", "--no-wait").stderr
    assert "`schuss stop` it before --fresh" in laptop.schuss("submit", "--fresh", status=2).stderr
    assert "another study of this name" in laptop.schuss("submit", "--set", "storage=/other", status=2).stderr
    assert len(submissions(cluster, NAME)) == 1

    wait_for(lambda: gate.waiting() == 2 or submissions(cluster, NAME)[0]["status"] == "FAILED", 400)
    assert "is running" in laptop.schuss("status").stdout, laptop.schuss("logs").stdout
    assert [row["state"] for row in json.loads(laptop.schuss("trials", "--json").stdout)] == ["running"] * 2
    assert laptop.schuss("add", "x=0.125").stderr.endswith("Queued x=0.125\n")
    assert "was stopped" in laptop.schuss("stop").stderr
    stored = Storage(cluster.head.home / ".schuss", NAME)
    assert stored.read().stop["state"] == "interrupted"
    assert "the study's requirements" in laptop.schuss("logs").stdout

    relay = Relay((cluster.head.ip, 8265))

    def drop_the_connection():
        relay.is_cut = True
        yield
        yield
        relay.is_cut = False
        gate.open()

    laptop.write(gate.code + TRIAL + "# changed\n")
    resumed = laptop.schuss("submit", "--address", relay.address, *typed, between_polls=drop_the_connection())
    for once in ("Lost the connection", "The connection is back", "Resuming", "code has changed"):
        assert resumed.stderr.count(once) == 1, resumed.stderr
    history = stored.read()
    assert [trial.state for trial in history.trials.values()] == ["completed"] * 4
    assert {trial.attempts[-1].node for trial in history.trials.values()} == {
        host.ip for host in cluster.workers
    }
    assert resumed.stdout.startswith("# Best of 4")
    assert history.trials[2].config == {"x": 0.125}
    best = json.loads(laptop.schuss("best", "--json", "--download", str(tmp_path / "best")).stdout)
    assert (tmp_path / "best/weights").read_text() == repr(best["config"]["x"])
    assert Study(laptop.file).best() == best
    assert (best["number"], best["value"]) == (history.best.number, best["config"]["x"] + 10)
    assert best["mlflow_run_id"]
    relay.close()

    logs = [file for host in (cluster.head, *cluster.workers) for file in host.folder.glob("*/logs/**/*.*")]
    public = [json.dumps(RayApi(cluster.address).ask("GET", "jobs/")), first, resumed.stderr]
    public += [file.read_text(errors="replace") for file in (stored.journal, *logs) if file.is_file()]
    assert logs
    assert not any(secret in text for text in public for secret in ("hunter2", "hunter3"))


def test_a_requirement_that_cannot_be_installed_is_named(laptop, cluster):
    laptop.write(name="unmet", requirements=["no-such-package==1"]).setenv(**cluster.client_env)
    failed = laptop.schuss("submit", status=2).stderr
    assert "could not be installed" in failed
    assert "No matching distribution found for no-such-package" in failed
    assert "Traceback" not in failed
    assert "exit status 2" in laptop.schuss("status").stdout


def test_two_who_submit_at_once_start_one_job(laptop, cluster):
    parcel = Parcel({"schuss/__init__.py": "import time; time.sleep(600)"}, {}, has_secrets=False)
    with ThreadPoolExecutor() as pool:
        both = list(
            pool.map(lambda _: RayJob.submit(RayApi(cluster.address), "race", "/s", parcel), range(2))
        )
    both[0][0].stop()
    assert sorted(is_new for _, is_new in both) == [False, True]
    assert len(submissions(cluster, "race")) == 1


def test_a_wrong_or_missing_token_is_named(laptop, cluster):
    laptop.setenv(RAY_AUTH_TOKEN="not-the-token")
    refused = laptop.schuss("submit", "--address", cluster.address, status=2).stderr
    assert "wrong token" in refused
    assert "not-the-token" not in refused
    laptop.setenv(RAY_AUTH_TOKEN="")
    assert "needs a token" in laptop.schuss("submit", "--address", cluster.address, status=2).stderr
    (Path.home() / ".ray").mkdir()
    (Path.home() / ".ray/auth_token").write_text(f"{cluster.token}\n")
    assert "has no job of study" in laptop.schuss("status", "--address", cluster.address, status=2).stderr


def test_the_port_of_the_cluster_itself_is_a_wrong_address(laptop, cluster):
    assert "8265" in laptop.schuss("submit", "--address", f"{cluster.head.ip}:6379", status=2).stderr


def test_ray_job_submit_spreads_a_study_over_the_workers(laptop, cluster, gate):
    laptop.write(gate.code + "def fit(config):\n    wait_at_gate()\n    return 1\n", name="plain", parallel=2)
    programs = Path(sys.executable).parent
    with_schuss = json.dumps({"py_executable": sys.executable})
    command = [programs / "ray", "job", "submit", "--working-dir=.", f"--runtime-env-json={with_schuss}"]
    with subprocess.Popen(
        [*command, "--", programs / "schuss", "run", "study.yaml"],
        cwd=laptop.folder,
        env=os.environ | cluster.client_env,
    ) as job:
        wait_for(lambda: gate.waiting() == 2 or job.poll() is not None, 400)
        gate.open()
    assert job.returncode == 0
    trials = Storage(cluster.head.home / ".schuss", "plain").read().trials.values()
    assert {trial.attempts[0].node for trial in trials} == {host.ip for host in cluster.workers}
