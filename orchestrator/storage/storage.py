"""Where a study is kept, and the right to write to it."""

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
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.storage.files import Files, LocalFiles
from schuss.orchestrator.storage.journal import (
    FORMAT,
    JournalReader,
    JournalWriter,
    Record,
    Writer,
    disk_failure,
)

if TYPE_CHECKING:  # a cluster's helper job imports this module, and has only the packages that come with Ray
    from schuss.orchestrator.model.history import History

LASTING_ROOT = Path("~/.schuss")
_OWNERS = "owners"


class NoSuchStudy(InputError):
    """Nothing is stored under this name."""


def folder_of(location: str, study_folder: Path) -> Path:
    """Return the folder that a study's `storage` names."""
    root = (study_folder / Path(location).expanduser()).resolve()
    # Ray evicts a job's folder, and makes a new one whenever the code changes.
    return LASTING_ROOT.expanduser() if "working_dir_files" in root.parts else root


class Recorder:
    """Writes each event to the journal, and only then to the history."""

    def __init__(self, storage: "Storage") -> None:
        from schuss.orchestrator.model.history import History

        self.storage, reader = storage, storage.reader()
        self.history = History()
        for record in reader.read():
            self.history.apply(record)
        self._writer = storage.open_journal(reader.offset)
        if not self.history.id:
            self.record("study", format=FORMAT, id=uuid.uuid4().hex)

    def record(self, event: str, **fields: Any) -> Trial | None:
        record = {"event": event, "time": round(time.time(), 3), **fields}
        self._writer.append([record])
        return self.history.apply(record)

    def close(self) -> None:
        self._writer.close()


class Storage:
    """One study in a folder that may hold several, beside the embedded MLflow store."""

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self.folder = root / "studies" / name
        self.journal = self.folder / "journal.jsonl"
        self.address = str(self.folder)
        self.files: Files = LocalFiles(self.folder)
        self.project: ProjectId | None = None
        self._lock_path = root / "locks" / name

    def owners(self) -> list[str]:
        """Return the ids of the project that this study belongs to. A study without any is anyone's."""
        try:
            return self.files.names(_OWNERS)
        except OSError as error:
            raise InputError(f"{self.address} cannot be reached: {error.strerror or error}") from None

    def claim(self) -> None:
        """Note that the study belongs to the project that opened it. Needs the lock."""
        if self.project is None or str(self.project) in (owners := self.owners()):
            return
        if owners and not self.project.matches(owners):
            raise self.taken()
        with NamedTemporaryFile() as empty:
            self.files.upload(Path(empty.name), f"{_OWNERS}/{self.project}")
        if earlier := [f"{_OWNERS}/{owner}" for owner in owners if owner.startswith(self.project.origin)]:
            self.files.delete(earlier)

    def exists(self) -> bool:
        return self.journal.exists()

    def require(self) -> None:
        if not self.exists():
            raise NoSuchStudy(f"{self.name} has not run yet: there is no journal in {self.address}")

    def reader(self) -> JournalReader:
        return JournalReader(self.journal)

    def records(self) -> Iterator[Record]:
        return self.reader().read()

    def open_journal(self, intact_bytes: int) -> Writer:
        return JournalWriter(self.journal, intact_bytes)

    def taken(self) -> InputError:
        return InputError(f"the study in {self.address} is being run by another process")

    def read(self, keep_reports: bool = False) -> "History":
        from schuss.orchestrator.model.history import History

        history = History(keep_reports)
        for record in self.records():
            history.apply(record)
        return history

    def is_in_use(self) -> bool:
        try:
            with FileLock(self._lock_path, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # someone else's study, which we may only read
            return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock of a process that dies, so there is no stale one to clear."""
        lock = FileLock(self._lock_path, timeout=2)  # long enough for a reader's probe
        try:
            if not self.root.exists():
                self.root.mkdir(parents=True, exist_ok=True)
                (self.root / ".gitignore").write_text("*\n")
            lock.acquire()
        except Timeout:
            raise self.taken() from None
        except OSError as error:
            raise disk_failure(error, self.root) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def recording(self) -> Iterator[Recorder]:
        """Needs the lock."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            recorder = Recorder(self)
        except OSError as error:
            raise disk_failure(error, self.folder) from None
        try:
            yield recorder
        finally:
            recorder.close()

    def set_aside(self) -> str:
        """Renames the stored study, whole, and returns its new name. Needs the lock."""
        name = self._name_aside()
        self.folder.rename(self.folder.with_name(name))
        return name

    def _name_aside(self) -> str:
        return f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
