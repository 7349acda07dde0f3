"""Makes Hugging Face's `Trainer` report, stop early, save and resume in a trial, with no line of the user's.

It uses four private methods of `Trainer`, since no public way does their work:

- `_maybe_log_save_evaluate` ends when all data sets are evaluated and the user's own checkpoint is saved.
  No event of a callback comes between that and the next change to the weights.
- `_save_optimizer_and_scheduler`, `_save_scaler` and `_save_rng_state` write what a resume needs. The public
  `control.should_save` saves only into `output_dir`, where it would displace the user's own checkpoints.
"""

import inspect
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_callback import ExportableState

from schuss.orchestrator.hooks import client
from schuss.orchestrator.hooks.client import StopTrial
from schuss.orchestrator.hooks.frameworks import Position, Training, offer_evaluation
from schuss.orchestrator.model.protocol import TrialInfo

_STATE_SAVERS = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def install(module: ModuleType) -> None:
    """Wrap the methods of `Trainer`. This is called in a trial's process once its module is loaded."""
    trainer = module.Trainer
    if hasattr(trainer, "_maybe_log_save_evaluate"):  # else what the trainer prints is still read
        trainer.train = _wrap_train(trainer.train)
        trainer.evaluate = _wrap_evaluate(trainer.evaluate)
        trainer._maybe_log_save_evaluate = _wrap_step_end(trainer._maybe_log_save_evaluate)


def _info() -> TrialInfo:
    trial = client.current()
    assert trial
    return trial.info


class _HuggingFaceEngine:
    """The `frameworks.Engine` of a Hugging Face trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def is_rank_zero(self) -> bool:
        return self._trainer.is_world_process_zero()

    def broadcast(self, value: Any) -> Any:
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0] if self._trainer.args.world_size > 1 else value

    def write(self, folder: Path) -> dict[str, Any] | None:
        trainer, args = self._trainer, self._trainer.args
        is_resumable = trainer.is_in_train and not args.save_only_model and self._can_go_on()
        pushes, args.push_to_hub = args.push_to_hub, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            trainer.save_model(str(folder))
            if is_resumable := is_resumable and all(hasattr(trainer, name) for name in _STATE_SAVERS):
                for name in _STATE_SAVERS:
                    getattr(trainer, name)(str(folder))
            if self.is_rank_zero:
                self._portable_state().save_to_json(str(folder / "trainer_state.json"))
        finally:
            args.push_to_hub = pushes
            trainer.accelerator.wait_for_everyone()
        return {} if is_resumable else None

    def _can_go_on(self) -> bool:
        """Return whether it is safe to resume from here.

        A resumed trainer steps on unless its epochs are over.
        """
        state = self._trainer.state
        return not self._trainer.control.should_training_stop or state.epoch >= state.num_train_epochs

    def _portable_state(self) -> Any:
        """Return the trainer's state with that of its callbacks, and with a path that holds after a move."""
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint
        if best and Path(best).is_relative_to(_info().working_folder):
            best = os.path.relpath(best)
        parts = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [each for each in parts if isinstance(each, ExportableState)]
        return replace(trainer.state, best_model_checkpoint=best, stateful_callbacks=stateful)


def _load_renamed_weights(trainer: Any, folder: Path) -> None:
    """Load the weights that a resumed trainer has left out.

    Some models are saved under the names of an older version. `from_pretrained` translates them, but
    `Trainer` goes on without those weights.
    """
    model, saved = trainer.model, set[str]()
    if not isinstance(model, PreTrainedModel) or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            saved.update(file.keys())
    if not saved.issubset(model.state_dict()):
        model.load_state_dict(type(model).from_pretrained(folder).state_dict())


class SchussCallback(TrainerCallback):
    """Gathers what one call of `train` logs, and reports it at the end of each step."""

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = weakref.proxy(trainer), training
        self._logged: dict[str, Any] = {}
        self._is_new = False  # whether anything was logged or evaluated in this step
        self._best: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()  # a copy of the trainer is no part of this training

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.note_model(self._trainer.model)  # `model_init` has made a new one
        self._training.validate_on(_data_sets(self._trainer.eval_dataset))
        if self._training.resumed:
            _load_renamed_weights(self._trainer, Path(_info().checkpoint))
        self._training.begin(_HuggingFaceEngine(self._trainer))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.note_step()
        self._logged.pop(_info().metric, None)  # of `eval_on_start`

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._is_new = True
        if _info().metric in logs:
            self._training.claim(_HuggingFaceEngine(self._trainer))
        self._logged |= logs

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The best model may have been loaded by now, and that is not the model of the last report.
        if args.load_best_model_at_end:
            self._training.note_step()
        self.report(is_last=True)
        self._training.end(_HuggingFaceEngine(self._trainer), self._logged)

    def report(self, is_last: bool = False) -> None:
        """Report what this step has logged, and end the training if the trial is stopped."""
        trainer, training, metric = self._trainer, self._training, _info().metric
        state, control = trainer.state, trainer.control
        if not (self._is_new or is_last or control.should_training_stop):
            return
        logged = dict(self._logged) if metric in self._logged else None
        self._logged.pop(metric, None)
        pace = state.global_step - training.step_of_report
        may_skip = (
            not (is_last or control.should_training_stop)
            and state.max_steps - state.global_step >= 2 * pace
            and state.best_model_checkpoint == self._best  # a resume needs the best one that it names
        )
        self._is_new, self._best = False, state.best_model_checkpoint
        if not training.report(
            _HuggingFaceEngine(trainer), logged, Position(state.epoch, state.global_step), may_skip
        ):
            control.should_training_stop = True


def _wrap_train(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        call, args = signature.bind(trainer, *arguments, **options), trainer.args
        training = Training(trainer.model, [args.num_train_epochs, args.max_steps])
        if training.resume():
            call.arguments["resume_from_checkpoint"] = _info().checkpoint
        # First, so that it claims the metric before another callback prints or logs it.
        trainer.callback_handler.callbacks.insert(0, callback := SchussCallback(trainer, training))
        try:
            return original(*call.args, **call.kwargs)
        finally:
            trainer.pop_callback(callback)

    return train


def _callback_of(trainer: Any) -> SchussCallback | None:
    return next(
        (each for each in trainer.callback_handler.callbacks if isinstance(each, SchussCallback)), None
    )


def _wrap_step_end(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step_end(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not (callback := _callback_of(trainer)):
            return original(trainer, *arguments, **options)
        try:
            result = original(trainer, *arguments, **options)
        except StopTrial:
            # The user's own `tune.report` has stopped the trial. Only rank 0 knows, so a group cannot save.
            if trainer.args.world_size == 1:
                callback.report(is_last=True)
            raise
        callback.report()
        return result

    return step_end


def _wrap_evaluate(original: Callable[..., Any]) -> Callable[..., Any]:
    depth = 0  # it calls itself for each of several data sets

    @wraps(original)
    def evaluate(trainer: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            metrics = original(trainer, *arguments, **options)
        finally:
            depth -= 1
        if not depth and not _callback_of(trainer) and _info().metric in metrics:
            _report_evaluation(trainer, arguments[0] if arguments else options.get("eval_dataset"), metrics)
        return metrics

    return evaluate


def _report_evaluation(trainer: Any, given: Any, metrics: dict[str, Any]) -> None:
    """Report a call of `evaluate`, if it is of the model that was trained and on its validation data."""
    training = Training.latest_of(trainer.model)
    data = _data_sets(trainer.eval_dataset if given is None or isinstance(given, str) else given)
    if training and training.is_validated_on(data):
        training.validate_on(data)
        position = Position(trainer.state.epoch, trainer.state.global_step)
        training.report_evaluation(_HuggingFaceEngine(trainer), metrics, position)
    elif trainer.is_world_process_zero():
        offer_evaluation(metrics)


def _data_sets(data: Any) -> list[Any]:
    return [] if data is None else list(data.values()) if isinstance(data, dict) else [data]
