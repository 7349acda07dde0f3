"""What the callbacks for Lightning and Hugging Face share: when to report, to save and to resume."""

import json
import os
import shutil
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from schuss.orchestrator.hooks import client
from schuss.orchestrator.hooks.client import StopTrial, as_numbers
from schuss.orchestrator.model import protocol
from schuss.orchestrator.model.protocol import TrialInfo

_MANIFEST = "schuss.json"  # says which training the checkpoint beside it is of
# A save that only shortens a resume is left out once saving has taken this much of the training's time.
_FREE_SAVE_SECONDS, _SAVE_SHARE = 2.0, 0.1


class Position(NamedTuple):
    """How far a training has come. `epoch` counts completed epochs, and is None where that is unknown."""

    epoch: float | None
    step: int


class Engine(Protocol):
    """A framework's trainer as one rank sees it. All ranks call `broadcast` and `write` together."""

    @property
    def is_rank_zero(self) -> bool: ...

    def broadcast(self, value: Any) -> Any:
        """Return the value that rank 0 gave."""

    def write(self, folder: Path) -> dict[str, Any] | None:
        """Save a checkpoint, and return notes for a resume, or None if training cannot go on from it."""


@dataclass
class _TrialState:
    """What this process knows of the trial's trainings."""

    info: TrialInfo
    count: int = 0
    latest: "Training | None" = None
    model: Any = None  # a weak reference to the model of the latest training
    data: list[Any] = field(default_factory=list)  # what that training is validated on
    own_value: float | None = None  # from a `tune.report` since the weights last changed
    uses_tune_checkpoints: bool = False
    files: list[str] = field(default_factory=list)  # ours, in the checkpoint folder


_trial_state: _TrialState | None = None


def _trial() -> client.Client:
    trial = client.current()
    assert trial
    return trial


def _state() -> _TrialState:
    global _trial_state
    if _trial_state is None or _trial_state.info is not _trial().info:  # a reused process has a new trial
        _trial_state = _TrialState(_trial().info)
    return _trial_state


def note_own_report(value: float | None) -> None:
    """Note the metric of the user's own `tune.report`, so that the callback saves the checkpoint for it."""
    _state().own_value = value


def leave_checkpoints_to_user() -> None:
    """Save no more checkpoints and remove ours, since the user's code handles Tune's checkpoints itself."""
    state = _state()
    state.uses_tune_checkpoints = True
    while state.files:
        _remove(Path(state.info.checkpoint, state.files.pop()))


class Training:
    """One call of `fit` or `train`. It is pickled with the trainer where that starts new processes.

    The first training that gives the metric is the trial's curve, and is the only one that is stopped early
    and resumed. A later one, such as the next fold, takes that curve back, and only its result is offered.

    Args:
        model: The module that is trained.
        settings: Values that differ between trainings that cannot go on from each other's checkpoints.
    """

    def __init__(self, model: Any, settings: list[Any]) -> None:
        from schuss.trainables.scoring import Scoring

        state, order = _state(), _trial().ask(protocol.BeginTraining())
        if order == "ended":
            raise SystemExit(0) if state.info.is_command else StopTrial
        earlier = state.latest
        self._is_later: bool = order == "later" or bool(earlier and (earlier._is_later or earlier.has_metric))
        self._identity = [state.count, type(model).__qualname__, *settings]
        self._scoring = Scoring(os.environ.get("SCHUSS_SCORE", "last"), os.environ.get("SCHUSS_MODE", "min"))
        self.has_metric: bool = False
        self._position: Position | None = None  # of the latest report
        self._metrics: dict[str, float] = {}
        self._score: float | None = None
        self._is_unsaved = False
        self._can_save = True
        self._started, self._save_seconds = time.monotonic(), 0.0
        self.resumed: dict[str, Any] | None = None  # the manifest of the checkpoint that it goes on from
        state.count, state.latest, state.own_value = state.count + 1, self, None
        state.model, state.data = weakref.ref(model), []

    @staticmethod
    def latest() -> "Training | None":
        """Return the trial's latest training in this process."""
        return _state().latest

    @staticmethod
    def latest_of(model: Any) -> "Training | None":
        """Return the trial's latest training, if it was of this model."""
        state = _state()
        return state.latest if state.latest and state.model() is model else None

    @property
    def step_of_report(self) -> int:
        """The step of the latest report."""
        return self._position.step if self._position else 0

    @property
    def files(self) -> list[str]:
        """The names in the checkpoint folder that are ours."""
        return _state().files

    def resume(self) -> dict[str, Any] | None:
        """Return the manifest of the trial's checkpoint, if that was saved by this very training."""
        state = _state()
        if not state.info.is_resumed or self._is_later or state.uses_tune_checkpoints:
            return None
        manifest = _read_manifest()
        if manifest and manifest["training"] == self._identity and manifest["notes"] is not None:
            self.resumed, self.has_metric, self._score = manifest, True, manifest["score"]
            self._position, self._metrics = Position(*manifest["position"]), manifest["metrics"]
        return self.resumed

    def begin(self, engine: Engine) -> None:
        """Note that all ranks have joined."""
        self._started = time.monotonic()
        manifest = _read_manifest()
        _state().files = manifest.get("files", [])
        if self._is_later and manifest.get("notes") is not None and engine.is_rank_zero:
            # After a resume, code that skips the folds that it has done would make this training the first.
            _write_manifest(Path(_state().info.checkpoint), manifest | {"notes": None})
            _trial().mark_saved()
        if self.resumed and self._metrics:
            self.claim(engine)

    def note_model(self, model: Any) -> None:
        """Note the model that is really trained, where the trainer makes its own."""
        _state().model = weakref.ref(model)

    def validate_on(self, data: list[Any]) -> None:
        """Note the objects that stand for the validation data."""
        _state().data = data

    def is_validated_on(self, data: list[Any]) -> bool:
        """Return whether an evaluation is on this training's validation data, or it has none yet."""
        known = _state().data
        return not known or any(each is other for each in data for other in known)

    def claim(self, engine: Engine) -> bool:
        """Say that the framework has the metric, and return whether our reports are the ones that count."""
        self.has_metric = True
        return engine.is_rank_zero and _trial().ask(protocol.Claim())

    def note_step(self) -> None:
        """Note that the weights are about to change."""
        self._is_unsaved, _state().own_value = False, None

    def report(
        self,
        engine: Engine,
        logged: Mapping[str, Any] | None,
        position: Position,
        may_skip_save: bool = False,
    ) -> bool:
        """Report, save a checkpoint if one is due, and return whether to go on. All ranks must call this.

        Args:
            engine: The trainer.
            logged: The framework's metrics, or None if it has no new value of the study's metric.
            position: How far the training has come.
            may_skip_save: Whether another report is sure to follow, which will have a checkpoint.
        """
        self.has_metric |= logged is not None
        plan = self._decide(engine, logged, position, may_skip_save) if engine.is_rank_zero else None
        goes_on, staging = engine.broadcast(plan)
        if staging:
            self._save(engine, Path(staging))
        return goes_on

    def end(self, engine: Engine, logged: Mapping[str, Any]) -> None:
        """If the trial's first training never had the metric, pass on what it had, for the error to name."""
        state = _state()
        if engine.is_rank_zero and state.count == 1 and not self.has_metric:
            left_out = {state.info.metric, state.info.progress_key, "epoch", *state.info.other_metrics}
            _trial().report({name: logged[name] for name in logged.keys() - left_out}, "callback")

    def report_evaluation(self, engine: Engine, logged: Mapping[str, Any], position: Position) -> None:
        """Report an evaluation that follows the training, unless it repeats the last one."""
        is_at_report = self._position and position.step <= self._position.step  # or at an earlier, best one
        self.report(engine, logged, self._position if self._position and is_at_report else position)

    def _decide(
        self, engine: Engine, logged: Mapping[str, Any] | None, position: Position, may_skip_save: bool
    ) -> tuple[bool, str | None]:
        """Report on rank 0. Return whether to go on, and the folder to save into if a save is due."""
        state, goes_on = _state(), True
        value, state.own_value = state.own_value, None
        if value is None and logged is not None and self.claim(engine):
            value, goes_on = self._send(as_numbers(logged, state.info.metric), position)
        if value is not None:
            self.has_metric, self._position = True, position
            is_scored = self._scoring.replaces(value, self._score)
            self._score = value if is_scored else self._score
            self._is_unsaved = is_scored or not self._is_later
            may_skip_save &= not (is_scored and self._scoring.score == "best")
        is_costly = self._save_seconds > _FREE_SAVE_SECONDS + _SAVE_SHARE * (time.monotonic() - self._started)
        if (
            not (self._is_unsaved and self._can_save)
            or state.uses_tune_checkpoints
            or (may_skip_save and goes_on and (is_costly or self._is_later) and not self._has_neighbours())
        ):
            return goes_on, None
        # Beside the checkpoint folder, so that the supervisor never sees half a file.
        staging = Path(f"{state.info.checkpoint}.staging")
        _remove(staging)
        return goes_on, str(staging)

    def _send(self, metrics: dict[str, float], position: Position) -> tuple[float | None, bool]:
        """Return the metric if it needs a checkpoint, and whether to go on."""
        name = _state().info.metric
        if name not in metrics or (position == self._position and metrics[name] == self._metrics.get(name)):
            return None, True
        self._metrics = {key: value for key, value in metrics.items() if key not in ("epoch", "step")}
        if self._is_later:
            _trial().report(self._metrics, "callback")
            return metrics[name], True
        progress = {"epoch": position.epoch or None, "step": position.step, "global_step": position.step}
        verdict = _trial().report(self._metrics | progress, "callback")
        return metrics[name] if verdict.counts else None, verdict.goes_on

    def _has_neighbours(self) -> bool:
        """Return whether the user's code saves into the checkpoint folder too.

        Its saves make the supervisor copy the folder, and our files must not be stale then.
        """
        folder = Path(_state().info.checkpoint)
        return any(path.name not in self.files for path in folder.iterdir())

    def _save(self, engine: Engine, staging: Path) -> None:
        started, self._is_unsaved = time.monotonic(), False
        try:
            notes = engine.write(staging)
            if engine.is_rank_zero and staging.exists():
                self._publish(staging, notes)
        except Exception as error:
            self._can_save = False
            print(f"Schuss cannot save this trial's checkpoint: {error!r}", file=sys.stderr)
        self._save_seconds += time.monotonic() - started

    def _publish(self, staging: Path, notes: dict[str, Any] | None) -> None:
        """Move a whole checkpoint into the trial's checkpoint folder."""
        state = _state()
        names = [*sorted(path.name for path in staging.iterdir()), _MANIFEST]
        manifest = {
            "training": self._identity,
            "position": self._position,
            "metrics": self._metrics,
            "score": self._score,
            "files": names,
            "notes": None if self._is_later else notes,
        }
        _write_manifest(staging, manifest)
        folder = Path(state.info.checkpoint)
        for name in names:
            os.utime(staging / name)  # or the supervisor would take the first of them for a finished save
            if (folder / name).is_dir():
                _remove(folder / name)
            (staging / name).replace(folder / name)
        for name in set(state.files) - set(names):
            _remove(folder / name)
        state.files = names
        if not self._is_later:
            _trial().mark_saved()


def offer_evaluation(logged: Mapping[str, Any]) -> None:
    """Offer an evaluation that is of no training here. It counts if nothing else gives the metric."""
    state = _state()
    if not (state.latest and state.latest.has_metric):
        _trial().report({**logged, "epoch": None, "step": 0, "global_step": 0}, "callback")


def _read_manifest() -> dict[str, Any]:
    """Return the manifest in the checkpoint folder, which is empty if there is none."""
    path = Path(_state().info.checkpoint, _MANIFEST)
    with suppress(OSError, ValueError):
        status, manifest = path.stat(), json.loads(path.read_text("utf-8"))
        # The supervisor tells by access times whether the checkpoint was loaded.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return manifest
    return {}


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
