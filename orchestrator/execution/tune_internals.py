"""All that the driver needs of Ray beyond its public interface."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.experiment import Trial


def actor_of(trial: Trial) -> Any:
    return trial.temporary_state.ray_actor


def cause_of_death(trial: Trial) -> BaseException | None:
    """Tune tells a scheduler that a trial failed, but leaves the reason in a file."""
    with suppress(OSError, TypeError), open(trial.pickled_error_file, "rb") as file:  # noqa: PTH123
        error = ray.cloudpickle.load(file)
        return getattr(error, "original", error)
    return None


class Controller:
    def __init__(self, wrapper: Any) -> None:
        self._tune = wrapper._tune_controller
        self._survive_memory_kills()

    def next_pending(self) -> Trial | None:
        """The oldest trial that waits for room, which should get a worker that has come free.

        One whose worker is already starting must keep it, or fast trials would never let a new one finish.
        """
        tune = self._tune
        if not tune._actor_cache.num_cached_objects:
            return None
        placed = tune._actor_manager.is_actor_started
        waiting = [
            trial
            for trial in tune._pending_trials
            if trial in tune._trial_to_actor and not placed(tune._trial_to_actor[trial])
        ]
        return min(waiting, key=lambda trial: trial.config["assignment"].number, default=None)

    def forget_finished(self) -> None:
        """Tune keeps every trial in memory and on disk, and writes them all out at the end."""
        tune = self._tune
        finished = tune._stopped_trials | tune._failed_trials
        for trial in finished:
            tune._trials.remove(trial)
            tune._trial_metadata.pop(trial.trial_id, None)
            shutil.rmtree(trial.local_path, ignore_errors=True)
        for group in (tune._live_trials, tune._trials_to_cache, tune._stopped_trials, tune._failed_trials):
            group -= finished

    def kill_actors(self) -> None:
        """Tune would ask each to stop, and wait for a step that may take hours."""
        for actor, _ in list(self._tune._actor_manager._live_actors_to_ray_actors_resources.values()):
            ray.kill(actor)

    def _survive_memory_kills(self) -> None:
        """An actor that Ray's memory monitor kills would end Tune's loop, and every trial with it."""
        manager = self._tune._actor_manager
        task_failed = manager._actor_task_failed

        def translate(tracked_actor_task: Any, exception: Exception) -> None:
            if not isinstance(exception, RayActorError | RayTaskError):
                original, exception = exception, RayActorError()
                exception.original = original  # type: ignore[attr-defined]
            task_failed(tracked_actor_task=tracked_actor_task, exception=exception)

        manager._actor_task_failed = translate


@contextmanager
def starting_privately(process_group: int) -> Iterator[None]:
    """For `ray.init`: loopback only, and out of reach of a signal to our own process group.

    Ray reads its variable for the first only as it is imported. Without the second, `timeout` or a
    shell's `kill %1` would end Ray under a driver that is still winding down.
    """
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    services: Any = ray._private.services
    popen = services.ConsolePopen
    services.ConsolePopen = partial(popen, process_group=process_group)
    try:
        yield
    finally:
        services.ConsolePopen = popen


@contextmanager
def without_cluster_chatter() -> Iterator[None]:
    """Ray prints every worker's death, whatever `log_to_driver` says. We name the cause ourselves."""
    worker: Any = ray._private.worker
    original, worker.print_to_stdstream = worker.print_to_stdstream, lambda *_, **__: None
    try:
        yield
    finally:
        worker.print_to_stdstream = original


def autoscaler_node_types() -> list[tuple[dict[str, float], float]]:
    """The resources and the largest count of each kind of node that an autoscaler can add."""
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        (dict(group.resources), group.max_count if group.max_count >= 0 else float("inf")) for group in groups
    ]
