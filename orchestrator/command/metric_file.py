"""Reads reports from a JSON, JSON Lines or CSV file while a program writes it."""

import csv
import io
import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from schuss.common import flatten
from schuss.orchestrator.wording import one_line

Report = dict[str, float]

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
# Two writes within one tick of the file system's clock get the same time stamp.
_CLOCK_TICK_SECONDS = 1.0
_MOST_NAMES = 30
_SPACE = re.compile(r"\s*")


class MetricFileReader:
    """Follows a file of metrics, which may grow or be rewritten, and returns each row once.

    Args:
        path: The file. It need not exist yet.
        metric: The name of the metric. Rows without it are passed over.

    Raises:
        ValueError: If the suffix is not that of a JSON, JSON Lines or CSV file.

    Example:
        >>> MetricFileReader(Path("log.csv"), "val_loss").poll()
        [{'epoch': 0.0, 'val_loss': 0.69}]
    """

    def __init__(self, path: Path, metric: str) -> None:
        self._suffix = path.suffix.lower()
        if self._suffix not in _SUFFIXES:
            raise ValueError(
                f"metric_file must end in one of {', '.join(_SUFFIXES)}, and {path.name} does not."
            )
        self._path = path
        self._metric = metric
        self._version: tuple[int, int, int] | None = None
        self._parsed = b""
        self._returned: list[Report] = []
        self._position = 0  # How many of the returned rows the file has now.
        self._columns: list[str] = []
        self._delimiter = ","
        self._names: dict[str, None] = {}
        self._problem = ""

    def poll(self, is_final: bool = False) -> list[Report]:
        """Return the rows that are new. Pass `is_final` after the program's end, to read an unended line."""
        if (data := self._read(is_final)) is None:
            return []
        if self._suffix != ".json" and not is_final:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        if data == self._parsed:
            return []
        if self._suffix == ".json" or not data.startswith(self._parsed):
            self._parsed, self._position, self._columns, self._problem = b"", 0, [], ""
        text = data[len(self._parsed) :].decode("utf-8-sig", "replace")
        self._parsed = data
        new = []
        for row in self._csv_rows(text) if self._suffix in (".csv", ".tsv") else self._json_rows(text):
            if self._position == len(self._returned) or not _agree(row, self._returned[self._position]):
                self._returned[self._position :] = [row]
                new.append(dict(row))
            self._position += 1
        return new

    def explain_no_report(self) -> str:
        """Return the error for a trial that has ended without a report, with what the file does hold."""
        name = self._path.name
        if not self._path.exists():
            return f"The command never wrote {name}. Set `metric_file` to the path that it writes."
        names = one_line(", ".join(self._names), 500)
        found = self._problem or (f"It has the names {names}." if names else "It has no named values.")
        return f"The `metric_file` {name} has no number for {self._metric}. {found}"

    def _read(self, is_final: bool) -> bytes | None:
        try:
            status = self._path.stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if version == self._version and not is_final:
                return None
            self._version = version if abs(time.time() - status.st_mtime) > _CLOCK_TICK_SECONDS else None
            return self._path.read_bytes()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._problem = f"It cannot be read: {error.strerror}."
            return None

    def _csv_rows(self, text: str) -> Iterator[Report]:
        lines = io.StringIO(text, newline="")
        try:
            while not self._columns and (line := lines.readline()):
                self._read_header(line)
            for cells in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True):
                cells = [cell.strip() for cell in cells]
                if self._metric in cells:
                    self._columns = cells
                # A short last line is what a killed program leaves.
                elif (
                    len(cells) >= len(self._columns)
                    or text.endswith(("\n", "\r"))
                    or lines.tell() < len(text)
                ):
                    if self._delimiter == ";":
                        cells = [cell.replace(",", ".") for cell in cells]
                    yield from self._report(dict(zip(self._columns, cells, strict=False)))
        except csv.Error as error:
            self._problem = f"It is not valid CSV: {error}."

    def _read_header(self, line: str) -> None:
        """Take a line as the header if one of the usual delimiters makes the metric one of its cells."""
        for delimiter in sorted(",;\t", key=line.count, reverse=True):
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if not self._names:
                self._note_names(cells)
            if self._metric in cells:
                self._columns, self._delimiter = cells, delimiter
                return

    def _json_rows(self, text: str) -> Iterator[Report]:
        # Many programs write JSON Lines to a file named .json, so both may hold several documents.
        decoder = json.JSONDecoder(parse_int=float)
        for part in [text] if self._suffix == ".json" else text.split("\n"):
            end = 0
            try:
                while (space := _SPACE.match(part, end)) and space.end() < len(part):
                    document, end = decoder.raw_decode(part, space.end())
                    yield from self._rows_of(document)
            except (ValueError, RecursionError) as error:
                self._problem = f"It is not valid JSON: {error}."

    def _rows_of(self, document: Any) -> list[Report]:
        if isinstance(document, list):
            return [row for item in document for row in self._rows_of(item)]
        if not isinstance(document, dict):
            return []
        values = flatten(document, separator="/")
        self._note_names(list(values))
        if isinstance(column := values.get(self._metric), list):
            columns = {name: cells for name, cells in values.items() if _is_list_of(cells, len(column))}
            table = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
            return [report for row in table for report in self._report(row)]
        inner = {key: rows for key, value in document.items() if (rows := self._rows_of(value))}
        # A history, such as Hugging Face's log_history, says more than a summary beside it.
        histories = [rows for key, rows in inner.items() if isinstance(document[key], list)]
        if len(histories) == 1:
            return histories[0]
        if self._metric in values:
            return self._report(values)
        if len(inner) == 1 or all(key.isdigit() for key in inner):
            outer = _numbers({key: document.get(key) for key in ("epoch", "step")})
            return [(outer if len(rows) == 1 else {}) | row for rows in inner.values() for row in rows]
        return []

    def _report(self, row: dict[str, Any]) -> list[Report]:
        numbers = _numbers(row)
        return [numbers] if self._metric in numbers else []

    def _note_names(self, names: list[str]) -> None:
        self._names |= dict.fromkeys(filter(None, names[: _MOST_NAMES - len(self._names)]))


def _is_list_of(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def _numbers(row: dict[str, Any]) -> Report:
    numbers = {}
    for name, value in row.items():
        if name and isinstance(value, float | str):
            with suppress(ValueError):
                numbers[name] = float(value)
    return numbers


def _agree(row: Report, other: Report) -> bool:
    """Return whether two rows are the same one. A rewritten file may have more columns, and NaN."""
    return all(repr(row[name]) == repr(other[name]) for name in row.keys() & other.keys())
