"""Packs a study, with Schuss itself, for a cluster."""

import json
import re
import shlex
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata, resources
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.requirements import Requirement

from schuss.cluster.bootstrap import ORDERS, WORKING_DIR
from schuss.cluster.parcel import Parcel, digest
from schuss.cluster.shipping import Shipment, choose_files
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.launching import driver
from schuss.orchestrator.storage.files import files_under
from schuss.orchestrator.study.definition import hide_credentials
from schuss.orchestrator.study.loading import StudyFile

_PACKAGES = ("cluster", "common", "orchestrator", "searchers", "trainables")
_IN_STORAGE = ("", "studies", "locks", "mlartifacts", "mlflow.db")  # the root may be the study's own folder
_MOST_NAMED = 12


def pack_study(
    study: StudyFile,
    storage: str,
    variables: Mapping[str, str],
    fresh: bool,
    keep_results: bool,
    largest_file: int,
    say: Callable[[str], None],
    pid_file: str | None = None,
) -> Parcel:
    study.check_code()
    shipment = choose_files(study.folder, _kept_back(study), largest_file)
    _check_complete(study, shipment)
    if shipment.left_out:
        say(_left_out(shipment))
    orders = {
        "module": driver.__name__,
        "words": [],
        "uses_workers": True,
        "file": study.document.path.name,
        "overrides": [*study.overrides, f"storage={json.dumps(storage, ensure_ascii=False)}"],
        "fresh": uuid.uuid4().hex if fresh else None,
        "keep_results": keep_results,
        "pid_file": pid_file,
    }
    wanted = [_requirement(line, study.folder, shipment) for line in study.settings.requirements]
    private = _orders(study, storage, variables, orders, _needs(study), wanted)
    private[driver.STUDY_TEXT] = study.document.source
    has_credentials = any(
        hide_credentials(text) != text for text in (study.document.source, *study.overrides)
    )
    code = _schuss() | {f"{driver.STUDY_FOLDER}/{name}": study.folder / name for name in shipment.files}
    return Parcel(code, private, bool(variables or study.settings.env or has_credentials))


def pack_errand(
    study: StudyFile, storage: str, variables: Mapping[str, str], module: str, words: Sequence[str]
) -> Parcel:
    needs = [need for need in _needs(study) if need.name == "obstore" and "://" in storage]
    own = {"module": module, "words": words, "uses_workers": False}
    private = _orders(study, storage, variables, own, needs, [])
    return Parcel(_schuss(), private, bool(variables))


def _orders(
    study: StudyFile,
    storage: str,
    variables: Mapping[str, str],
    own: dict[str, Any],
    needs: list[Requirement],
    wanted: list[str],
) -> dict[str, str]:
    requirements = "".join(f"{line}\n" for line in (*needs, *wanted))
    # Ray reuses an installed environment by the file's name alone.
    file = f"requirements-{digest(hide_credentials(requirements).encode())}.txt"
    orders = own | {
        "name": study.settings.name,
        "project": study.project,
        "storage": storage,
        "variables": dict(variables),
        "needs": list(map(str, needs)),
        "has_requirements": bool(wanted),
        "requirements_file": file,
    }
    return {ORDERS: json.dumps(orders, indent=1), file: requirements}


def _schuss() -> dict[str, Path | str]:
    """This very Schuss. As a regular package it hides any other that the cluster has."""
    own = metadata.distribution("schuss")
    headers = [
        f"{key}: {value}\n"
        for key in ("Name", "Version", "Requires-Python", "Requires-Dist")
        for value in own.metadata.get_all(key) or ()
    ]
    files: dict[str, Path | str] = {
        "schuss/__init__.py": "",
        f"schuss-{own.version}.dist-info/METADATA": "".join(headers),
        f"schuss-{own.version}.dist-info/entry_points.txt": own.read_text("entry_points.txt") or "",
    }
    for package in _PACKAGES:
        folder = Path(str(resources.files(f"schuss.{package}")))
        names = (name for name in files_under(folder) if "__pycache__" not in name)
        files |= {f"schuss/{package}/{name}": folder / name for name in names}
    return files


def _needs(study: StudyFile) -> list[Requirement]:
    """What Schuss needs on a cluster. Torch is gigabytes, so only a study that uses it gets it."""
    settings = study.settings
    uses_torch = (
        bool({"torch", "schuss"} & study.sources.imports)
        or "torch" in study.searcher_sources.imports
        or (settings.trainable or "").startswith("schuss.")
        or settings.resources.workers > 1
    )
    spared = ("kubernetes",) if uses_torch else ("kubernetes", "torch")
    needs = map(Requirement, metadata.requires("schuss") or ())
    return [need for need in needs if need.name not in spared and not need.marker]


def _requirement(line: str, folder: Path, shipment: Shipment) -> str:
    """A line for pip, in which a shipped file or folder has its path on the cluster and its digest."""
    option, path = re.fullmatch(r"(-[-\w]+[= ]+)?(.*)", line.strip(), re.DOTALL).groups("")  # type: ignore[union-attr]
    name = PurePosixPath(path).as_posix()
    files = [file for file in shipment.files if name == "." or PurePosixPath(file).is_relative_to(name)]
    if not files or not (option or name in files or "/" in path or path == "."):  # `timm` is no folder
        return line
    there = f"{WORKING_DIR}/{driver.STUDY_FOLDER}/{name}"
    content = digest(b"".join((folder / file).read_bytes() for file in files))
    return f"{option}{shlex.quote(there) if option else there}  # {content}"


def _kept_back(study: StudyFile) -> list[Path]:
    """The study file may hold secrets, so it travels apart from the code."""
    root = study.folder / Path(study.settings.storage).expanduser()
    return [study.document.path.resolve(), *((root / name).resolve() for name in _IN_STORAGE)]


def _check_complete(study: StudyFile, shipment: Shipment) -> None:
    words = study.command.words if study.command else [(study.settings.trainable or "").rpartition(":")[0]]
    words = [*words, study.settings.searcher.rpartition(":")[0]]
    for name in _unshipped([*study.sources.digests, *study.searcher_sources.digests], shipment):
        module = name.removesuffix(".py").replace("/", ".")
        if any(word == module or Path(word) == Path(name) for word in words):
            reasons = (why for path, why in shipment.left_out.items() if Path(name).is_relative_to(path))
            reason = next(reasons, "outside the study file's folder")
            who = "the trials need" if name in study.sources.digests else "the searcher needs"
            raise InputError(f"{who} {name}, which would not be shipped: it is {reason}")


def _unshipped(names: Iterable[str], shipment: Shipment) -> list[str]:
    """An absolute path is taken to exist on the cluster too."""
    return [name for name in names if name not in shipment.files and not Path(name).is_absolute()]


def _left_out(shipment: Shipment) -> str:
    by_surprise = sorted(shipment.left_out.items(), key=lambda item: (item[1] == "in .gitignore", item[0]))
    lines = [f"{path} ({reason})" for path, reason in by_surprise[:_MOST_NAMED]]
    if rest := len(by_surprise) - len(lines):
        lines.append(f"and {rest} more")
    return "\n  ".join(["Not shipped:", *lines])
