"""Finds, measures and ends the processes of a trial."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

# Every descendant inherits this variable, even one that starts a session and loses its parent.
MARK = "SCHUSS_RUNNER"
GRACE_SECONDS = 3.0  # between SIGTERM and SIGKILL
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that none escapes `descendants`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    """Return the children of a process, at any depth."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def marked(mark: str) -> list[psutil.Process]:
    """Return the other processes that have this `MARK`, for when their common ancestor is gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
    return found


def send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    """Signal those of the processes that still exist."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def has_children() -> bool:
    """Reap the children that have ended, and return whether any is left. This scans no other process."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants(grace_seconds: float) -> None:
    """Ask all descendants of this process to end, and kill those that are left after the grace period."""
    if not has_children():
        return
    send_signal(descendants(os.getpid()), signal.SIGTERM)
    deadline = time.monotonic() + grace_seconds
    while has_children():
        if time.monotonic() >= deadline:
            send_signal(descendants(os.getpid()), signal.SIGKILL)
        time.sleep(0.01)


def memory_of(processes: Iterable[psutil.Process], exact: bool) -> int:
    """Return the bytes in use. Unless `exact`, pages that the processes share count for each of them."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            usage = process.memory_full_info() if exact else process.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def files_being_written(processes: Iterable[psutil.Process]) -> set[str]:
    """Return the real paths of the files that the processes have open for writing."""
    paths = set()
    for process in processes:
        with suppress(psutil.Error, OSError):
            paths |= {file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths
