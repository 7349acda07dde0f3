"""Stores a study in an S3-compatible or Google bucket, which supports neither appends nor locks.

The journal is a series of immutable segments, each named after its byte offset. A segment is written only if
its name is free, so one of two writers must fail. A local file holds a copy of the segments.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from schuss.orchestrator.environment import variables
from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.storage.files import Files
from schuss.orchestrator.storage.journal import JournalReader, Record, encode
from schuss.orchestrator.storage.storage import PERSISTENT_ROOT, Storage

_RETRIES: Any = {"max_retries": 8, "retry_timeout": timedelta(seconds=60), "backoff": {"base": 2}}

_SEGMENTS, _LEASE = "journal", "lease"
_SEGMENT_SECONDS = 3.0
_HEARTBEAT_SECONDS = 2.0
_LEASE_TIMEOUT_SECONDS = 8.0  # after which the lease's holder counts as dead
_MAX_PARALLEL_REQUESTS = 16


class BucketFiles(Files):
    """Reads and writes the files of one study in a bucket.

    It raises OSError, as a disk would. When pickled, it carries the driver's credentials to the workers.
    """

    def __init__(self, location: str, prefix: str) -> None:
        self._location, self._prefix = location, prefix
        self._credentials = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("AWS_", "GOOGLE_")) and not name.startswith("AWS_CONTAINER_")
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"}

    @cached_property
    def _store(self) -> Any:
        with variables(self._credentials):
            endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
            # The default limit of 30 s a request would cut off a large checkpoint.
            options: Any = {"allow_http": endpoint.startswith("http://"), "timeout": timedelta(hours=1)}
            return from_url(self._location, client_options=options, retry_config=_RETRIES)

    @contextmanager
    def _open_store(self) -> Iterator[Any]:
        """Yield the object store, and convert its errors to OSError."""
        try:
            yield self._store
        except AlreadyExistsError:
            raise FileExistsError from None
        except (BaseError, ValueError) as error:
            raise OSError(0, str(error).partition("\n")[0][:400]) from None

    def names(self, folder: str) -> list[str]:
        """Return the relative paths of all files under a folder."""
        start = f"{self._prefix}/{folder}".rstrip("/") + "/"
        with self._open_store() as store:
            return [found["path"].removeprefix(start) for found in store.list(start).collect()]

    def read(self, key: str) -> bytes:
        """Return the contents of a file."""
        with self._open_store() as store:
            return bytes(store.get(f"{self._prefix}/{key}").bytes())

    def write(self, key: str, data: bytes, only_new: bool = False) -> None:
        """Write a file. With `only_new`, raise FileExistsError if it exists."""
        with self._open_store() as store:
            store.put(f"{self._prefix}/{key}", data, mode="create" if only_new else "overwrite")

    def download(self, key: str, target: Path) -> None:
        """Copy a file from the bucket to a local path."""
        with self._open_store() as store:
            chunks = store.get(f"{self._prefix}/{key}").stream()
            with target.open("wb") as file:
                file.writelines(chunks)

    def upload(self, source: Path, key: str) -> None:
        """Copy a local file to the bucket."""
        with self._open_store() as store, source.open("rb") as file:
            store.put(f"{self._prefix}/{key}", file)

    def copy(self, key: str, new_key: str) -> None:
        """Copy a file within the study, without downloading it."""
        with self._open_store() as store:
            store.copy(f"{self._prefix}/{key}", f"{self._prefix}/{new_key}")

    def copy_to(self, key: str, prefix: str) -> None:
        """Copy a file to the same key under another prefix of the bucket."""
        with self._open_store() as store:
            store.copy(f"{self._prefix}/{key}", f"{prefix}/{key}")

    def delete(self, keys: list[str]) -> None:
        """Delete files."""
        with self._open_store() as store:
            store.delete([f"{self._prefix}/{key}" for key in keys])

    def remove(self, folder: str) -> None:
        """Delete a folder with all its contents."""
        if names := self.names(folder):
            self.delete([f"{folder}/{name}" for name in names])


def _segment(offset: int) -> str:
    return f"{_SEGMENTS}/{offset:015}.jsonl"


class BucketStorage(Storage):
    """Keeps one study in a bucket, with a local copy of its journal under `~/.schuss`."""

    files: BucketFiles

    def __init__(self, location: str, name: str) -> None:
        parts = urlsplit(location)
        if parts.scheme not in ("s3", "gs") or not parts.netloc or ".." in parts.path.split("/"):
            raise InputError("storage must be a folder, s3://bucket/prefix or gs://bucket/prefix")
        if "@" in parts.netloc or parts.query:
            raise InputError(
                "storage must not contain credentials or an endpoint; set them as AWS_ or GOOGLE_ variables"
            )
        super().__init__(
            PERSISTENT_ROOT.expanduser() / parts.scheme / parts.netloc / parts.path.strip("/"), name
        )
        self.address = f"{location.rstrip('/')}/studies/{name}"
        self.files = BucketFiles(location.rstrip("/"), f"studies/{name}")

    def exists(self) -> bool:
        """Return whether the bucket has the journal's first segment."""
        with self._as_input_errors(), suppress(FileNotFoundError):
            return bool(self.files.read(_segment(0)))
        return False

    def reader(self) -> JournalReader:
        """Update the local copy of the journal, and return a reader for it."""
        self._fetch_journal()
        return super().reader()

    def is_in_use(self) -> bool:
        """Return whether the study has a lease. A process that was killed leaves its lease behind."""
        return self._lease() is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the local lock and the bucket's lease.

        The lease only lets a second writer fail early. The conditional writes of segments are what stops it.
        """
        with super().locked():
            seen, deadline = self._lease(), time.monotonic() + _LEASE_TIMEOUT_SECONDS
            while seen and time.monotonic() < deadline:
                time.sleep(0.5)
                if (now := self._lease()) and now != seen:
                    raise self.in_use_error()
                seen = now
            with self._as_input_errors():
                self._renew_lease()
            is_released = threading.Event()
            heartbeat = threading.Thread(target=self._heartbeat_loop, args=[is_released], daemon=True)
            heartbeat.start()
            try:
                yield
            finally:
                is_released.set()
                heartbeat.join()
                with suppress(OSError):
                    self.files.delete([_LEASE])

    def set_aside(self) -> str:
        """Move the study's files to a new name, and return that name. The caller must hold the lock."""
        name = self._backup_name()
        with self._as_input_errors(), ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS) as pool:
            keys = sorted(set(self.files.names("")) - {_LEASE}, reverse=True)
            list(pool.map(lambda key: self.files.copy_to(key, f"studies/{name}"), keys))
            self.files.delete([key for key in keys if key != _segment(0)])
            self.files.delete([_segment(0)])  # last, so that no new study can begin among leftovers
        return name

    def open_journal(self, intact_bytes: int) -> "_SegmentWriter":
        """Return a writer that adds segments after the first `intact_bytes` of the journal."""
        return _SegmentWriter(self, intact_bytes)

    def copy_locally(self, offset: int, data: bytes) -> None:
        """Write a segment into the local copy. Other readers may too, since they write the same bytes."""
        with self.journal.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def _fetch_journal(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.journal.touch()
        with self._as_input_errors(), ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS) as pool:
            offsets = sorted(int(name.partition(".")[0]) for name in self.files.names(_SEGMENTS))
            with self.journal.open("rb") as file:
                if not offsets or not self.files.read(_segment(0)).startswith(file.readline()):
                    os.truncate(self.journal, 0)  # the copy is from an earlier study with this name
            size = self.journal.stat().st_size
            end = max((offset for offset in offsets if offset <= size), default=0)
            missing = [offset for offset in offsets if offset >= end]
            for offset, data in zip(missing, pool.map(self.files.read, map(_segment, missing)), strict=True):
                if offset != end:
                    raise InputError(f"{self.address}/{_segment(end)} is missing from the journal")
                self.copy_locally(offset, data)
                end += len(data)

    def _lease(self) -> bytes | None:
        with self._as_input_errors(), suppress(FileNotFoundError):
            return self.files.read(_LEASE)
        return None

    def _renew_lease(self) -> None:
        self.files.write(_LEASE, uuid.uuid4().hex.encode())

    def _heartbeat_loop(self, is_released: threading.Event) -> None:
        while not is_released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                self._renew_lease()

    @contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.address} cannot be reached: {error.strerror or error}") from None


class _SegmentWriter:
    """Uploads records as segments.

    The local copy gets a segment only after the bucket has it, so MLflow is never ahead of the bucket.
    """

    def __init__(self, storage: BucketStorage, offset: int) -> None:
        self._storage, self._offset = storage, offset
        self._pending: list[bytes] = []
        self._failure: SchussError | None = None
        self._sending = threading.Lock()
        self._is_closed = threading.Event()
        threading.Thread(target=self._send_loop, daemon=True).start()

    def append(self, records: Iterable[Record]) -> None:
        """Queue records for upload, and upload at once those that must not be lost."""
        for record in records:
            self._pending.append(encode(record))
            # A lost report is trained again, but a trial that was called finished must stay so.
            if record["event"] in ("study", "run", "end", "stop"):
                self._send()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Upload the remaining records, and stop the background thread."""
        self._is_closed.set()
        self._send()

    def _send_loop(self) -> None:
        while not self._is_closed.wait(_SEGMENT_SECONDS):
            self._send()

    def _send(self) -> None:
        with self._sending:
            count = len(self._pending)
            data = b"".join(self._pending[:count])
            if self._failure or not data:
                return
            try:
                self._create(data)
                self._storage.copy_locally(self._offset, data)
            except FileExistsError:
                self._failure = self._storage.in_use_error()
            except OSError as error:
                self._failure = SchussError(
                    f"cannot write to {self._storage.address}: {error.strerror or error}. "
                    "Everything recorded so far is intact. Run the same command again to resume."
                )
            del self._pending[:count]
            self._offset += len(data)

    def _create(self, data: bytes) -> None:
        try:
            self._storage.files.write(_segment(self._offset), data, only_new=True)
        except FileExistsError:
            # A retried request may find the segment that its first attempt wrote.
            if self._storage.files.read(_segment(self._offset)) != data:
                raise
