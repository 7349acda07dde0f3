"""Sends what a trial logs through `mlflow` itself to the trial's run."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from schuss.orchestrator.storage.files import SPOOL, SPOOL_STORE


def join_run(run_id: str | None, folder: Path, uri: str) -> None:
    """Without a run, since MLflow is out of reach, a store in the trial's folder stands in for it."""
    if run_id is None:
        from mlflow import MlflowClient

        from schuss.orchestrator.tracking.address import store_uri

        spool = folder / SPOOL
        uri = store_uri(spool / SPOOL_STORE)
        client = MlflowClient(uri)
        found = client.get_experiment_by_name(SPOOL)
        experiment = found.experiment_id if found else client.create_experiment(SPOOL, str(spool / "files"))
        run_id = client.create_run(experiment).info.run_id
    os.environ.update(MLFLOW_RUN_ID=run_id, MLFLOW_TRACKING_URI=uri)


def leave_run() -> None:
    if mlflow := sys.modules.get("mlflow"):
        with suppress(Exception):  # a tracker that is down must not fail the trial
            while mlflow.active_run():
                mlflow.end_run()
