"""Estimates each parameter's share of the metric's variance, as Sobol's total-effect index.

Let A be random points, and Aᵢ the same points with parameter i taken from other random points. Jansen's
estimator of the index is E[(f(A) − f(Aᵢ))²] / (2 Var f). An interaction counts for each parameter in it, so
the shares can add up to more than 1. Each f is drawn from one of several GPs that were fitted to different
trials, so the interval also shows how much the result depends on a few trials.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from schuss.searchers.features import Features
from schuss.searchers.gp import GPRegressor, one_thread
from schuss.searchers.parameters import Array
from schuss.searchers.space import Space

_FORECAST_VARIANCE = 0.5  # of a loss that is entirely a forecast, relative to the losses' variance

_POINTS, _DRAWS = 256, 16  # pairs of points and functions, for each model
_FULL_SAMPLE_PARAMETERS = 16  # with more parameters each gets fewer points, to bound the time
_BATCH = 8  # parameters at a time


class GlobalModel:
    """Fits the searchers' GP on the metric's own scale, for questions about the whole space.

    The searcher's warped scale magnifies differences near the best, which makes every parameter look
    important.

    Args:
        space: The search space.
        points: A row of units for each trial.
        losses: A loss for each trial.
        forecast_shares: For each loss, the fraction of it that is a forecast.
        loss_cap: The value that replaces all higher losses, including infinite ones.
    """

    def __init__(
        self, space: Space, points: Array, losses: Array, forecast_shares: Array, loss_cap: float
    ) -> None:
        self.loss_cap = loss_cap
        capped = np.minimum(losses, loss_cap)
        self._centre, self._scale = capped.mean(), capped.std() or 1.0
        values = (capped - self._centre) / self._scale
        with one_thread():
            self._model = GPRegressor(
                Features(space), points, values, _FORECAST_VARIANCE * forecast_shares**2
            )

    def mean(self, points: Array) -> Array:
        """Return the predicted loss at each point."""
        with one_thread():
            return self._centre + self._scale * self._model.mean(points)

    def draws(self, points: Array, count: int) -> Array:
        """Return `count` posterior samples at the points, one a row. Each call samples the same functions."""
        with one_thread():
            return self._centre + self._scale * self._model.draws(points, count, np.random.default_rng(0))


@dataclass(frozen=True)
class Importance:
    """Holds a parameter's share of the variance, with a 90% interval from `low` to `high`."""

    share: float
    low: float
    high: float


def importances(space: Space, models: Sequence[GlobalModel], names: list[str]) -> dict[str, Importance]:
    """Return the importance of each named parameter, pooled over samples from all the models."""
    rng = np.random.default_rng(0)
    shares = np.hstack([_shares(space, model, names, rng) for model in models])
    return {
        name: Importance(*np.quantile(np.minimum(drawn, 1), [0.5, 0.05, 0.95]).tolist())
        for name, drawn in zip(names, shares, strict=True)
    }


def _shares(space: Space, model: GlobalModel, names: list[str], rng: np.random.Generator) -> Array:
    """Return the indices under one model, with a row for each name and a column for each sample."""

    count = int(np.clip(_POINTS * _FULL_SAMPLE_PARAMETERS / max(len(names), 1), _POINTS // 4, _POINTS))
    pairs = rng.random((2, count, len(space.parameters)))

    def functions(batch: Array) -> Array:
        drawn = model.draws(space.snap(batch.reshape(-1, pairs.shape[2])), _DRAWS)
        return np.minimum(drawn, model.loss_cap).reshape(_DRAWS, -1, 2, count).swapaxes(0, 1)

    def after_each_swap() -> Iterator[Array]:
        swaps = np.eye(pairs.shape[2], dtype=bool)[[space.columns[name] for name in names], None, None]
        for first in range(0, len(names), _BATCH):
            yield from functions(np.where(swaps[first : first + _BATCH], pairs[::-1], pairs))

    (before,), shares = functions(pairs), np.empty((len(names), _DRAWS))
    for row, after in enumerate(after_each_swap()):
        # Estimate the variance from the same pairs, so that the errors of the two means mostly cancel.
        gaps = np.concatenate([np.diff(before, axis=1), np.diff(after, axis=1)], axis=1)
        shares[row] = ((after - before) ** 2).mean(axis=(1, 2)) / np.maximum(
            (gaps**2).mean(axis=(1, 2)), 1e-300
        )
    return shares
