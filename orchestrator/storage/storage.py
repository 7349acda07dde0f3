"""Locates a study in its storage folder, locks it, and records its events."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from schuss.cluster.project_id import ProjectId
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.storage.files import Files, LocalFiles
from schuss.orchestrator.storage.journal import (
    FORMAT,
    JournalReader,
    JournalWriter,
    Record,
    Writer,
    disk_error,
)

if TYPE_CHECKING:  # a cluster's helper job imports this module, and has only the packages that come with Ray
    from schuss.orchestrator.model.history import History
    from schuss.orchestrator.model.trial import Trial

PERSISTENT_ROOT = Path("~/.schuss")
_OWNERS = "owners"


class NoSuchStudy(InputError):
    """Raised when no study is stored under the given name."""


def resolve_folder(location: str, study_folder: Path) -> Path:
    """Return the folder that a study's `storage` names."""
    root = (study_folder / Path(location).expanduser()).resolve()
    # Ray evicts a job's folder, and makes a new one whenever the code changes.
    return PERSISTENT_ROOT.expanduser() if "working_dir_files" in root.parts else root


class Recorder:
    """Writes each event to the journal, and then applies it to `history`."""

    def __init__(self, storage: "Storage") -> None:
        from schuss.orchestrator.model.history import History

        self.storage, reader = storage, storage.reader()
        self.history = History()
        for record in reader.read():
            self.history.apply(record)
        self._writer = storage.open_journal(reader.offset)
        if not self.history.id:
            self.record("study", format=FORMAT, id=uuid.uuid4().hex)

    def record(self, event: str, **fields: Any) -> "Trial | None":
        """Record an event at the present time, and return the trial that it changed, if any."""
        record = {"event": event, "time": round(time.time(), 3), **fields}
        self._writer.append([record])
        return self.history.apply(record)

    def close(self) -> None:
        """Flush and close the journal."""
        self._writer.close()


class Storage:
    """Keeps one study in a folder on disk.

    Args:
        root: The storage folder. It may hold several studies, and the embedded MLflow store.
        name: The study's name.
    """

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self.folder = root / "studies" / name
        self.journal = self.folder / "journal.jsonl"
        self.address = str(self.folder)
        self.files: Files = LocalFiles(self.folder)
        self.project: ProjectId | None = None
        self._lock_path = root / "locks" / name

    def owners(self) -> list[str]:
        """Return the ids of the project that owns this study. If there are none, any project may use it."""
        try:
            return self.files.names(_OWNERS)
        except OSError as error:
            raise InputError(f"{self.address} cannot be reached: {error.strerror or error}") from None

    def claim(self) -> None:
        """Record the project that opened the study as its owner. The caller must hold the lock."""
        if self.project is None or str(self.project) in (owners := self.owners()):
            return
        if owners and not self.project.matches(owners):
            raise self.in_use_error()
        with NamedTemporaryFile() as empty:
            self.files.upload(Path(empty.name), f"{_OWNERS}/{self.project}")
        if earlier := [f"{_OWNERS}/{owner}" for owner in owners if owner.startswith(self.project.origin)]:
            self.files.delete(earlier)

    def exists(self) -> bool:
        """Return whether the study has a journal."""
        return self.journal.exists()

    def require(self) -> None:
        """Raise NoSuchStudy if the study has no journal."""
        if not self.exists():
            raise NoSuchStudy(f"{self.name} has not run yet: there is no journal in {self.address}")

    def reader(self) -> JournalReader:
        """Return a reader that starts at the journal's first record."""
        return JournalReader(self.journal)

    def records(self) -> Iterator[Record]:
        """Return an iterator over the journal's records."""
        return self.reader().read()

    def open_journal(self, intact_bytes: int) -> Writer:
        """Return a writer that appends after the first `intact_bytes` of the journal."""
        return JournalWriter(self.journal, intact_bytes)

    def in_use_error(self) -> InputError:
        """Return the error which says that another process runs the study."""
        return InputError(f"the study in {self.address} is being run by another process")

    def read(self, keep_reports: bool = False) -> "History":
        """Return the study's history. With `keep_reports`, each trial keeps its `reports` records."""
        from schuss.orchestrator.model.history import History

        history = History(keep_reports)
        for record in self.records():
            history.apply(record)
        return history

    def is_in_use(self) -> bool:
        """Return whether a process holds the study's lock."""
        try:
            with FileLock(self._lock_path, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # someone else's study, which we may only read
            return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the study's lock, or raise InputError if another process has it.

        The operating system releases the lock when a process dies, so a lock is never stale.
        """
        lock = FileLock(self._lock_path, timeout=2)  # long enough for a reader's probe
        try:
            if not self.root.exists():
                self.root.mkdir(parents=True, exist_ok=True)
                (self.root / ".gitignore").write_text("*\n")
            lock.acquire()
        except Timeout:
            raise self.in_use_error() from None
        except OSError as error:
            raise disk_error(error, self.root) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def recording(self) -> Iterator[Recorder]:
        """Yield a recorder for the study, which is created if it is new. The caller must hold the lock."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            recorder = Recorder(self)
        except OSError as error:
            raise disk_error(error, self.folder) from None
        try:
            yield recorder
        finally:
            recorder.close()

    def set_aside(self) -> str:
        """Rename the stored study, and return its new name. The caller must hold the lock."""
        name = self._backup_name()
        self.folder.rename(self.folder.with_name(name))
        return name

    def _backup_name(self) -> str:
        return f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
