"""Uploads a trial's files as artifacts of its run.

Small files are sent when the trial ends. Checkpoints, large outputs and the model are sent when the study
ends, because only then is it known which trials keep them.
"""

import json
import os
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow import MlflowClient

from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.storage.files import (
    ARTIFACTS,
    CHECKPOINTS,
    LARGE_OUTPUTS,
    LOG,
    OFFLINE_FOLDER,
    OUTPUTS,
    Files,
    trial_key,
)
from schuss.orchestrator.tracking import entries, offline_store
from schuss.orchestrator.tracking.uploads import send_folder


def send_files(client: MlflowClient, run_id: str, trial: Trial, files: Files) -> None:
    """Upload an ended trial's offline store, config, log, artifacts and small outputs."""
    folder = trial_key(trial.number)
    with files.on_disk(f"{folder}/{OFFLINE_FOLDER}") as offline:
        offline_store.upload(offline, client, run_id)
    with TemporaryDirectory(prefix="schuss-") as staging:
        Path(staging, "config.json").write_text(json.dumps(trial.config, indent=2) + "\n")
        with suppress(FileNotFoundError):
            files.download(f"{folder}/{LOG}", Path(staging, LOG))
        send_folder(client, run_id, Path(staging), "schuss")
    with files.on_disk(f"{folder}/{ARTIFACTS}") as artifacts:
        send_folder(client, run_id, artifacts)
    if OUTPUTS in trial.end.get("outputs", ()):
        with files.on_disk(f"{folder}/{OUTPUTS}") as outputs:
            send_folder(client, run_id, outputs, f"schuss/{OUTPUTS}")


def send_large_files(client: MlflowClient, run_id: str, trial: Trial, files: Files) -> None:
    """Upload a trial's checkpoints and large outputs, and mark each with a tag so that it is sent once."""
    end, tags = trial.end, client.get_run(run_id).data.tags
    parts = {
        "checkpoint_epoch": (f"{CHECKPOINTS}/{end.get('checkpoint')}", "checkpoint", trial.checkpoint_epoch),
        "last_checkpoint": (
            f"{CHECKPOINTS}/{end.get('last_checkpoint')}",
            "last-checkpoint",
            end.get("last_checkpoint"),
        ),
        "large_outputs": (LARGE_OUTPUTS, OUTPUTS, end.get("outputs", {}).get(LARGE_OUTPUTS)),
    }
    for tag, (part, path, value) in parts.items():
        if value is not None and tags.get(tag) != str(value):
            with files.on_disk(f"{trial_key(trial.number)}/{part}") as folder:
                if any(folder.glob("*")) and send_folder(client, run_id, folder, f"schuss/{path}"):
                    entries.log(client, run_id, tags={tag: value})


@cache
def load_exporter() -> threading.Thread:
    """Start importing torch and its tracer in a thread, which saves seconds at the end of the study."""

    def load() -> None:
        with suppress(Exception):  # `send_model` imports it again, and reports the error
            import_module("schuss.trainables.trained")
            import_module("torch._dynamo")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the driver was given no GPU
    (thread := threading.Thread(target=load, daemon=True)).start()
    return thread


def send_model(client: MlflowClient, run_id: str, trial: Trial, files: Files, code_folder: Path) -> None:
    """Upload the trial's model, so that `mlflow.pytorch.load_model("runs:/<id>/model")` loads it."""
    if "model_uri" in client.get_run(run_id).data.tags:
        return
    load_exporter().join()
    with files.on_disk(f"{trial_key(trial.number)}/{ARTIFACTS}") as artifacts, TemporaryDirectory() as folder:
        try:
            from schuss.trainables import export_model

            mlflow.pytorch.save_model(path=f"{folder}/model", **export_model(artifacts, code_folder))
        except Exception as error:  # the user's own model may not trace; its weights are there anyway
            entries.log(client, run_id, tags={"model_error": f"{type(error).__name__}: {error}"})
            return
        if send_folder(client, run_id, Path(folder, "model"), "model"):
            entries.log(client, run_id, tags={"model_uri": f"runs:/{run_id}/model"})
