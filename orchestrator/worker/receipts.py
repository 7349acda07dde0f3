"""Tracks how far the journal may have got with a trial, so that no checkpoint that it may need is pruned."""

import uuid
from collections.abc import Iterable

_MOST_AWAITED = 8  # so that a long outage cannot fill the disk with checkpoints


class Receipts:
    """Knows the reports that a trial would go on from, or be scored by, if the driver were killed now.

    A position is the numbers of a batch's latest report and of its scored one.

    Args:
        position: Where the attempt starts.
        inherited: The checkpoints of earlier attempts, whose last records may not be durable yet.
        is_delayed: Whether a batch is durable only once it is confirmed, and not once the next is asked for.
    """

    def __init__(self, position: tuple[int, int], inherited: Iterable[int], is_delayed: bool) -> None:
        self._is_delayed = is_delayed
        self._latest = position
        self._durable = (*position, *inherited) if is_delayed else ()
        self._awaited: dict[str, tuple[int, int]] = {}  # by their receipts, the oldest first

    @property
    def needed(self) -> list[int]:
        """The reports whose checkpoints must be kept."""
        awaited = (number for position in self._awaited.values() for number in position)
        return [*self._durable, *awaited, *self._latest]

    @property
    def latest(self) -> int:
        """The number of the latest report that was sent."""
        return self._latest[0]

    def note_sent(self, position: tuple[int, int]) -> str | None:
        """Note the position of a batch, and return the receipt that it should ask for, if any."""
        self._latest = position
        if not self._is_delayed or len(self._awaited) >= _MOST_AWAITED:
            return None
        self._awaited[receipt := uuid.uuid4().hex] = position
        return receipt

    def confirm(self, receipt: str) -> None:
        """Note that a batch is durable, with all before it. A receipt of another attempt is ignored."""
        while receipt in self._awaited:
            self._durable = self._awaited.pop(next(iter(self._awaited)))
