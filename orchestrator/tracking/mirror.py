"""Makes MLflow equal to the journal, from wherever it stands. Sending twice changes nothing."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Self

from mlflow.entities import ViewType

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.retention import worth_keeping
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.storage.journal import JournalReader
from schuss.orchestrator.storage.storage import Storage
from schuss.orchestrator.tracking import entries, keepsakes
from schuss.orchestrator.tracking.connection import connect, search
from schuss.orchestrator.tracking.overview import Overview
from schuss.orchestrator.tracking.study_run import StudyRun
from schuss.orchestrator.tracking.target import Target
from schuss.orchestrator.tracking.trial_run import NUMBER_TAG, TrialRun

_ROUND_SECONDS = 1.0
_UPLOADS_AT_ONCE = 4


def _for_a_round(numbers: list[int]) -> Iterator[int]:
    deadline = time.monotonic() + _ROUND_SECONDS
    for number in numbers:
        yield number
        if time.monotonic() > deadline:
            return


class Mirror:
    """Serves one connection. After a fault a new one asks MLflow what it has."""

    def __init__(
        self, target: Target, storage: Storage, code_folder: Path, tell: Callable[..., None]
    ) -> None:
        self._files, self._code_folder, self._tell = storage.files, code_folder, tell
        self._client, experiment = connect(target)
        self._parent = StudyRun(
            self._client, experiment, storage.name, next(JournalReader(storage.journal).read())
        )
        self._reader, self._history = JournalReader(storage.journal), History(keep_reports=True)
        self._runs: dict[int, TrialRun] = {}
        self._behind: dict[int, int] = {}  # by trial, the first record that MLflow may lack
        self._uploader = ThreadPoolExecutor(_UPLOADS_AT_ONCE)
        self._overview = Overview(
            self._client,
            self._parent,
            storage.journal,
            self._history,
            lambda trial: self._runs[trial.number].id,
        )

    def __enter__(self) -> Self:
        self._read()
        self._find_runs()
        return self

    def __exit__(self, *_: object) -> None:
        self._overview.close()
        self._uploader.shutdown(cancel_futures=True)

    def catch_up(self) -> bool:
        """Works for about a second, and returns whether MLflow is level with the journal."""
        self._read()
        created, unfinished = {}, self._history.unfinished
        if (
            self._history.leader
            and unfinished
            and not self._history.stop
            and self._history.settings.is_built_in
        ):
            keepsakes.load_exporter()
        # Running trials first: people watch their curves, and they may wait for their run.
        running = [number for number in unfinished if number in self._behind]
        ended = [number for number in self._behind if number not in unfinished]
        for number in chain(running, _for_a_round(ended)):
            run = self._runs[number]
            is_new = run.id is None
            if is_new:
                run.create(self._parent.experiment, self._parent.id)
            if run.is_deleted or run.update(self._files, self._uploader):
                del self._behind[number]
                self._release(run)
            if is_new:
                created[number] = run.id
        if created:
            self._tell(parent=self._parent.id, runs=created)
        self._update_parent()
        if self._behind and all(self._runs[number].is_uploading for number in self._behind):
            time.sleep(0.02)
        return not self._behind

    def finish(self) -> None:
        self._update_parent(at_once=True)
        if self._history.stop.get("state") == "finished":
            self._send_keepsakes()
        if self._history.run:
            self._overview.finish()

    def _send_keepsakes(self) -> None:
        history = self._history
        for trial in worth_keeping(history, history.ranked()):
            if trial.end.keys() & {"checkpoint", "outputs"} and (run_id := self._live_run_id(trial)):
                keepsakes.send_large_files(self._client, run_id, trial, self._files)
        if history.best and history.settings.is_built_in and (run_id := self._live_run_id(history.best)):
            keepsakes.send_model(self._client, run_id, history.best, self._files, self._code_folder)

    def _live_run_id(self, trial: Trial) -> str | None:
        run_id = self._runs[trial.number].id
        return run_id if run_id and self._client.get_run(run_id).info.lifecycle_stage == "active" else None

    def _update_parent(self, at_once: bool = False) -> None:
        history = self._history
        if history.run:
            synced = min(self._behind.values(), default=history.revision + 1) - 1
            best_run_id = self._runs[history.best.number].id if history.best else None
            self._parent.update(history, synced, best_run_id, at_once)
            self._overview.update()

    def _read(self) -> None:
        history = self._history
        for record in self._reader.read():
            ages = history.ages
            trial = history.apply(record)
            if trial and trial.number not in self._runs:
                self._runs[trial.number] = TrialRun(self._client, history, trial)
            # A run's beginning and end change the status of the trials that are under way.
            touched = (
                [trial] if trial else history.unfinished.values() if record["event"] != "tracked" else []
            )
            if ages != history.ages:  # which trials are outdated has changed
                touched = history.trials.values()
            for each in touched:
                if history.revision > self._parent.synced:
                    self._behind.setdefault(each.number, history.revision)
                else:
                    self._runs[each.number].sent_reports = len(each.reports)
                    self._release(self._runs[each.number])

    def _release(self, run: TrialRun) -> None:
        """Frees the reports of a trial that cannot run again."""
        if run.trial.is_scored:
            run.trial.reports.clear()
            run.sent_reports = 0

    def _find_runs(self) -> None:
        """The journal may lack an id that MLflow gave, or name a run that MLflow has lost."""
        parent, unsure = self._parent.id, {}
        for number, run in self._runs.items():
            if number in self._behind or run.trial.parent_run_id != parent:
                unsure[number] = run
            else:
                run.id = run.trial.run_id
        if unsure:
            since = entries.milliseconds(min(run.trial.created for run in unsure.values()))
            condition = f"tags.`mlflow.parentRunId` = '{parent}' and attributes.start_time >= {since}"
            for found in search(self._client, self._parent.experiment, condition, ViewType.ALL):
                tag = found.data.tags.get(NUMBER_TAG, "")
                known = unsure.get(int(tag)) if tag.isdecimal() else None
                # A power cut can take a trial from the journal, whose number then goes to another.
                if known and found.info.start_time == entries.milliseconds(known.trial.created):
                    known.id, known.status = found.info.run_id, found.info.status
                    known.is_deleted = found.info.lifecycle_stage != "active"
        news = {number: run.id for number, run in unsure.items() if run.id and run.id != run.trial.run_id}
        self._tell(parent=parent, runs=news)
