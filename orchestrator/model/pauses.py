"""Measures for how long this process was suspended, as by SIGSTOP or a laptop's sleep."""

import threading
import time
from collections.abc import Callable
from functools import cache

SHORTEST_PAUSE_SECONDS = 2.0  # a busy machine delays a thread by less
_BEAT_SECONDS = 0.2


class PauseMeter:
    """Adds up the gaps in a heartbeat. That has a thread of its own, so slow work does not look like a pause.

    Args:
        clock: The clock whose readings are to be corrected. Not every clock runs while a machine sleeps.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._last_beat, self._paused = clock(), 0.0
        threading.Thread(target=self._beat_forever, daemon=True).start()

    def paused_seconds(self) -> float:
        """Return the length of all pauses so far."""
        return self._beat()[1]

    def awake_time(self) -> float:
        """Return the clock's reading, less all pauses so far."""
        now, paused = self._beat()
        return now - paused

    def _beat(self) -> tuple[float, float]:
        with self._lock:  # after a pause, a caller may wake before the heartbeat does
            now = self._clock()
            if now - self._last_beat > SHORTEST_PAUSE_SECONDS:
                self._paused += now - self._last_beat
            self._last_beat = now
            return now, self._paused

    def _beat_forever(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self._beat()


@cache
def pause_meter(clock: Callable[[], float]) -> PauseMeter:
    """Return this process's meter for a clock."""
    return PauseMeter(clock)
