"""The study's parent run: its best-so-far curve, its best trial, and what it takes to repeat it."""

import json
import time
from bisect import bisect_right
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Metric

from schuss.common import flatten
from schuss.orchestrator.model.history import History
from schuss.orchestrator.review.summary import caveats
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.connection import search
from schuss.orchestrator.tracking.pages import STUDY_TAG

_SYNCED_TAG = "schuss.synced"
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_UPDATE_SECONDS = 2.0


class StudyRun:
    def __init__(self, client: MlflowClient, experiment: str, name: str, first_record: dict) -> None:
        self._client, self.experiment = client, experiment
        study_id, start = first_record["id"], entries.milliseconds(first_record["time"])
        found = next(search(client, experiment, f"tags.`{STUDY_TAG}` = '{study_id}'"), None)
        run = found or client.create_run(experiment, start, {STUDY_TAG: study_id}, name)
        self.id: str = run.info.run_id
        # MLflow holds every record of the journal up to this one.
        self.synced = int(run.data.tags.get(_SYNCED_TAG, 0))
        self.first_tags: dict[str, str] = dict(run.data.tags)
        self._tags = self.first_tags
        self._charted = self.synced
        self._described: tuple[dict, dict] | None = None
        self._next_update = 0.0

    def update(self, history: History, synced: int, best_run_id: str | None, at_once: bool = False) -> None:
        is_changed = self._described != (history.run, history.stop)
        if not (is_changed or (synced != self.synced and (at_once or time.monotonic() > self._next_update))):
            return
        if is_changed:
            self._describe(history)
        news = history.best_so_far[
            bisect_right(history.best_so_far, self._charted, key=lambda row: row.revision) :
        ]
        name = entries.key(f"best_{history.settings.metric}")
        points = [Metric(name, row.value, entries.milliseconds(row.time), row.trials) for row in news]
        tags = entries.tag_texts(self._wanted_tags(history, best_run_id))
        changed = {name: text for name, text in tags.items() if self._tags.get(name) != text}
        entries.log(self._client, self.id, points, tags=changed)
        if history.best and "best.trial" in changed:
            self._client.log_dict(self.id, history.best.config, "best_config.json")
        self._client.set_tag(self.id, _SYNCED_TAG, synced, synchronous=True)
        self._tags, self._charted, self.synced = self._tags | tags, history.revision, synced
        self._next_update = time.monotonic() + _UPDATE_SECONDS

    def _wanted_tags(self, history: History, best_run_id: str | None) -> dict[str, object]:
        settings, best = history.settings, history.best
        tags = {
            "state": history.stop.get("state", "running"),
            "stop_reason": history.stop.get("reason", ""),
            "searcher": settings.searcher,
            "mlflow.source.git.commit": history.run["commit"],
        }
        if best is None:
            return tags
        flat = flatten(best.config, settings.parameters)
        tags |= {f"best.config.{name}": str(flat.get(name)) for name in settings.parameters}
        notes = " ".join(caveats(history, best)) or ("" if "best.caveats" in self._tags else None)
        return tags | {"best.trial": best.number, "best.run_id": best_run_id, "best.caveats": notes}

    def _describe(self, history: History) -> None:
        if self._described is None or self._described[0] != history.run:
            with TemporaryDirectory(prefix="schuss-") as folder:
                Path(folder, "study.yaml").write_bytes(history.run["text"].encode())
                Path(folder, "settings.json").write_text(json.dumps(history.run["settings"], indent=2) + "\n")
                Path(folder, "versions.txt").write_text(history.run["versions"])
                self._client.log_artifacts(self.id, folder)
        if stop := history.stop:
            self._client.set_terminated(self.id, _STATUS[stop["state"]], entries.milliseconds(stop["time"]))
        else:
            self._client.update_run(self.id, "RUNNING")
        self._described = history.run, history.stop
