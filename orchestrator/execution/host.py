"""Runs trials on one Ray worker: finds the study's code and storage from there, and keeps a runner."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import ray
from filelock import FileLock

from schuss.orchestrator.execution.head_files import HeadFiles
from schuss.orchestrator.model.messages import Assignment, Start, Task
from schuss.orchestrator.storage.files import Files, trial_key
from schuss.orchestrator.worker.folder import MirroredFolder, TrialFolder
from schuss.orchestrator.worker.process import RunnerProcess
from schuss.orchestrator.worker.scratch import scratch_folder
from schuss.orchestrator.worker.supervisor import Limits, Supervisor

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, repr=False)
class Plan:
    """All that a worker needs to know of a study. It holds secrets, and so travels only in memory."""

    token: str  # of this run of the study
    task: Task
    limits: Limits
    environment: Mapping[str, str]
    bundle: Mapping[str, float]  # each worker's resources, under Ray's names
    workers: int
    code_folder: Path
    code_files: list[str]
    code: HeadFiles | None  # None if every worker runs on the driver's machine
    storage_root: Path
    storage_marker: Path | None  # a file in the study's folder that proves it to be shared
    storage: Files
    tracker_node: str | None  # the only node that can reach MLflow, if that is the embedded store

    @property
    def gpus(self) -> float:
        return self.bundle.get("GPU", 0)


class Host:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._runner: RunnerProcess | None = None
        reaches_tracker = plan.tracker_node in (None, ray.get_runtime_context().get_node_id())
        self.task = plan.task if reaches_tracker else replace(plan.task, tracking_uri="")

    def begin(self, assignment: Assignment) -> Supervisor:
        if self._runner is None or not self._runner.is_alive():
            self.close()
            self._runner = RunnerProcess(self.task, self.code_folder, self.environment())
        folder, start = self.open(assignment)
        return Supervisor(self.task, self._plan.limits, assignment, folder, self._runner, start)

    def open(self, assignment: Assignment) -> tuple[TrialFolder, Start]:
        plan, key = self._plan, trial_key(assignment.number)
        if plan.storage_marker and plan.storage_marker.exists():
            folder = TrialFolder(plan.storage_marker.parent / key)
        else:
            folder = MirroredFolder(self._scratch / f"{key}-{os.getpid()}", plan.storage, key)
        return folder, self.place(folder.open(assignment.recorded_epochs, assignment.is_new))

    def place(self, epoch: int) -> Start:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()] if self._plan.gpus else []
        return Start(epoch, ray.util.get_node_ip_address(), gpus)

    def close(self) -> None:
        if self._runner:
            self._runner.end()

    @property
    def _scratch(self) -> Path:
        return scratch_folder(self._plan.token)

    @cached_property
    def code_folder(self) -> Path:
        """The study's own folder if this machine has it, and else a copy that its workers share."""
        plan, code = self._plan, self._plan.code
        if code is None or all(code.has_same(name, plan.code_folder / name) for name in plan.code_files):
            return plan.code_folder
        copy, partial = self._scratch / "code", self._scratch / "partial"
        with FileLock(self._scratch / "code.lock"):
            if not copy.exists():
                shutil.rmtree(partial, ignore_errors=True)
                for name in {*code.shippable(plan.storage_root), *plan.code_files}:
                    if (partial / name).resolve().is_relative_to(partial.resolve()):
                        (partial / name).parent.mkdir(parents=True, exist_ok=True)
                        code.download(name, partial / name)
                partial.rename(copy)
        return copy

    def environment(self) -> dict[str, str]:
        plan = self._plan
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(max(1, int(plan.bundle["CPU"]))))
        environment |= plan.environment
        # Ray leaves a worker that asked for no GPU with the node's whole list.
        return environment if plan.gpus else environment | dict.fromkeys(_GPU_VARIABLES, "")
