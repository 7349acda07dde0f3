"""A study's RayJob: creating it, reading its state and its log, and stopping it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from schuss.cluster.errors import ClusterError, NoSuchJob
from schuss.cluster.job import INTERRUPTED, POLL_SECONDS, JobStatus, exit_status_of
from schuss.cluster.k8s import manifests
from schuss.cluster.k8s.api import Denied, KubeApi, Refusal
from schuss.cluster.k8s.manifests import CONTAINER, INSTANCE, MANAGER, QUEUE, ROLE, STORAGE, Launch, Manifest
from schuss.cluster.k8s.patching import patched
from schuss.cluster.k8s.troubles import event_troubles, pod_troubles
from schuss.cluster.parcel import job_name
from schuss.cluster.project_id import ProjectId

OPERATOR_SECONDS = 30  # it takes up a new RayJob within a second or two
_DELETION_SECONDS = 120
_PHASES = {
    "Initializing": "waits for its pods",
    "Running": "is running",
    "Retrying": "has failed, and resumes on a new cluster",
}


class KubeJob:
    LARGEST_ANSWER = 7 * 10**6  # of an errand: in base64 it must fit the 10 MiB at which nodes cut a log

    def __init__(self, api: KubeApi, ray_job: Manifest) -> None:
        self._api, self._ray_job, self.name = api, ray_job, ray_job["metadata"]["name"]
        self._first_seen = time.monotonic()

    def __str__(self) -> str:
        return f"RayJob {self.name} in namespace {self._api.namespace}"

    @property
    def storage(self) -> str:
        return self._ray_job["metadata"]["annotations"][STORAGE]

    @classmethod
    def latest(cls, api: KubeApi, study: str, project: ProjectId | None = None) -> "KubeJob":
        ray_job = api.get("RayJob", job_name(_free_name(api, study, project)))
        if ray_job is None:
            raise NoSuchJob(f"namespace {api.namespace} has no RayJob of {study}")
        return cls(api, _ours(ray_job))

    @classmethod
    def launch(cls, api: KubeApi, launch: Launch) -> tuple["KubeJob", bool]:
        """Returns the study's job, and whether it is new rather than one that was running already."""
        launch = replace(launch, study=_free_name(api, launch.study, launch.project))
        ray_job, *belongings = launch.manifests()
        last = None
        with suppress(NoSuchJob):
            last = cls.latest(api, launch.study)
        if last and not _has_ended(last._ray_job):
            return last, False
        _rehearse(api, launch, [ray_job, *belongings])
        if last:
            last._delete()
        try:
            job = cls(api, api.create(ray_job))
        except Refusal as refusal:
            if refusal.status != 409:
                raise
            return cls.latest(api, launch.study), False
        try:
            for manifest in belongings:
                api.delete(manifest["kind"], manifest["metadata"]["name"])
                api.create(job._owned(manifest))
        except BaseException:
            api.delete("RayJob", job.name)  # its pods would wait for ever
            raise
        return job, True

    def standing(self) -> JobStatus:
        ray_job = self._api.get("RayJob", self.name)
        if ray_job is None or ray_job["metadata"]["uid"] != self._ray_job["metadata"]["uid"]:
            return JobStatus("was deleted", INTERRUPTED)
        self._ray_job, status = ray_job, ray_job.get("status", {})
        phase = status.get("jobDeploymentStatus", "")
        if _has_ended(ray_job):
            return _ending(status)
        if not status:
            return self._without_operator()
        if ray_job["spec"].get("suspend"):
            queue = ray_job["metadata"]["labels"].get(QUEUE)
            return JobStatus(f"waits in the queue {queue}" if queue else "is stopping")
        return JobStatus(_PHASES.get(phase, "is starting"), None, tuple(dict.fromkeys(self._troubles())))

    def log(self) -> str:
        started = [pod for pod in self._pods("submitter") if pod["status"]["phase"] != "Pending"]
        return self._api.log(started[-1]["metadata"]["name"], CONTAINER) if started else ""

    def stop(self) -> None:
        if QUEUE in self._ray_job["metadata"]["labels"] or not self._ray_job.get("status"):
            self._delete()  # Kueue would undo a suspension, and no operator is there to act on one
        else:
            self._api.patch("RayJob", self.name, {"spec": {"suspend": True}})

    def run_beside(self, module: str, words: Sequence[str], say: Callable[[str], None]) -> str:
        """Runs a module of the job's code in a pod that sees its storage, and returns the log."""
        heads = [pod for pod in self._pods("head") if pod["status"]["phase"] == "Running"]
        node = heads[-1]["spec"].get("nodeName") if heads else None  # a volume may attach to one node only
        pod = self._api.create(self._owned(manifests.errand_pod(self._ray_job, module, words, node)))
        name, deadline = pod["metadata"]["name"], time.monotonic() + manifests.ERRAND_SECONDS
        told: set[str] = set()
        try:
            while pod["status"]["phase"] not in ("Succeeded", "Failed"):
                for trouble in set(pod_troubles(pod)) - told:
                    say(trouble)
                    told.add(trouble)
                time.sleep(POLL_SECONDS)
                now = self._api.get("Pod", name)
                if now is None or time.monotonic() > deadline:
                    raise ClusterError(f"the pod {name}, which was to open the study, did not run")
                pod = now
            return self._api.log(name, CONTAINER)
        finally:
            self._api.delete("Pod", name)

    def _without_operator(self) -> JobStatus:
        if time.monotonic() - self._first_seen < OPERATOR_SECONDS:
            return JobStatus("waits for the KubeRay operator to take it up")
        trouble = (
            f"No KubeRay operator has taken up the job in {OPERATOR_SECONDS} s: it is not running, or does "
            f"not watch namespace {self._api.namespace}. `schuss stop` removes the job."
        )
        return JobStatus("has not started, and will when the operator runs", 2, (trouble,))

    def _troubles(self) -> Iterator[str]:
        try:
            pods = self._pods()
            for pod in pods:
                yield from pod_troubles(pod)
            uids = {each["metadata"]["uid"] for each in (self._ray_job, *pods)}
            events = self._api.find("Event", field_selector="type=Warning")
            yield from event_troubles(events, uids, self._ray_job["status"].get("rayClusterName"))
        except Denied as denied:
            yield f"The job's pods cannot be watched: {denied}"

    def _pods(self, role: str | None = None) -> list[Manifest]:
        """From the oldest, without those of an earlier launch that are still on their way out."""
        selector = f"{MANAGER}=schuss,{INSTANCE}={self.name}" + (f",{ROLE}={role}" if role else "")
        pods = sorted(self._api.find("Pod", label_selector=selector), key=_birth)
        return [pod for pod in pods if _birth(pod) >= _birth(self._ray_job)]

    def _owned(self, manifest: Manifest) -> Manifest:
        uid = self._ray_job["metadata"]["uid"]
        owner = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": self.name, "uid": uid}
        return patched(manifest, {"metadata": {"ownerReferences": [owner]}})

    def _delete(self) -> None:
        uid, deadline = self._ray_job["metadata"]["uid"], time.monotonic() + _DELETION_SECONDS
        self._api.delete("RayJob", self.name, uid)
        while (found := self._api.get("RayJob", self.name)) and found["metadata"]["uid"] == uid:
            if time.monotonic() > deadline:
                raise ClusterError(f"the {self} is not being deleted; is the KubeRay operator running?")
            time.sleep(POLL_SECONDS)


def _rehearse(api: KubeApi, launch: Launch, objects: list[Manifest]) -> None:
    """Has the server check everything before anything changes. It checks pod templates only as pods."""
    claim = None if "://" in launch.storage else launch.options.volume
    with suppress(Denied):
        if claim and api.get("PersistentVolumeClaim", claim) is None:
            raise ClusterError(
                f"kubernetes.volume: namespace {api.namespace} has no PersistentVolumeClaim {claim}"
            )
    for manifest in objects:
        try:
            api.create(manifest, dry_run=True)
        except Refusal as refusal:
            if refusal.status != 409:
                raise
    for template in manifests.pod_templates(objects[0]):
        try:
            api.create(manifests.pod_from(template, launch.name), dry_run=True)
        except Refusal as refusal:
            if not isinstance(refusal, Denied) and "exceeded quota" not in str(refusal):  # room may come
                raise


def _free_name(api: KubeApi, study: str, project: ProjectId | None) -> str:
    """Return the name that a study's RayJob is made from, which has a suffix if another project has the plain one."""
    if project is None:
        return study
    plain = api.get("RayJob", job_name(study)) or {"metadata": {}}
    owner = plain["metadata"].get("annotations", {}).get(manifests.PROJECT)
    is_taken = owner is not None and not project.matches([owner])
    return (
        project.own_name(study) if is_taken or api.get("RayJob", job_name(project.own_name(study))) else study
    )


def _ours(ray_job: Manifest) -> Manifest:
    metadata = ray_job["metadata"]
    if metadata.get("labels", {}).get(MANAGER) != "schuss":
        raise ClusterError(
            f"the RayJob {metadata['name']} was not made by Schuss; give the study another name"
        )
    return ray_job


def _birth(manifest: Manifest) -> str:
    return manifest["metadata"]["creationTimestamp"]


def _has_ended(ray_job: Manifest) -> bool:
    phase = ray_job.get("status", {}).get("jobDeploymentStatus")
    is_stopped = (
        phase == "Suspended" and ray_job["spec"].get("suspend") and QUEUE not in ray_job["metadata"]["labels"]
    )
    return bool(is_stopped) or phase in ("Complete", "Failed", "ValidationFailed")


def _ending(status: Manifest) -> JobStatus:
    phase, message = status["jobDeploymentStatus"], status.get("message", "")
    if phase == "ValidationFailed":
        return JobStatus("was refused by the KubeRay operator", 2, (message,))
    if phase != "Failed":
        has_finished = status.get("jobStatus") == "SUCCEEDED"
        return JobStatus("has finished", 0) if has_finished else JobStatus("was stopped", INTERRUPTED)
    if code := re.search(r"failed with exit code (-?\d+)", message):
        return JobStatus(f"has failed with exit status {code[1]}", exit_status_of(int(code[1])))
    return JobStatus("has failed", 1, (f"{status.get('reason')}: {message}",))
