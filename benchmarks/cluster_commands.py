"""Times the cluster commands on a real Ray cluster of two hosts and on a real Kubernetes API server.

It needs the same programs as the cluster tests. Ray's own commands run on the same folder, for comparison.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import SCHUSS, measured, simulate

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from hosts import ray_hosts
from kube import api_server
from workspace import wait_for

from schuss.cluster.k8s.manifests import pod_from, pod_templates
from schuss.orchestrator.environment import variables
from schuss.orchestrator.storage.storage import Storage

RAY_JOB = [str(Path(sys.executable).with_name("ray")), "job"]
LOG_LINE = "Trial 1234 completed: loss 0.12345 at epoch 10\n"


def add_files(folder: Path, count: int, size: int) -> None:
    """Write `count` files of `size` random bytes each."""
    rng = np.random.default_rng(0)
    for index in range(count):
        (folder / f"data/{index // 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"data/{index // 100}/{index}").write_bytes(rng.bytes(size))


def time_command(folder: Path, line: str, baseline: list[str] | None = None) -> None:
    """Print the time of a Schuss command, and of the matching `ray job` command if there is one."""
    text = f"  schuss {line}: {measured([*SCHUSS, *line.split()], folder):.2f} s"
    if baseline:
        text += f"; ray job {baseline[0]}: {measured([*RAY_JOB, *baseline], folder):.2f} s"
    print(text, flush=True)


def on_ray(folder: Path, trials: int, files: int, megabytes: int) -> None:
    """Time the commands for a submitted study of this size."""
    print(f"Ray: {trials:,} trials and log lines, {files:,} files of 4 kB, weights of {megabytes} MB")
    simulate(folder, trials, 6, 10)
    measured([*SCHUSS, "sync", "study.yaml"], folder)
    (folder / "train.py").write_text("import time\n\ndef fit(config):\n    time.sleep(3600)\n")
    add_files(folder, files, 4000)
    with ray_hosts(workers=1, cpus=1, gpus=0) as hosts, variables(hosts.client_env):
        stored = Storage(Path(shutil.move(folder / ".schuss", hosts.head.home)), "study")
        (artifacts := stored.folder / f"trials/{stored.read().best.number}/artifacts").mkdir(parents=True)
        (artifacts / "weights").write_bytes(os.urandom(megabytes * 10**6))
        baseline = [
            "submit",
            "--no-wait",
            "--submission-id=baseline",
            "--working-dir=.",
            "--",
            "sleep",
            "3600",
        ]
        time_command(folder, f"submit study.yaml --no-wait --set trials={trials + 1}", baseline)
        wait_for(lambda: any(trial.attempts for trial in stored.read().unfinished.values()))
        for log in hosts.head.folder.glob("session_latest/logs/job-driver-*.log"):
            with log.open("a") as file:
                file.write(LOG_LINE * trials)
        time_command(folder, "status study.yaml", ["status", "baseline"])
        time_command(folder, "logs study.yaml", ["logs", "baseline"])
        for line in ("trials study.yaml", "best study.yaml --download best", "add study.yaml x0=0.5"):
            time_command(folder, line)
        time_command(folder, "stop study.yaml", ["stop", "baseline"])


def on_kubernetes(folder: Path, workers: int, files: int, lines: int) -> None:
    """Time the commands for a launched study of this size."""
    print(f"Kubernetes: {workers:,} pods and warnings, {files:,} files of 200 bytes, {lines:,} log lines")
    simulate(folder, 10, 6, 10)
    add_files(folder, files, 200)
    with tempfile.TemporaryDirectory() as name, api_server(Path(name)) as kube:
        kube.enter_new_namespace()
        time.sleep(5)  # the server delays objects of a new kind for this long
        with variables({"KUBECONFIG": str(kube.config), "no_proxy": "*"}):
            time_command(
                folder, "k8s launch study.yaml --no-wait --image ray --set kubernetes.volume=results"
            )
            kube.set_job_status("Running")
            kube.add_pod("submitter", LOG_LINE * lines, phase="Running")
            about = {"kind": "Pod", "name": "another", "namespace": kube.namespace}
            warning = {"apiVersion": "v1", "kind": "Event", "type": "Warning", "involvedObject": about}
            warning["metadata"] = {"generateName": "warning-"}
            kube.create(*[pod_from(pod_templates(kube.job())[1], "worker"), warning] * workers)
            for command in ("status", "logs"):
                time_command(folder, f"{command} study.yaml")
            kube.set_job_status("Suspended")  # as the operator would, once it has deleted the pods
            time_command(folder, "stop study.yaml")


if __name__ == "__main__":
    parts = {"ray": (on_ray, [(10, 0, 1), (10_000, 20_000, 200)])}
    parts["kubernetes"] = on_kubernetes, [(1, 0, 10), (1000, 2000, 10_000)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        measure, sizes = parts[part]
        for size in sizes:
            with tempfile.TemporaryDirectory() as name:
                measure(Path(name), *size)
