"""Lets Ray Tune's function and class trainables run unchanged as trials.

Tune can neither hand one trial a checkpoint nor keep one without shared storage, so a stand-in
takes the place of its session. Nothing here imports Ray unless the trial already has.
"""

import sys
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from schuss.orchestrator.hooks import client
from schuss.orchestrator.hooks.client import StopTrial
from schuss.orchestrator.model.protocol import TrialInfo


def _trial() -> client.Client:
    trial = client.current()
    assert trial
    return trial


def _report(metrics: dict[str, Any], folder: str | None) -> None:
    values = {name: value for name, value in metrics.items() if name != "done"}
    if not _trial().report(values, "code", folder).goes_on or metrics.get("done"):
        raise StopTrial


class _Session:
    """What `tune.report`, `tune.get_checkpoint` and `tune.get_context` ask of Tune's session."""

    world_rank = None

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

    def report(self, metrics: dict[str, Any], checkpoint: Any = None) -> None:
        if checkpoint is None:
            _report(metrics, None)
        else:
            with checkpoint.as_directory() as folder:
                _report(metrics, folder)

    @property
    def loaded_checkpoint(self) -> Any:
        from ray.tune import Checkpoint

        return Checkpoint.from_directory(self._info.checkpoint) if self._info.is_resumed else None


def install(session_module: ModuleType) -> None:
    """Put the stand-in in the place of Tune's session."""
    vars(session_module)["_session"] = _Session()


def stand_in_for_train() -> None:
    """Do the same for Ray Train's two functions, in a trial of several workers."""
    train: Any = sys.modules["ray.train"]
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
        def _setup_logdir(self) -> None:  # Tune's would be a new folder in the user's home
            self._logdir = info.artifacts

        def step(self) -> dict[str, Any]:
            self.own_result = super().step()  # without the numbers that Tune adds
            return self.own_result

    saves = kind.save_checkpoint is not tune.Trainable.save_checkpoint
    trainable = Hosted(info.config)
    try:
        if info.is_resumed:
            trainable.restore(info.checkpoint)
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
