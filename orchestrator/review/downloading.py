"""A trial's artifacts, copied out of the study's storage."""

from pathlib import Path

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.launching.reading import Found
from schuss.orchestrator.review.winner import best_trial
from schuss.orchestrator.storage.files import ARTIFACTS, files_under, trial_key


def download_artifacts(found: Found, number: int | None, folder: Path) -> Path:
    """Without a number, those of the best trial."""
    number = best_trial(found.history).number if number is None else number
    if number not in found.history.trials:
        raise InputError(f"the study has no trial {number!r}")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty")
        found.files.download_folder(f"{trial_key(number)}/{ARTIFACTS}", folder)
    except OSError as error:
        raise InputError(f"cannot copy trial {number}'s files to {folder}: {error.strerror}") from None
    if not files_under(folder):
        raise InputError(f"trial {number} left no files under SCHUSS_ARTIFACTS")
    return folder
