"""Every private name of Ray that the driver uses. Ray's workers use none.

Each function says why Ray's public interface is not enough, and has a test in
tests/orchestrator/test_ray_internals.py. pyproject.toml caps Ray's version because of this file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError


def survive_memory_kills(tune_controller: Any) -> None:
    """Make Tune treat any error of a worker's task as the death of that worker.

    Tune expects only `RayActorError` and `RayTaskError`. When Ray's memory monitor kills an actor, the task
    raises `OutOfMemoryError` instead, and Tune then ends its loop and every other trial. No callback or
    setting comes before that. The real error is kept in the attribute `original`.
    """
    manager = tune_controller._actor_manager
    task_failed = manager._actor_task_failed

    def translate(tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):
            original, exception = exception, RayActorError()
            exception.original = original  # type: ignore[attr-defined]
        task_failed(tracked_actor_task=tracked_actor_task, exception=exception)

    manager._actor_task_failed = translate


def apply_embedded_settings() -> None:
    """Make this process use loopback only and send its token, as the embedded Ray's variables say.

    Ray reads those variables only when it is imported, and a program that uses our Python API may have
    imported it already. `ray.init` would then replace a loopback address with the machine's outside address,
    and an older Ray, where tokens are off by default, would send none.
    """
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray._config.initialize("")  # reads the environment again


@contextmanager
def cluster_messages_hidden() -> Iterator[None]:
    """Stop Ray from printing each worker's death, since Schuss reports the cause itself.

    Ray writes these messages straight to standard output, whatever `log_to_driver` and the log level say.
    """
    worker = ray._private.worker
    before, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before


def autoscaler_node_types() -> list[tuple[dict[str, float], float]]:
    """Return the resources and the largest count of each kind of node that an autoscaler can add.

    Ray's public functions describe only the nodes that exist.
    """
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        (dict(group.resources), group.max_count if group.max_count >= 0 else float("inf")) for group in groups
    ]
