"""Measure how soon the searchers reach the hypervolume that Optuna's samplers have after 45 trials.

OMP_NUM_THREADS=1 python benchmarks/search/objectives.py [--seeds 20] [--rival-seeds 4] [--cache FOLDER]
"""

import argparse
import math
from collections.abc import Callable

import numpy as np
from contest import RIVALS, budget_share, make_searcher, study
from fitted_problems import boosting, factorisation, network
from held_out import mixture, reservoir, softmax
from joblib import Memory
from problems import Problem, kernel_ridge, quadratic, valleys

from schuss.searchers.pareto import front, hypervolume

TRIALS = 45


def _with_seconds(problem: Problem, *more: Callable[[dict], float]) -> tuple[dict, list[Callable]]:
    return problem.space, [problem.loss, problem.seconds, *more]


# By name: a space, and the objectives in it.
DEVELOPMENT = {
    "quadratic": _with_seconds(quadratic()),
    "kernel ridge": _with_seconds(kernel_ridge()),
    "valleys": _with_seconds(valleys(), lambda c: (c["x2"] - 0.9) ** 2 + (c["x3"] - 0.1) ** 2),
    "network": _with_seconds(network()),
    "boosting": _with_seconds(boosting()),
    "factorisation": _with_seconds(factorisation()),
    "two networks": _with_seconds(network(), network(2).loss),
}
HELD_OUT = {
    "softmax": _with_seconds(softmax()),
    "reservoir": _with_seconds(reservoir()),
    "mixture": _with_seconds(mixture()),
    "two reservoirs": _with_seconds(reservoir(), reservoir(3).loss),
}


def losses(name: str, problem: str, seed: int, trials: int = TRIALS) -> np.ndarray:
    space, objectives = (DEVELOPMENT | HELD_OUT)[problem]
    functions = {f"objective {i}": function for i, function in enumerate(objectives)}
    searcher = make_searcher(name, space, seed, list(functions))
    results = study(searcher, lambda config: {key: f(config) for key, f in functions.items()}, trials)
    return np.array([[result[key] for key in functions] for result in results])


def shortfalls(problem: str, runs: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the log of the share of the best known hypervolume that is missing, after each trial.

    The reference point is the median of each objective over random configs.
    """
    reference = np.nanmedian(losses("random", problem, 0, 500), axis=0)
    everything = np.vstack([run for each in runs.values() for run in each])
    whole = hypervolume(everything[front(everything)], reference)

    def curve(run: np.ndarray) -> list[float]:
        return [math.log10(1.001 - hypervolume(run[: n + 1], reference) / whole) for n in range(len(run))]

    return {name: np.array([curve(run) for run in each]) for name, each in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rival-seeds", type=int, default=4, help="of Optuna's GP, which is slow")
    parser.add_argument("--cache", help="a folder that keeps the rivals' runs")
    parser.add_argument("--development", action="store_true", help="use the problems that may guide changes")
    options = parser.parse_args()
    stored, curves = Memory(options.cache, verbose=0).cache(losses), []
    for problem in DEVELOPMENT if options.development else HELD_OUT:
        runs = {
            name: [
                stored(name, problem, seed)
                for seed in range(options.rival_seeds if "GP" in name else options.seeds)
            ]
            for name in RIVALS
        }
        runs |= {
            name: [losses(name, problem, seed) for seed in range(options.seeds)] for name in ("GP-EI", "TPE")
        }
        curves.append(shortfalls(problem, runs))
        missing = (f"{name} {10 ** runs[:, -1].mean():.1%}" for name, runs in curves[-1].items())
        print(f"{problem}, hypervolume missing: {', '.join(missing)}", flush=True)
    for ours in ("GP-EI", "TPE"):
        for rival in RIVALS:
            share = budget_share(*(np.array([each[name] for each in curves]) for name in (ours, rival)))
            print(f"{ours} needs this share of the trials of {rival}: {share}")


if __name__ == "__main__":
    main()
