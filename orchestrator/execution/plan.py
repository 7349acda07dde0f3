"""Gathers what the workers must know of a study."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from schuss.orchestrator.environment import QUIET_MLFLOW
from schuss.orchestrator.execution.capacity import bundle_of
from schuss.orchestrator.execution.head_files import HeadFiles, start_file_server
from schuss.orchestrator.execution.host import Plan
from schuss.orchestrator.model.messages import Task
from schuss.orchestrator.storage.files import LocalFiles
from schuss.orchestrator.study.loading import StudyFile
from schuss.orchestrator.tracking.target import Target
from schuss.orchestrator.worker.supervisor import Limits


@contextmanager
def planned(
    study: StudyFile, target: Target, milestones: frozenset[int], embedded: dict[str, str] | None
) -> Iterator[Plan]:
    """`embedded` is None on a cluster, and else holds the variables that trials get back."""
    settings, storage, token = study.settings, study.storage, uuid.uuid4().hex
    server = start_file_server() if embedded is None else None
    is_folder = isinstance(storage.files, LocalFiles)
    for stale in storage.folder.glob(".run-*"):
        stale.unlink()
    marker = storage.folder / f".run-{token}"
    marker.touch()
    # A trial that calls Ray itself joins this one, and starts no other.
    for_ray = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, **(embedded or {})}
    try:
        yield Plan(
            token=token,
            task=_task(study, target, milestones),
            limits=Limits(settings.timeout, settings.resources.memory),
            environment={**_tracking_variables(target), **for_ray, **settings.env},
            bundle=bundle_of(settings.resources),
            workers=settings.resources.workers,
            code_folder=study.folder,
            code_files=list(study.sources.digests),
            code=HeadFiles(server, study.folder) if server else None,
            storage_root=storage.root,
            storage_marker=marker if is_folder else None,
            storage=HeadFiles(server, storage.folder) if server and is_folder else storage.files,
            tracker_node=ray.get_runtime_context().get_node_id() if target.store else None,
        )
    finally:
        marker.unlink(missing_ok=True)
        if server:
            ray.kill(server)


def _task(study: StudyFile, target: Target, milestones: frozenset[int]) -> Task:
    settings, configured = study.settings, {*study.space.parameters, *study.space.constants}
    constrained = {name for rule in study.constraints[1] for name in rule.names} - configured
    return Task(
        trainable=settings.trainable,
        command=study.command.words if study.command else None,
        command_style=settings.command_style,
        command_uses_mlflow=study.command is not None and "mlflow" in study.sources.imports,
        metric=settings.metric,
        other_metrics=frozenset({*settings.metrics[1:], *constrained}),
        mode=settings.mode,
        score=settings.score,
        epochs=settings.epochs,
        tracking_uri=target.uri,
        milestones=milestones,
    )


def _tracking_variables(target: Target) -> dict[str, str]:
    credentials = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_TRACKING_")}
    return {**QUIET_MLFLOW, **credentials, "MLFLOW_TRACKING_URI": target.uri}
