"""TPE's two densities: l around the good trials, and g around the others."""

import math

import numpy as np

from schuss.searchers.features import Features
from schuss.searchers.parameters import Array

DEFAULT_GAMMA = 0.15
_MOST_GOOD = 24
_WIDTH = 0.19  # of l's bumps, at 20 trials
_STEP = 0.75  # candidates keep this much closer than the width
_BAD_WIDTH = 0.88  # g is sharper than l, so that the ratio dips at each bad or pending trial
_PULL = 0.32  # of the good trials to their mean, which averages out their luck
_GREED = 1.7  # the weight of a good trial falls with this power of its rank
_CROSSING = 0.4  # the chance that a candidate takes a parameter from a second good trial


class Mixture:
    """A weighted sum of normal bumps of one width, one on each point."""

    def __init__(self, features: Features, points: Array, weights: Array, width: float) -> None:
        self._features, self._points, self._width = features, points, width
        self._weights = weights / weights.sum()
        # Two values of a choice are 1 apart, and would hardly see each other at the same width.
        self._scales = np.where(features.continuous, 1 / width, 1 / (1.5 * width))

    def log_density(self, x: Array) -> Array:
        """At rows of coordinates."""
        z, centres = x * self._scales, self._features(self._points) * self._scales
        exponents = z @ centres.T + (np.log(self._weights) - (centres * centres).sum(axis=1) / 2)
        top = exponents.max(axis=1)
        sums = np.log(np.exp(exponents - top[:, None]).sum(axis=1)) + top
        return sums - (z * z).sum(axis=1) / 2 + np.log(self._scales / math.sqrt(2 * math.pi)).sum()

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rows of units."""
        first, second = self._points[self._weights.cumsum()[:-1].searchsorted(rng.random((2, count)))]
        parents = np.where(rng.random(first.shape) < _CROSSING, second, first)
        return self._features.mutate(parents, _STEP * self._width, rng)

    def marginal(self, column: int, units: Array) -> Array:
        """The density of one parameter at evenly spread units, scaled to a mean of 1."""
        on = ~np.isnan(self._points[:, column])
        gaps = np.abs(units[:, None] - self._points[on, column])
        gaps = gaps if self._features.ordered[column] else gaps > 1e-9
        scale = self._scales[self._features.groups == column][0]
        density = np.exp(-((gaps * scale) ** 2) / 2) @ self._weights[on] + 1e-12
        return density / density.mean()


def split(
    features: Features, ranked: Array, valued: int, trials: float, gamma: float, zoom: float = 1.0
) -> tuple[Mixture, Mixture]:
    """l and g from points in order of merit, of which the first `valued` have a value.

    `trials` is the size of the whole study, of which the points may be a sample. `zoom` scales the width.
    """
    count = max(min(math.ceil(gamma * valued), _MOST_GOOD, len(ranked) - 1), 1)
    width = zoom * _WIDTH * math.sqrt(20 / min(max(trials, 5), 1000))
    leaders = ranked[: max(count, min(int(0.3 * valued), _MOST_GOOD))]
    weights = np.log((len(leaders) + 0.5) / np.arange(1, len(leaders) + 1))
    on = ~np.isnan(leaders)
    mean = weights @ np.where(on, leaders, 0) / (weights @ on + 1e-300)
    centres = ranked[:count] + _PULL * features.ordered * (mean - ranked[:count])
    rest = ranked[min(count, len(ranked) - 1) :]
    return (
        Mixture(features, centres, np.arange(1.0, count + 1) ** -_GREED, width),
        Mixture(features, rest, np.linspace(0.25, 1, len(rest)), _BAD_WIDTH * width),
    )
