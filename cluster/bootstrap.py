"""A job's entrypoint: `python -m schuss.cluster.bootstrap FOLDER`, where FOLDER holds its orders.

It checks the head's versions, has Ray install what is missing, and starts the real program.
It must run on an old Python that has nothing but Ray, so as to say that this is the trouble.
"""

from __future__ import annotations

import json
import logging
import os
import platform
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ORDERS = "orders.json"
WORKING_DIR = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"  # Ray and pip put in the job's folder on each node
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # how the Jobs API hands a driver its runtime environment
_INSTALL_SECONDS = 3600


def read_orders(folder: Path) -> dict[str, Any]:
    return json.loads((folder / ORDERS).read_text("utf-8"))


def version_problem(python: str | None = None, ray: str | None = None) -> str | None:
    """Neither of these two can be installed for one job."""
    (wanted_ray,) = (
        need for need in map(Requirement, metadata.requires("schuss") or ()) if need.name == "ray"
    )
    wanted_python = SpecifierSet(metadata.metadata("schuss")["Requires-Python"])
    for name, found, wanted in (("Python", python, wanted_python), ("Ray", ray, wanted_ray.specifier)):
        if found and not wanted.contains(found, prereleases=True):
            return f"wrong {name} version: the cluster runs {name} {found}, and Schuss needs {wanted}"
    return None


def is_installed(requirement: Requirement) -> bool:
    try:
        found = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    of_extras = (
        need
        for need in map(Requirement, found.requires or ())
        if need.marker and any(need.marker.evaluate({"extra": extra}) for extra in requirement.extras)
    )
    return requirement.specifier.contains(found.version, prereleases=True) and all(
        map(is_installed, of_extras)
    )


def main(folder: Path) -> NoReturn:
    orders = read_orders(folder)
    if problem := version_problem(platform.python_version().rstrip("+"), metadata.version("ray")):
        _refuse(problem)
    arguments = ["-m", orders["module"], str(folder), *orders["words"]]
    missing = [need for need in orders["needs"] if not is_installed(Requirement(need))]
    if missing or orders["has_requirements"]:
        wanted = [*missing, *["the study's requirements"] * orders["has_requirements"]]
        print(f"Installing {', '.join(wanted)}.", flush=True)
        requirements = Path(WORKING_DIR, folder, orders["requirements_file"])
        sys.exit(_run_installed(requirements, arguments, orders["uses_workers"]))
    os.execv(sys.executable, [sys.executable, *arguments])


class _Lodger:
    """An actor that lives in the installed environment, which keeps Ray from evicting it."""

    def look_around(self) -> tuple[str, str]:
        return sys.executable, os.environ["PATH"]


def _run_installed(requirements: Path, arguments: list[str], on_all_nodes: bool) -> int:
    import ray
    from ray.runtime_env import RuntimeEnv
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    settings = {"setup_timeout_seconds": _INSTALL_SECONDS, "eager_install": on_all_nodes}
    config = json.loads(os.environ[_JOB_CONFIG])
    config["runtime_env"].update(RuntimeEnv(pip=[f"-r {requirements}"], config=settings).to_dict())
    os.environ[_JOB_CONFIG] = json.dumps(config)
    ray.init(log_to_driver=False, logging_level=logging.ERROR)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    lodger: Any = ray.remote(_Lodger).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        python, path = ray.get(lodger.look_around.remote())
    except ray.exceptions.RayError as error:
        lines = dict.fromkeys(line.strip() for line in str(error).splitlines() if "ERROR:" in line)
        _refuse("the requirements could not be installed:\n" + ("\n".join(lines) or str(error)))
    # Ray sends a stop to the child too, and the job's exit status is the child's.
    signal.signal(signal.SIGTERM, lambda *_: None)
    return subprocess.call([python, *arguments], env={**os.environ, "PATH": path})


def _refuse(problem: str) -> NoReturn:
    print(f"schuss: {problem}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
