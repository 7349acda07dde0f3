"""The interface of a search strategy, random and grid search, and the initial design of the models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from schuss.searchers.acquisition import log_cost_model
from schuss.searchers.constraints import Region
from schuss.searchers.features import Features
from schuss.searchers.history import TrialHistory
from schuss.searchers.observations import Observations
from schuss.searchers.parameters import Array
from schuss.searchers.priors import EffectiveStepPrior, GuessPrior, Prior, WeightedPriors
from schuss.searchers.space import Space

Reason = dict[str, float | str]
Proposal = tuple[Array, Reason]


_INITIAL_TRIALS, _INITIAL_TRIALS_WITH_PRIOR = 5, 3
_INITIAL_RANGE_SHARE = 0.65  # the share of each range that the first trials keep to
_INITIAL_COST_WEIGHT = 2.0  # cheap first trials are as informative as expensive ones


class Problem:
    """Holds all that is known apart from the trials: the space, its allowed region and the priors."""

    def __init__(self, region: Region) -> None:
        self.space, self.region, self.features = region.space, region, Features(region.space)
        self.priors: list[Prior] = [GuessPrior(self.space, self.features)] if self.space.guesses else []
        if self.features.effective_steps:
            self.priors.append(EffectiveStepPrior(self.features))

    @property
    def prior_optima(self) -> list[Array]:
        """Return the best point of each prior that has one."""
        return [prior.best_points[0] for prior in self.priors if len(prior.best_points)]

    def sample_near(self, points: Sequence[Array], rng: np.random.Generator, count: int) -> Array:
        """Draw `count` points near the given ones, or none if none are given."""
        if not points:
            return np.empty((0, len(self.space.parameters)))
        parents = np.array(points)[rng.integers(len(points), size=count)]
        return self.space.snap(self.features.mutate(parents, 0.2 * rng.random((count, 1)), rng))


class Strategy(ABC):
    """Proposes points from the history of the trials.

    It knows nothing of Ray, configs or repeated points: `AskTellSearch` handles those.
    """

    exhaustive = False  # whether the search ends with the proposals, or goes on at random

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def propose(self, history: TrialHistory, rng: np.random.Generator) -> Iterator[Proposal]:
        """Yield points with the reason for each, best first. The first new, allowed one is tried."""

    def to_json(self) -> Any:
        """Return whatever the strategy remembers beyond the history."""
        return None

    def load_json(self, saved: Any) -> None:  # noqa: B027 (most strategies remember nothing)
        """Restore what `to_json` returned."""


class RandomStrategy(Strategy):
    """Proposes independent, uniformly random points."""

    def propose(self, history: TrialHistory, rng: np.random.Generator) -> Iterator[Proposal]:
        for point in self.problem.region.draw(rng, 1):
            yield point, {"source": "random"}


class GridCursor:
    """Walks through a grid once, and starts again only when a trial has been forgotten."""

    def __init__(self, space: Space, points: int) -> None:
        self._space, self._points = space, points
        self._cursor: Iterator[Array] | None = None
        self._forgotten = 0

    def untried(self, history: TrialHistory) -> Iterator[Array]:
        """Yield the remaining points of the grid that are not in the history."""
        if self._cursor is None or self._forgotten != history.forgotten:
            self._cursor, self._forgotten = self._space.grid(self._points), history.forgotten
        return (point for point in self._cursor if point not in history)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cursor": None}  # Tune pickles its searcher, and a generator cannot be


class GridStrategy(Strategy):
    """Proposes every point of a grid once, in order."""

    exhaustive = True

    def __init__(self, problem: Problem, points: int) -> None:
        super().__init__(problem)
        self._grid = GridCursor(problem.space, points)

    def propose(self, history: TrialHistory, rng: np.random.Generator) -> Iterator[Proposal]:
        for point in self._grid.untried(history):
            yield point, {"source": "grid"}


def needs_initial_design(problem: Problem, history: TrialHistory, observations: Observations) -> bool:
    """Return whether there are too few results for a model, or all of them are equal."""
    if len(history) < (_INITIAL_TRIALS_WITH_PRIOR if problem.prior_optima else _INITIAL_TRIALS):
        return True
    losses = observations.losses[observations.has_value]
    if len(losses) < 3:
        return True
    return bool((losses == losses[0]).all()) and not (
        observations.trials.failed.any() or observations.excesses.size
    )


# The sources "hint" and "opening" are stored in journals, so they keep these names.
def initial_design(
    problem: Problem, history: TrialHistory, observations: Observations, rng: np.random.Generator
) -> Iterator[Proposal]:
    """Yield the first points of a study, before there is anything to model.

    The best point of each prior comes first, or else the centre of the space. The later points are as far
    as possible from all earlier ones (a maximin design).
    """
    space, features = problem.space, problem.features
    box = _INITIAL_RANGE_SHARE if len(history.finished_rows) < _INITIAL_TRIALS else 1.0
    units = 0.5 + np.where(features.ordered, box, 1.0) * (rng.random((24, len(space.parameters))) - 0.5)
    centre = np.where(features.ordered, 0.5, units)
    for optimum in problem.prior_optima:
        # A trial has tried it if they agree wherever both have a value.
        if (np.abs(observations.trials.points - optimum) > 1e-9).any(axis=1).all():
            filled = space.snap(np.where(np.isnan(optimum), centre, optimum))
            for point in problem.region.first(filled, 1):
                yield point, {"source": "hint"}
    if not len(history):
        for point in problem.region.first(space.snap(centre), 1):
            yield point, {"source": "opening"}
    priors = WeightedPriors(problem.priors, observations)
    points = np.vstack([space.snap(units), problem.sample_near(priors.best_points, rng, 16)])
    x, earlier = features(points), features(observations.trials.points)
    distances = ((x[:, None] - earlier) ** 2).sum(axis=2).min(axis=1, initial=1e3)
    scores = np.log(distances + 1e-12) - priors.scores(points) @ priors.initial_design_weights
    scores -= _INITIAL_COST_WEIGHT * log_cost_model(features, observations.trials)(points)
    for index in np.argsort(-scores, kind="stable"):
        yield points[index], {"source": "opening"}
