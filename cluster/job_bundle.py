"""Selects the files that a job takes to a cluster, and zips them."""

import fnmatch
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from schuss.cluster import bootstrap
from schuss.cluster.errors import ClusterError

_MAX_FILE_BYTES = 100 * 10**6
GITIGNORED = "in .gitignore"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


_SECRET = _any_of(".env", ".env.*", "*.env", ".envrc", ".netrc", ".ssh", ".aws")
_ALWAYS_SKIPPED = _any_of(".git", ".schuss", "__pycache__", ".*_cache", ".ipynb_checkpoints", ".DS_Store")
_INVALID_IN_ZIP = re.compile(r"[\\\ud800-\udfff]")


@dataclass(frozen=True)
class JobBundle:
    """The files that a job needs on the cluster."""

    code: Mapping[str, Path | str]  # files or texts, by their paths in the job's working directory
    private: Mapping[str, str]  # small files that may hold secrets, including the job's config
    has_secrets: bool


@dataclass
class FileSelection:
    """The files of a folder that are uploaded, and those that are not. Paths are relative to the folder."""

    files: dict[str, int] = field(default_factory=dict)  # the size of each file
    excluded: dict[str, str] = field(default_factory=dict)  # the reason for each exclusion


def entrypoint(private_folder: str) -> str:
    """Return the command that runs a bundle. Shells expand it and logs show it, so it has no user input."""
    return f"python -m {bootstrap.__name__} {private_folder}"


def digest(data: bytes) -> str:
    """Return a short hash of some data, for use in names."""
    return hashlib.sha256(data).hexdigest()[:32]


def archive(files: Mapping[str, Path | str], limit: int) -> bytes:
    """Zip files reproducibly. Raises ClusterError if the zip is larger than `limit` bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for name, source in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            is_executable = isinstance(source, Path) and source.stat().st_mode & 0o100
            entry.external_attr = (0o100755 if is_executable else 0o100644) << 16
            zip_file.writestr(entry, _content(source), zipfile.ZIP_DEFLATED)
            if buffer.tell() > limit:
                break
    if buffer.tell() <= limit:
        return buffer.getvalue()
    sizes = {source: source.stat().st_size for source in files.values() if isinstance(source, Path)}
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    raise ClusterError(
        f"the study's folder is too large to upload: its zip, with Schuss, exceeds {limit / 1e6:.3g} MB. "
        "Add files that the trials do not need to .gitignore, and keep data where the cluster can read it. "
        "The largest files are:" + "".join(f"\n  {path} ({sizes[path] / 1e6:.2f} MB)" for path in largest)
    )


def _content(source: Path | str) -> bytes:
    if isinstance(source, str):
        return source.encode()
    try:
        return source.read_bytes()
    except OSError as error:
        raise ClusterError(f"{source} cannot be uploaded: {error.strerror}") from None


def select_files(
    folder: Path, skip: Collection[Path] = (), max_file_bytes: int = _MAX_FILE_BYTES
) -> FileSelection:
    """Select the files to upload: all except ignored files, secrets, virtual environments and large files.

    Args:
        folder: The folder to search. Links are followed.
        skip: Resolved paths to leave out without reporting them.
        max_file_bytes: The size above which a file is excluded.
    """
    selection, skipped = FileSelection(), set(map(str, skip))
    pending = [(folder, "", _inherited_rules(folder))]
    while pending:
        here, prefix, inherited = pending.pop()
        rules, real_here = inherited + _rules_of(here), str(here.resolve())
        # Strings and directory entries, because Path objects would take seconds for a data set.
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            real = os.path.realpath(entry) if entry.is_symlink() else f"{real_here}/{entry.name}"
            if _ALWAYS_SKIPPED.match(entry.name) or real in skipped:
                continue
            if reason := _reason_to_exclude(entry, real, rules, max_file_bytes):
                selection.excluded[prefix + entry.name] = reason
            elif entry.is_dir():
                pending.append((Path(entry), f"{prefix}{entry.name}/", rules))
            else:
                selection.files[prefix + entry.name] = entry.stat().st_size
    return selection


Rules = list[tuple[Path, GitIgnoreSpec]]


def _rules_of(folder: Path) -> Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "replace").splitlines()))]


def _inherited_rules(folder: Path) -> Rules:
    """Return the .gitignore rules from the folders above, unless they ignore the whole study."""
    top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules = [
        rule for above in reversed(folder.parents) if above.is_relative_to(top) for rule in _rules_of(above)
    ]
    return [] if _is_ignored(f"{folder}/", rules) else rules


def _is_ignored(path: str, rules: Rules) -> bool:
    """Return whether git ignores a path. The path of a folder must end in a slash."""
    for base, spec in reversed(rules):  # the nearest .gitignore that matches wins
        is_ignored = spec.check_file(path.removeprefix(str(base)).lstrip("/")).include
        if is_ignored is not None:
            return is_ignored
    return False


def _reason_to_exclude(entry: os.DirEntry[str], real: str, rules: Rules, max_file_bytes: int) -> str | None:
    """Return why a directory entry is not uploaded, or None if it is. `real` is its resolved path."""
    # `entry.is_dir` would raise for a link that leads to itself.
    is_folder = os.path.isdir(real) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
    if is_folder and any(os.access(f"{real}/{marker}", os.F_OK) for marker in ("pyvenv.cfg", "conda-meta")):
        return "a virtual environment"
    if _SECRET.match(entry.name) or _SECRET.match(real.rpartition("/")[2]):
        return "may hold secrets"
    if _is_ignored(entry.path + "/" * is_folder, rules):
        return GITIGNORED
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
