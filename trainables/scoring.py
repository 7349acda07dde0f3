"""The rule that picks which of a trial's reports gives its value."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Scoring:
    """A study's `score` and `mode`. The orchestrator and the built-in trainable share this one rule."""

    score: str = "last"
    mode: str = "min"

    def replaces(self, value: float, current: float | None) -> bool:
        """Return whether a newly reported value takes the place of the trial's current one."""
        if self.score == "last" or current is None:
            return True
        if not math.isfinite(value) or not math.isfinite(current):
            return math.isfinite(value)
        return value < current if self.mode == "min" else value > current

    def running(self, values: Iterable[float]) -> Iterator[float]:
        """Yield the trial's value as it stood after each of these reports."""
        current = None
        for value in values:
            if current is None or self.replaces(value, current):
                current = value
            yield current
