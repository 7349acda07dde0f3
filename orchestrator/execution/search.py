"""The study's searcher and its early stopping, fed from the history in the order that Tune uses."""

import math
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from ray.tune.search import Searcher

from schuss import searchers
from schuss.orchestrator.model.history import History, Trial
from schuss.orchestrator.study.loading import StudyFile

_KINDS = {"gp": "GPSearcher", "tpe": "TPESearcher", "random": "RandomSearcher", "grid": "GridSearcher"}
_EPOCH, _SECONDS = "\0epoch", "\0seconds"  # no metric has these names


class Search:
    """Reruns on fresh seeds are none of its business: it neither learns from them nor stops them."""

    def __init__(self, study: StudyFile, history: History) -> None:
        self._settings = settings = study.settings
        self._restore = study.restore
        self._searcher = getattr(searchers, _KINDS[settings.searcher])(
            study.space,
            metric=settings.metrics,
            mode=settings.modes,
            seed=settings.seed,
            start=settings.start,
            constraints=settings.constraints,
            cost=_SECONDS if settings.trials is None else None,  # under a count, slow trials cost no more
            **({} if settings.gamma is None else {"gamma": settings.gamma}),
        )
        stops_early = settings.epochs and settings.early_stopping
        self._scheduler = self._searcher.scheduler(settings.epochs, time_attr=_EPOCH) if stops_early else None
        self.milestones = frozenset(self._scheduler.milestones if self._scheduler else ())
        self._better = min if settings.mode == "min" else max
        self._is_space_used_up = self._has_converged = False
        self._scores: dict[int, float] = {}  # of running trials
        for source in history.settings["warm_start"]:
            prior = history.prior_for(source)
            self._searcher.warm_start(prior["trials"], prior["mode"])
        for trial in history.trials.values():
            if not _teaches_nothing(trial):
                self.add(trial)
        self._check_convergence()

    @property
    def reason_to_end(self) -> str | None:
        if self._is_space_used_up:
            return "every point of the space has been tried"
        return "further trials are unlikely to pay" if self._has_converged else None

    def suggest(self, number: int) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """A config and why it was chosen, or None if the space is used up."""
        config = self._searcher.suggest(str(number))
        self._is_space_used_up = config == Searcher.FINISHED
        return None if self._is_space_used_up else (config, self._searcher.reason(str(number)))

    def add(self, trial: Trial) -> None:
        if trial.confirms is not None:
            return
        values = list(trial.curve_values)
        if self._settings.score == "best" and values and math.isfinite(values[-1]):
            values = list(accumulate(values, self._better))
        self._scores.pop(trial.number, None)
        if values and trial.state == "running":
            self._scores[trial.number] = values[-1]
        curve = zip(trial.curve_epochs, values, strict=True)
        results = self._final_result(trial) if trial.is_scored else None
        self._searcher.add_trial(str(trial.number), self._restore(trial.config), curve, trial.state, results)

    def rewind(self, trial: Trial) -> None:
        self._searcher.forget(str(trial.number))
        self.add(trial)

    def report(self, trial: Trial, epoch: int, value: float) -> bool:
        """Returns whether the trial should go on."""
        if trial.confirms is not None or not math.isfinite(value):
            return math.isfinite(value)
        if self._settings.score == "best":
            value = self._scores[trial.number] = self._better(value, self._scores.get(trial.number, value))
        name, result = (
            str(trial.number),
            {self._settings.metric: value, _EPOCH: epoch, "training_iteration": epoch},
        )
        if self._scheduler:
            return self._scheduler.on_trial_result(None, SimpleNamespace(trial_id=name), result) != "STOP"
        self._searcher.on_trial_result(name, result)
        return True

    def finish(self, trial: Trial) -> None:
        if trial.confirms is not None:
            return
        self._scores.pop(trial.number, None)
        name = str(trial.number)
        if _teaches_nothing(trial):
            self._searcher.forget(name)
            return
        if trial.state == "stopped":
            self._searcher.mark_stopped(name)
        self._searcher.on_trial_complete(name, self._final_result(trial), error=trial.state == "failed")
        self._check_convergence()

    def _check_convergence(self) -> None:
        if self._settings.until_converged and not self._has_converged:
            self._has_converged = self._searcher.has_converged()

    def _final_result(self, trial: Trial) -> dict[str, float]:
        value = math.nan if trial.value is None else trial.value
        ours = {_EPOCH: trial.epochs, "training_iteration": trial.epochs, _SECONDS: max(trial.seconds, 1e-3)}
        return {**trial.metrics, **ours, self._settings.metric: value}


def _teaches_nothing(trial: Trial) -> bool:
    cause = trial.end.get("cause")
    return cause == "lost" or (cause == "time budget" and trial.value is None)
