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
RUNTIME_ENV = "SCHUSS_RUNTIME_ENV"  # as JSON, what the real program must add to the job's runtime environment
_INSTALL_SECONDS = 3600


def read_orders(folder: Path) -> dict[str, Any]:
    return json.loads((folder / ORDERS).read_text("utf-8"))


def version_problem(
    python: str | None = None, ray: str | None = None, where: str = "the cluster"
) -> str | None:
    """Return a message if Schuss cannot run on this Python or Ray. A job cannot install either for itself."""
    (wanted_ray,) = (
        need for need in map(Requirement, metadata.requires("schuss") or ()) if need.name == "ray"
    )
    wanted_python = SpecifierSet(metadata.metadata("schuss")["Requires-Python"])
    for name, found, wanted in (("Python", python, wanted_python), ("Ray", ray, wanted_ray.specifier)):
        if found and not wanted.contains(found, prereleases=True):
            bounds = ",".join(sorted(map(str, wanted), reverse=True))
            return f"wrong {name} version: {where} runs {name} {found}, and Schuss needs {name}{bounds}"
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
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    settings = {"setup_timeout_seconds": _INSTALL_SECONDS, "eager_install": on_all_nodes}
    runtime_env = {"pip": [f"-r {requirements}"], "config": settings}
    # Without the second, Ray refuses a key that the job's own runtime environment has too.
    os.environ.update({RUNTIME_ENV: json.dumps(runtime_env), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"})
    ray.init(runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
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
