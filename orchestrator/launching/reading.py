"""A study's history and files from its storage, or from the cluster where that is out of reach."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from schuss.cluster.errors import ClusterError
from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.launching.place import Place
from schuss.orchestrator.model.history import History
from schuss.orchestrator.storage.storage import NoSuchStudy
from schuss.orchestrator.storage.stored_study import StoredStudy
from schuss.orchestrator.study.study_file import StudyFile

if TYPE_CHECKING:
    from schuss.cluster.k8s.kube_job import KubeJob
    from schuss.cluster.ray_job import RayJob

Say = Callable[[str], None]


def find(study: StudyFile, say: Say) -> StoredStudy:
    place = Place.of(study)
    if place is None:
        return StoredStudy.read(study)
    try:
        local = StoredStudy.read(study)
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
        say(f"Going by the earlier run in {local.address}, since {fault}")
        return local


def _on_cluster(study: StudyFile, place: Place, say: Say) -> StoredStudy:
    from schuss.orchestrator.launching import file_errand, journal_dump

    job, history = place.job(study), History()
    say(f"Asking the cluster of the {job}.")
    run, is_running = partial(_run_errand, study, place, job, say), job.standing().exit_status is None
    for record in journal_dump.decode(run(journal_dump.__name__)):
        history.apply(record)
    if not history.run:
        raise NoSuchStudy(f"{study.settings.name} has not begun on the cluster; `schuss status` says why")
    files = file_errand.ClusterFiles(partial(run, file_errand.__name__), job.LARGEST_ANSWER)
    history.present_space = study.space
    return StoredStudy(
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
