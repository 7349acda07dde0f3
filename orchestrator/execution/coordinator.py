"""Decides what runs next and records what happens. It is called from Tune's loop, and never waits."""

import re
import time
from collections.abc import Callable
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from schuss.orchestrator.controller.retention import CheckpointKeeper
from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.execution.agenda import Agenda
from schuss.orchestrator.execution.progress import Progress
from schuss.orchestrator.execution.search import Search
from schuss.orchestrator.model.history import Trial
from schuss.orchestrator.model.messages import Assignment, Batch, Outcome, Question, Report
from schuss.orchestrator.storage.storage import Recorder
from schuss.orchestrator.study.loading import StudyFile
from schuss.orchestrator.tracking.client import Tracker

_FAILURES_TO_GIVE_UP = 5
_SILENT_TRIALS_TO_GIVE_UP = 2  # trials that ran to their end without the metric
_BATCHES_A_SECOND = 50  # from all running trials together, which leaves the loop mostly free
_WAIT_NOTICE_SECONDS = 30.0


class Slots(Protocol):
    @property
    def limit(self) -> int: ...


class Coordinator:
    def __init__(
        self,
        study: StudyFile,
        recorder: Recorder,
        search: Search,
        slots: Slots,
        tracker: Tracker,
        progress: Progress,
    ) -> None:
        self._study, self._settings = study, study.settings
        self._recorder, self._history = recorder, recorder.history
        self._search, self._slots, self._tracker, self._progress = search, slots, tracker, progress
        self._keeper = CheckpointKeeper(self._history, study.storage.files)
        self._agenda = Agenda(study, recorder, search)
        self._active: set[int] = set()
        self._started: set[int] = set()
        self._idle_since: float | None = time.monotonic()
        self._is_working = any(trial.curve_values for trial in self._history.trials.values())
        self._has_completed = any(trial.state == "completed" for trial in self._history.trials.values())
        self._silent_trials = 0
        self._said: set[str] = set()
        self.halt: SchussError | None = None  # why the study must end at once

    @property
    def is_done(self) -> bool:
        """Once `assign` has given nothing."""
        return self.halt is not None or not self._active

    @property
    def reason_to_end(self) -> str | None:
        return self._agenda.reason_to_end

    def assign(self) -> Assignment | None:
        if self.halt or len(self._active) >= self._slots.limit:
            return None
        try:
            turn = self._agenda.next()
        except SchussError as error:
            self.halt = error
            return None
        return self._assignment(*turn) if turn else None

    def receive(self, number: int, batch: Batch, answer: Callable[[Any], Any]) -> None:
        try:
            if not self.halt:
                self._receive(self._history.trials[number], batch, answer)
        except SchussError as error:
            self.halt = error

    def lose(self, number: int, reason: str, is_memory: bool = False) -> None:
        """The worker is gone. Ray's memory monitor may hit the innocent, so its victims are retried too."""
        outcome = Outcome("failed", "memory" if is_memory else "lost", reason)
        self.receive(number, Batch(outcome=outcome), answer=lambda _: None)

    def tick(self) -> None:
        try:
            self._tracker.poll()
        except SchussError as error:
            self.halt = self.halt or error
        self._agenda.look_for_added()
        if self._started:
            self._idle_since = time.monotonic()
        elif self._agenda.is_out_of_time and self._active and not self._settings.confirm:
            self.halt = self.halt or OutOfTime()
        elif self._idle_since and time.monotonic() > self._idle_since + _WAIT_NOTICE_SECONDS:
            self._progress.notice(
                "No trial is running yet: the cluster has no room, or a worker is still starting."
            )
            self._idle_since = None
        self._progress.refresh(running=len(self._started))

    def close(self) -> None:
        self._agenda.close()
        self._keeper.close()

    def _assignment(self, trial: Trial, is_new: bool) -> Assignment:
        number = trial.number
        self._active.add(number)
        return Assignment(
            number=number,
            config=self._study.restore(trial.config),
            seed=int(np.random.SeedSequence([self._settings.seed, number]).generate_state(1)[0] >> 1),
            is_new=is_new,
            recorded_epochs=trial.epochs,
            improvements=_improvements(trial, self._history.sign),
            time_left=self._agenda.time_left(trial),
            batch_seconds=max(1.0, self._slots.limit / _BATCHES_A_SECOND),
        )

    def _receive(self, trial: Trial, batch: Batch, answer: Callable[[Any], Any]) -> None:
        number, seconds = trial.number, round(batch.seconds, 3)
        if start := batch.start:
            had_reports = bool(trial.epochs)
            self._recorder.record("start", trial=number, seconds=seconds, **vars(start))
            self._agenda.start_clock()
            self._started.add(number)
            if had_reports:
                self._search.rewind(trial)
        goes_on = self._record_reports(trial, batch.reports, seconds)
        if batch.question is Question.GO_ON:
            answer(goes_on)
        elif batch.question is Question.RUN_ID:
            self._tracker.when_tracked(number, answer)
        if batch.outcome:
            self._active.discard(number)
            self._started.discard(number)
            self._conclude(trial, batch.outcome, {"seconds": seconds} if seconds else {})

    def _record_reports(self, trial: Trial, reports: list[Report], seconds: float) -> bool:
        for names, group in groupby(reports, lambda report: report.metrics.keys()):
            alike = list(group)
            self._recorder.record(
                "reports",
                trial=trial.number,
                seconds=seconds,
                epochs=[report.epoch for report in alike],
                times=[round(report.time, 3) for report in alike],
                metrics={name: [report.metrics[name] for report in alike] for name in names},
            )
        goes_on, metric = True, self._settings.metric
        for report in reports:
            goes_on = True
            if metric in report.metrics:
                self._is_working = True
                goes_on = self._search.report(trial, report.epoch, report.metrics[metric])
        return goes_on

    def _conclude(self, trial: Trial, outcome: Outcome, seconds: dict[str, float]) -> None:
        if outcome.cause == "import":
            raise InputError(f"{self._settings.trainable} cannot be loaded: {outcome.error}")
        if outcome.cause == "disk":
            raise SchussError(f"{outcome.error}. The journal is intact, and the same command goes on.")
        if outcome.cause in ("lost", "memory") and trial.losses < self._settings.retries:
            self._recorder.record("lost", trial=trial.number, error=outcome.error)
            self._progress.notice(f"Trial {trial.number} runs again: {outcome.error}.")
            self._agenda.retry(trial)
            return
        details = {name: getattr(outcome, name) for name in ("cause", "error", "checkpoint", "usage")}
        details = {name: value for name, value in details.items() if value}
        self._recorder.record("end", trial=trial.number, state=outcome.state, **seconds, **details)
        self._search.finish(trial)
        self._keeper.add(trial)
        self._progress.trial_ended(trial)
        if outcome.cause == "extra reports" and outcome.cause not in self._said:
            self._said.add(outcome.cause)
            self._progress.notice(
                f"Trials that report more than epochs ({self._settings.epochs}) times are ended there."
            )
        self._has_completed |= outcome.state == "completed"
        if outcome.cause == "no metric" and not self._has_completed:
            self._silent_trials += 1
            if self._silent_trials == _SILENT_TRIALS_TO_GIVE_UP:
                raise SchussError(str(outcome.error))
        elif outcome.state == "failed" and not self._is_working:
            self._give_up_if_hopeless()

    def _give_up_if_hopeless(self) -> None:
        count = _FAILURES_TO_GIVE_UP
        first = [self._history.trials.get(number) for number in range(count)]
        errors = [trial.error for trial in first if trial and trial.error]
        # One fault may name each trial's own sizes and paths.
        if (
            len(errors) == count
            and len({re.sub(r"\d[\d.e+-]*", "", error.partition("\n")[0]) for error in errors}) == 1
        ):
            raise SchussError(f"the first {count} trials all failed: {errors[0]}")


class OutOfTime(SchussError):
    """The time budget ran out while trials waited for room. It is no failure."""


def _improvements(trial: Trial, sign: int) -> list[tuple[int, float]]:
    found: list[tuple[int, float]] = []
    for epoch, value in zip(trial.curve_epochs, trial.curve_values, strict=True):
        if not found or sign * value < sign * found[-1][1]:
            found.append((epoch, value))
    return found
