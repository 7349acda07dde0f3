"""The folder that a trial runs in, which is a private view of the study's folder, and its outputs."""

import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from schuss.orchestrator.model.masking import Masker
from schuss.orchestrator.storage.files import LARGE_OUTPUTS, OUTPUTS, LocalFiles, files_under
from schuss.orchestrator.worker.folder import Stamp, TrialFolder
from schuss.orchestrator.worker.project import Project
from schuss.orchestrator.worker.saves import is_log

_MOST_NEIGHBOURS = 20_000  # of the entries in each folder above the study's
_UNTOUCHED = 10**18  # the time, in 2001, of a folder in which nothing has been added, renamed or removed
PARENT = "_parent"  # stands for `..` in the name of an output
_LARGEST_SMALL_FILE = 10**6
_MOST_SMALL_BYTES, _MOST_SMALL_FILES = 20 * 10**6, 200  # of one trial; the rest count as large
_DIGESTED_FILES, _LEAST_DIGESTED_BYTES, _DIGESTED_BYTES = 10, 10**5, 2**16
_LOG_SUFFIXES, _SETTINGS_SUFFIXES = (".log", ".out", ".err"), (".yaml", ".yml", ".json", ".toml", ".txt")
_VOCABULARY = re.compile(r"vocab|tokenizer|tokens|merges")  # a weak password may be one of a model's words


class WorkingFolder:
    """Holds the project's paths under `root`, so that `../data` leads where it does from the study's folder.

    One worker's trials use it in turn, and `reset` undoes what the last one did.
    """

    def __init__(self, project: Project, root: Path) -> None:
        self._project = project
        self.root = None if project.is_shared else str(root.resolve())
        self.path = Path(f"{self.root or ''}{project.folder}")
        self._shared = set(project.shared)
        self._copies = {path: _version(project.source_of(path)) for path in project.copies}
        self._entries: dict[str, set[str]] = {}  # the paths that each of the folders holds
        if self.root:
            self._lay_out()

    def reset(self) -> None:
        """Make the folder equal to the project. Only what differs is touched."""
        for path in list(self._changed()):
            _remove(self._inside(path))
        for folder, paths in self._entries.items():
            here = self._inside(folder)
            if _is_untouched(here):
                continue
            here.mkdir(parents=True, exist_ok=True)
            for path in paths - self._entries.keys() - {str(Path(folder, name)) for name in os.listdir(here)}:  # noqa: PTH208
                if path in self._copies:
                    shutil.copy2(self._project.source_of(path), self._inside(path))
                else:
                    self._inside(path).symlink_to(path)
        for folder in self._entries:
            os.utime(self._inside(folder), ns=(_UNTOUCHED, _UNTOUCHED))

    def outputs(self) -> dict[str, Path]:
        """Return the files that the trial has made or changed, by their paths from the working folder."""
        found = {}
        for path in self._changed():
            top = self._inside(path)
            for file in [top] if top.is_symlink() or not top.is_dir() else _files_under(top):
                if file.is_file() and not file.is_symlink() and not self._may_hold_secrets(file):
                    parts = Path(os.path.relpath(file, self.path)).parts
                    found["/".join(PARENT if part == ".." else part for part in parts)] = file
        return found

    def restore(self, name: str, source: Path) -> None:
        """Put back an output of an earlier attempt."""
        parts = [".." if part == PARENT else part for part in name.split("/")]
        target = os.path.normpath(self.path.joinpath(*parts))
        if self.root and target.startswith(self.root + os.sep):
            self.before_write(target, "replace")
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target)

    def before_write(self, target: str, action: str) -> None:
        """Replace the links on the way to a path, so that the write stays in this folder."""
        if not self.root or not target.startswith(self.root + os.sep):
            return
        path = Path(target.removeprefix(self.root))
        with suppress(OSError):  # the write itself meets the same fault, and tells of it
            for above in reversed(path.parents):
                if str(above) in self._shared:
                    return
                self._open_folder(above)
            if action == "remove tree":
                self._open_folder(path)  # `rmtree` refuses a link
            elif action in ("replace", "modify") and self._is_link(path) and path.is_file():
                self._inside(path).unlink()
                if action == "modify":
                    shutil.copyfile(path, self._inside(path))

    def _lay_out(self) -> None:
        project = self._project
        paths = [*project.folders, *project.copies, *project.links, *project.shared]
        self._entries = {folder: set() for folder in project.folders}
        for above in {str(above) for path in paths for above in Path(path).parents} - self._entries.keys():
            self._entries[above] = set()
            with suppress(OSError), os.scandir(above) as entries:
                self._entries[above] |= {entry.path for entry in islice(entries, _MOST_NEIGHBOURS)}
        for path in {*paths, *self._entries} - {os.sep}:
            self._entries[str(Path(path).parent)].add(path)
        # Each folder comes before those in it. What lies under a shared path is reached through its link.
        self._entries = {
            folder: self._entries[folder]
            for folder in sorted(self._entries)
            if not any(Path(folder).is_relative_to(shared) for shared in self._shared)
        }
        self._copies = {
            path: version for path, version in self._copies.items() if str(Path(path).parent) in self._entries
        }

    def _changed(self) -> Iterator[str]:
        """Yield the topmost paths that are there, and are not as the project has them."""
        replaced: list[str] = []
        for folder, paths in self._entries.items():
            here = self._inside(folder)
            if _is_untouched(here) or any(folder.startswith(path + os.sep) for path in replaced):
                continue
            if here.is_symlink() or here.is_file():
                replaced.append(folder)
                yield folder
                continue
            with suppress(FileNotFoundError), os.scandir(here) as entries:
                for entry in entries:
                    path = os.path.join(folder, entry.name)  # noqa: PTH118
                    if path in self._entries or path in self._copies or entry.name == "__pycache__":
                        continue
                    if path not in paths or not entry.is_symlink() or os.readlink(entry) != path:  # noqa: PTH115
                        yield path
        for path, version in self._copies.items():
            if _version(f"{self.root}{path}") not in (version, None) and not any(
                path.startswith(folder + os.sep) for folder in replaced
            ):
                yield path

    def _inside(self, path: str | Path) -> Path:
        return Path(f"{self.root}{path}")

    def _is_link(self, path: Path) -> bool:
        """Return whether the folder holds one of our links at this path, and not one that is shared."""
        here = self._inside(path)
        return here.is_symlink() and here.readlink() == path and str(path) not in self._shared

    def _open_folder(self, path: Path) -> None:
        """Replace a link to a folder with a folder of links."""
        if self._is_link(path) and path.is_dir():
            names = os.listdir(path)  # noqa: PTH208
            self._inside(path).unlink()
            self._inside(path).mkdir()
            for name in names:
                self._inside(path / name).symlink_to(path / name)

    def _may_hold_secrets(self, file: Path) -> bool:
        return file.name == self._project.study_file or file.name.startswith(".env") or file.suffix == ".env"


def _version(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _is_untouched(folder: Path) -> bool:
    return (_version(folder) or (0, 0))[1] == _UNTOUCHED


def _files_under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (Path(root, name) for name in names)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class OutputKeeper:
    """Copies one attempt's outputs into the trial's folder, the small ones apart from the large ones.

    Secrets are masked in logs and in the study's `config_file`. In other small files of settings they are
    masked once the trial cannot be resumed, since until then it may read them back.
    """

    def __init__(
        self, working: WorkingFolder, folder: TrialFolder, masker: Masker, config_file: str | None = None
    ) -> None:
        self._working, self._folder, self._masker = working, folder, masker
        self._config_file = config_file and os.path.normpath(config_file).replace("..", PARENT)
        self._kept: dict[str, Stamp | None] = {}  # by the path within the trial's folder

    def restore(self) -> None:
        """Give a resumed trial the files that its earlier attempts wrote."""
        for part in (OUTPUTS, LARGE_OUTPUTS):
            for name in files_under(self._folder.path / part):
                if name != self._config_file:  # each attempt gets that anew
                    self._working.restore(name, self._folder.path / part / name)
                self._kept[f"{part}/{name}"] = None

    def copy(self, open_files: Callable[[], set[str]]) -> bool:
        """Copy the outputs that are not being written, and return whether any had changed."""
        files, has_changed = self._sort(), False
        changed = {key: file for key, file in files.items() if self._kept.get(key) != file[1]}
        busy = open_files() if changed else set()
        for key, (path, stamp) in changed.items():
            if is_log(key) or str(path) not in busy:
                with suppress(FileNotFoundError):
                    if not self._keep_masked(path, key, is_last=False):
                        LocalFiles(self._folder.path).upload(path, key)
                    self._kept[key], has_changed = stamp, has_changed or not is_log(key)
        self._drop_all_but(files)
        return has_changed

    def move(self, is_last: bool) -> tuple[dict[str, int], dict[str, str]]:
        """Move the outputs of an attempt that has ended. `is_last` says that no other will go on from it.

        Returns:
            How many files each folder of outputs holds, and digests of the largest files.
        """
        files = self._sort()
        largest = [key for key, (_, stamp) in files.items() if stamp.size >= _LEAST_DIGESTED_BYTES]
        digests = {key.partition("/")[2]: _digest(files[key][0]) for key in largest[-_DIGESTED_FILES:]}
        self._drop_all_but(files)
        for key, (path, stamp) in files.items():
            if not self._keep_masked(path, key, is_last) and self._kept.get(key) != stamp:
                (self._folder.path / key).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, self._folder.path / key)
        return dict(Counter(key.partition("/")[0] for key in files)), digests

    def _keep_masked(self, path: Path, key: str, is_last: bool) -> bool:
        """Keep a masked copy of a file if it needs one, and return whether it did."""
        part, _, name = key.partition("/")
        is_config, is_text_log = name == self._config_file, name.endswith(_LOG_SUFFIXES)
        is_settings = is_last and name.endswith(_SETTINGS_SUFFIXES) and not _VOCABULARY.search(path.name)
        if not (is_config or (part == OUTPUTS and (is_text_log or is_settings))):
            return False
        text = path.read_bytes().decode(errors="surrogateescape")
        masked = self._masker.config_file(text, is_output=not is_config)
        if masked != text:
            (target := self._folder.path / key).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            target.write_bytes(masked.encode(errors="surrogateescape"))
        return masked != text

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
