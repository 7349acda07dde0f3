"""Passes on what a trial logged through `mlflow` itself while it could not reach the tracker."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient

from schuss.orchestrator.storage.files import SPOOL, SPOOL_STORE
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.address import store_uri
from schuss.orchestrator.tracking.connection import search


def pass_on(spool: Path, client: MlflowClient, run_id: str) -> None:
    if not (spool / SPOOL_STORE).exists():
        return
    with TemporaryDirectory(prefix="schuss-") as folder:
        source = MlflowClient(store_uri(Path(shutil.copy(spool / SPOOL_STORE, folder))))
        experiment = source.get_experiment_by_name(SPOOL)
        for run in search(source, experiment.experiment_id, "") if experiment else ():
            own, taken = run.info.run_id, client.get_run(run_id).data.params
            points = [point for name in run.data.metrics for point in source.get_metric_history(own, name)]
            params = {name: value for name, value in run.data.params.items() if name not in taken}
            tags = {name: value for name, value in run.data.tags.items() if not name.startswith("mlflow.")}
            entries.log(client, run_id, points, params, tags)
    for artifacts in spool.glob("files/*/artifacts"):
        client.log_artifacts(run_id, str(artifacts))
    for model in spool.glob("files/models/*/artifacts"):
        client.log_artifacts(run_id, str(model), f"models/{model.parent.name}")
