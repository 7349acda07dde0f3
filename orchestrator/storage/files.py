"""Files by key, wherever they lie: the part of a study's storage that workers and the tracker use."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

ARTIFACTS = "artifacts"
CHECKPOINTS = "checkpoints"
LOG = "output.log"
SPOOL, SPOOL_STORE = "mlflow", "spool.db"  # what a trial logged itself while it could not reach the tracker


def trial_key(number: int) -> str:
    return f"trials/{number}"


def files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class Files(Protocol):
    def names(self, folder: str) -> list[str]:
        """The files under a folder at any depth, by their path from it."""

    def download(self, key: str, target: Path) -> None: ...

    def upload(self, source: Path, key: str) -> None: ...

    def remove(self, folder: str) -> None: ...

    def download_folder(self, folder: str, target: Path) -> None:
        for name in self.names(folder):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self.download(f"{folder}/{name}", target / name)

    @contextmanager
    def on_disk(self, folder: str) -> Iterator[Path]:
        with TemporaryDirectory(prefix="schuss-") as copy:
            self.download_folder(folder, Path(copy))
            yield Path(copy)


class LocalFiles(Files):
    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, folder: str) -> list[str]:
        return files_under(self.root / folder)

    def download(self, key: str, target: Path) -> None:
        shutil.copyfile(self.root / key, target)

    def upload(self, source: Path, key: str) -> None:
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        partial = (self.root / key).with_name(f".{uuid.uuid4().hex}")
        shutil.copyfile(source, partial)
        partial.replace(self.root / key)

    def remove(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextmanager
    def on_disk(self, folder: str) -> Iterator[Path]:
        yield self.root / folder
