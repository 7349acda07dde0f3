"""Turns what a program prints into reports."""

import math
import re
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal

from schuss.orchestrator.wording import one_line, printable

from .line_parser import (
    NUMBER,
    DataSplit,
    LineParser,
    Reading,
    Role,
    has_remark,
    is_settings_heading,
    name_parts,
    to_float,
)
from .progress_bars import LightningBar, Report, match_keras, strip_tqdm
from .terminal import Ending, LineSplitter

_TAIL_LINES, _TAIL_WIDTH = 20, 500
_NEAR_MISSES = 5
_MOST_HELD_REPORTS = 1000
_BOOSTING_ROUND = re.compile(r"\[(\d++)\](?:\t| ++[^\s:-]++-[^\s:]++:\S)")
_PLAIN_HEADER = re.compile(r"\W*+epoch[ \[]++\d++(?: ?(?:/|of) ?\d++)?\W*+", re.IGNORECASE)
_LISTED_SETTING = re.compile(r"\s++[^\s:=]++ *+[:=] *+\S++\s*+")
_NEW_BEST = re.compile(r"\W*+epoch\b(?!.*stop).*(?:new best|sav(?:ed|ing)|improved)", re.IGNORECASE)


@dataclass
class _Stream:
    """What is known of one stream. The two streams arrive in no fixed order, so each has its own."""

    splitter: LineSplitter = field(default_factory=LineSplitter)
    header: Report = field(default_factory=dict)  # The progress that earlier lines have shown.
    lists_settings: bool = False
    previous_line: str = ""
    keras_epoch: tuple[float, str] | None = None  # The last epoch of `fit`, and its number of steps.


class OutputReader:
    """Finds the reports in a program's standard output and standard error.

    A report is a dict with the metric and the other named numbers of its line. It has `epoch` and
    the progress key, as they were printed, if its line or a header before it shows them.

    Args:
        metric: The name of the metric.
        pattern: A regular expression with a group for the metric. It replaces all other reading.
        progress_key: The name of the number that measures progress, such as `step`.

    Raises:
        ValueError: If the pattern cannot be used.

    Example:
        >>> OutputReader("val_loss").feed(1, "Epoch 3/10\\nloss: 0.5 - val_loss: 0.31\\n")
        [{'epoch': 3.0, 'loss': 0.5, 'val_loss': 0.31}]
    """

    def __init__(self, metric: str, pattern: str | None = None, progress_key: str | None = None) -> None:
        self._metric = metric
        self._pattern = None if pattern is None else _MetricPattern(pattern, metric)
        self._parser = LineParser(metric)
        self._parts = name_parts(metric) or [metric]
        self._progress = {key: _progress_pattern(key) for key in ("epoch", progress_key) if key}
        self._streams = {1: _Stream(), 2: _Stream()}
        self._lightning = LightningBar(metric, self._read_bar)
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._near_misses: deque[str] = deque(maxlen=_NEAR_MISSES)
        self._similar_lines: deque[str] = deque(maxlen=_NEAR_MISSES)
        self._last_report: Report = {}
        self._last_line: tuple[int, Reading] | None = None
        self._split = DataSplit.TRAIN
        self._training_reports: deque[Report] = deque(maxlen=_MOST_HELD_REPORTS)
        self._training_epochs: set[float | None] = set()
        self._announced: deque[Report] = deque(maxlen=_MOST_HELD_REPORTS)
        self._summaries: dict[Role, Report] = {}

    def feed(self, stream: int, text: str) -> list[Report]:
        """Take more text of stream 1 or 2, and return the reports that it completes."""
        state = self._streams[stream]
        reports: list[Report] = []
        for line, ending in state.splitter.feed(text):
            if not self._pattern:
                reports += self._release(self._lightning.draw(line))
            if ending is Ending.RETURN:
                continue
            self._tail.append(line[:_TAIL_WIDTH])
            if self._pattern:
                found = self._pattern.read(line)
            else:
                found = self._release(self._read_line(stream, line, ending))
            if not found and not self._last_report:
                self._note_near_miss(line)
            reports += found
            state.previous_line = line
        return reports

    def finish(self) -> list[Report]:
        """End both streams, and return the reports that had to wait for the end."""
        reports = self.feed(1, "\n") + self.feed(2, "\n")
        reports += self._release([*self._training_reports, *self._lightning.flush()])
        if "epoch" in self._last_report or not self._last_report:
            reports += self._release(list(self._announced))
        final, last = self._summaries.get(Role.FINAL), self._last_report
        if not last and (summary := final or self._summaries.get(Role.MENTION)):
            reports += self._release([summary])
        elif final and not self._progress.keys() & last.keys() and final[self._metric] != last[self._metric]:
            reports += self._release([final])
        self._training_reports.clear()
        self._announced.clear()
        self._summaries.clear()
        return reports

    def tail(self) -> list[str]:
        """Return the last 20 lines of both streams, without the redraws of progress bars."""
        return list(self._tail)

    def explain_no_report(self) -> str:
        """Return the error for a trial that has ended without a report, with the nearest lines."""
        if self._pattern:
            message = f"The command never printed a line in which metric_pattern finds {self._metric}."
            advice = "Change `metric_pattern`, or name a JSON or CSV file of results with `metric_file`."
        else:
            message = f"The command never printed {self._metric} as a result, such as {self._metric}=0.31."
            advice = (
                "Set `metric` to a name that is printed and is not ambiguous, describe the line with "
                "`metric_pattern`, or name a JSON or CSV file of results with `metric_file`."
            )
        near = list(self._near_misses or self._similar_lines)
        quoted = near or self.tail()[-_NEAR_MISSES:]
        names = dict.fromkeys(name for line in [*near, *self._tail] for name in self._parser.names(line))
        lines = [printable(message)]
        if not quoted:
            lines.append("It printed nothing.")
        else:
            lines.append("These lines came closest:" if near else "Its last lines were:")
            lines += [f"  {one_line(line, 200)}" for line in quoted]
        if names:
            lines.append(f"It printed numbers named {one_line(', '.join(names), 300)}.")
        return "\n".join([*lines, advice])

    def _read_line(self, stream: int, line: str, ending: Ending) -> list[Report]:
        state = self._streams[stream]
        if self._lightning.take_rich_line(line):
            return []
        if keras := match_keras(line):
            line = keras.text
        elif ending is Ending.LAST_REDRAW:
            return []
        line = strip_tqdm(line)
        is_setting = state.lists_settings and bool(_LISTED_SETTING.fullmatch(line))
        if not line.startswith((" ", "\t")):
            state.lists_settings = line.rstrip().endswith((":", "(", "{")) and is_settings_heading(line)
        lowered = line.lower()
        reading = self._parser.read(line) if all(part in lowered for part in self._parts) else None
        if not reading:
            if not is_setting:
                self._read_header(state, line)
            return []
        report = self._read_progress(line) | reading.numbers
        if is_setting or reading.role is not Role.RESULT or (keras and _is_evaluation(state, keras.steps)):
            self._keep_summary(reading, report, line)
            return []
        state.header = {key: value for key, value in state.header.items() if key not in report}
        report = state.header | report
        if self._lightning.epoch is not None:
            report.setdefault("epoch", self._lightning.epoch)
        if keras and "epoch" in report:
            state.keras_epoch = report["epoch"], keras.steps
        return self._accept(stream, reading, report)

    def _accept(self, stream: int, reading: Reading, report: Report) -> list[Report]:
        """Return the reports to give for a result, which may be of other data or repeat the last one."""
        if reading.split < self._split:
            return []
        self._split = reading.split
        if self._repeats_last_line(stream, reading, report):
            assert self._last_line
            is_finer = _precision(reading.text) < _precision(self._last_line[1].text)
            # Without a progress of its own, a second report would count as another epoch.
            if not (is_finer and self._progress.keys() & self._last_report.keys()):
                return []
            return [self._last_report | report]
        self._lightning.replace()
        self._last_line = stream, reading
        if reading.split is DataSplit.TRAIN and len(self._training_epochs) < 3:
            # A validation line with the same name may yet follow, and then these do not count.
            self._training_reports.append(report)
            self._training_epochs.add(report.get("epoch"))
            if len(self._training_epochs) < 3:
                return []
            reports = list(self._training_reports)
        else:
            epoch = report.get("epoch", -math.inf)
            reports = [*(earlier for earlier in self._announced if earlier["epoch"] < epoch), report]
        self._training_reports.clear()
        self._announced.clear()
        return reports

    def _repeats_last_line(self, stream: int, reading: Reading, report: Report) -> bool:
        """Return whether another print statement has just given this very result."""
        if not self._last_line or not self._last_report:
            return False
        last_stream, last = self._last_line
        if (stream, reading.form) == (last_stream, last.form) and reading.has_remark <= last.has_remark:
            return False
        if any(report[key] != self._last_report.get(key) for key in self._progress if key in report):
            return False
        rounding = max(_precision(reading.text), _precision(last.text)) / 2
        return abs(report[self._metric] - last.numbers[self._metric]) <= rounding

    def _keep_summary(self, reading: Reading, report: Report, line: str) -> None:
        if reading.role is Role.SETTING:
            return
        self._summaries[Role.FINAL if reading.role is Role.FINAL else Role.MENTION] = report
        # Some scripts print "Epoch 4: new best ..." in place of the epoch's usual line.
        last = self._announced[-1] if self._announced else self._last_report
        if report.get("epoch", -math.inf) > last.get("epoch", -math.inf) and _NEW_BEST.match(line[:300]):
            self._announced.append(report)

    def _release(self, reports: list[Report]) -> list[Report]:
        if reports:
            self._last_report = dict(reports[-1])
        return reports

    def _read_bar(self, text: str) -> Report:
        reading = self._parser.read(text)
        return dict(reading.numbers) if reading else {}

    def _read_progress(self, line: str) -> Report:
        progress = {"epoch": float(found[1])} if (found := _BOOSTING_ROUND.match(line)) else {}
        for key, pattern in self._progress.items():
            if found := pattern.search(line):
                progress[key] = to_float(found[1])
        return progress

    def _read_header(self, state: _Stream, line: str) -> None:
        """Remember the progress of a line without the metric, for the reports that follow it."""
        progress = self._read_progress(line)
        if progress.items() <= state.header.items():
            return
        if _PLAIN_HEADER.fullmatch(line):
            state.header |= progress
            return
        # A line that follows its report, such as "epoch 1 took 3 s", would label the next one.
        if has_remark(line) or (self._last_report and not progress.keys() & self._last_report.keys()):
            return
        # A first "epoch: 50" is more likely a setting than the epoch that starts.
        is_counting = "epoch" in state.header or "epoch" in self._last_report
        if is_counting or progress.get("epoch", 0) <= 1 or re.search(r"\d/\d", line):
            state.header |= progress

    def _note_near_miss(self, line: str) -> None:
        lowered = line.lower()
        if self._metric.lower() in lowered:
            start = max(0, lowered.index(self._metric.lower()) - 120)
            self._near_misses.append(line[start : start + _TAIL_WIDTH])
        elif any(part[:4] in lowered for part in self._parts) and re.search(r"\d", line):
            self._similar_lines.append(line[:_TAIL_WIDTH])


class _MetricPattern:
    """A user's regular expression, with one group for the metric and named groups for other numbers."""

    def __init__(self, pattern: str, metric: str) -> None:
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"metric_pattern is not a valid regular expression: {error}.") from None
        self._metric = metric
        self._groups = dict(self._pattern.groupindex)
        if metric in self._groups:
            return
        unnamed = set(range(1, self._pattern.groups + 1)).difference(self._groups.values())
        candidates = unnamed or {
            index for name, index in self._groups.items() if name not in ("epoch", "step")
        }
        if len(candidates) != 1:
            raise ValueError(
                r"metric_pattern needs exactly one group for the metric, as in 'score is (\S+)'. "
                r"Give other groups a name, as in (?P<epoch>\d+), or write them as (?:...)."
            )
        self._groups = {name: index for name, index in self._groups.items() if index not in candidates}
        self._groups[metric] = candidates.pop()

    def read(self, line: str) -> list[Report]:
        if not (found := self._pattern.search(line)):
            return []
        texts = {name: (found[index] or "").strip().rstrip(".,;%") for name, index in self._groups.items()}
        report = {name: to_float(text) for name, text in texts.items() if re.fullmatch(NUMBER, text)}
        return [report] if self._metric in report else []


def _progress_pattern(key: str) -> re.Pattern[str]:
    """Match "Epoch 3:", "epoch=3/10" and "Epoch [3/10]", but not "best epoch 3" or "2 s per epoch: 3"."""
    name = "[ _/-]".join(map(re.escape, name_parts(key)))
    return re.compile(
        rf"(?<![\w./-])(?<!best )(?<!per )(?<!max ){name}['\"]? *+[:=#]? *+[\[('\"]? *+"
        r"((?>\d{1,3}(?:,\d{3})++|\d++(?:\.\d++)?(?:e[-+]?\d++)?))(?![\w%])",
        re.IGNORECASE,
    )


def _is_evaluation(state: _Stream, steps: str) -> bool:
    """Return whether a Keras line comes from `evaluate`, after the line that ended its epoch."""
    if not state.keras_epoch or state.keras_epoch[0] != state.header.get("epoch"):
        return False
    # A callback's message breaks the bar's line, and the same bar is then drawn once more.
    was_interrupted = state.previous_line.startswith("Epoch ") and "stopping" not in state.previous_line
    return not (was_interrupted and steps == state.keras_epoch[1])


def _precision(text: str) -> float:
    """Return the value of the last printed digit, which is 0.01 for "0.31". Whole numbers are exact."""
    exponent = Decimal(text.replace(",", "")).as_tuple().exponent if len(text) < 20 else -300
    return 10.0**exponent if isinstance(exponent, int) and exponent < 0 else 0.0
