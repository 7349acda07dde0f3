"""One trial's child run: what MLflow should hold of it, and how much of that it has."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from schuss.common import flatten
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.storage.files import Files
from schuss.orchestrator.storage.journal import Record
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.trial_files import send_files
from schuss.orchestrator.wording import reason_line
from schuss.searchers.parameters import is_number

NUMBER_TAG = "schuss.trial"
_POINTS_A_ROUND = 2400  # so that a trial which reports without pause holds up no other
_STATUS = {"completed": "FINISHED", "stopped": "FINISHED", "diverged": "FAILED", "failed": "FAILED"}


def run_name(trial: Trial) -> str:
    return f"trial-{trial.number:04}" + ("" if trial.confirms is None else f"-rerun-of-{trial.confirms}")


class TrialRun:
    def __init__(self, client: MlflowClient, history: History, trial: Trial) -> None:
        self._client, self._history, self.trial = client, history, trial
        self.id: str | None = None
        self.is_deleted = False  # by a user, and so left alone
        self.status: str | None = None
        self.sent_reports = 0
        self._has_params = False
        self._is_new = False  # created by this object, so that no trial knows its id before it has our params
        self._counts_reports: bool | None = None
        self._summed_up = 0  # the revision whose summary was sent
        self._tags: dict[str, Any] = {}
        self._seen: set[tuple[str, int, str]] | None = None
        self._upload: tuple[int, Future[None]] | None = None  # with the revision that it is of

    def create(self, experiment: str, parent: str) -> None:
        self._tags = self._wanted_tags()
        tags = entries.tag_texts({**self._tags, "mlflow.parentRunId": parent, NUMBER_TAG: self.trial.number})
        start = entries.milliseconds(self.trial.created)
        self.id = self._client.create_run(experiment, start, tags, run_name(self.trial)).info.run_id
        self.status, self._is_new = "RUNNING", True

    def update(self, files: Files, uploader: Executor) -> bool:
        """Does a bounded share of the work, and returns whether the run is level with the journal."""
        assert self.id
        trial, tags = self.trial, self._wanted_tags()
        points: list[Metric] = []
        while self.sent_reports < len(trial.reports) and len(points) < _POINTS_A_ROUND:
            points += self._points(trial.reports[self.sent_reports])
            self.sent_reports += 1
        params = {} if self._has_params else flatten(trial.config, self._history.settings.parameters)
        changed = {name: value for name, value in tags.items() if self._tags.get(name) != value}
        if params and not self._is_new:  # the trial may have been first, and a param cannot be changed
            pairs = [Param(entries.key(name), str(value)) for name, value in params.items()]
            entries.log_user_params(self._client, self.id, pairs)
            params = {}
        entries.log(self._client, self.id, [*points, *self._summary_points()], params, changed)
        self._has_params, self._tags = True, tags
        # After our params, so that those in the trial's spool cannot take their names.
        if trial.end and (self._upload is None or self._upload[0] != trial.revision):
            self._upload = trial.revision, uploader.submit(send_files, self._client, self.id, trial, files)
        if self.sent_reports < len(trial.reports) or (trial.end and self.is_uploading):
            return False
        if trial.end and self._upload:
            self._upload[1].result()
        self._set_status()
        return True

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload[1].done()

    def _set_status(self) -> None:
        assert self.id
        end = self.trial.end or self._history.stop
        status = _STATUS.get(self.trial.state, "KILLED" if end else "RUNNING")
        if end:  # always, since the trial's own calls may have changed it
            self._client.set_terminated(self.id, status, entries.milliseconds(end["time"]))
        elif status != self.status:
            self._client.update_run(self.id, status)
        self.status = status

    def _points(self, report: Record) -> Iterator[Metric]:
        """With the journal's own times, so that MLflow knows a point that is sent twice."""
        if self._seen is None and self.trial.has_rewound:
            earlier = self.trial.reports[: self.sent_reports]
            self._seen = {
                (name, epoch, repr(value)) for old in earlier for name, epoch, _, value in self._cells(old)
            }
        for name, epoch, time, value in self._cells(report):
            if self._seen is not None:  # an epoch that was trained again is no news if it ended the same
                if (name, epoch, repr(value)) in self._seen:
                    continue
                self._seen.add((name, epoch, repr(value)))
            yield Metric(entries.key(name), value, entries.milliseconds(time), epoch)

    def _summary_points(self) -> list[Metric]:
        """As metrics, since the UI sorts and filters tags and params as text."""
        trial = self.trial
        if not trial.end or self._summed_up == trial.revision:
            return []
        self._summed_up = trial.revision
        numbers = {"value": trial.value, "seconds": trial.seconds, **trial.end.get("usage", {})}
        time = entries.milliseconds(trial.end["time"])
        numbers = {f"trial/{name}": value for name, value in numbers.items()}
        parameters = self._history.settings.parameters
        config = flatten(trial.config, parameters)
        numbers |= {entries.key(f"config/{name}"): config.get(name) for name in parameters}
        return [
            Metric(name, value, time, math.ceil(trial.epochs))
            for name, value in numbers.items()
            if is_number(value)
        ]

    def _wanted_tags(self) -> dict[str, Any]:
        trial, settings = self.trial, self._history.settings
        attempt = trial.attempts[-1] if trial.attempts else None
        blank = "" if len(trial.attempts) > 1 else None  # wipes what an earlier attempt left
        return {
            "state": trial.state,
            "stop_reason": trial.end.get("cause", blank),
            "error": trial.end.get("error", blank),
            "node": attempt and attempt.node,
            "gpus": (attempt and ",".join(attempt.gpus)) or None,
            "attempts": len(trial.attempts) if len(trial.attempts) > 1 else None,
            "confirms_trial": trial.confirms,
            "feasible": trial.is_feasible if trial.is_scored and settings.constraints else None,
            "rechecks_trial": trial.rechecks,
            "outdated": trial.is_outdated if len(self._history.versions.runs) > 1 else None,
            "searcher": settings.searcher,
            "chosen_because": reason_line(trial.reason),
            "mlflow.source.git.commit": trial.commit,
        }

    def _cells(self, report: Record) -> Iterator[tuple[str, int, float, float]]:
        steps = self._steps(report)
        for name, values in report["metrics"].items():
            for step, time, value in zip(steps, report["times"], values, strict=True):
                yield name, step, time, value

    def _steps(self, report: Record) -> list[int]:
        """Return the steps of a record's points. MLflow takes only whole ones, so fractional epochs are counted."""
        if self._counts_reports is None:
            self._counts_reports = bool(self.trial.reports[0]["epochs"][0] % 1)
        steps = report["numbers" if self._counts_reports and "numbers" in report else "epochs"]
        return [math.ceil(step) for step in steps]
