"""TPE: the point where the density of the good trials most exceeds that of the bad ones."""

import math
from collections.abc import Iterator

import numpy as np

from schuss.searchers import parzen
from schuss.searchers.cost import log_cost_model
from schuss.searchers.evidence import Evidence
from schuss.searchers.front_gain import log_front_gain
from schuss.searchers.hints import Advice
from schuss.searchers.history import History
from schuss.searchers.opening import is_opening, opening
from schuss.searchers.strategy import Problem, Proposal, Strategy

_CANDIDATES = 32
# What a unit of the hints' score, and of the logs of the cost and the front's gain, is worth in log(l / g).
_ADVICE, _COST, _FRONT = 4.0, 0.5, 3.0
_HEAD_START = 20  # a guess or an earlier study that holds narrows the bumps as this many trials would
_HALF_LIFE = 25  # trials after which such hints count for half, since they cannot know the fine details


class TPEStrategy(Strategy):
    def __init__(self, problem: Problem, gamma: float = parzen.DEFAULT_GAMMA) -> None:
        super().__init__(problem)
        self._gamma = gamma

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Proposal]:
        problem, evidence = self.problem, Evidence.of(history.sample(rng, size=128, running=256))
        if is_opening(problem, history, evidence):
            return opening(problem, history, evidence, rng)
        ranked, valued = evidence.trials.points[evidence.ranking(rng)], int(evidence.valued.sum())
        advice = Advice(problem.hints, evidence)
        experience = len(history) + _HEAD_START * advice.faith
        # Some suggestions refine the best trial, and others look around.
        zoom = math.exp(rng.uniform(-1, 0.6))
        good, bad = parzen.split(problem.features, ranked, valued, experience, self._gamma, zoom)
        points = problem.space.snap(good.draw(rng, _CANDIDATES * (4 if problem.region.constraints else 1)))
        points = problem.region.first(points, _CANDIDATES)
        x = problem.features(points)
        ratios = good.log_density(x) - bad.log_density(x)
        fading = 1 / (1 + (len(history) / _HALF_LIFE) ** 2) if problem.first_choices else 1.0
        scores = ratios - fading * _ADVICE * advice.scores(points) @ advice.weights
        scores -= _COST * log_cost_model(problem.features, evidence.trials)(points)
        scores += _FRONT * log_front_gain(problem.features, evidence, x)
        return ((points[i], {"source": "model", "log_ratio": ratios.item(i)}) for i in np.argsort(-scores))
