"""Cuts a stream of output into lines, and tells them from the redraws of a progress bar."""

import re
from collections.abc import Iterator
from enum import Enum, auto

_LONGEST_LINE = 2**16
_LINE_BREAK = re.compile(r"(\n|[\r\b]+)")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*+[ -/]*+[@-~]")


class Ending(Enum):
    """How a piece of output ended."""

    RETURN = auto()  # The cursor went back, so later text may replace this one.
    LAST_REDRAW = auto()  # A newline followed, but the text has the words of the one that it replaced.
    NEWLINE = auto()


class LineSplitter:
    """Splits one stream at newlines and carriage returns, without colours and in bounded memory."""

    def __init__(self) -> None:
        self._drawing = ""
        self._drawn: list[str] = []  # The last two texts since the last newline.

    def feed(self, text: str) -> Iterator[tuple[str, Ending]]:
        """Yield the pieces that this text completes. One that ends in CR LF comes once for each."""
        for piece in _LINE_BREAK.split(text):
            if piece == "\n":
                self._end_drawing()
                drawn, self._drawn = self._drawn, []
                if drawn:
                    is_redraw = len(drawn) == 2 and _words(drawn[0]) == _words(drawn[1])
                    yield drawn[-1], Ending.LAST_REDRAW if is_redraw else Ending.NEWLINE
            elif piece.startswith(("\r", "\b")):
                if self._end_drawing():
                    yield self._drawn[-1], Ending.RETURN
            else:
                self._drawing += piece[: _LONGEST_LINE + 1 - len(self._drawing)]

    def _end_drawing(self) -> bool:
        text, self._drawing = self._drawing, ""
        if len(text) > _LONGEST_LINE:
            # The cut may have gone through a number.
            text = text.rstrip("0123456789.,+-eE")
        if not (text := _TERMINAL_CODE.sub("", text)).strip():
            return False
        self._drawn = [*self._drawn[-1:], text]
        return True


def _words(text: str) -> list[str]:
    # Units after numbers are left out, since they change as a bar goes: 900ms, 1s, 1e-05.
    return re.findall(r"(?<![\w.])[^\W\d]\w*", text)
