"""Runs a shipped study on the head. Its settings come from files, since Ray records command lines."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from schuss.cluster.bootstrap import read_orders
from schuss.cluster.project_id import ProjectId
from schuss.orchestrator.errors import Interrupted, SchussError

if TYPE_CHECKING:
    from schuss.orchestrator.study.study_file import StudyFile

STUDY_FOLDER = "study-folder"  # no module's name, since the job's folder is on the import path
STUDY_TEXT = "study.yaml"
RESULT = "[result] "  # marks the lines of a job's log that belong on the laptop's standard output
_FRESH_STARTS = "fresh-starts"


def run(orders: dict[str, Any], text: bytes) -> None:
    from schuss.orchestrator.execution.run import run_study
    from schuss.orchestrator.review.best import best_as_text
    from schuss.orchestrator.study.study_file import StudyFile

    Path(STUDY_FOLDER).mkdir(exist_ok=True)
    os.chdir(STUDY_FOLDER)
    Path(orders["file"]).write_bytes(text)
    project = orders["project"] and ProjectId(*orders["project"])
    study = StudyFile.load(Path(orders["file"]), orders["overrides"], project)
    if orders["fresh"]:
        start_over_once(study, orders["fresh"])
    stored = run_study(study, keep_results=orders["keep_results"])
    for line in best_as_text(stored.history, stored.address).splitlines():
        print(RESULT + line, flush=True)


def start_over_once(study: "StudyFile", token: str) -> None:
    """A retry of the job gets the same orders, and must resume."""
    from schuss.orchestrator.storage.stored_study import storage_of

    storage = storage_of(study)
    with storage.locked(), NamedTemporaryFile() as empty:
        if token in storage.files.names(_FRESH_STARTS):
            return
        if storage.exists():
            print(f"The stored study was set aside as {storage.set_aside()}.", file=sys.stderr)
        storage.files.upload(Path(empty.name), f"{_FRESH_STARTS}/{token}")


def main(folder: Path) -> None:
    orders = read_orders(folder)
    os.environ.update(orders["variables"])
    if orders["pid_file"]:
        with suppress(OSError):  # it serves only a gentle stop
            Path(orders["pid_file"]).write_text(str(os.getpid()))
    try:
        run(orders, (folder / STUDY_TEXT).read_bytes())
    except SchussError as error:
        print(f"schuss: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(Interrupted.exit_status)
    finally:
        if orders["pid_file"]:
            with suppress(OSError):
                Path(orders["pid_file"]).unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
