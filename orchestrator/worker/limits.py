"""Holds an attempt to its timeout, its memory and the study's time budget."""

import time
from collections.abc import Callable

import psutil

from schuss.orchestrator.model.messages import Outcome, Task, TimeLeft
from schuss.orchestrator.worker.process_tree import memory_of

_MEMORY_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # for a trial to reach its next report when the study's time is up


class Limits:
    """The clocks and the memory of one attempt."""

    def __init__(
        self, task: Task, time_left: TimeLeft, processes: Callable[[], list[psutil.Process]]
    ) -> None:
        self._task, self._time_left, self._processes = task, time_left, processes
        self._called: float | None = None
        self._deadline = time_left.deadline
        self._next_memory_check = time.monotonic() + _MEMORY_SECONDS
        self.peak_memory = 0

    def start_clock(self) -> None:
        self._called, self._deadline = time.monotonic(), self._time_left.ends(time.time())

    @property
    def seconds(self) -> float:
        """The time since the trial's code was called."""
        return time.monotonic() - self._called if self._called else 0.0

    @property
    def is_out_of_time(self) -> bool:
        return time.time() > self._deadline

    @property
    def has_timed_out(self) -> bool:
        return self._task.timeout is not None and self.seconds > self._task.timeout

    def broken(self) -> Outcome | None:
        """Return the outcome of a trial that has passed a limit."""
        if self.has_timed_out:
            return Outcome("failed", error=f"timeout: the trial did not end within {self._task.timeout:g} s")
        if time.time() > self._deadline + _GRACE_SECONDS:
            return Outcome("stopped", "time budget")
        if time.monotonic() > self._next_memory_check:
            self._next_memory_check = time.monotonic() + _MEMORY_SECONDS
            processes, memory = self._processes(), self._task.memory
            self.peak_memory = max(self.peak_memory, used := memory_of(processes, exact=False))
            if memory and used > memory and (used := memory_of(processes, exact=True)) > memory:
                error = f"out of memory: the trial used {used / 1e6:.0f} MB of {memory / 1e6:.0f} MB"
                return Outcome("failed", error=error)
        return None
