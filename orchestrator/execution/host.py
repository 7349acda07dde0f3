"""Prepares trials on one Ray worker: finds the study's code and storage from there, and keeps a fork server."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import ray
from filelock import FileLock

from schuss.orchestrator.execution.head_files import HeadFiles
from schuss.orchestrator.model.messages import Assignment, Start, Task
from schuss.orchestrator.storage.files import Files, trial_key
from schuss.orchestrator.worker.attempt import Attempt, TrialProcess
from schuss.orchestrator.worker.channel import RequestSocket
from schuss.orchestrator.worker.folder import MirroredFolder, TrialFolder
from schuss.orchestrator.worker.fork_server import ForkServer
from schuss.orchestrator.worker.project import Project
from schuss.orchestrator.worker.scratch import scratch_folder
from schuss.orchestrator.worker.supervisor import Supervisor
from schuss.orchestrator.worker.working_folder import WorkingFolder

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, repr=False)
class Plan:
    """All that a worker needs to know of a study. It holds secrets, and so travels only in memory."""

    token: str  # of this run of the study
    name: str
    task: Task
    environment: Mapping[str, str]
    bundle: Mapping[str, float]  # each worker's resources, under Ray's names
    workers: int
    project: Project
    shared: list[str]
    code_files: list[str]
    driver_files: HeadFiles | None  # None if every worker runs on the driver's machine
    storage_root: Path
    storage_marker: Path | None  # a file in the study's storage that proves it to be shared
    storage: Files
    tracker_node: str | None  # the only node that can reach MLflow, if that is the embedded store

    @property
    def gpus(self) -> float:
        return self.bundle.get("GPU", 0)


class Host:
    """One Ray worker's part in a run of a study."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._server: ForkServer | None = None
        self._working: WorkingFolder | None = None
        self._last_import_seed: int | None = None
        reaches_tracker = plan.tracker_node in (None, ray.get_runtime_context().get_node_id())
        self.task = plan.task if reaches_tracker else replace(plan.task, tracking_uri="")

    def begin(self, assignment: Assignment) -> Supervisor:
        """Start an attempt in a process of its own."""
        self._working = self._working or WorkingFolder(self.project, self.scratch / "root")
        self._working.reset()
        self._server = self._server or ForkServer(
            self._socket.address, self._working.path, self.environment()
        )
        if self.task.reuse_process and self._last_import_seed not in (None, assignment.import_seed):
            self._server.close()  # a rerun of `confirm` draws its own numbers as its modules load
        self._last_import_seed = assignment.import_seed
        folder, checkpoint = self.open(assignment)
        attempt = self.attempt(assignment, self._working, folder, checkpoint, self._server)
        supervisor = Supervisor(attempt, self.place(checkpoint))
        supervisor.start()
        return supervisor

    def open(self, assignment: Assignment) -> tuple[TrialFolder, int | None]:
        """Make the trial's folder ready, and return it with the checkpoint that the attempt goes on from."""
        plan, key = self._plan, trial_key(assignment.number)
        if plan.storage_marker and plan.storage_marker.exists():
            folder = TrialFolder(plan.storage_marker.parent / key)
        else:
            folder = MirroredFolder(self.scratch / key, plan.storage, key)
        recorded = assignment.recorded[-1].number if assignment.recorded else 0
        return folder, folder.open(recorded, assignment.is_new)

    def attempt(
        self,
        assignment: Assignment,
        working: WorkingFolder,
        folder: TrialFolder,
        checkpoint: int | None,
        process: TrialProcess,
    ) -> Attempt:
        plan = self._plan
        return Attempt(
            self.task,
            assignment,
            self.project,
            working,
            folder,
            checkpoint,
            self._socket,
            process,
            plan.name,
            plan.bundle,
        )

    def place(self, checkpoint: int | None) -> Start:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()] if self._plan.gpus else []
        return Start(checkpoint or 0, ray.util.get_node_ip_address(), gpus)

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self._working and self._working.root:
            shutil.rmtree(self._working.root, ignore_errors=True)

    def environment(self) -> dict[str, str]:
        plan = self._plan
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(max(1, int(plan.bundle["CPU"]))))
        environment |= plan.environment
        # Ray leaves a worker that asked for no GPU with the node's whole list.
        return environment if plan.gpus else environment | dict.fromkeys(_GPU_VARIABLES, "")

    @cached_property
    def scratch(self) -> Path:
        """A private folder of this worker."""
        return Path(tempfile.mkdtemp(prefix="", dir=scratch_folder(self._plan.token)))

    @cached_property
    def _socket(self) -> RequestSocket:
        return RequestSocket(self.scratch / "socket")

    @cached_property
    def project(self) -> Project:
        """The study's folder as this machine has it. What it lacks is fetched once, for all of its workers."""
        plan, project, files = self._plan, self._plan.project, self._plan.driver_files
        assert project.snapshot
        if files is None or project.snapshot.exists():
            return project
        machine, folder = scratch_folder(plan.token), project.folder
        if all(files.has_same(str(folder / name), folder / name) for name in plan.code_files):
            here = replace(project, snapshot=machine / "fetched")
            _fetch(
                files,
                {path.lstrip(os.sep): str(project.source_of(path)) for path in project.copies},
                machine / "fetched",
            )
            here.watch()
            return here
        names = {*files.shippable(folder, plan.storage_root), *plan.code_files}
        frozen = {path: str(project.source_of(path)) for path in project.copies}
        sources = {name: frozen.get(str(folder / name), str(folder / name)) for name in names}
        _fetch(files, sources, machine / "code" / folder.name)
        here = Project.scan(machine / "code" / folder.name, plan.shared, plan.code_files)
        here.study_file = project.study_file
        return here


def _fetch(files: HeadFiles, sources: dict[str, str], folder: Path) -> None:
    """Fill a folder with the driver's files, unless another worker has. `sources` gives each name's path there."""
    partial = folder.with_name(f"{folder.name}.partial")
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if folder.exists():
            return
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for name, source in sources.items():
            if (partial / name).resolve().is_relative_to(partial.resolve()):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                files.download(source, partial / name)
        partial.rename(folder)
