"""Copies a trial's artifacts, outputs and checkpoints out of the study's storage."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.retention import has_large_files
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.winner import best_trial
from schuss.orchestrator.storage.files import (
    ARTIFACTS,
    CHECKPOINTS,
    LARGE_OUTPUTS,
    OUTPUTS,
    files_under,
    trial_key,
)
from schuss.orchestrator.storage.stored_study import Transfers


def download_trial(
    history: History, files: Transfers, number: int | None, folder: Path, notify: Callable[[str], None]
) -> Path:
    """Copy the files of a trial, by default the best one, into a new folder.

    Artifacts and outputs keep their paths. The checkpoint becomes `checkpoint/`, and a later save that was
    kept as well `last-checkpoint/`.
    """
    number = best_trial(history).number if number is None else number
    if number not in history.trials:
        raise InputError(f"the study has no trial {number!r}")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty")
        folder.mkdir(parents=True, exist_ok=True)
        parts, key = _parts(history, history.trials[number]), trial_key(number)
        with TemporaryDirectory(dir=folder) as staging:
            too_large = files.download_folders([f"{key}/{part}" for part in parts], Path(staging))
            for part, place in parts.items():
                _merge(Path(staging, key, part), folder / place, fallback=folder / "schuss" / part)
    except OSError as error:
        raise InputError(f"cannot copy trial {number}'s files to {folder}: {error.strerror}") from None
    if not files_under(folder):
        raise InputError("\n".join(too_large) or f"trial {number} left no files, or they were not kept")
    for message in too_large:
        notify(message)
    return folder


def _parts(history: History, trial: Trial) -> dict[str, str]:
    """Return the trial's folders in the storage, each with its place in the download."""
    outputs = trial.end.get("outputs", ()) if trial.end else (OUTPUTS, LARGE_OUTPUTS)
    parts = {ARTIFACTS: "", **dict.fromkeys(outputs, "")}
    if has_large_files(history, trial):
        names = {"checkpoint": "checkpoint", "last_checkpoint": "last-checkpoint"}
        parts |= {
            f"{CHECKPOINTS}/{trial.end[key]}": place for key, place in names.items() if key in trial.end
        }
    return parts


def _merge(source: Path, target: Path, fallback: Path) -> None:
    """Move files into a folder. One whose name is taken there goes to the fallback."""
    for name in files_under(source):
        is_taken = (target / name).exists() or any(above.is_file() for above in (target / name).parents)
        path = (fallback if is_taken else target) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, path)
