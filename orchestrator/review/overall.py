"""The searchers' GP on the metric's own scale, for questions about the whole space.

The searcher's scale magnifies differences near the best, on which every parameter looks important.
"""

import numpy as np

from schuss.searchers.features import Features
from schuss.searchers.gp import GPRegressor, one_thread
from schuss.searchers.parameters import Array
from schuss.searchers.space import Space

_DOUBT = 0.5  # the variance of a loss that is all forecast, as a share of the losses' variance


class OverallModel:
    """Losses above `ceiling`, the infinite ones too, count as equal to it.

    `guessed` is how much of each loss is a forecast.
    """

    def __init__(self, space: Space, points: Array, losses: Array, guessed: Array, ceiling: float) -> None:
        self.ceiling = ceiling
        capped = np.minimum(losses, ceiling)
        self._centre, self._scale = capped.mean(), capped.std() or 1.0
        values = (capped - self._centre) / self._scale
        with one_thread():
            self._model = GPRegressor(Features(space), points, values, _DOUBT * guessed**2)

    def mean(self, points: Array) -> Array:
        with one_thread():
            return self._centre + self._scale * self._model.mean(points)

    def draws(self, points: Array, count: int) -> Array:
        """The same `count` functions at every call, a row each."""
        with one_thread():
            return self._centre + self._scale * self._model.draws(points, count, np.random.default_rng(0))
