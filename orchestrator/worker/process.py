"""The worker's handle on a runner."""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from schuss.orchestrator.model.messages import Outcome, Task
from schuss.orchestrator.worker.family import MARK, end_family, memory_of

# What a scheduler or a machine that shuts down sends.
_PREEMPTIONS = (signal.SIGTERM, signal.SIGHUP)


class RunnerProcess:
    def __init__(self, task: Task, folder: Path, environment: Mapping[str, str]) -> None:
        self._mark = uuid.uuid4().hex
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        descriptors = theirs.fileno(), lifeline
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "schuss.orchestrator.worker.runner", *map(str, descriptors)],
            cwd=folder,
            env={**environment, MARK: self._mark},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)
        self.send(task)

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `receive` tells of its death
            self._channel.send(message)

    def receive(self, timeout: float) -> Any:
        """The next message, None if there is none in time, or the outcome that its death amounts to."""
        with suppress(EOFError, OSError):
            if self._channel.poll(timeout):
                return self._channel.recv()
            if self.is_alive():  # its children may hold the channel open after it has died
                return None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        return _cause_of_death(self._process.returncode)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def memory(self, exact: bool = False) -> int:
        return memory_of(self._process.pid, exact)

    def log_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)

    def end(self) -> None:
        if self._channel.closed:
            return
        end_family(self._mark, self._process.pid)
        self._process.wait()
        self._channel.close()
        os.close(self._lifeline)


def _cause_of_death(status: int | None) -> Outcome:
    if status is None or status >= 0:
        return Outcome("failed", error=f"the trial's process exited with status {status}")
    if -status in _PREEMPTIONS:
        return Outcome(
            "failed", "lost", f"the trial's process was pre-empted by {signal.Signals(-status).name}"
        )
    if -status == signal.SIGKILL:
        # If the whole study is being killed, we die too in this time, and the trial is not blamed.
        time.sleep(1)
        return Outcome("failed", error="the trial's process was killed by SIGKILL, most likely out of memory")
    names = {member.value: member.name for member in signal.Signals}
    return Outcome(
        "failed", error=f"the trial's process crashed with {names.get(-status, f'signal {-status}')}"
    )
