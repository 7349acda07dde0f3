"""Sends a study to a Ray cluster or to Kubernetes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from schuss.cluster.k8s import manifests
from schuss.cluster.k8s.sizing import Demand
from schuss.cluster.parcel import Parcel
from schuss.cluster.ray_api import RayApi
from schuss.cluster.ray_job import LARGEST_PARCEL, RayJob
from schuss.orchestrator.controller.budget import most_parallel
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.launching.credentials import variables_for
from schuss.orchestrator.launching.packing import pack_study
from schuss.orchestrator.launching.place import Place
from schuss.orchestrator.storage.storage import PERSISTENT_ROOT
from schuss.orchestrator.storage.stored_study import open_storage
from schuss.orchestrator.study.identity import remember
from schuss.orchestrator.study.study_file import StudyFile

if TYPE_CHECKING:
    from schuss.cluster.k8s.kube_job import KubeJob

_VOLUME_FOLDER = "/mnt/schuss"
_DEFAULT_PARALLEL = 4  # on Kubernetes nothing says how much fits


@dataclass(frozen=True)
class Sender:
    study: StudyFile
    say: Callable[[str], None]
    fresh: bool = False
    with_credentials: bool = True
    keep_results: bool = False

    def submit(self, address: str) -> RayJob:
        storage = self.study.settings.storage
        if "://" not in storage and not storage.startswith(("/", "~")):
            storage = PERSISTENT_ROOT.as_posix()  # Ray evicts the job's own folder
        api = RayApi(address)
        parcel = self._pack(storage, LARGEST_PARCEL)
        job, is_new = RayJob.submit(api, self.study.settings.name, storage, parcel, self.study.project)
        self._announce(job, is_new, storage, Place(api.address, has_credentials=self.with_credentials))
        return job

    def launch(self, image: str | None, context: str | None, namespace: str | None) -> "KubeJob":
        from schuss.cluster.k8s.api import KubeApi
        from schuss.cluster.k8s.kube_job import KubeJob

        launch = self.plan_launch(image)
        api = KubeApi(context, namespace)
        job, is_new = KubeJob.launch(api, launch)
        self._announce(job, is_new, launch.storage, Place(None, api.context, api.namespace))
        return job

    def plan_launch(self, image: str | None) -> manifests.Launch:
        settings, options = self.study.settings, self.study.settings.kubernetes
        if not (image := image or options.image):
            raise InputError("give an image with Ray and Python 3.11 or later: --image, or kubernetes.image")
        if settings.resources.accelerator and not options.node_selector:
            self.say(
                "Kubernetes does not know resources.accelerator: if the cluster has other GPUs than "
                f"{settings.resources.accelerator}, set kubernetes.node_selector."
            )
        storage = self._storage_on_kubernetes()
        parcel = self._pack(storage, manifests.LARGEST_PARCEL, manifests.PID_FILE)
        return manifests.Launch(
            settings.name, image, storage, self._demand(), options, parcel, self.study.project
        )

    def _storage_on_kubernetes(self) -> str:
        storage = self.study.settings.storage
        if "://" in storage:
            return storage
        if not self.study.settings.kubernetes.volume:
            raise self.study.document.error(
                ("storage",),
                "a folder in a pod is lost with the pod, and the results with it. Name a "
                "PersistentVolumeClaim in kubernetes.volume, or make storage an s3:// or gs:// address.",
            )
        return storage if storage.startswith("/") else _VOLUME_FOLDER

    def _demand(self) -> Demand:
        settings, each = self.study.settings, self.study.settings.resources
        parallel = int(min(most_parallel(settings), settings.parallel or _DEFAULT_PARALLEL))
        return Demand(each.cpus, each.gpus, each.memory, each.accelerator, each.workers, parallel)

    def _pack(self, storage: str, limit: int, pid_file: str | None = None) -> Parcel:
        if "://" in storage:
            open_storage(storage, self.study.settings.name, self.study.folder)  # checks only its form
        variables = variables_for(self.study, storage, self.say) if self.with_credentials else {}
        return pack_study(
            self.study, storage, variables, self.fresh, self.keep_results, limit // 2, self.say, pid_file
        )

    def _announce(self, job: "RayJob | KubeJob", is_new: bool, storage: str, place: Place) -> None:
        if not is_new and job.storage != storage:
            raise InputError(
                f"another study of this name, kept in {job.storage}, is running as the {job}; "
                "give this one another name"
            )
        place.remember(self.study)
        if self.study.project:
            remember(self.study.project, self.study.folder)
        if is_new:
            self.say(f"Created the {job}. The study is kept in {where(job)}.")
        elif self.fresh:
            raise InputError(f"the study is running as the {job}; `schuss stop` it before --fresh")
        else:
            self.say(
                f"The study is already running as the {job}, so nothing was sent. "
                "Changes take effect after `schuss stop` and this command."
            )


def where(job: "RayJob | KubeJob") -> str:
    if "://" in job.storage:
        return job.storage
    return job.storage + (" on the head" if isinstance(job, RayJob) else " on the head's volume")
