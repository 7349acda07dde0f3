"""Measure what warm starts, guesses, costs and constraints gain, and what ending a search early loses.

OMP_NUM_THREADS=1 python benchmarks/search/knowledge.py [--seeds 40] [--development] [GP-EI] [TPE]
"""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import fitted_problems
import held_out
import numpy as np
import problems
from contest import best_so_far, budget_share, log_regret, make_searcher, study
from problems import Problem

from schuss.searchers.space import Space, guess

Family = Callable[..., Problem]
TRIALS, LONGER = 50, 70


def run(problem: Problem, searcher: Any, trials: int, seconds: float = math.inf) -> list[dict]:
    return study(
        searcher, lambda c: {"loss": problem.loss(c), "seconds": problem.seconds(c)}, trials, seconds
    )


def losses(results: list[dict]) -> np.ndarray:
    return np.array([result["loss"] for result in results])


@cache
def survey(family: Family) -> tuple[list[dict], dict]:
    """Return the results of random configs, and the best result of a few long searches."""
    problem = family()
    long = [
        r for seed in range(4) for r in run(problem, make_searcher("GP-EI", problem.space, 1000 + seed), 100)
    ]
    return run(problem, make_searcher("random", problem.space, 1000), 1000), long[np.nanargmin(losses(long))]


def regret(family: Family, found: np.ndarray) -> np.ndarray:
    """Return the log regret after each trial, where 0 is random search after five trials."""
    chance, best = survey(family)
    start = np.median(np.nan_to_num(losses(chance), nan=np.inf).reshape(-1, 5).min(axis=1))
    return log_regret(best_so_far(found), best["loss"], start)


def cold(name: str, family: Family, seed: int) -> np.ndarray:
    return regret(family, losses(run(family(), make_searcher(name, family().space, seed), TRIALS)))


def warmed(name: str, family: Family, seed: int, earlier: Problem, trials: int) -> np.ndarray:
    searcher = make_searcher(name, family().space, seed)
    results = run(earlier, make_searcher(name, earlier.space, 500 + seed), TRIALS)
    searcher.warm_start((result["config"], 100 * result["loss"] + 7) for result in results)
    return regret(family, losses(run(family(), searcher, trials)))


def related(name: str, family: Family, seed: int) -> np.ndarray:
    """Run a search that is warm-started from 50 trials on another variant of the problem."""
    return warmed(name, family, seed, family(1 + seed % 3), TRIALS)


def misleading(name: str, family: Family, seed: int) -> np.ndarray:
    """Run a search that is warm-started from 50 trials on a variant whose ranges are all mirrored."""
    other = family(1 + seed % 3)
    space = Space(other.space)
    mirrored = Problem(
        "", other.space, lambda c: other.loss(space.decode(1 - space.encode(c)[0])), other.seconds
    )
    return warmed(name, family, seed, mirrored, LONGER)


def guessed(name: str, family: Family, seed: int, config: dict, trials: int) -> np.ndarray:
    space = {key: guess(config[key], kind) for key, kind in family().space.items()}
    return regret(family, losses(run(family(), make_searcher(name, space, seed), trials)))


def good_config(family: Family, seed: int) -> dict:
    """Return the best config, with a normal error of a tenth of each range."""
    space = Space(family().space)
    point = space.encode(survey(family)[1]["config"])[0]
    point = np.clip(point + np.random.default_rng(seed).normal(0, 0.1, len(point)), 0, 1)
    return space.decode(point)


def good_guess(name: str, family: Family, seed: int) -> np.ndarray:
    return guessed(name, family, seed, good_config(family, seed), TRIALS)


def added_by_hand(name: str, family: Family, seed: int) -> np.ndarray:
    """Run a search in which a good config is added as the sixth trial."""
    problem, config = family(), good_config(family, seed)
    searcher = make_searcher(name, problem.space, seed)
    results = [*run(problem, searcher, 5), {"loss": problem.loss(config)}]
    searcher.add_evaluated_point(config, results[-1]["loss"])
    return regret(family, losses(results + run(problem, searcher, TRIALS - len(results))))


def bad_guess(name: str, family: Family, seed: int) -> np.ndarray:
    """Run a search whose guess is the worst of ten random configs."""
    ten = survey(family)[0][10 * seed % 1000 :][:10]
    return guessed(name, family, seed, ten[np.argmax(losses(ten))]["config"], LONGER)


def timed(name: str, family: Family, seed: int, cost: str | None) -> np.ndarray:
    """Return the regret at 100 moments of the time that 50 random trials take."""
    budget = TRIALS * np.mean([result["seconds"] for result in survey(family)[0]])
    results = run(family(), make_searcher(name, family().space, seed, cost=cost), 6 * TRIALS, budget)
    ends = np.cumsum([result["seconds"] for result in results])
    regrets = regret(family, np.array([math.nan, *losses(results)]))
    return regrets[np.searchsorted(ends, np.linspace(0.01, 1, 100) * budget, side="right")]


def limited(name: str, family: Family, seed: int, told: bool) -> np.ndarray:
    """Return the regret among trials that are as fast as the fastest quarter of random ones."""
    limit = np.quantile([result["seconds"] for result in survey(family)[0]], 0.25)
    searcher = make_searcher(name, family().space, seed, constraints=[f"seconds <= {limit}"] * told)
    results = run(family(), searcher, TRIALS)
    return regret(family, np.array([r["loss"] if r["seconds"] <= limit else math.nan for r in results]))


def ended(name: str, family: Family, seed: int) -> tuple[int, float]:
    """Return the trial, of 150, at which the search converges, and the regret that ending there leaves."""
    searcher, found, end = make_searcher(name, family().space, seed), [], 0
    for number in range(1, 151):
        found += run(family(), searcher, 1)
        end = end or number * (number == 150 or searcher.has_converged())
    regrets = 10 ** regret(family, losses(found))
    return end, regrets[end - 1] - regrets[-1]


def measure(name: str, families: Sequence[Family], seeds: int) -> None:
    def runs(arm: Callable, *more: Any) -> np.ndarray:
        return np.array([[arm(name, family, seed, *more) for seed in range(seeds)] for family in families])

    def show(what: str, ours: np.ndarray, plain: np.ndarray) -> None:
        each = (
            f"{f().name} {budget_share(ours[[i]], plain[[i]]).split()[0]}" for i, f in enumerate(families)
        )
        print(f"{name}, {what}: {budget_share(ours, plain)} of the budget; {', '.join(each)}", flush=True)

    plain = runs(cold)
    for arm in (related, misleading, good_guess, bad_guess, added_by_hand):
        show(arm.__name__.replace("_", " "), runs(arm), plain)
    show("cost", runs(timed, "seconds"), runs(timed, None))
    show("constraint", runs(limited, True), runs(limited, False))
    ends, lost = np.array([ended(name, family, seed) for family in families for seed in range(seeds // 4)]).T
    print(
        f"{name}, convergence: {(ends < 150).mean():.0%} of studies end before trial 150, on average at"
        f" {ends.mean():.0f}; regret lost: mean {lost.mean():.3f}, most {lost.max():.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searchers", nargs="*", default=["GP-EI", "TPE"])
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--development", action="store_true", help="use the problems that may guide changes")
    options = parser.parse_args()
    families = problems.FAMILIES + fitted_problems.FAMILIES if options.development else held_out.FAMILIES
    for name in options.searchers:
        measure(name, families, options.seeds)


if __name__ == "__main__":
    main()
