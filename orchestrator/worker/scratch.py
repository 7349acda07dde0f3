"""The folder that a run's workers share on one machine. Ray kills workers, so the next one clears up."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_PREFIX = "schuss-scratch-"


@cache
def scratch_folder(token: str) -> Path:
    """Return a private temporary folder, which stays for as long as a process that has asked for it lives."""
    folder = Path(tempfile.gettempdir(), _PREFIX + token)
    while not _hold(folder):
        pass
    for other in folder.parent.glob(f"{_PREFIX}*"):
        _remove_if_unused(other)
    return folder


def _hold(folder: Path) -> bool:
    """Take a shared lock on the folder. Return False if another worker has removed it meanwhile."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            return True
    return False


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):  # it is held, gone, or another user's
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
