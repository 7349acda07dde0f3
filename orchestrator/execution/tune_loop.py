"""Plugs a coordinator into a Ray Tune `Tuner`: one Tune trial for each attempt at one of ours."""

import logging
import tempfile
import warnings
from typing import Any

import ray
from ray import tune
from ray.exceptions import OutOfMemoryError, RayTaskError
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from schuss.orchestrator.environment import variables
from schuss.orchestrator.execution import tune_internals
from schuss.orchestrator.execution.coordinator import Coordinator
from schuss.orchestrator.execution.host import Plan
from schuss.orchestrator.execution.worker import Worker

_HEAD = "node:__internal_head__"
_TUNE_SETTINGS = {
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the coordinator sets the limit
    "TUNE_GLOBAL_CHECKPOINT_S": "1e12",  # the journal is the only snapshot
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output ignores verbose=0
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}


class _Unsaved:
    """Tune pickles and copies its parts. These are only doors to the coordinator."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Dispatcher(_Unsaved, Searcher):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self._coordinator = coordinator

    def suggest(self, trial_id: str) -> Any:
        if assignment := self._coordinator.assign():
            return {"assignment": assignment}
        return Searcher.FINISHED if self._coordinator.is_done else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The coordinator has already told the study's searcher."""

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # which tells Tune that there is nothing to save


class _Receiver(_Unsaved, FIFOScheduler):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self._coordinator = coordinator
        self.controller: tune_internals.Controller | None = None

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        self.controller = self.controller or tune_internals.Controller(tune_controller)
        self.controller.forget_finished()
        return self.controller.next_pending()

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        batch, actor = result["batch"], tune_internals.actor_of(trial)
        self._coordinator.receive(_number(trial), batch, actor.answer.remote)
        return self.STOP if batch.outcome else self.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        error = tune_internals.cause_of_death(trial)
        if isinstance(error, RayTaskError):
            reason = f"its worker failed with {error.cause!r}"
        elif isinstance(error, OutOfMemoryError):
            reason = "its node ran out of memory, and Ray ended it"
        else:
            reason = "its node or its Ray worker died"
        self._coordinator.lose(_number(trial), reason, is_memory=isinstance(error, OutOfMemoryError))


class _Ticker(_Unsaved, tune.Stopper):
    """Tune asks its stopper at every turn of its loop, at least ten times a second."""

    def __init__(self, coordinator: Coordinator, receiver: _Receiver) -> None:
        self._coordinator, self._receiver = coordinator, receiver

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self._coordinator.tick()
        if self._coordinator.halt and self._receiver.controller:
            self._receiver.controller.kill_actors()
        return self._coordinator.halt is not None


def _number(trial: Trial) -> int:
    return trial.config["assignment"].number


def run_on_tune(coordinator: Coordinator, plan: Plan) -> None:
    # Ray Train places a trial's several workers itself, and its caller should outlive their nodes.
    bundle = dict(plan.bundle) if plan.workers == 1 else {_HEAD: 0.001}

    class StudyWorker(Worker):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            return tune.PlacementGroupFactory([bundle])

    StudyWorker.plan = ray.put(plan)
    receiver = _Receiver(coordinator)
    with (
        tempfile.TemporaryDirectory(prefix="schuss-") as scratch,
        variables(_TUNE_SETTINGS),
        tune_internals.without_cluster_chatter(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        tune.Tuner(
            StudyWorker,
            tune_config=tune.TuneConfig(
                search_alg=_Dispatcher(coordinator),
                scheduler=receiver,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                stop=_Ticker(coordinator, receiver),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
