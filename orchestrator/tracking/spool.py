"""Keeps what a trial logs through `mlflow` itself while it cannot reach the tracker, and passes it on."""

import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, ViewType

from schuss.orchestrator.storage.files import OFFLINE_FOLDER, OFFLINE_STORE
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.address import store_uri
from schuss.orchestrator.tracking.connection import create_store, search
from schuss.orchestrator.tracking.entries import NESTED_MARKER, NESTED_TAG, PARENT_TAG

_ORIGIN_TAG = "spooled_run_id"  # so that passing a nested run on twice makes one copy


def open_run(spool: Path, open_store: Callable[[str], Any]) -> Run:
    """Return the run that stands in for the trial's. The first of the trial's processes creates it."""
    file = spool / OFFLINE_STORE
    with FileLock(spool / "locks" / "run"):
        create_store(file)
        with closing(sqlite3.connect(file)) as database:
            database.execute("PRAGMA journal_mode=DELETE")  # the file alone must be whole, as it is copied
        store = open_store(store_uri(file))
        found = store.get_experiment_by_name(OFFLINE_FOLDER)
        experiment = (
            found.experiment_id if found else store.create_experiment(OFFLINE_FOLDER, str(spool / "files"))
        )
        first = store.search_runs([experiment], f"attributes.run_name = '{OFFLINE_FOLDER}'", ViewType.ALL)
        if own := [run for run in first if PARENT_TAG not in run.data.tags]:
            return own[0]
        return store.create_run(experiment, "", entries.milliseconds(time.time()), [], OFFLINE_FOLDER)


def pass_on(spool: Path, client: MlflowClient, run_id: str) -> None:
    """Copy an ended trial's spool to its run, and end its nested runs. Doing so twice changes nothing."""
    if not (spool / OFFLINE_STORE).exists() and not (spool / NESTED_MARKER).exists():
        return
    experiment = client.get_run(run_id).info.experiment_id
    nested = f"tags.`{NESTED_TAG}` = '{run_id}'"
    if (spool / OFFLINE_STORE).exists():
        copies = list(search(client, experiment, nested, ViewType.ALL))
        with TemporaryDirectory(prefix="schuss-") as folder:
            for file in spool.glob(f"{OFFLINE_STORE}*"):  # with the journal of a write that was cut off
                shutil.copy(file, folder)
            source = MlflowClient(store_uri(Path(folder, OFFLINE_STORE)))
            _Transfer(spool, source, client, run_id, experiment, copies).run()
    for run in list(search(client, experiment, f"{nested} and attributes.status = 'RUNNING'")):
        client.set_terminated(run.info.run_id, "KILLED")


class _Transfer:
    """Copies the runs of one spool. `copies` are the nested runs that the tracker already has."""

    def __init__(
        self,
        spool: Path,
        source: MlflowClient,
        target: MlflowClient,
        run_id: str,
        experiment: str,
        copies: list[Run],
    ) -> None:
        self._files, self._source, self._target = spool / "files", source, target
        self._run_id, self._experiment = run_id, experiment
        self._ids = {run.data.tags.get(_ORIGIN_TAG): run.info.run_id for run in copies}
        self._deleted = {run.info.run_id for run in copies if run.info.lifecycle_stage != "active"}
        self._runs: dict[str, Run] = {}

    def run(self) -> None:
        if (found := self._source.get_experiment_by_name(OFFLINE_FOLDER)) is None:
            return
        self._runs = {run.info.run_id: run for run in search(self._source, found.experiment_id, "")}
        for run in self._runs.values():
            if (run_id := self._target_id(run)) not in self._deleted:
                self._copy(run, run_id)
        self._copy_models()

    def _target_id(self, run: Run) -> str:
        """Return the run that a spooled one is copied to, which for a nested run may have to be created."""
        info, parent = run.info, self._runs.get(run.data.tags.get(PARENT_TAG, ""))
        if PARENT_TAG not in run.data.tags:
            return self._run_id
        if info.run_id not in self._ids:
            tags = {
                PARENT_TAG: self._target_id(parent) if parent else self._run_id,
                NESTED_TAG: self._run_id,
                _ORIGIN_TAG: info.run_id,
            }
            copy = self._target.create_run(self._experiment, info.start_time, tags, info.run_name)
            self._ids[info.run_id] = copy.info.run_id
        return self._ids[info.run_id]

    def _copy(self, run: Run, run_id: str) -> None:
        info, data, target = run.info, run.data, self._target
        points = [
            Metric(name, point.value, point.timestamp, point.step)  # without its link to a spooled model
            for name in data.metrics
            for point in self._source.get_metric_history(info.run_id, name)
        ]
        tags = {
            name: data.tags[name] for name in data.tags.keys() - {PARENT_TAG, NESTED_TAG, entries.NAME_TAG}
        }
        if run_id == self._run_id:
            tags = {entries.user_tag(name): value for name, value in tags.items()}
        entries.log(target, run_id, points, tags=tags)
        entries.log_user_params(target, run_id, [Param(*each) for each in data.params.items()])
        if (inputs := self._source.get_run(info.run_id).inputs) and inputs.dataset_inputs:
            target.log_inputs(run_id, inputs.dataset_inputs)
        if (artifacts := self._files / info.run_id / "artifacts").is_dir():
            target.log_artifacts(run_id, str(artifacts))
        if run_id != self._run_id and info.status != "RUNNING":
            target.set_terminated(run_id, info.status, info.end_time)

    def _copy_models(self) -> None:
        """Copy MLflow 3's logged models as artifacts of their runs, where `runs:/<id>/<name>` finds them."""
        folders = {folder.parent.name: folder for folder in self._files.glob("models/*/artifacts")}
        taken = set()
        for model in sorted(
            map(self._source.get_logged_model, folders) if folders else (), key=_newest_first
        ):
            run_id = self._ids.get(model.source_run_id, self._run_id) if model.source_run_id else self._run_id
            path = f"models/{model.model_id}" if (run_id, model.name) in taken else model.name
            taken.add((run_id, model.name))
            if run_id not in self._deleted:
                self._target.log_artifacts(run_id, str(folders[model.model_id]), path)


def _newest_first(model: Any) -> int:
    return -model.creation_timestamp
