"""The runner's end of a trial: reports, checkpoints, and the moment to stop."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from schuss.orchestrator.model.messages import Call, Outcome, Question, Report, Task
from schuss.orchestrator.worker.folder import TrialFolder

_NAMES_LISTED = 30


class StopTrial(BaseException):
    """Unwinds the user's code. It is no Exception, so that `except Exception` lets it through."""


class Reporter:
    def __init__(self, task: Task, call: Call, supervisor: Connection) -> None:
        self.task, self.call, self._supervisor = task, call, supervisor
        self.folder = TrialFolder(call.folder)
        self.epoch = call.epoch
        self.deadline = math.inf
        self.ending: Outcome | None = None
        self._names: dict[str, None] = {}
        self._saved = _fingerprint(self.folder.working_checkpoint)
        # A program's closing summary repeats the metric, and it has yet to save its files.
        self._spare_reports = 1 if task.command else 0

    def report(self, values: Any, checkpoint: Path | None = None) -> None:
        """Ends an epoch. Raises StopTrial if there is to be no other."""
        if self.ending:
            raise StopTrial
        metrics = self._numbers(values)
        if self.epoch == self.task.epochs:
            self._spare_reports -= 1
            if self._spare_reports < 0:
                self._stop(Outcome("completed", "extra reports"))
            return
        self.epoch += 1
        self._send(metrics, checkpoint)
        if self.epoch in self.task.milestones and not self.ask(Question.GO_ON):
            self._stop(Outcome("stopped", "early stopping"))
        if time.time() > self.deadline and self.epoch != self.task.epochs:
            self._stop(Outcome("stopped", "time budget"))

    def conclude(self, returned: Any) -> Outcome:
        """What a function returns belongs to its last epoch."""
        if returned is not None and not self.ending:
            self.epoch = max(self.epoch, 1)
            with suppress(StopTrial):
                self._send(self._numbers(returned), None)
        outcome = self.ending or Outcome("completed")
        # Of a resumed trial, we have not seen all reports.
        missing = (
            []
            if self.call.epoch
            else sorted({self.task.metric, *self.task.other_metrics} - self._names.keys())
        )
        if not missing or outcome.state != "completed" or not self.call.is_leader:
            return outcome
        names = ", ".join(list(self._names)[:_NAMES_LISTED]) or "nothing"
        return Outcome("failed", "no metric", f"the trial never reported {missing[0]}; it reported {names}")

    def ask(self, question: Question) -> Any:
        self._supervisor.send(question)
        return self._supervisor.recv()

    def _send(self, metrics: dict[str, float], checkpoint: Path | None) -> None:
        value = metrics.get(self.task.metric)
        has_diverged = value is not None and not math.isfinite(value)
        if self.call.is_leader and not has_diverged:
            self._keep_checkpoint(checkpoint)
        self._supervisor.send(Report(self.epoch, time.time(), metrics))
        if has_diverged:
            self._stop(Outcome("diverged"))

    def _stop(self, outcome: Outcome) -> NoReturn:
        self.ending = outcome
        raise StopTrial

    def _keep_checkpoint(self, given: Path | None) -> None:
        if given is None:
            before, self._saved = self._saved, _fingerprint(self.folder.working_checkpoint)
            if not self._saved or self._saved == before:
                return
        self.folder.keep_checkpoint(given or self.folder.working_checkpoint, self.epoch)

    def _numbers(self, values: Any, prefix: str = "") -> dict[str, float]:
        """Tensors and NumPy scalars become floats. What is no number, such as a label, is left out."""
        if not isinstance(values, Mapping):
            values = {self.task.metric: values}
        numbers: dict[str, float] = {}
        for key, value in values.items():
            name = f"{prefix}{key}"
            if isinstance(value, Mapping):
                numbers |= self._numbers(value, f"{name}/")
            elif value is not None:
                self._names[name] = None
                if (number := _number(value)) is not None:
                    numbers[name] = number
                elif name == self.task.metric:
                    raise TypeError(f"{name} must be one number, not {type(value).__name__} {value!r:.60}")
        return numbers


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    return None


def _fingerprint(folder: Path) -> set[tuple[str, int, int, int]]:
    found = set()
    for root, _, names in os.walk(folder):
        for name in names:
            status = Path(root, name).stat()
            found.add((f"{root}/{name}", status.st_ino, status.st_size, status.st_mtime_ns))
    return found
