"""Gathers what the workers must know of a study."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from schuss.orchestrator.environment import QUIET_MLFLOW
from schuss.orchestrator.execution.capacity import bundle_of
from schuss.orchestrator.execution.head_files import HeadFiles, start_file_server
from schuss.orchestrator.execution.host import Plan
from schuss.orchestrator.model.messages import Task
from schuss.orchestrator.storage.files import LocalFiles
from schuss.orchestrator.storage.storage import Storage
from schuss.orchestrator.study.study_file import StudyFile
from schuss.orchestrator.tracking.target import Target
from schuss.orchestrator.worker.project import Project
from schuss.trainables.scoring import Scoring

_HASH_SEEDS = 2**32


@contextmanager
def planned(
    study: StudyFile,
    storage: Storage,
    project: Project,
    target: Target,
    seed: int,
    embedded: dict[str, str] | None,
) -> Iterator[Plan]:
    """Yield the plan for one run.

    `embedded` is None on a cluster, and else the variables that trials get back.
    """
    settings, token = study.settings, uuid.uuid4().hex[:12]
    server = start_file_server() if embedded is None else None
    is_folder = isinstance(storage.files, LocalFiles)
    for stale in storage.folder.glob(".run-*"):
        stale.unlink()
    marker = storage.folder / f".run-{token}"
    marker.touch()
    # A trial that calls Ray itself joins this one, and starts no other.
    for_ray = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, **(embedded or {})}
    # The order of a set of strings, such as a data set's labels, must be the same in every trial.
    for_python = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(seed % _HASH_SEEDS)}
    try:
        yield Plan(
            token=token,
            task=task_of(study, target.uri),
            environment={**_tracking_variables(target), **for_ray, **for_python, **settings.env},
            workers=settings.resources.workers,
            project=project,
            shared=settings.shared,
            upload=settings.upload,
            code_files=list(study.sources.digests),
            driver_files=HeadFiles(server, Path(os.sep)) if server else None,
            storage_root=storage.root,
            storage_marker=marker if is_folder else None,
            storage=HeadFiles(server, storage.folder) if server and is_folder else storage.files,
            tracker_node=ray.get_runtime_context().get_node_id() if target.store else None,
        )
    finally:
        marker.unlink(missing_ok=True)
        if server:
            ray.kill(server)


def task_of(study: StudyFile, tracking_uri: str) -> Task:
    """Return what every trial of the study does."""
    settings, configured = study.settings, {*study.space.parameters, *study.space.constants}
    constrained = {name for rule in study.constraints[1] for name in rule.names} - configured
    return Task(
        metric=settings.metric,
        study_name=settings.name,
        resources=bundle_of(settings.resources),
        trainable=settings.trainable,
        command=study.command,
        scoring=Scoring(settings.score, settings.mode),
        other_metrics=frozenset({*settings.metrics[1:], *constrained}),
        progress_key=settings.progress.key if settings.progress else None,
        end_at_epochs=settings.end_at_epochs,
        metric_pattern=settings.metric_pattern,
        metric_file=settings.metric_file,
        reuse_process=settings.is_built_in if settings.reuse_process is None else settings.reuse_process,
        imports=study.sources.imports,
        sets_variables=study.sources.sets_variables,
        timeout=settings.timeout,
        memory=settings.resources.memory,
        tracking_uri=tracking_uri,
        masker=settings.masker,
    )


def _tracking_variables(target: Target) -> dict[str, str]:
    credentials = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_TRACKING_")}
    return {**QUIET_MLFLOW, **credentials, "MLFLOW_TRACKING_URI": target.uri}
