"""A study in a bucket, which has neither appends nor locks.

The journal is segments that never change, each named for the byte at which it starts. A segment is
written only if its name is free, so of two writers one fails. A local file follows the segments.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.storage.bucket_files import BucketFiles
from schuss.orchestrator.storage.journal import JournalReader, Record, encode
from schuss.orchestrator.storage.storage import LASTING_ROOT, Storage

_SEGMENTS, _LEASE = "journal", "lease"
_SEGMENT_SECONDS = 3.0
_HEARTBEAT_SECONDS = 2.0
_SILENCE_SECONDS = 8.0  # after which the lease's holder counts as dead
_REQUESTS_AT_ONCE = 16


def _segment(offset: int) -> str:
    return f"{_SEGMENTS}/{offset:015}.jsonl"


class BucketStorage(Storage):
    files: BucketFiles

    def __init__(self, location: str, name: str) -> None:
        parts = urlsplit(location)
        if parts.scheme not in ("s3", "gs") or not parts.netloc or ".." in parts.path.split("/"):
            raise InputError("storage must be a folder, s3://bucket/prefix or gs://bucket/prefix")
        if "@" in parts.netloc or parts.query:
            raise InputError("storage: give the credentials and the endpoint as AWS_ or GOOGLE_ variables")
        super().__init__(
            LASTING_ROOT.expanduser() / parts.scheme / parts.netloc / parts.path.strip("/"), name
        )
        self.address = f"{location.rstrip('/')}/studies/{name}"
        self.files = BucketFiles(location.rstrip("/"), f"studies/{name}")

    def exists(self) -> bool:
        with self._reaching(), suppress(FileNotFoundError):
            return bool(self.files.read(_segment(0)))
        return False

    def reader(self) -> JournalReader:
        self._fetch_journal()
        return super().reader()

    def is_in_use(self) -> bool:
        """As far as one look can tell: a holder that was killed has left its lease."""
        return self._lease() is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lease only spares a second writer a late refusal. The segments are what keeps it out."""
        with super().locked():
            seen, deadline = self._lease(), time.monotonic() + _SILENCE_SECONDS
            while seen and time.monotonic() < deadline:
                time.sleep(0.5)
                if (now := self._lease()) and now != seen:
                    raise self.taken()
                seen = now
            with self._reaching():
                self._renew_lease()
            is_over = threading.Event()
            heartbeat = threading.Thread(target=self._keep_lease, args=[is_over], daemon=True)
            heartbeat.start()
            try:
                yield
            finally:
                is_over.set()
                heartbeat.join()
                with suppress(OSError):
                    self.files.delete([_LEASE])

    def set_aside(self) -> str:
        name = self._name_aside()
        with self._reaching(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            keys = sorted(set(self.files.names("")) - {_LEASE}, reverse=True)
            list(pool.map(lambda key: self.files.copy_to(key, f"studies/{name}"), keys))
            self.files.delete([key for key in keys if key != _segment(0)])
            self.files.delete([_segment(0)])  # last, so that no new study can begin among leftovers
        return name

    def open_journal(self, intact_bytes: int) -> "_SegmentWriter":
        return _SegmentWriter(self, intact_bytes)

    def copy_locally(self, offset: int, data: bytes) -> None:
        """Whoever else follows the study on this machine writes the same bytes to the same place."""
        with self.journal.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def _fetch_journal(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.journal.touch()
        with self._reaching(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            offsets = sorted(int(name.partition(".")[0]) for name in self.files.names(_SEGMENTS))
            with self.journal.open("rb") as file:
                if not offsets or not self.files.read(_segment(0)).startswith(file.readline()):
                    os.truncate(self.journal, 0)  # of an earlier study with this name
            size = self.journal.stat().st_size
            end = max((offset for offset in offsets if offset <= size), default=0)
            lacking = [offset for offset in offsets if offset >= end]
            for offset, data in zip(lacking, pool.map(self.files.read, map(_segment, lacking)), strict=True):
                if offset != end:
                    raise InputError(f"{self.address}/{_segment(end)} is missing from the journal")
                self.copy_locally(offset, data)
                end += len(data)

    def _lease(self) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError):
            return self.files.read(_LEASE)
        return None

    def _renew_lease(self) -> None:
        self.files.write(_LEASE, uuid.uuid4().hex.encode())

    def _keep_lease(self, is_over: threading.Event) -> None:
        while not is_over.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                self._renew_lease()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.address} cannot be reached: {error.strerror or error}") from None


class _SegmentWriter:
    """The local file gets only what the bucket has, so that MLflow never runs ahead of the bucket."""

    def __init__(self, storage: BucketStorage, offset: int) -> None:
        self._storage, self._offset = storage, offset
        self._waiting: list[bytes] = []
        self._failure: SchussError | None = None
        self._sending = threading.Lock()
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def append(self, records: Iterable[Record]) -> None:
        for record in records:
            self._waiting.append(encode(record))
            # A lost report is trained again, but a trial that was called finished must stay so.
            if record["event"] in ("study", "run", "end", "stop"):
                self._send()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._is_closed.set()
        self._send()

    def _keep_sending(self) -> None:
        while not self._is_closed.wait(_SEGMENT_SECONDS):
            self._send()

    def _send(self) -> None:
        with self._sending:
            count = len(self._waiting)
            data = b"".join(self._waiting[:count])
            if self._failure or not data:
                return
            try:
                self._create(data)
                self._storage.copy_locally(self._offset, data)
            except FileExistsError:
                self._failure = self._storage.taken()
            except OSError as error:
                self._failure = SchussError(
                    f"cannot write to {self._storage.address}: {error.strerror or error}. "
                    "All that was recorded is intact, and the same command goes on."
                )
            del self._waiting[:count]
            self._offset += len(data)

    def _create(self, data: bytes) -> None:
        try:
            self._storage.files.write(_segment(self._offset), data, only_new=True)
        except FileExistsError:
            if self._storage.files.read(_segment(self._offset)) != data:  # else a retry met our own first try
                raise
