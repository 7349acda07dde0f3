"""The id that keeps apart two projects whose studies have the same name."""

from collections.abc import Iterable
from typing import NamedTuple


class ProjectId(NamedTuple):
    """Identifies a project. Two folders hold the same project if either field is the same."""

    origin: str  # stays the same when the folder is edited, moved, or cloned from git
    contents: str  # is the same in an exact copy

    def __str__(self) -> str:
        return f"{self.origin}-{self.contents}"

    def matches(self, others: Iterable[str]) -> bool:
        """Return whether any of these ids, given as text, belongs to this project."""
        return any(
            self.origin == other.partition("-")[0] or self.contents == other.partition("-")[2]
            for other in others
        )

    def own_name(self, name: str) -> str:
        """Return the name that this project's study takes when another project already uses `name`."""
        return f"{name}-{self.origin[:6]}"
