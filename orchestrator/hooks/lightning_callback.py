"""Makes a Lightning `Trainer` report, stop early, save and resume in a trial, with no line of the user's.

Lightning calls the two factories for every `Trainer`, through entry points. Outside a trial they add nothing.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from schuss.orchestrator.hooks import client
from schuss.orchestrator.hooks.client import StopTrial
from schuss.orchestrator.hooks.frameworks import Position, Training, offer_evaluation
from schuss.orchestrator.model.protocol import TrialInfo

_FILE = "last.ckpt"


def for_lightning() -> list[Any]:
    """Return the callbacks to add to a `Trainer` of the package `lightning`."""
    return [_new_callback("lightning.pytorch")] if client.current() else []


def for_pytorch_lightning() -> list[Any]:
    """Return the callbacks to add to a `Trainer` of the package `pytorch_lightning`."""
    return [_new_callback("pytorch_lightning")] if client.current() else []


def _info() -> TrialInfo:
    trial = client.current()
    assert trial
    return trial.info


class _LightningEngine:
    """The `frameworks.Engine` of a Lightning trainer."""

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training

    @property
    def is_rank_zero(self) -> bool:
        return self._trainer.is_global_zero

    def broadcast(self, value: Any) -> Any:
        return self._trainer.strategy.broadcast(value)

    def write(self, folder: Path) -> dict[str, Any] | None:
        trainer, info = self._trainer, _info()
        if self.broadcast(self._is_name_taken()):
            return None
        try:
            trainer.save_checkpoint(folder / _FILE, weights_only=False)
        except Exception:
            trainer.strategy.barrier()  # the other ranks wait in the one that ends `save_checkpoint`
            raise
        if not trainer.optimizers:  # a trainer that has only validated
            return None
        return {
            "has_stopped": trainer.should_stop or trainer.state.fn != "fit",
            "folders": [info.working_folder, info.checkpoint, info.artifacts],
        }

    def _is_name_taken(self) -> bool:
        """Return whether the user's code writes a file of our name itself, which may hold anything."""
        path = Path(_info().checkpoint, _FILE)
        lasts = [getattr(each, "last_model_path", "") for each in self._trainer.checkpoint_callbacks]
        is_lightnings = any(Path(last).parent.resolve() == path.parent.resolve() for last in lasts if last)
        return path.exists() and _FILE not in self._training.files and not is_lightnings


class _Hooks:
    """The callback's hooks. `_callback_class` joins them with the `Callback` of either package."""

    package: str

    def __init__(self) -> None:
        self.begin(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self.package,), vars(self)

    def begin(self, training: Training | None) -> None:
        """Get ready for a call of `fit`."""
        self._training = training
        self._batches = 0  # done in this epoch
        self._is_validation_metric = False
        self._before: Any = None  # the metric's tensor as a validation began
        self._validated: dict[str, Any] = {}  # the metrics of a validation that waits for its epoch's end
        self._latest: dict[str, Any] = {}  # the metrics at the last epoch's end
        self._best_paths: list[str] = []

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._training and self._training.resumed and trainer.state.fn == "fit":
            for callback in trainer.checkpoint_callbacks:
                state = checkpoint["callbacks"].get(callback.state_key, {})
                _relocate(state, callback, self._training.resumed["notes"]["folders"])

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._training:
            # Last, so that our checkpoint holds what the other callbacks made of each validation.
            trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
            self._training.begin(_LightningEngine(trainer, self._training))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._training and self._training.resumed and self._training.resumed["notes"]["has_stopped"]:
            trainer.should_stop = True

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._batches = 0

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._batches = index + 1
        if self._training:
            self._training.note_step()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if client.current():
            self._before = trainer.callback_metrics.get(_info().metric)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not client.current():
            return
        logged = dict(trainer.callback_metrics)
        # Lightning keeps the last value of every name, so only a new tensor is this validation's.
        has_metric = logged.get(_info().metric, self._before) is not self._before
        if trainer.state.fn != "fit":
            if has_metric:
                _report_evaluation(trainer, module, logged)
            return
        if not self._training:
            return
        if has_metric:
            self._is_validation_metric = True
            self._training.validate_on(_validation_data(trainer))
            self._training.claim(_LightningEngine(trainer, self._training))
        if trainer.sanity_checking or not self._batches:  # no batch yet: Lightning repeats one on a resume
            return
        if self._is_at_epoch_end(trainer):
            self._validated = logged if has_metric else {}
        else:
            self._report(trainer, logged if has_metric else None)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        # Only checkpoint callbacks run after the module's hook and the user's `ModelCheckpoint`. One that
        # stayed in the list would pass for `trainer.checkpoint_callback`, so ours joins for this call only.
        if self._training:
            last = import_module(f"{self.package}.callbacks").Checkpoint()
            last.on_train_epoch_end = lambda *_: self._after_epoch(trainer, last)
            trainer.callbacks = [*trainer.callbacks, last]

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer, None, is_last=True)
        if self._training:
            self._training.end(_LightningEngine(trainer, self._training), self._latest)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        # The user's own `tune.report` has stopped the trial. Only rank 0 knows, so a group cannot save.
        if isinstance(error, StopTrial) and trainer.world_size == 1 and trainer.state.fn == "fit":
            self._report(trainer, None, is_last=True)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        # The table that `validate` and `test` have just printed is no report.
        if client.current() and stage != "fit" and (training := Training.latest()) and training.has_metric:
            training.claim(_LightningEngine(trainer, training))

    def _after_epoch(self, trainer: Any, helper: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not helper]
        logged, validated, self._validated = dict(trainer.callback_metrics), self._validated, {}
        metric, self._latest = _info().metric, logged
        if validated:
            self._report(trainer, logged | {metric: validated[metric]})
        else:
            is_training_metric = metric in logged and not self._is_validation_metric and self._batches
            self._report(trainer, logged if is_training_metric else None)

    def _report(self, trainer: Any, logged: Mapping[str, Any] | None, is_last: bool = False) -> None:
        if not (training := self._training):
            return
        # A resume needs the user's best file to be the one that our checkpoint names.
        best_paths = [
            each.best_model_path for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)
        ]
        may_skip = not is_last and best_paths == self._best_paths and self._has_far_to_go(trainer, training)
        self._best_paths = best_paths
        position = Position(self._epoch(trainer), trainer.global_step)
        if not training.report(_LightningEngine(trainer, training), logged, position, may_skip):
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.min_steps = None

    def _is_at_epoch_end(self, trainer: Any) -> bool:
        return trainer.is_last_batch or self._batches >= trainer.num_training_batches

    def _epoch(self, trainer: Any) -> float | None:
        if self._is_at_epoch_end(trainer):
            return trainer.current_epoch + 1
        share = self._batches / trainer.num_training_batches  # 0 for data of no known length
        return trainer.current_epoch + share if share else None

    def _has_far_to_go(self, trainer: Any, training: Training) -> bool:
        """Return whether two more reports will fit at the present pace."""
        step = trainer.global_step
        last = trainer.max_steps if trainer.max_steps > 0 else math.inf
        if trainer.max_epochs > 0:
            last = min(last, step / (self._epoch(trainer) or trainer.current_epoch + 1) * trainer.max_epochs)
        return not trainer.should_stop and last - step >= 2 * (step - training.step_of_report) > 0


@cache
def _callback_class(package: str) -> Any:
    """Make the callback for one of Lightning's two packages, and have that package's `fit` resume."""
    lightning = import_module(package)
    lightning.Trainer.fit = _with_resume(lightning.Trainer.fit)
    return type("SchussCallback", (_Hooks, lightning.Callback), {"package": package})


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


def _with_resume(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Trainer.fit`, since it has chosen its `ckpt_path` before any hook of a callback runs."""
    signature = inspect.signature(original)

    @wraps(original)
    def fit(trainer: Any, *arguments: Any, **options: Any) -> Any:
        ours = [each for each in trainer.callbacks if isinstance(each, _Hooks)]
        if not ours or not client.current() or trainer.fast_dev_run:
            return original(trainer, *arguments, **options)
        # Lightning adds to the user's own list of callbacks, which may have served an earlier trainer.
        callback = ours[-1]
        trainer.callbacks = [each for each in trainer.callbacks if each is callback or each not in ours]
        call = signature.bind(trainer, *arguments, **options)
        training = Training(call.arguments["model"], [trainer.max_epochs, trainer.max_steps])
        # A finder loads a checkpoint of its own, after which Lightning forgets the rest of ours.
        callbacks = import_module(f"{callback.package}.callbacks")
        finders = callbacks.LearningRateFinder, callbacks.BatchSizeFinder
        if not any(isinstance(each, finders) for each in trainer.callbacks) and training.resume():
            call.arguments["ckpt_path"] = str(Path(_info().checkpoint, _FILE))
            if "weights_only" in signature.parameters:  # the file is this trial's own
                call.arguments["weights_only"] = False
        callback.begin(training)
        try:
            result = original(*call.args, **call.kwargs)
        finally:
            callback.begin(None)
        # If no epoch was left to train, the user's code still expects the last one's metrics.
        for name, value in training.resumed["metrics"].items() if training.resumed else ():
            trainer.callback_metrics.setdefault(name, import_module("torch").tensor(value))
        return result

    return fit


def _report_evaluation(trainer: Any, module: Any, logged: dict[str, Any]) -> None:
    """Report a call of `validate`, if it is of the model that was trained and on its validation data."""
    training, data = Training.latest_of(module), _validation_data(trainer)
    if training and training.is_validated_on(data):
        training.validate_on(data)
        position = Position(trainer.current_epoch, trainer.global_step)
        training.report_evaluation(_LightningEngine(trainer, training), logged, position)
    elif trainer.is_global_zero:
        offer_evaluation(logged)


def _validation_data(trainer: Any) -> list[Any]:
    """Return the data sets of the present validation, and the data module that may make them anew."""
    data = [getattr(loader, "dataset", loader) for loader in _loaders(trainer.val_dataloaders)]
    return data if trainer.datamodule is None else [*data, trainer.datamodule]


def _loaders(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | list | tuple):
        for each in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _loaders(each)
    else:
        yield nested


def _relocate(state: dict[str, Any], callback: Any, old_folders: list[str]) -> None:
    """Point the stored state of a `ModelCheckpoint` at this attempt's folders, or it forgets its best."""
    info = _info()

    def moved(path: str) -> str:
        for old, new in zip(
            old_folders, (info.working_folder, info.checkpoint, info.artifacts), strict=False
        ):
            for before, after in ((Path(old), Path(new)), (Path(old).resolve(), Path(new).resolve())):
                if Path(path).is_relative_to(before):
                    return str(after / Path(path).relative_to(before))
        return path

    if state.get("best_model_path") and Path(moved(state["best_model_path"])).exists():
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            state[key] = moved(state[key])
        state["best_k_models"] = {moved(path): score for path, score in state["best_k_models"].items()}
        state["dirpath"] = callback.dirpath
