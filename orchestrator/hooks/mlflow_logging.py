"""Sends what a trial logs through `mlflow` itself to the trial's run."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from schuss.orchestrator.hooks import client
from schuss.orchestrator.hooks.protocol import AskRunId
from schuss.orchestrator.storage.files import SPOOL, SPOOL_STORE


def install(_: ModuleType) -> None:
    """Called once in each process of a trial, when `mlflow` is loaded."""
    begin_trial()


def begin_trial() -> None:
    """Point MLflow's variables at the trial's run. Called before a command, and again in a reused process."""
    trial = client.current()
    assert trial
    uri = trial.info.tracking_uri
    run_id = trial.ask(AskRunId()) if uri else None
    if run_id is None:
        from mlflow import MlflowClient

        from schuss.orchestrator.tracking.address import store_uri

        spool = Path(trial.info.folder, SPOOL)
        uri = store_uri(spool / SPOOL_STORE)
        store = MlflowClient(uri)
        found = store.get_experiment_by_name(SPOOL)
        experiment = found.experiment_id if found else store.create_experiment(SPOOL, str(spool / "files"))
        run_id = store.create_run(experiment).info.run_id
    os.environ.update(MLFLOW_RUN_ID=run_id, MLFLOW_TRACKING_URI=uri)


def end_trial() -> None:
    """End the runs that a function has left open."""
    if mlflow := sys.modules.get("mlflow"):
        with suppress(Exception):  # a tracker that is down must not fail the trial
            while mlflow.active_run():
                mlflow.end_run()
