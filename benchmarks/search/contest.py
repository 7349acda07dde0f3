"""Shared parts of the benchmarks: Optuna behind the searchers' interface, a study loop, and the measures."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optuna
from optuna import distributions, samplers

from schuss.searchers import GPSearcher, RandomSearcher, TPESearcher
from schuss.searchers.parameters import Choice, Int, MomentumFloat

OURS = {"GP-EI": GPSearcher, "TPE": TPESearcher, "random": RandomSearcher}
RIVALS = {
    "Optuna GP": samplers.GPSampler,
    "Optuna TPE": samplers.TPESampler,
    "Optuna NSGA-II": lambda seed: samplers.NSGAIISampler(population_size=10, seed=seed),
}
optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def _distribution(kind: Any) -> distributions.BaseDistribution:
    if isinstance(kind, Choice):
        return distributions.CategoricalDistribution(kind.values)
    if isinstance(kind, MomentumFloat):
        return distributions.FloatDistribution(1 - kind.high, 1 - kind.low, log=True)
    ranged = distributions.IntDistribution if isinstance(kind, Int) else distributions.FloatDistribution
    return ranged(kind.low, kind.high, log=kind.log)


class Optuna:
    """Runs an Optuna sampler as a careful user would: 1 − momentum on a log scale, and NaN as the worst."""

    def __init__(self, name: str, space: dict, metrics: Sequence[str], seed: int) -> None:
        self._study = optuna.create_study(
            sampler=RIVALS[name](seed=seed), directions=["minimize"] * len(metrics)
        )
        self._distributions = {key: _distribution(kind) for key, kind in space.items()}
        self._flipped = [key for key, kind in space.items() if isinstance(kind, MomentumFloat)]
        self._metrics, self._running = metrics, {}
        self._worst = np.full(len(metrics), np.nan)

    def suggest(self, trial_id: str) -> dict:
        trial = self._running[trial_id] = self._study.ask(self._distributions)
        return {**trial.params, **{key: 1 - trial.params[key] for key in self._flipped}}

    def on_trial_complete(self, trial_id: str, result: dict) -> None:
        values = np.array([result[metric] for metric in self._metrics])
        self._worst = np.fmax(self._worst, values)
        values = np.where(np.isnan(values), np.nan_to_num(self._worst, nan=10), values)
        self._study.tell(self._running.pop(trial_id), values.tolist())

    def add_evaluated_point(self, config: dict, value: float) -> None:
        self._study.add_trial(
            optuna.trial.create_trial(params=config, distributions=self._distributions, value=value)
        )


def make_searcher(
    name: str, space: dict, seed: int, metrics: Sequence[str] = ("loss",), **options: Any
) -> Any:
    if name in RIVALS:
        return Optuna(name, space, metrics, seed)
    return OURS[name](space, list(metrics), ["min"] * len(metrics), seed, **options)


def study(
    searcher: Any, evaluate: Callable[[dict], dict], trials: int, seconds: float = math.inf
) -> list[dict]:
    """Run trials one at a time until either budget is spent, and return each result with its `config`."""
    results: list[dict] = []
    while len(results) < trials and seconds > 0:
        config = searcher.suggest(trial_id := str(len(results)))
        results.append({**evaluate(config), "config": config})
        searcher.on_trial_complete(trial_id, results[-1])
        seconds -= results[-1].get("seconds", 0)
    return results


def best_so_far(losses: Sequence[float]) -> np.ndarray:
    return np.minimum.accumulate(np.nan_to_num(losses, nan=np.inf))


def log_regret(curves: np.ndarray, best: float, start: float) -> np.ndarray:
    """Return the regret on a log scale that is 0 at the loss `start` and -2 at `best`."""
    return np.log10(np.clip((curves - best) / (start - best), 0, 3) + 0.01)


def budget_share(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Return the share of the rival's budget in which we reach its final result, with a 90% interval.

    Both arrays have the shape (problems, seeds, steps), and lower is better. The mean curves are compared,
    and the interval is a bootstrap.
    """
    rng = np.random.default_rng(0)

    def share(resample: bool) -> float:
        mine, other = (
            np.mean(
                [(rng.choice(runs, len(runs)) if resample else runs).mean(axis=0) for runs in side], axis=0
            )
            for side in (ours, theirs)
        )
        reached = mine <= other[-1]
        return (reached.argmax() + 1) / len(other) if reached.any() else math.inf

    low, high = np.quantile([share(True) for _ in range(400)], [0.05, 0.95], method="nearest")
    limit = f">{ours.shape[2] / theirs.shape[2]:.2f}"
    return "{} ({} to {})".format(
        *(limit if math.isinf(x) else f"{x:.2f}" for x in (share(False), low, high))
    )
