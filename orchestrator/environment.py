"""Environment variables that keep the embedded parts to themselves."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
_RAY_TOKEN = secrets.token_hex(32)  # one for the process, since an older Ray keeps the first that it reads


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a `with` block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def private_ray_variables() -> dict[str, str]:
    """Return the variables that keep a Ray on loopback and behind a token.

    The token is needed because everyone on a shared machine can reach loopback.
    """
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _RAY_TOKEN,
    }


@contextmanager
def ray_home() -> Iterator[dict[str, str]]:
    """Yield the variables that give Ray's processes a home folder of their own.

    Ray asks cloud metadata addresses for its provider, unless the home holds the file that is made here.
    """
    with tempfile.TemporaryDirectory(prefix="schuss-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
