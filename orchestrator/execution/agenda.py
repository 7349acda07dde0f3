"""Which trial is next: an unfinished one, one added by hand, the searcher's, and at last the reruns."""

import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from schuss.orchestrator.controller.budget import OUT_OF_TIME, reason_for_no_new_trial, to_confirm
from schuss.orchestrator.execution.search import Search
from schuss.orchestrator.model.history import Trial
from schuss.orchestrator.model.messages import TimeLeft
from schuss.orchestrator.storage import inbox
from schuss.orchestrator.storage.storage import Recorder
from schuss.orchestrator.study.loading import StudyFile

_INBOX_SECONDS = 1.0


class Agenda:
    def __init__(self, study: StudyFile, recorder: Recorder, search: Search) -> None:
        self._study, self._recorder, self._history, self._search = study, recorder, recorder.history, search
        self._waiting = deque(self._history.unfinished.values())
        self._deadline: float | None = None
        self._reruns: deque[Trial] | None = None
        self._added = inbox.collect(study.storage.files, self._history.added)
        self._reader = ThreadPoolExecutor(1)  # a bucket is slow
        self._reading: Future[dict[str, Any]] | None = None
        self._next_reading = 0.0

    @property
    def seconds_left(self) -> float:
        if self._deadline is not None:
            return self._deadline - time.monotonic()
        return (self._study.settings.time or math.inf) - self._history.running_seconds

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds_left <= 0

    def start_clock(self) -> None:
        """With the first trial, since workers can take minutes to come."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self.seconds_left

    def time_left(self, trial: Trial) -> TimeLeft:
        if trial.confirms is not None:
            return TimeLeft()
        return TimeLeft(
            self.seconds_left, math.inf if self._deadline is None else time.time() + self.seconds_left
        )

    @property
    def reason_to_end(self) -> str | None:
        """Why the search is over."""
        if self.is_out_of_time:
            return OUT_OF_TIME
        return reason_for_no_new_trial(self._history) or self._search.reason_to_end

    def next(self) -> tuple[Trial, bool] | None:
        """A trial that is in the journal, and whether it is new there."""
        while self._waiting:
            trial = self._waiting.popleft()
            if trial.confirms is not None or not self.is_out_of_time:
                return trial, False
            self._recorder.record("end", trial=trial.number, state="stopped", cause="time budget")
        new = self._take_added() or self._take_suggested() or self._take_rerun()
        return (new, True) if new else None

    def retry(self, trial: Trial) -> None:
        self._waiting.append(trial)

    def look_for_added(self) -> None:
        if self._reading and self._reading.done():
            found = {} if self._reading.exception() else self._reading.result()  # the next look may succeed
            self._added |= {entry: found[entry] for entry in found if entry not in self._history.added}
            self._reading, self._next_reading = None, time.monotonic() + _INBOX_SECONDS
        elif not self._reading and time.monotonic() > self._next_reading:
            known = {*self._history.added, *self._added}
            self._reading = self._reader.submit(inbox.collect, self._study.storage.files, known)

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    def _take_added(self) -> Trial | None:
        if not self._added or self.is_out_of_time:
            return None
        entry = next(iter(self._added))
        trial = self._record(self._added.pop(entry), {"source": "added", "id": entry})
        self._search.add(trial)
        return trial

    def _take_suggested(self) -> Trial | None:
        suggested = None if self.reason_to_end else self._search.suggest(len(self._history.trials))
        return self._record(*suggested) if suggested else None

    def _take_rerun(self) -> Trial | None:
        if self._reruns is None:
            if any(trial.confirms is None for trial in self._history.unfinished.values()):
                return None
            self._reruns = deque(to_confirm(self._history))
        if not self._reruns:
            return None
        original = self._reruns.popleft()
        return self._record(original.config, {"source": "confirm"}, confirms=original.number)

    def _record(self, config: dict[str, Any], reason: dict[str, Any], **more: Any) -> Trial:
        number = len(self._history.trials)
        self._recorder.record(
            "trial", trial=number, config=self._study.trial_config(config), reason=reason, **more
        )
        return self._history.trials[number]
