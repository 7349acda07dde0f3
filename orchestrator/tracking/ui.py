"""Serves MLflow's UI on the embedded store."""

import os
import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from schuss.orchestrator.environment import QUIET_MLFLOW
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.tracking.address import store_uri
from schuss.orchestrator.tracking.pages import STUDY_TAG, run_page

HOST = "127.0.0.1"
_MOST_PAGES = 8


def study_pages(store: Path, name: str | None) -> dict[str, str]:
    """The pages of the latest studies, by name. Asking through MLflow would add seconds to the start."""
    query = """
        SELECT name, experiment_id, run_uuid, max(start_time) AS start FROM runs JOIN tags USING (run_uuid)
        WHERE key = ? AND lifecycle_stage = 'active' AND name = coalesce(?, name)
        GROUP BY name ORDER BY start DESC LIMIT ?"""
    with closing(sqlite3.connect(store)) as database, suppress(sqlite3.Error):
        rows = database.execute(query, (STUDY_TAG, name, _MOST_PAGES))
        return {study: run_page(experiment, run) for study, experiment, run, _ in rows}
    return {}


def check_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"port {port} cannot be used ({os.strerror(error.errno or 0)}); choose another with --port"
        ) from None


def serve(store: Path, port: int) -> NoReturn:
    """Becomes the server, so that a signal to this process ends it."""
    options = ["--backend-store-uri", store_uri(store), "--host", HOST, "--port", str(port), "--workers", "1"]
    options += ["--no-serve-artifacts", "--default-artifact-root", str(store.with_name("mlartifacts"))]
    options += ["--registry-store-uri", store_uri(store), "--uvicorn-opts", "--log-level warning"]
    environment = {"PYTHONWARNINGS": "ignore", **os.environ, **QUIET_MLFLOW}  # MLflow's own deprecations
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *options], environment)
