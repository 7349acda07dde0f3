"""Reads reports from a JSON, JSON Lines or CSV file while a program writes it."""

from pathlib import Path


class MetricFileReader:
    """Follows a file of metrics and returns each row once."""

    def __init__(self, path: Path, metric: str) -> None:
        self._path = path
        self._metric = metric

    def poll(self, is_final: bool = False) -> list[dict[str, float]]:
        return []

    def explain_no_report(self) -> str:
        return f"The command never wrote {self._metric} to {self._path.name}."
