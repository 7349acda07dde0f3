"""Ends a runner and all that it started, however the worker above it ends."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress

import psutil

# Every descendant inherits this variable, even one that starts a session and loses its parent.
MARK = "SCHUSS_RUNNER"


def end_family(mark: str, runner_pid: int) -> None:
    members = []
    with suppress(psutil.Error):
        if psutil.Process(runner_pid).environ().get(MARK) == mark:  # and not a new owner of the number
            members = psutil.Process(runner_pid).children(recursive=True)
    end_marked(mark, members)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(runner_pid, signal.SIGKILL)


def end_marked(mark: str, others: Iterable[psutil.Process] = ()) -> None:
    for member in [*others, *(process for process in psutil.process_iter() if _is_marked(process, mark))]:
        with suppress(psutil.Error):
            if member.pid != os.getpid():
                member.kill()


def memory_of(pid: int, exact: bool) -> int:
    """Bytes in use by a process and its children. Unless exact, pages that they share count for each."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for member in [root, *root.children(recursive=True)]:
            usage = member.memory_full_info() if exact else member.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def _is_marked(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(MARK) == mark
    except (psutil.Error, OSError):
        return False


def post_guard(lifeline: int, others: list[int]) -> None:
    """Leaves a process that waits for the worker's end of a pipe to close.

    A thread would not do: code that hangs may hold the interpreter's lock.
    """
    runner_pid = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(lifeline)
        return
    try:
        if not os.fork():  # twice, so that the trial does not count it among its children
            for descriptor in others:
                os.close(descriptor)
            os.read(lifeline, 1)
            end_family(os.environ[MARK], runner_pid)
    finally:
        os._exit(0)
