"""Turns the metrics that a trial logs to its MLflow run into reports.

The sync worker copies each report to the run, so a point that went into a report is not also sent to MLflow.
A report holds only the names that the study needs. All others keep the steps that the user gave them.
"""

import multiprocessing
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from types import FrameType

from mlflow.entities import Metric

from schuss.orchestrator.hooks.client import Client, StopTrial

_STEP_KEYS = ("step", "global_step")
_LIGHTNING = ("lightning.", "pytorch_lightning.")

Points = dict[str, Metric]


class MetricReporter:
    """Follows what one process logs. The values of one report may come in several calls, in any order."""

    def __init__(self, trial: Client) -> None:
        self._trial, self._info = trial, trial.info
        self._progress_name = trial.info.progress_key or "epoch"
        self._names = {trial.info.metric, self._progress_name, *trial.info.other_metrics}
        self._lock = threading.RLock()
        self._step: int | None = None  # of the latest report
        self._given: set[str] = set()  # the names that the latest report has
        self._waiting: Points = {}  # logged ahead of the metric that they belong with
        self._progress: float | None = None
        self._uncounted: dict[str, float] = {}  # came with a metric that is taken from another source
        self._must_stop = False

    def take(self, points: Sequence[Metric]) -> tuple[list[Metric], bool]:
        """Make the reports that a batch holds. Return the points left for MLflow, and whether to stop."""
        left = [point for point in points if point.key not in self._names]
        if len(left) == len(points) or _is_sanity_check():
            return left, False
        with self._lock:
            for group in _by_step(point for point in points if point.key in self._names):
                left += self._report(group) if self._info.metric in group else self._hold(group)
            return left, self._must_stop

    def flush(self) -> list[Metric]:
        """Add what is still waiting to the latest report, and return the points left for MLflow."""
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            uncounted, self._uncounted = self._uncounted, {}
            if uncounted:
                self._trial.report(uncounted, "mlflow")
            return self._amend(waiting.values())

    def stop(self) -> None:
        """Raise StopTrial, except in a further thread or a pool's worker, whose caller would never see it."""
        if threading.get_ident() == self._trial.main_thread and not multiprocessing.parent_process():
            raise StopTrial

    def _report(self, group: Points) -> list[Metric]:
        step, waiting, self._waiting = group[self._info.metric].step, self._waiting, {}
        stale = [
            point
            for name, point in waiting.items()
            if name in group or (name == self._progress_name and point.step != step)
        ]
        left = self._amend(stale)
        group = {name: point for name, point in waiting.items() if point not in stale} | group
        values = {name: point.value for name, point in group.items()}
        if (key := self._info.progress_key) in _STEP_KEYS:
            values.setdefault(key, step)
        elif key and self._progress is not None:
            values.setdefault(key, self._progress)
        verdict = self._trial.report(values, "mlflow")
        self._given = {*group, *(self._given - {self._progress_name} if self._step is None else ())}
        self._step, self._must_stop = step, not verdict.goes_on
        if verdict.counts or self._must_stop:
            return left
        self._uncounted |= {name: values[name] for name in self._info.other_metrics if name in values}
        return left + [point for name, point in group.items() if name != self._info.metric]

    def _hold(self, group: Points) -> list[Metric]:
        """Take points without the metric. Each belongs either to the latest report or to the next one."""
        settled = []
        for name, point in group.items():
            if name == self._progress_name:
                self._progress = point.value
            if self._step is None:  # the metric may come from another source
                is_for_next = name == self._progress_name
            else:
                is_for_next = name in self._given or point.step > self._step
            if name in self._waiting:
                settled.append(self._waiting.pop(name))
            if is_for_next:
                self._waiting[name] = point
            else:
                self._given.add(name)
                settled.append(point)
        return self._amend(settled)

    def _amend(self, points: Iterable[Metric]) -> list[Metric]:
        left = []
        for point in points:
            if point.key in self._info.other_metrics or point.key == self._info.progress_key:
                self._uncounted.pop(point.key, None)
                self._trial.report({point.key: point.value}, "mlflow")
            else:
                left.append(point)
        return left


def _by_step(points: Iterable[Metric]) -> list[Points]:
    """Group a batch's points by their step, the oldest first. A name that comes again begins a new group."""
    # MLflow repeats a point for each model that it is linked to.
    distinct = {(point.key, point.step, point.timestamp, repr(point.value)): point for point in points}
    groups: dict[tuple[int, int], Points] = {}
    seen = Counter[tuple[str, int]]()
    for point in sorted(distinct.values(), key=lambda point: (point.timestamp, point.step)):
        seen[point.key, point.step] += 1
        groups.setdefault((point.step, seen[point.key, point.step]), {})[point.key] = point
    return list(groups.values())


def _is_sanity_check() -> bool:
    """Return whether the caller runs in the validation that Lightning does before it trains."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_lightning = frame.f_globals.get("__name__", "").startswith(_LIGHTNING)
        if is_lightning and getattr(frame.f_locals.get("trainer"), "sanity_checking", False):
            return True
        frame = frame.f_back
    return False
