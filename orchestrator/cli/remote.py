"""The commands that send a study to a cluster and look after it there."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schuss.orchestrator.cli.common import KeepResults, Overrides, StudyPath, command_for, load, say
from schuss.orchestrator.errors import InputError, Interrupted, plain_errors
from schuss.orchestrator.wording import printable

if TYPE_CHECKING:
    from schuss.cluster.job import Job
    from schuss.cluster.k8s.kube_job import KubeJob
    from schuss.cluster.ray_job import RayJob
    from schuss.orchestrator.study.study_file import StudyFile

app = typer.Typer()
k8s = typer.Typer(help="Run a study on Kubernetes, as a RayJob of KubeRay.", no_args_is_help=True)
app.add_typer(k8s, name="k8s")

Address = Annotated[
    str | None, typer.Option(metavar="URL", help="The Ray dashboard, such as http://HEAD:8265.")
]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="A namespace of Kubernetes.")]
Image = Annotated[str | None, typer.Option(help="An image with Ray and Python 3.11 or later.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start over, and set the stored study aside.")]
Wait = Annotated[bool, typer.Option(help="Follow the study to its end, and exit with its status.")]
Credentials = Annotated[bool, typer.Option(help="Send this shell's variables for the bucket and MLflow.")]


@app.command()
def submit(
    file: StudyPath,
    address: Address = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    keep_results: KeepResults = False,
    wait: Wait = True,
    credentials: Credentials = True,
) -> None:
    """Run a study on a Ray cluster. The same command resumes it."""
    from schuss.orchestrator.launching.place import Place, address_in_environment
    from schuss.orchestrator.launching.sending import Sender

    study = load(file, overrides)
    address = address or address_in_environment() or (Place.of(study) or Place()).address
    if not address:
        raise InputError("give the cluster's address: --address http://HEAD:8265, or RAY_API_SERVER_ADDRESS")
    with plain_errors():
        _see_off(study, Sender(study, say, fresh, credentials, keep_results).submit(address), wait)


@k8s.command()
def launch(
    file: StudyPath,
    image: Image = None,
    context: Context = None,
    namespace: Namespace = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    keep_results: KeepResults = False,
    wait: Wait = True,
    credentials: Credentials = True,
) -> None:
    """Create the study's RayJob. The same command resumes it."""
    from schuss.orchestrator.launching.sending import Sender

    study = load(file, overrides)
    with plain_errors():
        _see_off(
            study,
            Sender(study, say, fresh, credentials, keep_results).launch(image, context, namespace),
            wait,
        )


@k8s.command()
def render(
    file: StudyPath,
    image: Image = None,
    namespace: Namespace = None,
    overrides: Overrides = None,
    credentials: Credentials = True,
    with_secrets: Annotated[
        bool, typer.Option("--with-secrets", help="Print the Secret even if it holds credentials.")
    ] = False,
) -> None:
    """Print the manifests that launch would create. Needs no cluster."""
    from schuss.cluster.k8s.manifests import as_yaml
    from schuss.orchestrator.launching.sending import Sender

    with plain_errors():
        plan = Sender(load(file, overrides), say, with_credentials=credentials).plan_launch(image)
        objects = plan.manifests(namespace)
    if plan.parcel.has_secrets and not with_secrets:
        objects = [manifest for manifest in objects if manifest["kind"] != "Secret"]
        say("The job's Secret is left out, since it holds `env` or credentials. --with-secrets prints it.")
    print(as_yaml(objects), end="")


class Setup(StrEnum):
    RBAC = "rbac"
    MLFLOW = "mlflow"


@k8s.command()
def setup(what: Setup) -> None:
    """Print the Role that a user needs, or an MLflow server with PostgreSQL."""
    print((resources.files("schuss.cluster") / "deploy" / f"{what}.yaml").read_text("utf-8"), end="")


@app.command()
def status(
    file: StudyPath,
    overrides: Overrides = None,
    address: Address = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Say how a submitted or launched study stands."""
    from schuss.orchestrator.launching.sending import where

    with _job(file, overrides, address, context, namespace) as job:
        standing = job.standing()
    lines = [f"The {job} {standing.phase}.", *standing.troubles, f"The study is kept in {where(job)}."]
    print(printable("\n".join(lines)))


@app.command()
def logs(
    file: StudyPath,
    overrides: Overrides = None,
    address: Address = None,
    context: Context = None,
    namespace: Namespace = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the study ends.")] = False,
) -> None:
    """Print the log of a submitted or launched study."""
    from schuss.cluster import job as following

    with _job(file, overrides, address, context, namespace) as job:
        if follow:
            raise typer.Exit(following.follow(job, say, lambda line: print(printable(line), flush=True)))
        if log := job.log():
            print(printable(log), end="")
        else:
            standing = job.standing()
            say("\n".join([f"There is no log: the job {standing.phase}.", *standing.troubles]))


@app.command()
def stop(
    file: StudyPath,
    overrides: Overrides = None,
    address: Address = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Stop a submitted or launched study. Sending it again resumes it."""
    from schuss.cluster.job import wait_for_end

    with _job(file, overrides, address, context, namespace) as job:
        if job.standing().exit_status is None:
            job.stop()
            say(f"Stopping the {job}.")
        standing = wait_for_end(job, say)
    say(f"The job {standing.phase}.")


def _see_off(study: "StudyFile", job: "Job", wait: bool) -> None:
    from schuss.cluster.job import follow
    from schuss.orchestrator.launching.driver import RESULT

    def show(line: str) -> None:
        if line.startswith(RESULT):
            print(printable(line.removeprefix(RESULT)), flush=True)
        else:
            say(line)

    hint = f"`{command_for(study, 'logs')} -f` follows it, and `{command_for(study, 'stop')}` stops it."
    if not wait:
        say(hint)
        return
    try:
        raise typer.Exit(follow(job, say, show))
    except KeyboardInterrupt:
        raise Interrupted(f"the study goes on without this command. {hint}") from None


@contextmanager
def _job(file: Path, overrides: list[str] | None, *where: str | None) -> Iterator["RayJob | KubeJob"]:
    from schuss.orchestrator.launching.place import Place

    study = load(file, overrides)
    if (place := Place.of(study, *where)) is None:
        raise InputError(
            f"{study.settings.name} was not submitted or launched from this folder; "
            "give --address for a Ray cluster, or --namespace for Kubernetes"
        )
    with plain_errors():
        yield place.job(study)
