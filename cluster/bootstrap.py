"""The entrypoint of every job: `python -m schuss.cluster.bootstrap FOLDER`. FOLDER holds the job's config.

It checks the head's Python and Ray versions, has Ray install missing packages, and starts the job's module.
It must run on an old Python that has only Ray, so that it can report that the version is the problem.
"""

from __future__ import annotations

import json
import logging
import os
import platform
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

CONFIG_FILE = "job.json"
WORKING_DIR = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"  # pip expands it to the job's folder on each node
RUNTIME_ENV = "SCHUSS_RUNTIME_ENV"  # as JSON, what the real program must add to the job's runtime environment
_INSTALL_SECONDS = 3600


def read_job_config(folder: Path) -> dict[str, Any]:
    """Read the config that the client wrote for this job."""
    return json.loads((folder / CONFIG_FILE).read_text("utf-8"))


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
    """Return whether a requirement is satisfied, including the dependencies of its extras."""
    try:
        found = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    extra_dependencies = (
        need
        for need in map(Requirement, found.requires or ())
        if need.marker and any(need.marker.evaluate({"extra": extra}) for extra in requirement.extras)
    )
    return requirement.specifier.contains(found.version, prereleases=True) and all(
        map(is_installed, extra_dependencies)
    )


def torch_pin(requirements: str) -> list[str]:
    """Return the line that holds pip to this machine's torch, unless the study itself asks for another.

    That torch suits the cluster's driver, and one that a package brought along would hide it.
    """
    try:
        version = Version(metadata.version("torch"))
    except metadata.PackageNotFoundError:
        return []
    for line in requirements.splitlines():
        with suppress(InvalidRequirement):  # an option or a path
            need = Requirement(line.partition(" #")[0].strip())
            if need.name.lower() == "torch" and (need.url or not is_installed(need)):
                return []
    return [f"torch=={version.public}"]  # which a worker's build for another device meets too


def main(folder: Path) -> NoReturn:
    """Run the module that the config in `folder` names, after installing what it needs."""
    job = read_job_config(folder)
    if problem := version_problem(platform.python_version().rstrip("+"), metadata.version("ray")):
        _fail(problem)
    arguments = ["-m", job["module"], str(folder), *job["arguments"]]
    missing = [need for need in job["dependencies"] if not is_installed(Requirement(need))]
    if missing or job["has_requirements"]:
        wanted = [*missing, *["the study's requirements"] * job["has_requirements"]]
        print(f"Installing {', '.join(wanted)}.", flush=True)
        requirements = Path(WORKING_DIR, folder, job["requirements_file"])
        pin = torch_pin((folder / job["requirements_file"]).read_text("utf-8"))
        sys.exit(_run_installed([f"-r {requirements}", *pin], arguments, job["uses_workers"]))
    os.execv(sys.executable, [sys.executable, *arguments])


class _RuntimeEnvHolder:
    """An actor that runs in the installed environment, which keeps Ray from deleting that environment."""

    def python_and_path(self) -> tuple[str, str]:
        """Return the environment's Python executable and its PATH."""
        return sys.executable, os.environ["PATH"]


def _run_installed(requirements: list[str], arguments: list[str], on_all_nodes: bool) -> int:
    """Have Ray install the requirements, run Python with them, and return its exit status."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    settings = {"setup_timeout_seconds": _INSTALL_SECONDS, "eager_install": on_all_nodes}
    runtime_env = {"pip": requirements, "config": settings}
    # Without the second, Ray refuses a key that the job's own runtime environment has too.
    os.environ.update({RUNTIME_ENV: json.dumps(runtime_env), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"})
    ray.init(runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    holder: Any = ray.remote(_RuntimeEnvHolder).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        python, path = ray.get(holder.python_and_path.remote())
    except ray.exceptions.RayError as error:
        lines = dict.fromkeys(line.strip() for line in str(error).splitlines() if "ERROR:" in line)
        notes = [
            f"The cluster's {pin} is kept. To replace it, list another torch directly under `requirements`."
            for pin in requirements[1:]
        ]
        _fail("\n".join(["the requirements could not be installed:", *(lines or [str(error)]), *notes]))
    # Ray sends a stop to the child too, and the job's exit status is the child's.
    signal.signal(signal.SIGTERM, lambda *_: None)
    return subprocess.call([python, *arguments], env={**os.environ, "PATH": path})


def _fail(problem: str) -> NoReturn:
    print(f"schuss: {problem}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
