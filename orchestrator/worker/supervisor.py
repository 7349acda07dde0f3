"""Watches one attempt at a trial: gathers its reports into batches and holds it to its limits."""

import math
import shutil
import time
from dataclasses import dataclass
from typing import Any, Protocol

from schuss.orchestrator.model.messages import (
    Assignment,
    Batch,
    Call,
    Called,
    Outcome,
    Question,
    Report,
    Start,
    Task,
)
from schuss.orchestrator.worker.folder import TrialFolder

_MOST_REPORTS = 2000  # in a batch, so that none holds up the driver for long
_FULL_DISK_BYTES = 2**20
_WATCH_SECONDS = 0.25
_MEMORY_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # for a trial to save its files when the study's time is up


@dataclass(frozen=True)
class Limits:
    timeout: float | None
    memory: int | None


class RunnerHandle(Protocol):
    def send(self, message: Any, /) -> None: ...

    def receive(self, timeout: float) -> Any: ...

    def memory(self, exact: bool = False) -> int: ...

    def log_stack(self) -> None: ...

    def end(self) -> None: ...


class Supervisor:
    def __init__(
        self,
        task: Task,
        limits: Limits,
        assignment: Assignment,
        folder: TrialFolder,
        runner: RunnerHandle,
        start: Start,
    ) -> None:
        self._task, self._limits, self._assignment = task, limits, assignment
        self._folder, self._runner = folder, runner
        self._epoch = start.epoch
        self._best = max((pair for pair in assignment.improvements if pair[0] <= start.epoch), default=None)
        self._batch = Batch(start)
        self._called: float | None = None
        self._next_memory_check = time.monotonic() + _MEMORY_SECONDS
        self._deadline = assignment.time_left.deadline
        self._peak_memory = 0
        self._published_checkpoint: int | None = start.epoch or None
        number, config, seed = assignment.number, assignment.config, assignment.seed
        runner.send(Call(number, config, seed, folder.path, start.epoch, assignment.time_left))

    def answer(self, value: Any) -> None:
        self._runner.send(value)

    def collect(self) -> Batch:
        """Waits for news. The driver has recorded the previous batch by the time that it asks again."""
        batch = self._batch
        recorded = [self._epoch, self._scored_epoch]
        if not batch.start:
            self._folder.thin_checkpoints(recorded, up_to=self._epoch)
        # A resumed trial's start goes alone: it takes back reports, and with them later checkpoints.
        if not batch.start or not self._assignment.recorded_epochs:
            self._gather(batch)
        batch.seconds = time.monotonic() - self._called if self._called else 0.0
        if batch.outcome:
            self._finish(batch.outcome, recorded)
        else:
            self._folder.thin_checkpoints([*recorded, self._epoch, self._scored_epoch], up_to=self._epoch)
            if (newest := self._folder.newest_checkpoint(self._epoch)) != self._published_checkpoint:
                self._folder.publish()
                self._published_checkpoint = newest
        self._batch = Batch()
        return batch

    @property
    def _scored_epoch(self) -> int:
        return self._best[0] if self._best and self._task.score == "best" else self._epoch

    def _gather(self, batch: Batch) -> None:
        due = time.monotonic() + self._assignment.batch_seconds
        while not (batch.outcome or batch.question or len(batch.reports) == _MOST_REPORTS):
            message = self._runner.receive(_WATCH_SECONDS)
            if isinstance(message, Report):
                batch.reports.append(message)
                self._note(message)
            elif isinstance(message, Called):
                self._called, self._deadline = time.monotonic(), self._assignment.time_left.ends(time.time())
            elif isinstance(message, Question):
                batch.question = message
            batch.outcome = message if isinstance(message, Outcome) else self._broken_limit()
            if (batch.reports or (batch.start and self._called)) and time.monotonic() >= due:
                return

    def _note(self, report: Report) -> None:
        self._epoch = report.epoch
        value, sign = report.metrics.get(self._task.metric), 1 if self._task.mode == "min" else -1
        if value is not None and (self._best is None or sign * value < sign * self._best[1]):
            self._best = report.epoch, value

    def _broken_limit(self) -> Outcome | None:
        now, timeout, memory = time.monotonic(), self._limits.timeout, self._limits.memory
        if timeout and self._called and now > self._called + timeout:
            self._runner.log_stack()
            return Outcome("failed", error=f"timeout: the trial did not end within {timeout:g} s")
        if time.time() > self._deadline + _GRACE_SECONDS:
            return Outcome("stopped", "time budget")
        if now > self._next_memory_check:
            self._next_memory_check = now + _MEMORY_SECONDS
            self._peak_memory = max(self._peak_memory, used := self._runner.memory())
            if memory and used > memory and (used := self._runner.memory(exact=True)) > memory:
                error = f"out of memory: the trial used {used / 1e6:.0f} MB of {memory / 1e6:.0f} MB"
                return Outcome("failed", error=error)
        return None

    def _finish(self, outcome: Outcome, recorded: list[int]) -> None:
        if not outcome.is_clean:
            self._runner.end()
        if outcome.state == "failed" and shutil.disk_usage(self._folder.path).free < _FULL_DISK_BYTES:
            outcome.cause, outcome.error = "disk", f"the disk of {self._folder.path} is full"
        if self._peak_memory:
            outcome.usage["peak_memory_mb"] = round(self._peak_memory / 1e6)
        # The driver drops all but the kept one, once the end is in the journal.
        self._folder.thin_checkpoints([*recorded, self._epoch, self._scored_epoch], up_to=math.inf)
        outcome.checkpoint = self._folder.newest_checkpoint(self._scored_epoch)
        self._folder.publish()
        self._folder.close()
