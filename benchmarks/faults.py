"""Kills the driver, the workers and the tracker at random moments, and then checks that nothing was lost.

Three accounts must agree: the journal, MLflow, and a file in which the trials note what they really did.
"""

import argparse
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from stage import SPACE, staged

from schuss.orchestrator.environment import QUIET_MLFLOW, variables
from schuss.orchestrator.execution.ray_session import embedded_ray
from schuss.orchestrator.storage.stored_study import storage_of
from schuss.orchestrator.study.study_file import StudyFile

REPORTS = 6
VICTIMS = ("driver", "worker", "sync worker", "trial", "server")


class Scene:
    def __init__(self, file: Path) -> None:
        self.file, self.folder = file, file.parent
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.start_server()
        self.start_driver()

    def start_server(self) -> None:
        store = f"--backend-store-uri=sqlite:///{self.folder}/.schuss/mlflow.db"
        self.server = self._start(
            "server.log", "mlflow", "server", store, f"--port={self.port}", "--workers=1"
        )

    def start_driver(self, *options: str) -> None:
        uri = f"--set=mlflow.uri={self.uri}"
        self.driver = self._start("driver.log", "schuss.orchestrator", "run", self.file.name, uri, *options)

    def _start(self, log: str, *module: str) -> subprocess.Popen:
        with (self.folder / log).open("a") as output:
            command = [sys.executable, "-m", *module]
            return subprocess.Popen(
                command, cwd=self.folder, stdout=output, stderr=output, start_new_session=True
            )

    def strike(self, victim: str, rng: random.Random) -> bool:
        """Returns whether there was such a process."""
        assert self.driver.poll() is None, (self.folder / "driver.log").read_text()[-3000:]
        if victim == "driver":
            end(self.driver, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            self.start_driver()
        elif victim == "server":
            if not self.is_server_up():
                return False
            end(self.server, signal.SIGKILL)
            self.start_server()
        elif found := self._processes(victim):
            with suppress(psutil.NoSuchProcess):
                # A SIGKILL to a trial's own process is what running out of memory looks like, and fails it.
                rng.choice(found).send_signal(signal.SIGTERM if victim == "trial" else signal.SIGKILL)
        else:
            return False
        return True

    def is_server_up(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def _processes(self, victim: str) -> list[psutil.Process]:
        mark = {
            "worker": "ray::StudyWorker",
            "sync worker": "tracking.sync_worker",
            "trial": "worker.fork_server",
        }[victim]
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if mark in " ".join(process.cmdline()):
                    found.append(process)
        return found


def end(process: subprocess.Popen, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    process.wait()


def compare(scene: Scene) -> list[str]:
    """Every way in which the three accounts differ."""
    from mlflow import MlflowClient

    storage, client, faults = storage_of(StudyFile.load(scene.file)), MlflowClient(scene.uri), []
    history, witnessed = storage.read(), defaultdict(list)
    for line in (scene.folder / "witness").read_text().splitlines():
        number, epoch, loss, moment = line.split()
        witnessed[int(number)].append((int(epoch), float(loss), float(moment)))
    said = Counter(
        map(int, re.findall(r"^Trial (\d+) completed", (scene.folder / "driver.log").read_text(), re.M))
    )
    ends = Counter(record["trial"] for record in storage.records() if record["event"] == "end")
    experiment = client.get_experiment_by_name("study").experiment_id
    runs = {run.info.run_id: run for run in client.search_runs([experiment], max_results=50_000)}
    if len(runs) != len(history.trials) + 1 or (said.keys() | witnessed.keys()) != history.trials.keys():
        faults.append(
            f"{len(runs) - 1} runs and {len(witnessed)} real trials for {len(history.trials)} trials"
        )
    for number, trial in history.trials.items():
        curve, run = list(zip(trial.curve_epochs, trial.curve_values, strict=True)), runs[trial.run_id]
        logged = sorted(
            (point.step, point.value) for point in client.get_metric_history(trial.run_id, "loss")
        )
        checks = {
            "did not complete": trial.state == "completed" and len(curve) == REPORTS,
            "ended twice": ends[number] == 1 and said[number] <= 1,
            "ran after its end": all(moment <= trial.end["time"] + 1e-3 for *_, moment in witnessed[number]),
            "differs from what it did": {entry[:2] for entry in witnessed[number]} == set(curve),
            "differs in MLflow": logged == curve and run.info.status == "FINISHED",
            "lacks its artifact": "weights" in [file.path for file in client.list_artifacts(trial.run_id)],
        }
        faults += [f"trial {number} {fault}" for fault, holds in checks.items() if not holds]
    again = sum(map(len, witnessed.values())) - REPORTS * len(history.trials)
    print(f"{len(history.trials)} trials; {again} epochs were trained again; {len(faults)} faults")
    return faults


def benchmark(kills: int, seed: int) -> list[str]:
    """Needs a Ray that this process has started."""
    import ray

    rng, struck = random.Random(seed), Counter()
    space = SPACE | {"reports": REPORTS, "sleep": 0.3}
    settings = {
        "trainable": "simulated.py:fit_with_witness",
        "trials": 10**6,
        "parallel": 2,
        "retries": kills,
    }
    address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with variables(QUIET_MLFLOW | address), staged(space=space, **settings) as file:
        scene = Scene(file)
        try:
            while not (scene.folder / "witness").exists() and scene.driver.poll() is None:
                time.sleep(0.1)
            for victim in rng.sample(VICTIMS * kills, kills) if kills > len(VICTIMS) else VICTIMS[:kills]:
                time.sleep(rng.uniform(0, 6))
                while not scene.strike(victim, rng):
                    time.sleep(rng.uniform(0, 3))
                struck[victim] += 1
            end(scene.driver, signal.SIGKILL)
            while not scene.is_server_up():
                time.sleep(0.1)
            scene.start_driver(f"--set=trials={len(storage_of(StudyFile.load(file)).read().trials) + 2}")
            assert scene.driver.wait() == 0, (scene.folder / "driver.log").read_text()[-3000:]
            print("Killed:", ", ".join(f"{victim} {count} times" for victim, count in struck.items()))
            with variables({"MLFLOW_TRACKING_URI": scene.uri}):
                return compare(scene)
        finally:
            end(scene.driver, signal.SIGKILL)
            end(scene.server, signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with embedded_ray(num_cpus=4):
        sys.exit("\n".join(benchmark(arguments.kills, arguments.seed)) or None)
