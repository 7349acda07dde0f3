"""A finished trial's files as the artifacts of its run."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from requests import HTTPError

from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.storage.files import (
    ARTIFACTS,
    LOG,
    OFFLINE_FOLDER,
    OUTPUTS,
    Files,
    files_under,
    trial_key,
)
from schuss.orchestrator.tracking import spool

_REFUSED = re.compile(r"[#\\\x00-\x1f\ud800-\udfff]|%(?=[0-9a-fA-F]{2})")
_FINAL_STATUSES = (400, 413, 414)


def send_files(client: MlflowClient, run_id: str, trial: Trial, files: Files) -> None:
    folder = trial_key(trial.number)
    with files.on_disk(f"{folder}/{OFFLINE_FOLDER}") as own:
        spool.pass_on(own, client, run_id)
    with TemporaryDirectory(prefix="schuss-") as ours:
        Path(ours, "config.json").write_text(json.dumps(trial.config, indent=2) + "\n")
        with suppress(FileNotFoundError):
            files.download(f"{folder}/{LOG}", Path(ours, LOG))
        client.log_artifacts(run_id, ours, "schuss")
    with files.on_disk(f"{folder}/{ARTIFACTS}") as artifacts:
        send_folder(client, run_id, artifacts)
    if OUTPUTS in trial.end.get("outputs", ()):
        with files.on_disk(f"{folder}/{OUTPUTS}") as outputs:
            send_folder(client, run_id, outputs, f"schuss/{OUTPUTS}")


def send_folder(client: MlflowClient, run_id: str, folder: Path, path: str | None = None) -> None:
    """A file that the server will never take is named in a tag, so that it holds up nothing else."""
    refused = []
    with TemporaryDirectory(prefix="schuss-") as links:
        for name in files_under(folder):
            wanted = Path(path or "", _acceptable(name))
            link = Path(links, wanted.name)
            link.symlink_to(folder / name)
            try:
                client.log_artifact(
                    run_id, str(link), wanted.parent.as_posix() if wanted.parent.name else None
                )
            except (HTTPError, MlflowException) as error:
                if _status(error) not in _FINAL_STATUSES:
                    raise
                refused.append(f"{wanted} (HTTP {_status(error)})")
            link.unlink()
    if refused:
        client.set_tag(run_id, "refused_artifacts", ", ".join(refused)[:5000])


def _status(error: HTTPError | MlflowException) -> int:
    if isinstance(error, MlflowException):
        return error.get_http_status_code()
    return 0 if error.response is None else error.response.status_code


def _acceptable(name: str) -> str:
    if not _REFUSED.search(name):
        return name
    safe = Path(_REFUSED.sub("_", name))
    return safe.with_stem(f"{safe.stem}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:4]}").as_posix()
