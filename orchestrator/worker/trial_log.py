"""Limits the size of a trial's stored output."""

import os
import re
from contextlib import suppress
from pathlib import Path

HEAD_BYTES, TAIL_BYTES = 10**6, 4 * 10**6
_GAP = re.compile(rb"\n\[Schuss left out (\d+) bytes of output here\.\]\n")
_GAP_ROOM = 100


def trim(log: Path, slack: int = 0) -> None:
    """Cut the middle out of a log that has outgrown its limit by more than `slack` bytes.

    The file keeps its identity, since the trial may have it open for appending.
    """
    with suppress(FileNotFoundError):
        if log.stat().st_size <= HEAD_BYTES + _GAP_ROOM + TAIL_BYTES + slack:
            return
        with log.open("r+b") as file:
            file.seek(HEAD_BYTES)
            earlier = _GAP.match(file.read(_GAP_ROOM))
            left_out = file.seek(-TAIL_BYTES, os.SEEK_END) - HEAD_BYTES
            left_out += int(earlier[1]) - len(earlier[0]) if earlier else 0
            tail, end = file.read(), file.tell()
            file.seek(HEAD_BYTES)
            file.write(b"\n[Schuss left out %d bytes of output here.]\n" % left_out + tail)
            file.write(os.pread(file.fileno(), TAIL_BYTES, end))  # what has been added meanwhile
            file.truncate()
