"""A study's history and files from its storage, or from the cluster where that is out of reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from schuss.cluster.errors import ClusterError
from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.launching.place import Place
from schuss.orchestrator.model.history import History
from schuss.orchestrator.storage.storage import NoSuchStudy
from schuss.orchestrator.study.definition import describe
from schuss.orchestrator.study.loading import StudyFile

if TYPE_CHECKING:
    from schuss.cluster.k8s.kube_job import KubeJob
    from schuss.cluster.ray_job import RayJob
    from schuss.orchestrator.launching.file_errand import ClusterFiles
    from schuss.orchestrator.storage.files import Files

Say = Callable[[str], None]


@dataclass(frozen=True)
class Found:
    """A history, and the files that belong to it rather than to a rehearsal of the same name."""

    history: History
    files: "Files | ClusterFiles"
    address: str
    is_running: Callable[[], bool]
    is_on_cluster: bool = False

    @classmethod
    def here(cls, study: StudyFile) -> "Found":
        return cls(study.history(), study.storage.files, study.storage.address, study.storage.is_in_use)


def find(study: StudyFile, say: Say) -> Found:
    place = Place.of(study)
    if place is None:
        return Found.here(study)
    try:
        local = Found.here(study)
    except SchussError as error:
        try:
            return _on_cluster(study, place, say)
        except ClusterError as fault:
            raise InputError(str(fault) if place.since else f"{error}; and {fault}") from None
    if "://" in study.settings.storage or local.history.run["time"] > place.since:
        return local
    try:  # what is here may be a rehearsal from before the study was sent off
        return _on_cluster(study, place, say)
    except ClusterError as fault:
        say(f"Going by the earlier run in {study.storage.address}, since {fault}")
        return local


def _on_cluster(study: StudyFile, place: Place, say: Say) -> Found:
    from schuss.orchestrator.launching import file_errand, journal_dump

    job, history = place.job(study), History()
    say(f"Asking the cluster of the {job}.")
    run, is_running = partial(_run_errand, study, place, job, say), job.standing().exit_status is None
    for record in journal_dump.decode(run(journal_dump.__name__)):
        history.apply(record)
    if not history.run:
        raise NoSuchStudy(f"{study.settings.name} has not begun on the cluster; `schuss status` says why")
    files = file_errand.ClusterFiles(partial(run, file_errand.__name__), job.LARGEST_ANSWER)
    history.present_settings = describe(study)
    return Found(
        history,
        files,
        f"{job.storage}/studies/{history.run.get('stored_as', study.settings.name)}",
        lambda: is_running,
        is_on_cluster=True,
    )


def _run_errand(
    study: StudyFile, place: Place, job: "RayJob | KubeJob", say: Say, module: str, *words: str
) -> str:
    from schuss.cluster.ray_job import RayJob
    from schuss.orchestrator.launching.credentials import variables_for
    from schuss.orchestrator.launching.packing import pack_errand

    if not isinstance(job, RayJob):
        return job.run_beside(module, words, say)
    is_lent = place.has_credentials and "://" in job.storage
    variables = variables_for(study, job.storage, lambda _: None) if is_lent else {}
    return job.run_beside(pack_errand(study, job.storage, variables, module, words), say)
