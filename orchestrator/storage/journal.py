"""Reads and writes the journal: the append-only file of JSON records from which a study's state is built."""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pydantic_core import from_json

from schuss.orchestrator.errors import InputError, SchussError

FORMAT = 2
_READABLE_FORMATS = (1, 2)  # format 2 only adds events and fields
_SYNC_SECONDS = 0.05  # between two fsyncs, since waking their thread for every record slows the driver

Record = dict[str, Any]  # not imported from the model, whose packages a cluster's helper job lacks


def encode(record: Record) -> bytes:
    """Return a record as one line of JSON."""
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Any:
    """Parse one line of the journal. Raises ValueError if it is not JSON."""
    try:
        return from_json(line)  # four times as fast as json.loads
    except ValueError:  # it rejects lone surrogates, which occur in file names that are not UTF-8
        return json.loads(line)


class Writer(Protocol):
    """Appends records to a journal, on disk or in a bucket."""

    def append(self, records: Iterable[Record]) -> None:
        """Append records. Raises SchussError if the storage cannot be written."""

    def close(self) -> None:
        """Flush the records, and release the journal."""


class JournalReader:
    """Reads a journal incrementally, also while another process appends to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self._lines = 0

    def read(self) -> Iterator[Record]:
        """Yield the complete records that were added since the last call.

        Raises:
            InputError: If a record before the last one is damaged, or the journal's format is unknown.
        """
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                try:
                    record = decode(line)
                except ValueError:
                    if not file.peek(1):  # a power cut can leave garbage at the end
                        return
                    raise InputError(
                        f"{self.path}:{self._lines + 1}: this record is damaged; repair or remove the line"
                    ) from None
                if not self._lines and record.get("format") not in _READABLE_FORMATS:
                    raise InputError(
                        f"{self.path} has format {record.get('format')}, and this Schuss reads up to format "
                        f"{FORMAT}; upgrade Schuss"
                    )
                self.offset += len(line)
                self._lines += 1
                yield record


class JournalWriter:
    """Appends records to a journal on disk, after dropping whatever follows its `intact_bytes`.

    A record survives a crash of the process at once, and a crash of the machine after the next fsync.
    """

    def __init__(self, path: Path, intact_bytes: int) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._file.truncate(intact_bytes)
        self._size = intact_bytes
        self._failure: OSError | None = None
        self._closing = False
        self._unsynced = threading.Event()
        # A slow disk's fsync would otherwise stall every trial.
        self._syncer = threading.Thread(target=self._fsync_loop, daemon=True)
        self._syncer.start()

    def append(self, records: Iterable[Record]) -> None:
        """Append records. Raises SchussError if the disk is full or fails."""
        data = b"".join(map(encode, records))
        written = 0
        while written < len(data) and not self._failure:
            try:
                written += self._file.write(data[written:])
            except OSError as error:
                self._failure = error
                with suppress(OSError):  # the next writer drops a torn record anyway
                    self._file.truncate(self._size + data.rfind(b"\n", 0, written) + 1)
        if self._failure:
            raise disk_error(self._failure, self._path)
        self._size += written
        self._unsynced.set()

    def close(self) -> None:
        """Flush the records to the disk, and close the file."""
        self._closing = True
        self._unsynced.set()
        self._syncer.join()
        self._file.close()

    def _fsync_loop(self) -> None:
        is_last = False
        while not is_last:
            self._unsynced.wait()
            self._unsynced.clear()
            is_last = self._closing
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                self._failure = error
            time.sleep(0 if self._closing else _SYNC_SECONDS)


def disk_error(error: OSError, path: Path) -> SchussError:
    """Return the error that tells the user that a path cannot be written, and how to resume."""
    return SchussError(
        f"cannot write to {path}: {error.strerror}. Everything recorded so far is intact. "
        "When the disk has room and can be written, run the same command again to resume."
    )
