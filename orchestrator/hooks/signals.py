"""Notes the signals that a trial's own handlers take, so that a graceful exit is not mistaken for its end.

Python writes the number of each signal to a descriptor before it calls the handler, whoever installed that.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

_FILE = "signals"  # beside the supervisor's socket


def record(address: str) -> None:
    """Note this process's signals for the supervisor that listens at `address`."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
    with suppress(OSError, ValueError):  # only the main thread can ask, and only it can have handlers
        signal.set_wakeup_fd(os.open(_path(address), flags, 0o600), warn_on_full_buffer=False)
        # A pool of processes ends its children with SIGTERM.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def take(address: str) -> set[int]:
    """Return the signals that have been noted since the last call."""
    with suppress(FileNotFoundError), _path(address).open("r+b") as file:
        numbers = set(file.read())
        file.truncate(0)
        return numbers
    return set()


def _path(address: str) -> Path:
    return Path(address).with_name(_FILE)
