"""GP-EI: the point with the largest expected improvement under a Gaussian process."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from schuss.searchers import pareto
from schuss.searchers.acquisition import log_expected_hypervolume_gain, log_expected_improvement
from schuss.searchers.cost import log_cost_model
from schuss.searchers.evidence import Evidence
from schuss.searchers.gp import one_thread
from schuss.searchers.hints import Advice
from schuss.searchers.history import History
from schuss.searchers.opening import is_opening, opening
from schuss.searchers.parameters import Array
from schuss.searchers.regression import Regression
from schuss.searchers.strategy import Problem, Proposal, Reason, Strategy
from schuss.searchers.warp import Warp

Score = Callable[[Array], Array]

_ALWAYS_FIT = 64  # up to this many ended trials, θ depends on the history alone
_FIT_EVERY = 8
_FORECAST_DOUBT = 0.05  # the variance of a loss that is wholly a forecast
_WIDTHS = (0.25, 0.12, 0.06, 0.03)  # of the steps that climb the acquisition
_COST = 1.5  # the power of the cost that divides the improvement
_TETHER = 3.5  # while a guess or an earlier study holds, the search keeps nearer to its best trial


class GPStrategy(Strategy):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._thetas: dict[str, list[float]] = {}
        self._fitted_at = 0

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Proposal]:
        evidence = Evidence.of(history.sample(rng, size=128, running=64))
        if is_opening(self.problem, history, evidence):
            return opening(self.problem, history, evidence, rng)
        ended = len(history.lessons)
        if ended <= _ALWAYS_FIT or ended >= self._fitted_at + _FIT_EVERY:
            self._thetas, self._fitted_at = {}, ended
        advice = Advice(self.problem.hints, evidence)
        with one_thread():
            acquisition = _Acquisition(self.problem, evidence, advice, self._regress)
            draws = self.problem.region.draw(rng, 96)
            points = np.vstack([draws, self.problem.near(advice.favourites, rng, 64)])
            rays, each = (1, 3) if history.objectives == 1 else (4, 2)
            leaders = evidence.trials.points[np.hstack([evidence.ranking(rng)[:each] for _ in range(rays)])]
            points = _maximise(self.problem, acquisition, points, leaders, rng)
        return ((point, acquisition.reason(point)) for point in points if self._is_open(point, history))

    def _is_open(self, point: Array, history: History) -> bool:
        return point not in history and self.problem.region.allows(point)

    def _regress(
        self,
        name: str,
        points: Array,
        values: Array,
        doubts: Array | float = 0.0,
        advice: Advice | None = None,
    ) -> Regression:
        theta = np.array(self._thetas[name]) if name in self._thetas else None
        model = Regression(self.problem.features, points, values, doubts, advice, theta)
        self._thetas[name] = model.theta.tolist()
        return model

    def to_json(self) -> Any:
        return {"thetas": dict(self._thetas), "fitted_at": self._fitted_at}

    def load_json(self, saved: Any) -> None:
        self._thetas, self._fitted_at = dict(saved["thetas"]), saved["fitted_at"]


class _Acquisition:
    """The log of: the expected gain, times the chance to be feasible and not to fail, over the cost."""

    def __init__(
        self, problem: Problem, evidence: Evidence, advice: Advice, regress: Callable[..., Regression]
    ) -> None:
        points, doubts = evidence.trials.points, _FORECAST_DOUBT * evidence.guessed**2
        self._warps = [Warp(losses) for losses in evidence.losses.T]
        self._models = [
            regress(f"loss {i}", points, warp(evidence.losses[:, i]), doubts, None if i else advice)
            for i, warp in enumerate(self._warps)
        ]
        self._limits = []
        feasible = ~evidence.trials.broken
        for i, excesses in enumerate(evidence.excesses.T):
            values, limit = _warp_excesses(excesses)
            model = regress(f"excess {i}", points, values)
            self._limits.append((model, limit))
            feasible &= model.believed <= limit
        if evidence.trials.broken.sum() > 1:
            outcomes = np.where(evidence.trials.broken, 1.0, np.where(evidence.valued, -1.0, np.nan))
            self._limits.append((regress("failure", points, outcomes), 0.0))
        self._log_cost = log_cost_model(problem.features, evidence.trials)
        believed = np.column_stack([model.believed for model in self._models])[feasible]
        self._best = believed[:, 0].min() if len(believed) else None
        self._features, self._tether, self._daring = problem.features, 0.0, 1 - advice.thrift
        if len(self._models) == 1 and len(believed):
            self._tether = _TETHER * advice.faith
            self._leader = problem.features(points[feasible][[believed[:, 0].argmin()]])
        elif len(believed):
            self._boxes = pareto.room_to_gain(believed)

    def __call__(self, points: Array) -> Array:
        scores = np.zeros(len(points)) - _COST * self._log_cost(points)
        for model, limit in self._limits:
            mean, spread = model.predict(points)
            scores += log_ndtr((limit - mean) / spread)
        if self._best is None:
            return scores
        if self._tether:
            scores -= self._tether * ((self._features(points) - self._leader) ** 2).sum(axis=1)
        if len(self._models) == 1:
            mean, spread = self._models[0].predict(points)
            return scores + log_expected_improvement(mean, self._daring * spread, self._best)
        means, spreads = np.array([model.predict(points) for model in self._models]).transpose(1, 2, 0)
        return scores + log_expected_hypervolume_gain(means, spreads, *self._boxes)

    def reason(self, point: Array) -> Reason:
        """The forecast of the first loss and its expected improvement, in the loss's own units."""
        mean, spread = self._models[0].predict(point[None])
        best = self._models[0].believed.min() if self._best is None else self._best
        gain = np.exp(log_expected_improvement(mean, spread, best))
        warped = np.hstack([mean - spread, mean, mean + spread, best - gain, best])
        low, middle, high, improved, now = self._warps[0].to_loss(warped).tolist()
        reason: Reason = {"source": "model", "mean": middle, "spread": (high - low) / 2, "ei": now - improved}
        for model, limit in self._limits:
            mean, spread = model.predict(point[None])
            reason["feasible"] = (
                float(reason.get("feasible", 1.0)) * np.exp(log_ndtr((limit - mean) / spread)).item()
            )
        return reason


def _warp_excesses(excesses: Array) -> tuple[Array, float]:
    """The excesses on a scale that is fine near 0 and logarithmic far from it, and where 0 lands."""
    finite = excesses[np.isfinite(excesses)]
    unit = (np.median(np.abs(finite)) if len(finite) else 0.0) or 1.0
    values = np.clip(np.arcsinh(np.minimum(excesses, max(finite.max(initial=0), unit)) / unit), -6, 6)
    centre, scale = np.nanmean(values), np.nanstd(values) + 0.1
    return (values - centre) / scale, -centre / scale


def _maximise(
    problem: Problem, score: Score, points: Array, leaders: Array, rng: np.random.Generator
) -> Array:
    """`points` and the leaders' neighbours, refined in shrinking steps. Best first."""
    features, scores = problem.features, score(points)
    for width in _WIDTHS:
        parents = leaders[rng.integers(len(leaders), size=128)]
        # A step must be able to reach the next value of a coarse parameter.
        pool = problem.space.snap(features.mutate(parents, np.maximum(width, 0.4 / features.counts), rng))
        points, scores = np.vstack([points, pool]), np.append(scores, score(pool))
        order = np.argsort(-scores, kind="stable")
        best = problem.region.first(points[order], 4)
        leaders = best if len(best) else leaders
    return points[order]
