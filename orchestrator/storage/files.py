"""Files by key, wherever they lie: the part of a study's storage that workers and the tracker use."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

ARTIFACTS = "artifacts"
CHECKPOINTS = "checkpoints"
OUTPUTS, LARGE_OUTPUTS = "outputs", "large-outputs"  # what a trial wrote into its working folder
LOG = "output.log"
SPOOL, SPOOL_STORE = "mlflow", "spool.db"  # what a trial logged itself while it could not reach the tracker


def trial_key(number: int) -> str:
    return f"trials/{number}"


def files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file that never changes a second name, or a copy where the disk has no hard links."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


class Files(Protocol):
    def names(self, folder: str) -> list[str]:
        """The files under a folder at any depth, by their path from it."""

    def download(self, key: str, target: Path) -> None: ...

    def upload(self, source: Path, key: str) -> None: ...

    def copy(self, key: str, new_key: str) -> None:
        """Copy a file within the storage, without sending it again."""

    def delete(self, keys: list[str]) -> None:
        """Remove files."""

    def remove(self, folder: str) -> None:
        """Remove a folder with all that it holds."""

    def download_folder(self, folder: str, target: Path) -> None:
        for name in self.names(folder):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self.download(f"{folder}/{name}", target / name)

    def download_folders(self, folders: Sequence[str], target: Path) -> list[str]:
        """Copy folders to their own paths under `target`. None is too large here, so the list is empty."""
        for folder in folders:
            self.download_folder(folder, target / folder)
        return []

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

    def copy(self, key: str, new_key: str) -> None:
        (self.root / new_key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / new_key).unlink(missing_ok=True)
        link_or_copy(self.root / key, self.root / new_key)

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)
            with suppress(OSError):  # the first folder that is not empty
                os.removedirs((self.root / key).parent)

    def remove(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextmanager
    def on_disk(self, folder: str) -> Iterator[Path]:
        yield self.root / folder
