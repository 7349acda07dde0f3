"""Selects the files of a study's folder that may leave this machine."""

import fnmatch
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from schuss.cluster.ignore_rules import IgnoreRules
from schuss.cluster.key_files import holds_key, is_secret_name

GITIGNORED = "ignored by git"
_SECRET, _KEY, _HIDDEN = "may hold secrets", "holds a key", "a dot-file"
_OUTSIDE, _BEHIND_LINK = "a link that leaves the folder", "a link to what is held back"
HELD_BACK = (GITIGNORED, _SECRET, _KEY, _HIDDEN, _OUTSIDE, _BEHIND_LINK)  # unless the user names the file

_MAX_FILE_BYTES = 100 * 10**6
_ALWAYS_SKIPPED = re.compile(r"\.git|\.schuss|__pycache__|\..*_cache|\.ipynb_checkpoints|\.DS_Store")
_INVALID_IN_ZIP = re.compile(r"[\\\ud800-\udfff]")


@dataclass
class FileSelection:
    """The files of a folder that are uploaded, and those that are not. Paths are relative to the folder."""

    files: dict[str, int] = field(default_factory=dict)  # the size of each file
    excluded: dict[str, str] = field(default_factory=dict)  # the reason for each exclusion
    unmatched: list[str] = field(default_factory=list)  # the names to add that name nothing


def select_files(
    folder: Path,
    skip: Collection[Path] = (),
    max_file_bytes: int = _MAX_FILE_BYTES,
    add: Collection[str] = (),
) -> FileSelection:
    """Select the files to upload.

    Dot-files, keys, links that leave the folder and what git ignores are held back, unless they are added.
    Virtual environments and large files are always left out.

    Args:
        folder: The folder to search.
        skip: Resolved paths to leave out without reporting them.
        max_file_bytes: The size above which a file is excluded.
        add: Paths from the folder, which may have wildcards. Of a folder among them, git's rules hold
            nothing back, but the dot-files, keys and links in it must be named themselves.
    """
    return _Selector(skip, max_file_bytes, add).select(folder)


@dataclass(frozen=True)
class _Folder:
    """A folder that is yet to be searched."""

    path: Path
    parts: tuple[str, ...]  # from the study's folder
    root: tuple[str, str]  # the real folder that links may not leave, and the prefix of its files' names
    rules: IgnoreRules | None  # None in a folder that was added
    held_back: str | None = None  # why only the files that were added are taken from it


class _Selector:
    """Walks a folder once. It uses strings and directory entries, as `Path` would take seconds for data."""

    def __init__(self, skip: Collection[Path], max_file_bytes: int, add: Collection[str]) -> None:
        self._skipped, self._max_file_bytes = set(map(str, skip)), max_file_bytes
        self._added = {name: PurePosixPath(name).parts for name in add}
        self._selection = FileSelection(unmatched=list(self._added))
        self._folders: list[_Folder] = []
        self._links: list[tuple[os.DirEntry[str], str, _Folder]] = []

    def select(self, top: Path) -> FileSelection:
        self._folders.append(_Folder(top, (), (str(top.resolve()), ""), IgnoreRules.above(top)))
        while self._folders or self._links:
            if self._folders:
                self._search(self._folders.pop())
            else:  # last, since a link shares the fate of what it leads to
                self._take(*self._links.pop())
        return self._selection

    def _search(self, folder: _Folder) -> None:
        folder = replace(folder, rules=folder.rules and folder.rules.within(folder.path))
        real_folder = str(folder.path.resolve())
        for entry in sorted(os.scandir(folder.path), key=lambda entry: entry.name):
            real = os.path.realpath(entry) if entry.is_symlink() else f"{real_folder}/{entry.name}"
            if _ALWAYS_SKIPPED.fullmatch(entry.name) or real in self._skipped:
                continue
            if entry.is_symlink():
                self._links.append((entry, real, folder))
            else:
                self._take(entry, real, folder)

    def _take(self, entry: os.DirEntry[str], real: str, folder: _Folder) -> None:
        """Select or exclude one entry, whose resolved path is `real`."""
        parts = (*folder.parts, entry.name)
        name, (is_added, leads_to_added) = "/".join(parts), self._match(parts)
        # `entry.is_dir` would raise for a link that leads to itself.
        is_folder = os.path.isdir(real) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
        held_back = None if is_added else folder.held_back or self._hold_back(entry, real, is_folder, folder)
        fault = _fault(entry, real, is_folder, self._max_file_bytes)
        if not (fault or held_back or is_added or is_folder) and holds_key(Path(entry)):
            held_back = _KEY
        if fault or (held_back and not (is_folder and leads_to_added)):
            self._selection.excluded[name] = (fault if is_folder else None) or held_back or fault or ""
        elif is_folder:
            root = (real, f"{name}/") if is_added else folder.root
            self._folders.append(
                _Folder(Path(entry), parts, root, None if is_added else folder.rules, held_back)
            )
        else:
            self._selection.files[name] = entry.stat().st_size

    def _match(self, parts: tuple[str, ...]) -> tuple[bool, bool]:
        """Return whether a path was added, and whether something under it may have been."""
        is_added = leads_to_added = False
        for name, pattern in self._added.items():
            if len(pattern) >= len(parts) and all(map(_matches, parts, pattern)):
                is_added |= len(pattern) == len(parts)
                leads_to_added |= len(pattern) > len(parts)
                if len(pattern) == len(parts) and name in self._selection.unmatched:
                    self._selection.unmatched.remove(name)
        return is_added, leads_to_added

    def _hold_back(self, entry: os.DirEntry[str], real: str, is_folder: bool, folder: _Folder) -> str | None:
        """Return why an entry is held back whatever its content, or None if it is not."""
        if is_secret_name(entry.name) and not (is_folder and entry.name == "credentials"):
            return _SECRET
        if entry.name.startswith(".") and entry.name != ".gitignore":
            return _HIDDEN
        if folder.rules and folder.rules.ignores(entry.path + "/" * is_folder):
            return GITIGNORED
        if not entry.is_symlink():
            return None
        root, prefix = folder.root
        if not Path(real).is_relative_to(root):
            return _OUTSIDE
        target = PurePosixPath(prefix, Path(real).relative_to(root))
        is_held_back = any(
            self._selection.excluded.get(str(path)) in HELD_BACK or _ALWAYS_SKIPPED.fullmatch(path.name)
            for path in (target, *target.parents)
        )
        return _BEHIND_LINK if is_held_back else None


def _matches(name: str, pattern: str) -> bool:
    """Match as a shell does, where a wildcard does not match a leading dot."""
    is_visible = pattern.startswith(".") or not name.startswith(".")
    return name == pattern or (is_visible and fnmatch.fnmatchcase(name, pattern))


def _fault(entry: os.DirEntry[str], real: str, is_folder: bool, max_file_bytes: int) -> str | None:
    """Return why an entry cannot be uploaded even if it is added, or None if it can."""
    if is_folder and any(os.access(f"{real}/{marker}", os.F_OK) for marker in ("pyvenv.cfg", "conda-meta")):
        return "a virtual environment"
    if _INVALID_IN_ZIP.search(entry.name):
        return "a zip cannot store its name"
    if not os.access(real, os.R_OK | os.X_OK * is_folder):
        return "cannot be read"
    if is_folder:
        is_loop = entry.is_symlink() and any(
            above.resolve().is_relative_to(real) for above in Path(entry).parents
        )
        return "a link to one of its parent folders" if is_loop else None
    if not entry.is_file():
        return "not a regular file"
    size = entry.stat().st_size
    return f"too large: {size / 1e6:.1f} MB" if size > max_file_bytes else None
