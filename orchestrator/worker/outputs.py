"""Keeps the files that a trial writes into its working folder."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from schuss.orchestrator.storage.files import LARGE_OUTPUTS, OUTPUTS, LocalFiles, files_under
from schuss.orchestrator.worker.folder import Stamp, TrialFolder
from schuss.orchestrator.worker.saves import is_log
from schuss.orchestrator.worker.working_folder import WorkingFolder

_LARGEST_SMALL_FILE = 10**6
_MOST_SMALL_BYTES, _MOST_SMALL_FILES = 20 * 10**6, 200  # of one trial; the rest count as large
_DIGESTED_FILES, _LEAST_DIGESTED_BYTES, _DIGESTED_BYTES = 10, 10**5, 2**16


class OutputKeeper:
    """Copies one attempt's outputs into the trial's folder, the small ones apart from the large ones."""

    def __init__(self, working: WorkingFolder, folder: TrialFolder) -> None:
        self._working, self._folder = working, folder
        self._kept: dict[str, Stamp | None] = {}  # by the path within the trial's folder

    def restore(self) -> None:
        """Give a resumed trial the files that its earlier attempts wrote."""
        for part in (OUTPUTS, LARGE_OUTPUTS):
            for name in files_under(self._folder.path / part):
                self._working.restore(name, self._folder.path / part / name)
                self._kept[f"{part}/{name}"] = None

    def copy(self, open_files: Callable[[], set[str]]) -> bool:
        """Copy the outputs of a running trial that are not being written, and return whether any had changed."""
        files, has_changed = self._sort(), False
        changed = {key: file for key, file in files.items() if self._kept.get(key) != file[1]}
        busy = open_files() if changed else set()
        for key, (path, stamp) in changed.items():
            if is_log(key) or str(path) not in busy:
                with suppress(FileNotFoundError):
                    LocalFiles(self._folder.path).upload(path, key)
                    self._kept[key], has_changed = stamp, has_changed or not is_log(key)
        self._drop_all_but(files)
        return has_changed

    def move(self) -> tuple[dict[str, int], dict[str, str]]:
        """Move the outputs of a trial that has ended.

        Returns:
            How many files each folder of outputs holds, and digests of the largest files.
        """
        files = self._sort()
        largest = [key for key, (_, stamp) in files.items() if stamp.size >= _LEAST_DIGESTED_BYTES]
        digests = {key.partition("/")[2]: _digest(files[key][0]) for key in largest[-_DIGESTED_FILES:]}
        self._drop_all_but(files)
        for key, (path, stamp) in files.items():
            if self._kept.get(key) != stamp:
                (self._folder.path / key).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, self._folder.path / key)
        return dict(Counter(key.partition("/")[0] for key in files)), digests

    def _sort(self) -> dict[str, tuple[Path, Stamp]]:
        """Return the outputs by where they are kept, the smallest first."""
        found = []
        for name, path in self._working.outputs().items():
            with suppress(FileNotFoundError):
                found.append((Stamp.of(path.stat()), name, path))
        files, total = {}, 0
        for index, (stamp, name, path) in enumerate(sorted(found, key=lambda each: (each[0].size, each[1]))):
            total += stamp.size
            is_small = (
                stamp.size <= _LARGEST_SMALL_FILE and total <= _MOST_SMALL_BYTES and index < _MOST_SMALL_FILES
            )
            files[f"{OUTPUTS if is_small else LARGE_OUTPUTS}/{name}"] = path, stamp
        return files

    def _drop_all_but(self, files: dict[str, tuple[Path, Stamp]]) -> None:
        for key in self._kept.keys() - files.keys():
            (self._folder.path / key).unlink(missing_ok=True)
            del self._kept[key]


def _digest(path: Path) -> str:
    """Digest a file's size and its middle. Two models of one shape differ there, and not in their headers."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size // 2 - _DIGESTED_BYTES // 2)
        return hashlib.sha256(b"%d " % size + file.read(_DIGESTED_BYTES)).hexdigest()[:16]
