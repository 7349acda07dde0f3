"""Lets Ray Tune's function and class trainables run unchanged inside our harness.

Tune can neither hand one trial a checkpoint nor keep one without shared storage, so a stand-in
takes the place of its session. Nothing here imports Ray unless the trial already has.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from schuss.orchestrator.worker.reporter import Reporter

SESSION_MODULE = "ray.train._internal.session"


class _Session:
    """What `tune.report`, `tune.get_checkpoint` and `tune.get_context` ask of Tune's session."""

    world_rank = None

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.trial_id = str(reporter.call.number)
        self.trial_name = f"trial-{reporter.call.number}"
        self.trial_dir = str(reporter.folder.artifacts)

    def report(self, metrics: dict[str, Any], checkpoint: Any = None) -> None:
        if checkpoint is None:
            self._reporter.report(metrics)
        else:
            with checkpoint.as_directory() as folder:
                self._reporter.report(metrics, Path(folder))

    @property
    def loaded_checkpoint(self) -> Any:
        from ray.tune import Checkpoint

        is_resumed = self._reporter.call.epoch > 0
        return Checkpoint.from_directory(self._reporter.folder.working_checkpoint) if is_resumed else None


def stand_in_for_session(module: Any, reporter: Reporter) -> None:
    module._session = _Session(reporter)


def stand_in_for_train(reporter: Callable[[], Reporter]) -> None:
    """The same for Ray Train's two functions, in a trial of several workers."""
    train: Any = sys.modules["ray.train"]
    train.report = lambda metrics, checkpoint=None, **_: _Session(reporter()).report(metrics, checkpoint)
    train.get_checkpoint = lambda: _Session(reporter()).loaded_checkpoint


def is_tune_class(trainable: Any) -> bool:
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(trainable, type) and issubclass(trainable, tune.Trainable)


def run_tune_class(kind: Any, reporter: Reporter) -> None:
    from ray import tune

    class Hosted(kind):
        def _setup_logdir(self) -> None:  # Tune's would be a new folder in the user's home
            self._logdir = str(reporter.folder.artifacts)

        def step(self) -> dict[str, Any]:
            self.own_result = super().step()  # without the numbers that Tune adds
            return self.own_result

    saves = kind.save_checkpoint is not tune.Trainable.save_checkpoint
    trainable = Hosted(reporter.call.config)
    try:
        if reporter.epoch:
            trainable.restore(str(reporter.folder.working_checkpoint))
            trainable._iteration = reporter.epoch
        is_done = False
        while not is_done and reporter.epoch != reporter.task.epochs:
            is_done = trainable.train()["done"]
            metrics = {name: value for name, value in trainable.own_result.items() if name != "done"}
            with TemporaryDirectory() as folder:
                if saves:
                    trainable.save(folder)
                reporter.report(metrics, Path(folder) if saves else None)
    finally:
        trainable.stop()
