"""Chooses which files of a study's folder travel to a cluster."""

import fnmatch
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

LARGEST_FILE = 100 * 10**6


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


_SECRET = _any_of(".env", ".env.*", "*.env", ".envrc", ".netrc", ".ssh", ".aws")
_CLUTTER = _any_of(".git", ".schuss", "__pycache__", ".*_cache", ".ipynb_checkpoints", ".DS_Store")
_UNFIT_LETTER = re.compile(r"[\\\ud800-\udfff]")


@dataclass
class Shipment:
    files: dict[str, int] = field(default_factory=dict)  # sizes by path from the folder
    left_out: dict[str, str] = field(default_factory=dict)  # reasons by path


def choose_files(folder: Path, never: Collection[Path] = (), largest: int = LARGEST_FILE) -> Shipment:
    """All but what git ignores, secrets, virtual environments, large files and the paths in `never`."""
    shipment, kept_back = Shipment(), set(map(str, never))
    waiting = [(folder, "", _inherited_rules(folder))]
    while waiting:
        here, prefix, inherited = waiting.pop()
        rules, real_here = inherited + _rules_of(here), str(here.resolve())
        # Texts and a folder's own entries, since paths and system calls would take seconds for a data set.
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            real = os.path.realpath(entry) if entry.is_symlink() else f"{real_here}/{entry.name}"
            if _CLUTTER.match(entry.name) or real in kept_back:
                continue
            if reason := _reason_to_leave(entry, real, rules, largest):
                shipment.left_out[prefix + entry.name] = reason
            elif entry.is_dir():
                waiting.append((Path(entry), f"{prefix}{entry.name}/", rules))
            else:
                shipment.files[prefix + entry.name] = entry.stat().st_size
    return shipment


Rules = list[tuple[Path, GitIgnoreSpec]]


def _rules_of(folder: Path) -> Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "replace").splitlines()))]


def _inherited_rules(folder: Path) -> Rules:
    """Those of the repository that the folder lies in, unless they ignore the study as a whole."""
    top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules = [
        rule for above in reversed(folder.parents) if above.is_relative_to(top) for rule in _rules_of(above)
    ]
    return [] if _is_ignored(f"{folder}/", rules) else rules


def _is_ignored(path: str, rules: Rules) -> bool:
    """The path of a folder ends in a slash."""
    for base, spec in reversed(rules):  # the nearest file that has a say wins
        verdict = spec.check_file(path.removeprefix(str(base)).lstrip("/")).include
        if verdict is not None:
            return verdict
    return False


def _reason_to_leave(entry: os.DirEntry[str], real: str, rules: Rules, largest: int) -> str | None:
    # `entry.is_dir` would raise for a link that leads to itself.
    is_folder = os.path.isdir(real) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
    if is_folder and any(os.access(f"{real}/{sign}", os.F_OK) for sign in ("pyvenv.cfg", "conda-meta")):
        return "a virtual environment"
    if _SECRET.match(entry.name) or _SECRET.match(real.rpartition("/")[2]):
        return "may hold secrets"
    if _is_ignored(entry.path + "/" * is_folder, rules):
        return "in .gitignore"
    if _UNFIT_LETTER.search(entry.name):
        return "a name that an archive cannot hold"
    if not os.access(real, os.R_OK | os.X_OK * is_folder):
        return "cannot be read"
    if is_folder:
        is_loop = entry.is_symlink() and any(
            above.resolve().is_relative_to(real) for above in Path(entry).parents
        )
        return "a link to a folder that holds it" if is_loop else None
    if not entry.is_file():
        return "no plain file"
    size = entry.stat().st_size
    return f"too large: {size / 1e6:.1f} MB" if size > largest else None
