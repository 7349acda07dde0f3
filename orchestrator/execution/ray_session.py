"""Starts an embedded Ray, or joins the cluster that RAY_ADDRESS names."""

import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from schuss.orchestrator.environment import private_ray_variables, ray_home, variables
from schuss.orchestrator.errors import InputError

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def embedded_ray(**resources: Any) -> Iterator[None]:
    """A Ray that listens on loopback only, calls nothing outside and leaves the user's home alone."""
    with variables(private_ray_variables()), ray_home() as home, _process_group() as group:
        import ray

        from schuss.orchestrator.execution.tune_internals import starting_privately

        try:
            with variables(home), starting_privately(group), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ray.init("local", include_dashboard=False, **_QUIET, **resources)
            yield
        finally:
            ray.shutdown()


@contextmanager
def _process_group() -> Iterator[int]:
    """A group that is killed when we end, however we do. Ray's agents outlive a SIGKILL by many minutes."""
    guard = subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
    )
    try:
        yield guard.pid
    finally:
        guard.communicate(b"\n")


@contextmanager
def ray_session() -> Iterator[dict[str, str] | None]:
    """Yields None on a cluster, and for an embedded Ray the variables that trials must get back."""
    address = os.environ.get("RAY_ADDRESS", "local") or "local"
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield None
    elif address == "local":
        with embedded_ray():
            yield {"HOME": str(Path.home())}
    else:
        with ExitStack() as stack:
            _join(address, stack)
            yield None


def _join(address: str, stack: ExitStack) -> None:
    if address.startswith(("http://", "https://", "ray://")):
        raise InputError(
            f"RAY_ADDRESS is {address}, which is for reaching a cluster from outside. "
            "Use `schuss submit`, or on one of its nodes set it to auto or HOST:6379."
        )
    import ray

    stack.callback(ray.shutdown)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ray.init(address, **_QUIET)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
