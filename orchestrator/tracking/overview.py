"""Maintains the overview on a study's parent run: its description, pictures, report and saved view."""

import hashlib
import json
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import summary
from schuss.orchestrator.review.tables import secondary_metrics
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.mlflow_internals import artifact_url, run_page, saved_view_tag, view_page
from schuss.orchestrator.tracking.plot_worker import REPORT, RenderedReport
from schuss.orchestrator.tracking.runs import StudyRun
from schuss.orchestrator.tracking.uploads import send_folder
from schuss.orchestrator.wording import config_line, counted, number, one_line

DESCRIPTION_TAG = "mlflow.note.content"
ERROR_TAG = "pictures_error"
_RENDERED_TAG = "schuss.drawn"
_DESCRIPTION_INTERVAL_SECONDS = 5.0
_FIRST_RENDER_SECONDS, _MIN_RENDER_INTERVAL_SECONDS = 20.0, 30.0
_CPU_SHARE = 0.05  # of one core
_NICENESS = 10
_RENDER_TIMEOUT_SECONDS = 600.0
_MAX_DESCRIPTION_LENGTH = 5000  # older servers truncate a longer tag
_MAX_LIST_ITEMS = 10
_MAX_PARAMETER_COLUMNS = 24


class Overview:
    """Refreshes the parent run's overview as the study changes. Only `finish` waits for the plot worker.

    Args:
        client: The MLflow client.
        parent: The study's parent run.
        journal: The path of the journal, which the plot worker reads.
        history: The study, which the caller keeps up to date.
        run_id: Returns the id of a trial's run, if it has one.
        clock: Returns a time in seconds.
    """

    def __init__(
        self,
        client: MlflowClient,
        parent: StudyRun,
        journal: Path,
        history: History,
        run_id: Callable[[Trial], str | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client, self._parent, self._journal, self._history = client, parent, journal, history
        self._run_id, self._clock = run_id, clock
        self._tags = dict(parent.initial_tags)
        self._rendered, self._error = RenderedReport(), ""
        self._rendered_fingerprint = self._tags.get(_RENDERED_TAG, "")
        self._worker: subprocess.Popen[bytes] | None = None
        self._job: tuple[str, Future[RenderedReport | str]] | None = None  # with its fingerprint
        self._uploader = ThreadPoolExecutor(1)
        self._cached_fingerprint = (0, "")  # a revision and its fingerprint
        self._next_description = 0.0
        self._next_render: float | None = None
        self._has_seen_it_run = self._has_view = False

    def update(self) -> None:
        """Collect finished pictures, start new ones if they are due, and refresh the description."""
        history, now = self._history, self._clock()
        self._has_seen_it_run |= not history.stop
        if self._job and self._job[1].done():
            self._collect()
        if history.stop:  # start now, in parallel with Ray's shutdown and the last uploads
            self._start_final_render()
        elif history.trials and not self._job:
            self._next_render = self._next_render or now + _FIRST_RENDER_SECONDS
            if now >= self._next_render and self._rendered_fingerprint != self._fingerprint():
                self._start_worker(_NICENESS)
        if now >= self._next_description:
            self._write_description()

    def finish(self) -> None:
        """Write the final pictures and description. Every trial must have its run, for the links."""
        self._start_final_render()
        if self._job:
            self._collect()
        self._write_description(is_final=True)

    def close(self) -> None:
        """Kill the plot worker, and wait for any upload to end."""
        self._cancel()
        self._uploader.shutdown()

    def _fingerprint(self) -> str:
        """Return a digest that changes whenever the pictures would. Rerunning a finished study keeps it."""
        history = self._history
        if self._cached_fingerprint[0] != history.revision:
            latest = max((trial.revision for trial in history.trials.values()), default=0)
            parts = [latest, history.run["settings"], history.stop.get("state"), history.stop.get("reason")]
            parts += sorted(version for version, age in history.ages.items() if age)  # the outdated ones
            digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
            self._cached_fingerprint = history.revision, digest
        return self._cached_fingerprint[1]

    def _start_final_render(self) -> None:
        history = self._history
        if self._fingerprint() not in (self._rendered_fingerprint, self._job and self._job[0]):
            self._cancel()
            # Do not delay the exit after Ctrl-C. `schuss sync` can draw the pictures later.
            is_interrupted = self._has_seen_it_run and history.stop.get("state") == "interrupted"
            if not is_interrupted and any(trial.attempts for trial in history.trials.values()):
                self._start_worker(niceness=0)

    def _start_worker(self, niceness: int) -> None:
        module = "schuss.orchestrator.tracking.plot_worker"
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(self._journal), str(niceness)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._job = self._fingerprint(), self._uploader.submit(self._upload_result, self._worker)

    def _cancel(self) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = self._job = None

    def _upload_result(self, worker: "subprocess.Popen[bytes]") -> RenderedReport | str:
        """Wait for the plot worker, and upload its files.

        If it failed, return its error as text, because that must not stop the copying of trials.
        """
        try:
            output, errors = worker.communicate(timeout=_RENDER_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            worker.kill()
            output, errors = worker.communicate()
        if worker.returncode:
            return errors.decode(errors="replace").strip().rpartition("\n")[2] or "the plot worker was killed"
        rendered = RenderedReport(**pickle.loads(output))
        with TemporaryDirectory(prefix="schuss-") as folder:
            for path, data in rendered.files.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_bytes(data)
            send_folder(self._client, self._parent.id, Path(folder))
        return rendered

    def _collect(self) -> None:
        assert self._job
        self._rendered_fingerprint, result = self._job[0], self._job[1].result()
        self._worker = self._job = None
        self._rendered, self._error = (self._rendered, result) if isinstance(result, str) else (result, "")
        self._next_render = self._clock() + max(
            _MIN_RENDER_INTERVAL_SECONDS, self._rendered.cpu_seconds / _CPU_SHARE
        )
        self._next_description = 0.0

    def _write_description(self, is_final: bool = False) -> None:
        history, parent = self._history, self._parent
        self._next_description = self._clock() + _DESCRIPTION_INTERVAL_SECONDS
        if self._tags.get(_RENDERED_TAG) == self._fingerprint():
            return
        if not self._has_view:
            save_view(self._client, parent.experiment, parent.id, history)
            self._has_view = True
        tags = {
            DESCRIPTION_TAG: describe(history, self._rendered, parent.experiment, parent.id, self._run_id)
        }
        tags[_RENDERED_TAG] = self._rendered_fingerprint if is_final and not self._error else ""
        tags[ERROR_TAG] = self._error
        changed = {name: text for name, text in tags.items() if self._tags.get(name, "") != text}
        entries.log(self._client, parent.id, tags=changed)
        self._tags |= changed


def escape(text: Any, width: int = 400) -> str:
    """Escape text for the UI's Markdown. Backslashes would not stop links and emoji, so use entities."""
    special = r"[\\`*\[\]<>&|~#!@$]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+]|(?<=\d)\.(?= )"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", one_line(number(text), width), flags=re.I)


def describe(
    history: History,
    rendered: RenderedReport,
    experiment: str,
    parent: str,
    run_id: Callable[[Trial], str | None],
) -> str:
    """Return the parent run's description in Markdown. The UI at first shows only its top three lines."""

    def link(trial: Trial) -> str:
        found = run_id(trial)
        return f"[trial {trial.number}]({run_page(experiment, found)})" if found else f"trial {trial.number}"

    text = ""
    for block in _blocks(history, rendered, experiment, parent, link):
        if len(text) + len(block) + 2 <= _MAX_DESCRIPTION_LENGTH:  # a truncated block could break a link
            text += block + "\n\n"
    return text.rstrip()


def _blocks(
    history: History, rendered: RenderedReport, experiment: str, parent: str, link: Callable[[Trial], str]
) -> Iterator[str]:
    links = f"[All trials]({view_page(experiment, history.id)})"
    if rendered.titles:
        links += f" · [Report]({run_page(experiment, parent, f'/artifacts/{REPORT}')})"
    next_step = f" **{escape(rendered.advice[0][0])}**" if rendered.advice else ""
    if best := history.best:
        yield (
            f"**Best: {link(best)}, {escape(summary.results(history, best))}** · {links}\n"
            f"{escape(config_line(best.config, history.settings.parameters))}\n"
            f"{escape(summary.reliability(history))}{next_step}"
        )
    else:
        yield f"**{summary.why_no_best(history)}** · {links}"
    yield escape(summary.status(history))
    is_old = rendered.trials != len(history.trials) - len(history.unfinished)
    if rendered.advice:
        lines = [f"- **{escape(headline)}** {escape(rest)}" for headline, rest in rendered.advice[:6]]
        yield f"After {counted(rendered.trials, 'trial')}:\n\n" * is_old + "\n".join(lines)
    yield "\n".join(f"**{title}:** {escape(line)}" for title, line in summary.facts(history).items())
    if len(history.objectives) > 1 and (front := history.front()):
        shown = front[:: -(-len(front) // _MAX_LIST_ITEMS)]
        title = "Pareto front" + f" ({len(shown)} of {len(front)})" * (len(shown) < len(front))
        yield _bullet_list(
            title, (f"{link(trial)}: {escape(summary.results(history, trial))}" for trial in shown)
        )
    if confirmations := history.confirmations()[:_MAX_LIST_ITEMS]:
        yield _bullet_list(
            "Confirmed", (f"{link(each.trial)}: {summary.confirmation(each)}" for each in confirmations)
        )
    for path, title in rendered.titles.items():
        # The count changes the address, so that a browser does not show a cached picture.
        yield f"**{title}**\n![{title}]({artifact_url(parent, path)}&trials={rendered.trials})"


def _bullet_list(title: str, items: Iterable[str]) -> str:
    """Format a titled list. The UI would draw a table with no space between its columns."""
    return f"**{title}**\n\n" + "\n".join(f"- {item}" for item in items)


def save_view(client: MlflowClient, experiment: str, parent: str, history: History) -> None:
    """Save a view of the runs table with this study's trials, best first, and their parameters as columns."""
    settings = history.settings
    columns = ["metrics.`trial/value`", "tags.`state`"]
    columns += [f"metrics.`{entries.safe_key(name)}`" for name in secondary_metrics(history)]
    for name, kind in list(settings.search_space.parameters.items())[:_MAX_PARAMETER_COLUMNS]:
        # A param's column would cut off the exponent of 1.2345678e-05.
        column = (
            f"metrics.`{entries.safe_key(f'config/{name}')}`"
            if kind.ordered
            else f"params.`{entries.safe_key(name)}`"
        )
        columns.append(column)
    columns += ["tags.`feasible`"] * bool(settings.constraints)
    started = time.strftime("%d %b %H:%M", time.localtime(history.created))
    tag = saved_view_tag(
        history.id,
        name=f"{settings.name}, best first ({started})",
        created=entries.milliseconds(history.created),
        run_filter=f"tags.`{entries.PARENT_TAG}` = '{parent}'",
        columns=columns,
        is_ascending=history.sign > 0,
    )
    with suppress(MlflowException):  # a shared server may let us add runs, but not change the experiment
        client.set_experiment_tag(experiment, *tag)
