"""What goes to MLflow only once a study has ended, since it is large and only the best trials keep it."""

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
from schuss.orchestrator.storage.files import ARTIFACTS, CHECKPOINTS, LARGE_OUTPUTS, OUTPUTS, Files, trial_key
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.trial_files import send_folder


def send_large_files(client: MlflowClient, run_id: str, trial: Trial, files: Files) -> None:
    """Send a trial's checkpoints and large outputs, and then a tag that says so."""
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
                if any(folder.glob("*")):
                    send_folder(client, run_id, folder, f"schuss/{path}")
                    entries.log(client, run_id, tags={tag: value})


@cache
def load_exporter() -> threading.Thread:
    """Imports torch and its tracer in the background, or the end of a study would wait seconds for them."""

    def load() -> None:
        with suppress(Exception):  # `send_model` meets it again, and tells of it
            import_module("schuss.trainables.trained")
            import_module("torch._dynamo")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the driver was given no GPU
    (thread := threading.Thread(target=load, daemon=True)).start()
    return thread


def send_model(client: MlflowClient, run_id: str, trial: Trial, files: Files, code_folder: Path) -> None:
    """Makes `runs:/<id>/model` a model that `mlflow.pytorch.load_model` loads."""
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
        send_folder(client, run_id, Path(folder, "model"), "model")
    entries.log(client, run_id, tags={"model_uri": f"runs:/{run_id}/model"})
