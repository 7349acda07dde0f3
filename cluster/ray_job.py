"""A study as a job on a running Ray cluster."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from schuss.cluster.errors import ClusterError, NoSuchJob
from schuss.cluster.job import INTERRUPTED, JobStatus, exit_status_of, wait_for_end
from schuss.cluster.parcel import Parcel, archive, digest, entrypoint, job_name
from schuss.cluster.project_id import ProjectId
from schuss.cluster.ray_api import RayApi

LARGEST_PARCEL = 100 * 10**6  # the dashboard takes no larger request
_PRIVATE = "private-files"
_PROJECT = "schuss.project"
_STUDY, _STORAGE, _NUMBER = "schuss.study", "schuss.storage", "schuss.number"
_STANDINGS = {
    "PENDING": JobStatus("is starting"),
    "RUNNING": JobStatus("is running"),
    "SUCCEEDED": JobStatus("has finished", 0),
    "STOPPED": JobStatus("was stopped", INTERRUPTED),
}


class RayJob:
    LARGEST_ANSWER = 250 * 10**6  # of an errand, whose whole log the head reads into its memory

    def __init__(self, api: RayApi, name: str, metadata: dict[str, str]) -> None:
        self._api, self.name, self._metadata = api, name, metadata

    def __str__(self) -> str:
        return f"Ray job {self.name} at {self._api.address}"

    @property
    def storage(self) -> str:
        return self._metadata[_STORAGE]

    @classmethod
    def latest(cls, api: RayApi, study: str, project: ProjectId | None = None) -> "RayJob":
        """Return the last job of a study. Those that other projects submitted under its name do not count."""
        for job in cls._all(api, study):
            if project is None or _PROJECT not in job._metadata or project.matches([job._metadata[_PROJECT]]):
                return job
        raise NoSuchJob(f"the cluster at {api.address} has no job of {study}")

    @classmethod
    def _all(cls, api: RayApi, study: str) -> list["RayJob"]:
        """Return the jobs with this study's name, the last one first."""
        jobs = [job for job in api.ask("GET", "jobs/") if _is_submission_of(job, study)]
        jobs.sort(key=lambda job: -int(job["metadata"][_NUMBER]))
        return [cls(api, job["submission_id"], job["metadata"]) for job in jobs]

    @classmethod
    def submit(
        cls, api: RayApi, study: str, storage: str, parcel: Parcel, project: ProjectId | None = None
    ) -> tuple["RayJob", bool]:
        """Return the study's job, and whether it is new rather than one that was running already."""
        with suppress(NoSuchJob):
            if (last := cls.latest(api, study, project)).standing().exit_status is None:
                return last, False
        number = 1 + max((int(job._metadata[_NUMBER]) for job in cls._all(api, study)), default=0)
        metadata = {_STUDY: study, _STORAGE: storage, _NUMBER: str(number)}
        # Two who submit at once choose the same name, and Ray takes only one.
        job = cls(
            api,
            f"schuss-{job_name(study)}-{number}",
            metadata | ({_PROJECT: str(project)} if project else {}),
        )
        try:
            job._start(parcel)
        except ClusterError:
            with suppress(NoSuchJob):
                if (rival := cls.latest(api, study, project)).name == job.name:
                    return rival, False
            raise
        return job, True

    def standing(self) -> JobStatus:
        try:
            job = self._api.ask("GET", f"jobs/{self.name}")
        except NoSuchJob:
            return JobStatus("is no longer known to the cluster; submit the study again to resume it", 1)
        if job["status"] in _STANDINGS:
            return _STANDINGS[job["status"]]
        code = job.get("driver_exit_code")
        if code is None:
            return JobStatus("has failed", 1, (job["message"],))
        return JobStatus(f"has failed with exit status {code}", exit_status_of(code))

    def log(self) -> str:
        try:
            return self._api.ask("GET", f"jobs/{self.name}/logs")["logs"]
        except NoSuchJob:
            return ""

    def stop(self) -> None:
        self._api.ask("POST", f"jobs/{self.name}/stop")

    def run_beside(self, parcel: Parcel, say: Callable[[str], None]) -> str:
        """Runs a short job on the same head, and returns its log."""
        errand = RayJob(self._api, f"schuss-errand-{uuid.uuid4().hex}", {})
        errand._start(parcel)
        standing = wait_for_end(errand, say)
        log = errand.log()
        self._api.ask("DELETE", f"jobs/{errand.name}")
        return "\n".join([log, *standing.troubles])

    def _start(self, parcel: Parcel) -> None:
        # Whoever lists the jobs sees their entrypoints and variables, but not their files.
        private = {f"{_PRIVATE}/{name}": text for name, text in parcel.private.items()}
        data = archive({**parcel.code, **private}, LARGEST_PARCEL)
        package = f"_ray_pkg_{digest(data)}.zip"
        self._api.ask("PUT", f"packages/gcs/{package}", data=data)
        # By default Ray kills a job three seconds after it asked it to stop.
        runtime_env = {"working_dir": f"gcs://{package}", "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}}
        request = {"submission_id": self.name, "entrypoint": entrypoint(_PRIVATE), "metadata": self._metadata}
        self._api.ask("POST", "jobs/", json=request | {"runtime_env": runtime_env})


def _is_submission_of(job: dict[str, Any], study: str) -> bool:
    """A job's drivers are listed too, with its metadata."""
    return job["type"] == "SUBMISSION" and (job["metadata"] or {}).get(_STUDY) == study
