"""Reading a program's output: telling lines from a progress bar's redraws, and finding reports in them."""

import json
import re
from collections.abc import Iterator

_LONGEST_LINE = 2**16
_LINE_BREAK = re.compile(r"(\n|[\r\b]+)")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# How a tqdm bar ends: [00:03<00:07, 9.5it/s, val_loss=0.4]. A logger may write straight after it.
_TQDM_END = re.compile(r"\[(?:\d+:)?\d\d:\d\d(?:<[\d:?]+)?, +[\d.?]+ ?\w*/\w+(?:,[^\]]*)?\]")
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"


class LineReader:
    """Cuts one stream into the lines that stay on a terminal, in bounded memory."""

    def __init__(self) -> None:
        self._drawing = ""
        self._drawn: list[str] = []  # the last two texts that a carriage return went back over

    def feed(self, text: str) -> Iterator[str]:
        for piece in _LINE_BREAK.split(text):
            if piece == "\n":
                yield from self.finish()
            elif piece.startswith(("\r", "\b")):
                self._return_carriage()
            else:
                self._drawing += piece[: _LONGEST_LINE + 1 - len(self._drawing)]

    def finish(self) -> Iterator[str]:
        """End the line. A bar's last redraw ends in a newline too, but has the words of the one before."""
        self._return_carriage()
        drawn, self._drawn = self._drawn, []
        if drawn and (len(drawn) == 1 or _words(drawn[0]) != _words(drawn[1])):
            line = _TQDM_END.split(drawn[-1])[-1]
            if line.strip():
                yield line

    def _return_carriage(self) -> None:
        text, self._drawing = self._drawing, ""
        if len(text) > _LONGEST_LINE:
            # The cut may have gone through a number.
            text = re.sub(r"[\w.+-]{1,64}\Z", "", text)
        if (text := _TERMINAL_CODE.sub("", text)).strip():
            self._drawn = [*self._drawn[-1:], text]


def _words(text: str) -> list[str]:
    # Without the units that follow numbers, which change as a bar goes: 900ms, 1s, 1e-05.
    return re.findall(r"(?<![\w.])[^\W\d]\w*", text)


def read_numbers(line: str, metric: str) -> dict[str, float]:
    """The named numbers of a line: the members of a JSON object, and pairs such as `val_loss=0.31`."""
    members: dict[str, object] = {}
    if (start := line.find("{")) >= 0:
        try:
            members, end = json.JSONDecoder(parse_int=float).raw_decode(line, start)
            line = f"{line[:start]} {line[end:]}"
        except (RecursionError, ValueError):
            pass
    pair = rf"(?<![\w./@-])({re.escape(metric)}|[^\W\d][\w./@-]*) ?= *({_NUMBER})(?!\w|\.\d)"
    numbers = {name: float(text) for name, text in re.findall(pair, line)}
    return numbers | {name: value for name, value in members.items() if isinstance(value, float)}


class OutputReader:
    """Finds the reports in what a program prints."""

    def __init__(self, metric: str, pattern: str | None = None, progress_key: str | None = None) -> None:
        self._metric = metric
        self._streams = {1: LineReader(), 2: LineReader()}

    def feed(self, stream: int, text: str) -> list[dict[str, float]]:
        found = (read_numbers(line, self._metric) for line in self._streams[stream].feed(text))
        return [numbers for numbers in found if self._metric in numbers]

    def finish(self) -> list[dict[str, float]]:
        return self.feed(1, "\n") + self.feed(2, "\n")

    def tail(self) -> list[str]:
        return []

    def explain_no_report(self) -> str:
        return f"The command never printed {self._metric}."
