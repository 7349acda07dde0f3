"""Lets Ray Tune's function and class trainables run unchanged as trials.

Tune can neither hand one trial a checkpoint nor keep one without shared storage, so a stand-in
takes the place of its session. Nothing here imports Ray unless the trial already has.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType, SimpleNamespace
from typing import Any

from schuss.orchestrator.hooks import client, frameworks
from schuss.orchestrator.hooks.client import StopTrial, as_numbers
from schuss.orchestrator.model.protocol import TrialInfo


def _trial() -> client.Client:
    trial = client.current()
    assert trial
    return trial


def _report(metrics: dict[str, Any], folder: str | None) -> None:
    trial = _trial()
    values = as_numbers({name: value for name, value in metrics.items() if name != "done"}, trial.info.metric)
    if folder:
        frameworks.leave_checkpoints_to_user()
    verdict = trial.report(values, "code", folder)
    if verdict.counts and trial.info.metric in values:
        frameworks.note_own_report(values[trial.info.metric])
    elif folder and not verdict.counts and verdict.goes_on and os.environ.get("RANK", "0") == "0":
        # It follows a framework's own reports, and so becomes the trial's last save.
        shutil.copytree(folder, trial.info.checkpoint, dirs_exist_ok=True)
    if not verdict.goes_on or metrics.get("done"):
        raise SystemExit(0) if trial.info.is_command else StopTrial


class _Session:
    """What `tune.report`, `tune.get_checkpoint` and `tune.get_context` ask of Tune's session."""

    # As in a session of Tune's own. Ray tells it from one of Ray Train by the rank.
    world_rank: int | None = None
    local_rank = node_rank = world_size = local_world_size = None
    metadata = None

    @property
    def _info(self) -> TrialInfo:
        return _trial().info

    @property
    def trial_id(self) -> str:
        return str(self._info.number)

    @property
    def trial_name(self) -> str:
        return f"trial-{self._info.number}"

    @property
    def trial_dir(self) -> str:
        return self._info.artifacts

    @property
    def experiment_name(self) -> str:
        return self._info.study

    @property
    def trial_resources(self) -> Any:
        from ray.tune import PlacementGroupFactory

        return PlacementGroupFactory([self._info.resources])

    @property
    def storage(self) -> Any:
        """The folders of Ray's `StorageContext`, whose class is private and would make folders of its own."""
        from pyarrow.fs import LocalFileSystem

        trial = Path(self._info.folder)
        return SimpleNamespace(
            storage_filesystem=LocalFileSystem(),
            storage_fs_path=str(trial.parent.parent),
            experiment_dir_name=trial.parent.name,
            experiment_fs_path=str(trial.parent),
            trial_dir_name=trial.name,
            trial_fs_path=self._info.artifacts,
            trial_working_directory=self._info.working_folder,
        )

    def report(self, metrics: dict[str, Any], checkpoint: Any = None) -> None:
        if checkpoint is None:
            _report(metrics, None)
        else:
            with checkpoint.as_directory() as folder:
                _report(metrics, folder)

    @property
    def loaded_checkpoint(self) -> Any:
        from ray.tune import Checkpoint

        frameworks.leave_checkpoints_to_user()
        return Checkpoint.from_directory(self._info.checkpoint) if self._info.is_resumed else None


def install(session_module: ModuleType) -> None:
    """Put the stand-in in the place of Tune's session."""
    # Private, but `tune.report` and the context all read it, and Ray has no public way to open a session.
    vars(session_module)["_session"] = _Session()


def stand_in_for_train() -> None:
    """Do the same for Ray Train's two functions, in a trial of several workers."""
    train: Any = sys.modules["ray.train"]
    # With a rank, Ray takes this for a worker of Ray Train, and lets its context and helpers be used.
    _Session.world_rank = train.get_context().get_world_rank()
    train.report = lambda metrics, checkpoint=None, **_: _Session().report(metrics, checkpoint)
    train.get_checkpoint = lambda: _Session().loaded_checkpoint


def is_tune_class(trainable: Any) -> bool:
    """Return whether this is a subclass of `ray.tune.Trainable`."""
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(trainable, type) and issubclass(trainable, tune.Trainable)


def run_tune_class(kind: Any) -> None:
    """Step a class trainable until it is done, or has reached the study's `epochs` or `progress`."""
    from ray import tune

    info = _trial().info

    class Hosted(kind):
        # Private, but Tune's own makes a folder in the user's home, and no argument names another.
        def _setup_logdir(self) -> None:
            self._logdir = info.artifacts

        def _create_logger(self, config: Any, logger_creator: Any = None) -> None:  # the same in an older Ray
            from ray.tune.logger import NoopLogger  # type: ignore[attr-defined, unused-ignore]

            self._logdir, self._result_logger = info.artifacts, NoopLogger(config, info.artifacts)

        def step(self) -> dict[str, Any]:
            self.own_result = super().step()  # without the numbers that Tune adds
            return self.own_result

    saves = kind.save_checkpoint is not tune.Trainable.save_checkpoint
    trainable = Hosted(info.config)
    try:
        if info.is_resumed:
            trainable.restore(info.checkpoint)
            # Private, but `restore` reads the count only from Tune's own record of a result.
            trainable._iteration = info.resumed_reports
        progress = 0 if info.progress_key else trainable.iteration
        while info.max_progress is None or progress < info.max_progress:
            is_done = trainable.train()["done"]
            with TemporaryDirectory() as folder:
                if saves:
                    trainable.save(folder)
                _report(trainable.own_result | {"done": is_done}, folder if saves else None)
            progress = trainable.own_result.get(info.progress_key, trainable.iteration)
    finally:
        trainable.stop()
