"""Opens a study for reading: in its storage, or through helper jobs if only the cluster can reach that."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from schuss.cluster.errors import ClusterError
from schuss.orchestrator.errors import InputError, SchussError, plain_errors
from schuss.orchestrator.launching.location import ClusterLocation
from schuss.orchestrator.model.records import replay
from schuss.orchestrator.storage.storage import NoSuchStudy
from schuss.orchestrator.storage.stored_study import StoredStudy
from schuss.orchestrator.study.study_file import StudyFile

if TYPE_CHECKING:
    from schuss.cluster.job_bundle import JobBundle


def find(study: StudyFile, notify: Callable[[str], None]) -> StoredStudy:
    """Open a study wherever it ran. If it ran both here and on a cluster, open the later of the two."""
    location = ClusterLocation.of(study)
    if location is None:
        return StoredStudy.read(study)
    try:
        local = StoredStudy.read(study)
    except SchussError as local_error:
        try:
            return _read_on_cluster(study, location, notify)
        except ClusterError as error:
            raise InputError(str(error) if location.since else f"{local_error}; and {error}") from None
    if "://" in study.settings.storage or local.history.run["time"] > location.since:
        return local
    try:  # the local study may be a test run from before the submission
        return _read_on_cluster(study, location, notify)
    except ClusterError as error:
        notify(f"Using the earlier run in {local.address}, because {error}")
        return local


def _read_on_cluster(
    study: StudyFile, location: ClusterLocation, notify: Callable[[str], None]
) -> StoredStudy:
    from schuss.cluster.launcher import HelperSpec
    from schuss.orchestrator.launching import helper

    job = location.find_job(study)
    notify(f"Reading the study through the {job}.")
    is_running = job.is_active()

    def run(*arguments: str) -> str:
        def make_bundle() -> "JobBundle":
            from schuss.orchestrator.launching.bundling import bundle_helper

            wanted = location.has_credentials and (location.has_expiring_keys or None)
            return bundle_helper(study, job.storage, wanted, helper.__name__, arguments)

        return job.run_helper(HelperSpec(helper.__name__, arguments, helper.VERSION, make_bundle), notify)

    records = helper.HelperClient(run, job.max_helper_bytes).read_journal()
    history = replay(records, f"the journal in {job.storage} on the cluster")
    if not history.run:
        raise NoSuchStudy(f"{study.settings.name} has not started on the cluster; `schuss status` says why")
    history.present_space = study.masked_space
    # Files are transferred after `find` has returned, so their errors are converted here.
    files = helper.HelperClient(plain_errors()(run), job.max_helper_bytes)
    address = f"{job.storage}/studies/{history.run.get('stored_as', study.settings.name)}"
    return StoredStudy(history, files, address, lambda: is_running, is_on_cluster=True)
