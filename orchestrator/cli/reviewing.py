"""The commands that show what a study found."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schuss.orchestrator.cli.common import AsJson, Overrides, StudyPath, command_for, load, say
from schuss.orchestrator.errors import InputError

if TYPE_CHECKING:
    from schuss.orchestrator.storage.stored_study import StoredStudy

app = typer.Typer()


def _find(file: Path, overrides: list[str] | None) -> "StoredStudy":
    from schuss.orchestrator.launching.reading import find

    return find(load(file, overrides), say)


@app.command()
def trials(
    file: StudyPath,
    overrides: Overrides = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="""Only such trials: "lr < 0.1 and state == 'completed'"."""),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Rising, or best first for value. -NAME is the opposite order."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the first N.")] = None,
) -> None:
    """List every trial, also while the study runs."""
    from schuss.orchestrator.review import selection, tables

    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    history = _find(file, overrides).history
    chosen = selection.select(history, where or (), sort, limit)
    if as_json:
        print(tables.as_json([tables.row_of(trial) for trial in chosen]))
    elif as_csv:
        tables.write_csv(tables.flat_rows(history, chosen), sys.stdout)
    else:
        print(tables.as_text(history, chosen))


@app.command()
def best(
    file: StudyPath,
    overrides: Overrides = None,
    as_json: AsJson = False,
    download: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also copy its checkpoint and other files to this new folder."),
    ] = None,
) -> None:
    """Show the best trial, with its config ready to reuse."""
    from schuss.orchestrator.review import downloading, tables, winner

    found = _find(file, overrides)
    history, address = found.history, found.address
    print(
        tables.as_json(winner.best_as_row(history, address))
        if as_json
        else winner.best_as_text(history, address)
    )
    if download:
        downloading.download_trial(history, found.files, None, download, say)


@app.command()
def download(
    file: StudyPath,
    folder: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    overrides: Overrides = None,
    trial: Annotated[int | None, typer.Option(min=0, metavar="N", help="Default: the best trial.")] = None,
) -> None:
    """Copy a trial's checkpoint, artifacts and other files to a new folder."""
    from schuss.orchestrator.review.downloading import download_trial

    found = _find(file, overrides)
    print(download_trial(found.history, found.files, trial, folder, say))


@app.command()
def report(
    file: StudyPath,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: NAME-report.html")
    ] = None,
) -> None:
    """Write one HTML page with the best trial, advice, pictures and the trials. It works offline."""
    from schuss.orchestrator.review.report import write_report

    found = _find(file, overrides)
    print(write_report(found.history, output, found.is_running()))


@app.command()
def ui(
    file: Annotated[Path | None, typer.Argument(metavar="[STUDY.yaml]", help="Default: ./.schuss")] = None,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Open MLflow's UI on the embedded store."""
    from schuss.orchestrator.launching.location import ClusterLocation
    from schuss.orchestrator.storage.stored_study import storage_of
    from schuss.orchestrator.tracking import ui
    from schuss.orchestrator.tracking.target import STORE_FILE, Target

    store, remedy = Path(".schuss", STORE_FILE).absolute(), "name a study file"
    if file:
        study = load(file, overrides)
        target = Target.of(study)
        if target.store is None:
            print(f"This study is tracked at {target}")
            return
        store = target.store
        remedy = f"`{command_for(study, 'sync' if storage_of(study).exists() else 'run')}` makes it"
        if (cluster := ClusterLocation.of(study)) and cluster.since and "://" not in study.settings.storage:
            remedy = f"it is on the cluster, but `{command_for(study, 'report')}` works from here"
    if not store.exists():
        raise InputError(f"there is no MLflow store at {store}; {remedy}")
    ui.check_port(port)
    say(f"Starting MLflow's UI at http://{ui.HOST}:{port}. Ctrl-C ends it.")
    for name, page in ui.study_pages(store, study.settings.name if file else None).items():
        say(f"  {name}: http://{ui.HOST}:{port}/{page}")
    say('If MLflow shows its pages for GenAI, choose "Model training" at the top left.')
    ui.serve(store, port)
