"""Tells one project from another whose study file has the same name."""

import hashlib
import json
import subprocess
from contextlib import suppress
from itertools import islice
from pathlib import Path

from schuss.cluster.project_id import ProjectId

_NOTE = Path(".schuss", "project.json")
_MOST_FILES, _LARGEST_FILE = 200, 10**6


def identify(study_file: Path, sources: dict[str, str]) -> ProjectId:
    """Return the id of the project that a study file lies in. `sources` are the digests of its code."""
    folder = study_file.parent
    beside = (
        path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and path != study_file
    )
    contents = dict(sources)
    for path in islice(beside, _MOST_FILES):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                contents[path.name] = _digest(path.read_bytes())
    origin = _noted_origin(folder) or _digest((_place_in_git(folder) or str(folder)).encode(errors="replace"))
    # With no files of its own, as for the built-in trainable, the study file is the project.
    return ProjectId(
        origin,
        _digest(json.dumps(contents, sort_keys=True).encode() if contents else study_file.read_bytes()),
    )


def remember(project: ProjectId, folder: Path) -> None:
    """Note the project's origin in its folder, so that it moves with the folder."""
    with suppress(OSError):  # a read-only folder is known by its path
        (folder / _NOTE).parent.mkdir(exist_ok=True)
        (folder / _NOTE).with_name(".gitignore").write_text("*\n")
        (folder / _NOTE).write_text(json.dumps({"origin": project.origin, "folder": str(folder)}))


def _noted_origin(folder: Path) -> str | None:
    """Return the origin in the folder's note, unless the folder is a copy of one that is still there."""
    note = _read_note(folder)
    is_copy = note and note["folder"] != str(folder) and _read_note(Path(note["folder"])) == note
    return note["origin"] if note and not is_copy else None


def _read_note(folder: Path) -> dict[str, str] | None:
    with suppress(OSError, ValueError):
        return json.loads((folder / _NOTE).read_bytes())
    return None


def _place_in_git(folder: Path) -> str | None:
    """Return the repository's name and the folder's path in it, which are the same in every clone."""

    def git(*words: str) -> str:
        return subprocess.run(
            ["git", *words], cwd=folder, capture_output=True, text=True, check=True
        ).stdout.strip()

    with suppress(OSError, ValueError, subprocess.SubprocessError):
        address = git("remote", "get-url", "origin").removesuffix("/").removesuffix(".git")
        return "/".join([*address.replace(":", "/").split("/")[-2:], git("rev-parse", "--show-prefix")])
    return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
