"""What the trials say about the parameters, as the searchers' own models see it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.importance import Importance, importances
from schuss.searchers import history as searched
from schuss.searchers.features import Features
from schuss.searchers.history import has_converged
from schuss.searchers.observations import final_losses
from schuss.searchers.parameters import Array, Float, MomentumFloat

if TYPE_CHECKING:
    from schuss.orchestrator.review.overall import OverallModel
    from schuss.searchers.explain import Surrogate

LEAST_VALUES = 8  # for a model
_SLICE_POINTS = 61
_PROBES, _MOST_EVEN, _FOLDS = 1024, 240, 4
_LEAST_SKILL = 0.5
_RATE_NAMES = ("lr", "learning_rate")


@dataclass(frozen=True)
class Effect:
    """The model's value along one parameter, with the others held at the best trial's."""

    units: Array
    points: Array
    mean: Array
    low: Array  # of a 95% band
    high: Array


class Findings:
    """`trials` are those that tell of the metric: no reruns, and none that failed or is still running.

    `points` and `losses` have a row for each. A stopped trial's loss is what it would have reached.
    """

    def __init__(self, history: History) -> None:
        self.history, self.space = history, history.settings.search_space
        self.best = history.best
        self.trials: list[Trial] = []
        self._record = searched.TrialHistory(
            len(self.space.parameters), len(history.objectives), constraints=1
        )
        self.age = self.best.age if self.best else 0  # trials of other code are left out
        for trial in history.trials.values():
            if (
                trial.confirms is None
                and trial.age == self.age
                and (trial.is_scored or trial.state == "diverged")
            ):
                self._add(trial)
        taken = self._record.take(self._record.finished_rows)
        self.points, (self.losses, self._guessed) = taken.points, final_losses(taken)
        self.states = np.array([trial.state for trial in self.trials], str)
        self.is_feasible = np.array([trial.is_feasible for trial in self.trials], bool)

    def _add(self, trial: Trial) -> None:
        history, record, name = self.history, self._record, str(trial.number)
        row = record.add(name, self.space.encode(trial.config)[0], reserve=False)
        scores = history.goal.scoring.running(trial.curve_values) if trial.is_scored else trial.curve_values
        losses = [history.sign * value for value in scores]
        record.report(row, zip(trial.curve_epochs, losses, strict=True))
        others = [
            trial.metrics.get(metric, math.nan) * (1 if mode == "min" else -1)
            for metric, mode in history.objectives[1:]
        ]
        record.report_other_results(row, [*others, float(not trial.is_feasible)])
        record.end(name, searched.State[trial.state.upper()])
        if len(record.finished_rows) > len(self.trials):  # not so if it lies outside the present space
            self.trials.append(trial)

    @cached_property
    def values(self) -> Array:
        """The losses in the metric's own sign."""
        return self.history.sign * self.losses

    @cached_property
    def has_converged(self) -> bool:
        return has_converged(self._record, len(self.space.parameters))

    @cached_property
    def coordinates(self) -> Array:
        return Features(self.space)(self.points)

    @cached_property
    def _nearest(self) -> searched.Rows:
        """The trial nearest to each of many random points: a search's trials as if they had been random."""
        probes, x = Features(self.space)(self.space.draw(np.random.default_rng(0), _PROBES)), self.coordinates
        lengths = (x * x).sum(axis=1)
        return np.concatenate([(lengths - 2 * part @ x.T).argmin(axis=1) for part in np.split(probes, 8)])

    @cached_property
    def typical_losses(self) -> Array:
        """Of the whole space, however closely the search crowded around its best."""
        losses = self.losses[self._nearest]
        return np.append(losses[np.isfinite(losses)], self.losses.min())

    @cached_property
    def ceiling(self) -> float:
        """The worst finite loss, or Tukey's far fence if that is nearer: no blow-up may set the scale."""
        first, third = np.quantile(self.typical_losses, [0.25, 0.75])
        fence, worst = third + 3 * (third - first), self.losses[np.isfinite(self.losses)].max()
        return float(min(fence, worst) if fence > self.losses.min() else worst)

    @cached_property
    def _even_rows(self) -> searched.Rows:
        """A bounded number of trials: the very best, then those that stand for most of the space."""
        rows = dict.fromkeys([*self.order[:4], *self._nearest, *self.order[:LEAST_VALUES]])
        return np.sort(list(rows)[:_MOST_EVEN])

    @cached_property
    def model(self) -> "Surrogate | None":
        """The searcher's view, which is sharpest near the best."""
        finite = self.losses[np.isfinite(self.losses)]
        if len(finite) < LEAST_VALUES or finite.min() == finite.max():
            return None
        from schuss.searchers.explain import Surrogate  # spares a small study the import of SciPy

        return Surrogate(self.space, self.points, self.losses)

    @cached_property
    def overall(self) -> "OverallModel | None":
        return self._fit_overall(self._even_rows) if self.model else None

    def _fit_overall(self, rows: searched.Rows) -> "OverallModel":
        from schuss.orchestrator.review.overall import OverallModel

        return OverallModel(
            self.space, self.points[rows], self.losses[rows], self._guessed[rows], self.ceiling
        )

    @cached_property
    def _folds(self) -> list[tuple[searched.Rows, "OverallModel"]]:
        """Each share of the trials, with a model of the others."""
        rows = self._even_rows
        unseen = [rows[fold::_FOLDS] for fold in range(_FOLDS)]
        return [(each, self._fit_overall(np.setdiff1d(rows, each))) for each in unseen]

    @cached_property
    def is_predictable(self) -> bool:
        """Whether the model foresees trials that it has not seen: a correlation of at least a half."""
        if self.model is None:
            return False
        pair = np.hstack(
            [
                [model.mean(self.points[rows]), np.minimum(self.losses[rows], self.ceiling)]
                for rows, model in self._folds
            ]
        )
        return bool(pair.std(axis=1).all() and np.corrcoef(pair)[0, 1] >= _LEAST_SKILL)

    @cached_property
    def varied(self) -> list[str]:
        """The parameters of which more than one value was tried."""
        columns = zip(self.space.parameters, self.points.T, strict=True)
        return [name for name, units in columns if len(np.unique(units[~np.isnan(units)])) > 1]

    @cached_property
    def importances(self) -> dict[str, Importance]:
        """The most important first."""
        if self.overall is None:
            return {}
        found = importances(self.space, [self.overall, *(model for _, model in self._folds)], self.varied)
        return dict(sorted(found.items(), key=lambda item: -item[1].share))

    @cached_property
    def order(self) -> searched.Rows:
        """The rows from the best trial to the worst."""
        is_best = np.array([trial is self.best for trial in self.trials], bool)
        return np.lexsort((self.losses, self.states == "stopped", ~self.is_feasible, ~is_best))

    def around_best(self, units: dict[str, Array]) -> Array:
        """Points with these units, and else those of the best trial in which these parameters are on."""
        columns = [self.space.columns[name] for name in units]
        ranked = self.points[self.order]
        is_on = ~np.isnan(ranked)
        anchor = ranked[is_on[:, columns].all(axis=1).argmax()]
        # A parameter that comes on along the way gets its own best value.
        spare = np.nan_to_num(ranked[is_on.argmax(axis=0), range(ranked.shape[1])], nan=0.5)
        points = np.tile(np.where(np.isnan(anchor), spare, anchor), (len(next(iter(units.values()))), 1))
        points[:, columns] = np.column_stack(list(units.values()))
        return self.space.snap(points)

    def effect(self, name: str) -> Effect:
        assert self.model
        kind = self.space.parameters[name]
        is_fine = isinstance(kind, Float) and kind.count > _SLICE_POINTS
        units = np.linspace(0, 1, _SLICE_POINTS) if is_fine else np.sort(list(kind.grid(2)))
        points = self.around_best({name: units})
        mean, spread = self.model.predict(points)
        band = self.history.sign * self.model.to_loss(mean + np.array([[0], [-1.96], [1.96]]) * spread)
        units = points[:, self.space.columns[name]]
        return Effect(units, points, band[0], band[1:].min(axis=0), band[1:].max(axis=0))

    @cached_property
    def planes(self) -> list[tuple[str, str]]:
        """The names of each learning rate and its momentum, where both were varied."""
        kinds, pairs = self.space.parameters, []
        ranges = [name for name in self.varied if isinstance(kinds[name], Float)]
        for name in ranges:
            kind, (group, _, last) = kinds[name], name.rpartition(".")
            if isinstance(kind, MomentumFloat) or last == "momentum":
                usual = [f"{group}.{rate}" for rate in _RATE_NAMES] + list(_RATE_NAMES)
                named = getattr(kind, "lr", None)
                pairs += [(rate, name) for rate in ([named] if named else usual) if rate in ranges][:1]
        return pairs
