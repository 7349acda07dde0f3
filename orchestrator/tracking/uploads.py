"""Uploads files to a run. A file that cannot be uploaded is set aside, so that it holds up nothing else."""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient

from schuss.orchestrator.storage.files import files_under
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.retries import http_status

REFUSED_TAG = "refused_artifacts"

_UNSAFE_CHARACTERS = re.compile(r"[#\\\x00-\x1f\ud800-\udfff]|%(?=[0-9a-fA-F]{2})")
_FAILURES_TO_GIVE_UP = 3  # in a row, on a folder's other files
_FAULTS_OF_ONE_FILE = (400, 413, 414)
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SLOWEST_BYTES_A_SECOND = 500_000  # at which a server passes a file on to its own store, before it answers

_timeouts: list[int] = []  # the usual one, and then those of the large uploads that are under way
_timeouts_lock = threading.Lock()


def send_folder(client: MlflowClient, run_id: str, folder: Path, path: str | None = None) -> bool:
    """Upload a folder's files under `path`, and return whether all have arrived. A tag names the others.

    Raises only if the server cannot take that tag either.
    """
    refused, failures, cause = [], 0, ""
    with TemporaryDirectory(prefix="schuss-") as links:
        for name in files_under(folder):
            wanted = Path(path or "", _safe_path(name))
            if failures == _FAILURES_TO_GIVE_UP:
                refused.append(f"{wanted} ({cause})")
                continue
            link = Path(links, wanted.name)
            link.symlink_to(folder.absolute() / name)
            try:
                with _timeout_for(link.stat().st_size):
                    client.log_artifact(
                        run_id, str(link), wanted.parent.as_posix() if wanted.parent.name else None
                    )
                failures = 0
            except Exception as error:  # each kind of artifact store raises the errors of its own library
                client.get_run(run_id)  # raises if the whole server is down
                refused.append(f"{wanted} ({(cause := _cause(error))})")
                failures += http_status(error) not in _FAULTS_OF_ONE_FILE
            link.unlink()
    if refused:
        entries.note_refused(client, run_id, REFUSED_TAG, refused)
    return not refused


def _cause(error: Exception) -> str:
    """Name a cause in a few words. An error's own text may quote a signed address."""
    if status := http_status(error):
        return f"HTTP {status}"
    if isinstance(error, ImportError) and error.name:
        return f"{error.name} is not installed"
    return (isinstance(error, OSError) and error.errno and os.strerror(error.errno)) or type(error).__name__


@contextmanager
def _timeout_for(size: int) -> Iterator[None]:
    """Lengthen MLflow's timeout for a large file. It can be set only for the whole process."""
    if not (extra := size // _SLOWEST_BYTES_A_SECOND) or _TIMEOUT_VARIABLE not in os.environ:
        yield
        return
    with _timeouts_lock:
        _timeouts[:] = _timeouts or [int(os.environ[_TIMEOUT_VARIABLE])]
        _timeouts.append(seconds := _timeouts[0] + extra)
        os.environ[_TIMEOUT_VARIABLE] = str(max(_timeouts))
    try:
        yield
    finally:
        with _timeouts_lock:
            _timeouts.remove(seconds)
            os.environ[_TIMEOUT_VARIABLE] = str(max(_timeouts))
            if len(_timeouts) == 1:
                _timeouts.clear()


def _safe_path(name: str) -> str:
    """Replace the characters that MLflow rejects in a path, and add a suffix that keeps the path unique."""
    if not _UNSAFE_CHARACTERS.search(name):
        return name
    safe = Path(_UNSAFE_CHARACTERS.sub("_", name))
    return safe.with_stem(f"{safe.stem}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:4]}").as_posix()
