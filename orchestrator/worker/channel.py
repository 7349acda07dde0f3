"""The supervisor's ends of the connections to a trial: its requests, its output and its log."""

import codecs
import os
import re
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from schuss.orchestrator.command import MetricFileReader, OutputReader
from schuss.orchestrator.model.messages import Task

_PIPE_BYTES = 2**16
_READS_AT_ONCE = 64  # more than a pipe holds, and yet no program can keep the supervisor reading for ever
HEAD_BYTES, TAIL_BYTES = 10**6, 4 * 10**6
_GAP = re.compile(rb"\n\[Schuss left out (\d+) bytes of output here\.\]\n")
_GAP_ROOM = 100


class RequestSocket:
    """The socket that the processes of one worker's trials connect to. Its folder must be private."""

    def __init__(self, path: Path) -> None:
        self.address = str(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._connections: dict[int, Connection] = {}

    def wait(self, seconds: float, others: Iterable[int]) -> list[int]:
        """Wait for a request or for one of the other descriptors, and return those that can be read."""
        poll = select.poll()
        for descriptor in (self._listener.fileno(), *self._connections, *others):
            poll.register(descriptor, select.POLLIN)
        return [descriptor for descriptor, _ in poll.poll(seconds * 1000)]

    def requests(self, ready: list[int]) -> Iterator[tuple[Any, Connection]]:
        """Yield each request that has come, with the connection for its reply."""
        for descriptor in [each for each in ready if each in self._connections]:
            try:
                request = self._connections[descriptor].recv()
            except (EOFError, OSError):
                self._connections.pop(descriptor).close()
            else:
                yield request, self._connections[descriptor]
        if self._listener.fileno() in ready:
            self._accept()

    def disconnect(self) -> None:
        """Drop all connections, so that nothing that a dead trial sent can reach the next one."""
        self._accept()
        while self._connections:
            self._connections.popitem()[1].close()

    def close(self) -> None:
        """Close the socket and its connections."""
        self.disconnect()
        self._listener.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            while True:
                accepted = self._listener.accept()[0]
                accepted.setblocking(True)
                connection = Connection(accepted.detach())
                self._connections[connection.fileno()] = connection


class CommandOutput:
    """Copies a command's output to its log, and finds its reports there or in its `metric_file`."""

    def __init__(self, task: Task, pipes: Path, log: Path, working_folder: Path) -> None:
        self._reader = OutputReader(task.metric, task.metric_pattern, task.progress_key)
        self._file = None
        if task.metric_file:
            self._file = MetricFileReader(working_folder / task.metric_file, task.metric)
        self._log = log.open("ab", buffering=0)
        # Two pipes, so that a progress bar on one stream cannot run into a report on the other.
        self.paths = str(pipes / "stdout"), str(pipes / "stderr")
        self.descriptors = []
        for path in self.paths:
            Path(path).unlink(missing_ok=True)
            os.mkfifo(path)
            self.descriptors.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self.paths]

    def read(self, is_final: bool = False) -> list[dict[str, float]]:
        """Return the reports that have come since the last call."""
        reports = []
        for stream, (descriptor, decoder) in enumerate(zip(self.descriptors, self._decoders, strict=True), 1):
            with suppress(BlockingIOError):
                for _ in range(_READS_AT_ONCE):
                    self._log.write(chunk := os.read(descriptor, _PIPE_BYTES))
                    reports += self._reader.feed(stream, decoder.decode(chunk))
        if self._file:
            return self._file.poll(is_final)
        return reports + self._reader.finish() if is_final else reports

    def tail(self) -> list[str]:
        """Return the last lines of output."""
        return self._reader.tail()

    def explain_no_report(self) -> str:
        """Return the error of a command that gave no report."""
        return (self._file or self._reader).explain_no_report()

    def close(self) -> None:
        """Close the pipes and the log."""
        self._log.close()
        for descriptor in self.descriptors:
            os.close(descriptor)


def trim_log(log: Path, slack: int = 0) -> None:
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
