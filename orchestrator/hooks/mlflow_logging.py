"""Sends what a trial logs through `mlflow` itself to the trial's run.

This file holds all changes that Schuss makes to MLflow, and the only private name of it that the hooks use.
MLflow may be loaded in a trial that never logs, so nothing is opened or asked for until its first use.
"""

import atexit
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from schuss.orchestrator.environment import variables
from schuss.orchestrator.hooks import client
from schuss.orchestrator.model.protocol import AskRunId
from schuss.orchestrator.storage.files import OFFLINE_FOLDER, OFFLINE_STORE
from schuss.orchestrator.tracking.target import store_uri

if TYPE_CHECKING:
    from schuss.orchestrator.hooks.mlflow_store import TrialStore

_RUN_VARIABLE, _URI_VARIABLE = "MLFLOW_RUN_ID", "MLFLOW_TRACKING_URI"
_FIRST_CONTACT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"}  # MLflow's own retries take minutes


class _Redirection:
    """Makes each tracking address in this process lead to the trial's `TrialStore`."""

    def __init__(self, mlflow: ModuleType) -> None:
        # Every tracking call gets its store from this private object. The public plugin interface can only
        # add a scheme of address, for all programs in the environment, and cannot wrap the built-in ones.
        from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

        self.store: TrialStore | None = None
        self.earlier_runs: set[str] = set()  # of the trials that a reused process has run
        self._lock = threading.RLock()
        self._uri = ""
        self._open_store, self._set_uri = _opener(registry), mlflow.set_tracking_uri
        registry.get_store = lambda *_, **__: self._connect()  # type: ignore[method-assign]

        # Artifacts and the model registry are found by the address alone, so that must be ours too.
        for module in (mlflow, mlflow.tracking):
            vars(module)["set_tracking_uri"] = wraps(self._set_uri)(lambda uri: None)
        mlflow.MlflowClient.__init__ = self._with_our_address(mlflow.MlflowClient.__init__)
        os.register_at_fork(after_in_child=self._renew_lock)

    def _with_our_address(self, initialize: Callable[..., None]) -> Callable[..., None]:
        @wraps(initialize)
        def initialize_client(instance: Any, tracking_uri: Any = None, *others: Any, **options: Any) -> None:
            self._connect()
            initialize(instance, self._uri, *others, **options)

        return initialize_client

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _connect(self) -> "TrialStore":
        with self._lock:
            if self.store is None:
                from schuss.orchestrator.hooks.mlflow_store import TrialStore

                self._uri, run = self._find_run()
                self.store = TrialStore(self._open_store(self._uri), run, _trial(), self.earlier_runs)
                self._set_uri(self._uri)
                os.environ["MLFLOW_EXPERIMENT_ID"] = run.info.experiment_id  # traces go there
                os.environ.pop(_RUN_VARIABLE, None)  # `start_run` would resume it in place of nesting a run
                atexit.register(self.store.finish)
            return self.store

    def _find_run(self) -> tuple[str, Any]:
        uri = _trial().info.tracking_uri
        # A process whose parent writes to the offline store must do the same, since they may share run ids.
        if os.environ.get(_URI_VARIABLE) != _offline_uri() and (run_id := _ask_run_id()):
            with suppress(Exception), variables(_FIRST_CONTACT):  # this machine may not reach the tracker
                return uri, self._open_store(uri).get_run(run_id)
        return _offline_uri(), _offline_run(self._open_store)


_redirection: _Redirection | None = None


def install(mlflow: ModuleType) -> None:
    """Redirect MLflow's calls. This is called once in each process of a trial, when `mlflow` is loaded."""
    global _redirection
    _redirection = _redirection or _Redirection(mlflow)


def begin_trial() -> None:
    """Prepare for a command that is about to start, or for the next trial of a reused process."""
    if _trial().info.is_command:
        # These variables are all that reaches an interpreter in which Schuss is not installed.
        uri, run_id = _trial().info.tracking_uri, _ask_run_id()
        if run_id is None:
            from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

            uri, run_id = _offline_uri(), _offline_run(_opener(registry)).info.run_id
        os.environ.update({_RUN_VARIABLE: run_id, _URI_VARIABLE: uri})
    elif _redirection and _redirection.store:
        atexit.unregister(_redirection.store.finish)
        _redirection.earlier_runs.add(_redirection.store.run_id)
        _redirection.store = None


def end_trial() -> None:
    """End the runs that a function has left open, and send what it has logged and is still waiting."""
    if _redirection and _redirection.store:
        mlflow = sys.modules["mlflow"]
        with suppress(Exception):  # a tracker that is down must not fail the trial
            while mlflow.active_run():
                mlflow.end_run()
        _redirection.store.finish()


def _opener(registry: Any) -> Callable[[str], Any]:
    """Return the function that opens a store. Without an artifact root, an older MLflow makes `./mlruns`."""
    return partial(registry.get_store, artifact_uri=tempfile.gettempdir())


def _trial() -> client.Client:
    trial = client.current()
    assert trial
    return trial


def _ask_run_id() -> str | None:
    return _trial().ask(AskRunId()) if _trial().info.tracking_uri else None


def _offline_uri() -> str:
    return store_uri(Path(_trial().info.folder, OFFLINE_FOLDER, OFFLINE_STORE))


def _offline_run(open_store: Callable[[str], Any]) -> Any:
    from schuss.orchestrator.tracking import offline_store

    return offline_store.open_run(Path(_trial().info.folder, OFFLINE_FOLDER), open_store)
