"""Recognizes the progress bars of tqdm, Keras and Lightning."""

import re
from collections.abc import Callable
from typing import NamedTuple

Report = dict[str, float]

# A tqdm bar ends like this: [00:03<00:07, 9.5it/s, val_loss=0.4]. A logger may write straight after it.
_TQDM_END = re.compile(r"\[(?:\d++:)?\d\d:\d\d(?:<[\d:?]++)?, ++[\d.?]++ ?\w*+/\w++(?:,([^\]]{0,2000}+))?\]")
_KERAS_START = re.compile(r" *+(\d++)/(\d++|Unknown) (?:━++|\[[=>.]++\]|- (?=\d++m?s\b)|(?=\d++s ))")
_KERAS_VALUES = re.compile(r".{0,100}?(?:/step|ETA: [\d:]++s?)(?: - [^\s:]++: (?:[-+\d.e]++|nan|inf))*+")
_LIGHTNING_START = re.compile(r"(?:Training|Sanity Checking): (?:\| ++\| 0/\?|0it )")
_LIGHTNING_EPOCH = re.compile(r"Epoch (\d++):[^[]{0,1000}?\b(\d++)(?:/[\d?]++|it) \[")
_RICH_EPOCH = re.compile(r"Epoch (\d++)/\S++ [ ━╸╺-]*+\d++/\S++ \d++:\d\d:\d\d •")
_RICH_CONTINUATION = " " * 20


def strip_tqdm(line: str) -> str:
    """Return what follows the last tqdm bar of a line, which is the whole line if it has none."""
    return line[max((bar.end() for bar in _TQDM_END.finditer(line)), default=0) :]


class KerasLine(NamedTuple):
    """A line of `fit` or `evaluate`, such as `12/12 - 0s - 6ms/step - loss: 0.68`."""

    steps: str
    text: str  # Of an unfinished bar, this is only what was printed after it.


def match_keras(line: str) -> KerasLine | None:
    """Recognize a line of Keras, with a bar or without."""
    if not (start := _KERAS_START.match(line)):
        return None
    if start[1] == start[2] and "ETA:" not in line:
        return KerasLine(start[2], line)
    values = _KERAS_VALUES.match(line)
    return KerasLine(start[2], line[values.end() :]) if values else None


class LightningBar:
    """Follows Lightning's training bar, and gives one report for each epoch or validation.

    The bar goes on showing the last validation's values during the next epoch. So a drawing
    counts only when training has moved on from it, and only if its value is new.

    Args:
        metric: The name of the metric.
        read: Returns the numbers of a text, or nothing if the metric is not among them.
    """

    def __init__(self, metric: str, read: Callable[[str], Report]) -> None:
        self.epoch: float | None = None
        self._metric = metric
        self._read = read
        self._is_lightning = False
        self._batch = ""
        self._values = ""
        self._is_wrapped = False
        self._has_validated = False
        self._is_replaced = False
        self._previous_value = ""

    def draw(self, text: str) -> list[Report]:
        """Take one drawing of a tqdm bar, and return the report that it shows to be complete."""
        if not text.startswith(("Epoch ", "Validat", "Training: ", "Sanity ")):
            return []
        self._is_lightning = self._is_lightning or "v_num=" in text or bool(_LIGHTNING_START.match(text))
        if not self._is_lightning or not (end := _TQDM_END.search(text)):
            return []
        if text.startswith("Validat"):
            self._has_validated = self.epoch is not None
        if not (bar := _LIGHTNING_EPOCH.match(text)):
            return []
        reports = []
        if self.epoch is None:
            self._is_replaced = False
        elif float(bar[1]) != self.epoch or (self._has_validated and bar[2] != self._batch):
            reports = self.flush()
        self.epoch, self._batch, self._values = float(bar[1]), bar[2], end[1] or ""
        return reports

    def take_rich_line(self, line: str) -> bool:
        """Take a line if it belongs to the Rich bar, which writes only its last state to a pipe."""
        if self._is_wrapped and line.startswith(_RICH_CONTINUATION) and len(self._values) < 2**14:
            self._values += f" {line.strip()}"
            return True
        bar = _RICH_EPOCH.match(line)
        self._is_wrapped = bool(bar)
        if bar:
            self.epoch, self._values, self._has_validated = float(bar[1]), line[bar.end() :].rstrip(), True
        return self._is_wrapped

    def replace(self) -> None:
        """Drop the bar's present value, since the script has printed the metric with more digits."""
        self._is_replaced = True

    def flush(self) -> list[Report]:
        """Return the report of the last drawing, if it has one."""
        numbers = self._read(self._values)
        value = repr(numbers.get(self._metric))
        is_new = (self._has_validated or value != self._previous_value) and not self._is_replaced
        self._values, self._previous_value = "", value
        self._has_validated = self._is_replaced = False
        numbers.pop("v_num", None)
        return [numbers | {"epoch": self.epoch}] if numbers and is_new and self.epoch is not None else []
