"""Writes the journal of a study that never ran: the real searcher, a formula for a trial, a made-up clock."""

import heapq
import json
import math
import uuid

import numpy as np

from schuss.orchestrator.execution.search import BuiltInSearch
from schuss.orchestrator.model.history import History
from schuss.orchestrator.storage.journal import FORMAT
from schuss.orchestrator.storage.stored_study import storage_of
from schuss.orchestrator.study.study_file import StudyFile

UNIT = {"type": "float", "low": 0, "high": 1}
TRAINING_SPACE = {
    "lr": {"type": "float", "low": 1e-4, "high": 1, "log": True},
    "momentum": {"type": "momentum", "low": 0.5, "high": 0.999, "lr": "lr"},
    "optimizer": {"type": "choice", "values": ["momentum", "nag", "adamw"]},
    "beta2": {"type": "float", "low": 0.9, "high": 0.9999, "when": {"optimizer": ["adamw"]}},
    "model": {"width": {"type": "int", "low": 16, "high": 512, "log": True}},
    "dropout": {"type": "float", "low": 0, "high": 0.5},
}
_START = 1.7e9


def training(config, rng):
    """Curves like a network's: best at lr / (1 − momentum) = 0.5, diverging above 10, better when wide."""
    step = config["lr"] / (1 - config["momentum"])
    final = 0.2 + 0.08 * math.log10(step / 0.5) ** 2 + 0.5 / config["model"]["width"] ** 0.5
    final += 0.05 * (config["optimizer"] == "momentum") + rng.normal(0, 0.002)
    final += 1.5 * (step > 10)
    for epoch in range(1, config["epochs"] + 1):
        yield math.nan if step > 10 and epoch > 1 else final + 1.5 / epoch - 1.5 / config["epochs"]


class Simulation:
    """`trial(config, rng)` returns a loss or a dict of metrics, yields several, or raises.

    `prior` is the journal's record of an earlier study to start from.
    """

    def __init__(self, folder, trial, slots=(("10.0.0.1", []),), prior=None, **settings):
        self.folder, self.file = folder, folder / "study.yaml"
        (folder / "train.py").write_text("def fit(config):\n    return 0\n")
        settings |= {"warm_start": prior["source"]} if prior else {}
        usual = {"trainable": "train.py:fit", "metric": "loss", "mode": "min", "searcher": "random"}
        self.file.write_text(json.dumps(usual | {"trials": 60} | settings, indent=1, ensure_ascii=False))
        self.study, self.history = StudyFile.load(self.file), History()
        self.storage = storage_of(self.study)
        self._trial, self._slots, self._now = trial, list(slots), _START
        self._rng = np.random.default_rng(self.study.settings.seed)
        self.storage.folder.mkdir(parents=True, exist_ok=True)
        self._lines = []
        self.record("study", format=FORMAT, id=uuid.uuid4().hex)
        if prior:
            self.record("prior", **prior)
        self.begin()
        self._search = BuiltInSearch(self.study, self.history)

    def record(self, event, **fields):
        self._lines.append(json.dumps({"event": event, "time": round(self._now, 3), **fields}) + "\n")
        return self.history.apply(json.loads(self._lines[-1]))

    def save(self):
        with self.storage.journal.open("a") as file:
            file.writelines(self._lines)
        self._lines.clear()
        return self

    def begin(self, after=0, **more):
        """Start another run of the study. With `version=1`, its code has changed."""
        self._now += after
        study = self.study
        self.record(
            "run",
            settings=study.settings.to_record(),
            text=study.document.without_secrets(),
            code={},
            commit="c0ffee",
            versions="",
            **more,
        )
        return self.save()

    def finish(self):
        """Runs what is left of the budget, and ends the study."""
        count = self.study.settings.trials
        self.run(count - self.history.searched)
        state = "finished" if self.history.best else "failed"
        self.record("stop", state=state, reason=f"all {count} trials have run")
        return self.save()

    def run(self, count, leave_running=0):
        free, running = list(self._slots), []
        while count or len(running) > leave_running:
            if count and free:
                count -= 1
                trial = self._start(*self._search.suggest(len(self.history.trials)), free[0])
                reports, state, details = self._train(trial)
                end = self._now + max(len(reports), 1) * self._rng.uniform(8, 12)
                heapq.heappush(running, (end, trial.number, free.pop(0), reports, state, details))
            else:
                self._now, number, slot, *outcome = heapq.heappop(running)
                self._end(self.history.trials[number], *outcome)
                free.append(slot)
        return self.save()

    def add(self, config, source="added", **more):
        """One whole trial that the searcher did not choose."""
        trial = self._start(config, {"source": source}, self._slots[0], **more)
        self._search.add(trial)
        self._now += 10
        self._end(trial, *self._train(trial))
        return self.save()

    def climb(self):
        """Spends the budget ever closer to the best, as a model would, but the same in every version."""
        space, left = self.study.space, self.study.settings.trials - 16
        self.run(16)
        for width in np.geomspace(0.3, 0.005, left):
            best = space.encode(self.history.best.config)[0]
            self.add(space.decode(np.clip(self._rng.normal(best, width), 0, 1)))
        return self.finish()

    def confirm(self, top, seeds):
        for trial in self.history.ranked()[:top] * seeds:
            self.add(trial.config, "confirm", confirms=trial.number)
        return self

    def _start(self, config, reason, slot, **more):
        number = len(self.history.trials)
        self.record("trial", trial=number, config=self.study.trial_config(config), reason=reason, **more)
        return self.record("start", trial=number, reports=0, node=slot[0], gpus=slot[1], seconds=0.0)

    def _train(self, trial):
        metric, reports = self.study.settings.metric, []
        try:
            result = self._trial(trial.config, self._rng)
            for epoch, report in enumerate(result if hasattr(result, "__next__") else [result], 1):
                reports.append(report if isinstance(report, dict) else {metric: report})
                if not math.isfinite(reports[-1][metric]):
                    return reports, "diverged", {}
                goes_on = self._search.report(trial, epoch, reports[-1][metric])
                if not goes_on and epoch < self.study.settings.epochs:
                    return reports, "stopped", {"cause": "early stopping"}
        except RuntimeError as error:
            return reports, "failed", {"error": f"RuntimeError: {error}"}
        return reports, "completed", {}

    def _end(self, trial, reports, state, details):
        seconds = round(self._now - trial.created, 3)
        for epoch, report in enumerate(reports, 1):  # one record each, as from slow trials
            columns = {name: [value] for name, value in report.items()}
            times = [round(trial.created + seconds * epoch / len(reports), 3)]
            self.record(
                "reports", trial=trial.number, seconds=seconds, epochs=[epoch], times=times, metrics=columns
            )
        self.record("end", trial=trial.number, state=state, seconds=seconds, **details)
        self._search.finish(trial)
