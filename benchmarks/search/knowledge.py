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

ProblemFactory = Callable[..., Problem]
TRIALS, LONGER = 50, 70


def run(problem: Problem, searcher: Any, trials: int, seconds: float = math.inf) -> list[dict]:
    return study(
        searcher, lambda c: {"loss": problem.loss(c), "seconds": problem.seconds(c)}, trials, seconds
    )


def losses(results: list[dict]) -> np.ndarray:
    return np.array([result["loss"] for result in results])


@cache
def survey(make_problem: ProblemFactory) -> tuple[list[dict], dict]:
    """Return the results of random configs, and the best result of a few long searches."""
    problem = make_problem()
    long = [
        r for seed in range(4) for r in run(problem, make_searcher("GP-EI", problem.space, 1000 + seed), 100)
    ]
    return run(problem, make_searcher("random", problem.space, 1000), 1000), long[np.nanargmin(losses(long))]


def regret(make_problem: ProblemFactory, found: np.ndarray) -> np.ndarray:
    """Return the log regret after each trial, where 0 is random search after five trials."""
    chance, best = survey(make_problem)
    start = np.median(np.nan_to_num(losses(chance), nan=np.inf).reshape(-1, 5).min(axis=1))
    return log_regret(best_so_far(found), best["loss"], start)


def cold(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    return regret(
        make_problem, losses(run(make_problem(), make_searcher(name, make_problem().space, seed), TRIALS))
    )


def warmed(name: str, make_problem: ProblemFactory, seed: int, earlier: Problem, trials: int) -> np.ndarray:
    searcher = make_searcher(name, make_problem().space, seed)
    results = run(earlier, make_searcher(name, earlier.space, 500 + seed), TRIALS)
    searcher.warm_start((result["config"], 100 * result["loss"] + 7) for result in results)
    return regret(make_problem, losses(run(make_problem(), searcher, trials)))


def related(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    """Run a search that is warm-started from 50 trials on another variant of the problem."""
    return warmed(name, make_problem, seed, make_problem(1 + seed % 3), TRIALS)


def misleading(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    """Run a search that is warm-started from 50 trials on a variant whose ranges are all mirrored."""
    other = make_problem(1 + seed % 3)
    space = Space(other.space)
    mirrored = Problem(
        "", other.space, lambda c: other.loss(space.decode(1 - space.encode(c)[0])), other.seconds
    )
    return warmed(name, make_problem, seed, mirrored, LONGER)


def guessed(name: str, make_problem: ProblemFactory, seed: int, config: dict, trials: int) -> np.ndarray:
    space = {key: guess(config[key], kind) for key, kind in make_problem().space.items()}
    return regret(make_problem, losses(run(make_problem(), make_searcher(name, space, seed), trials)))


def good_config(make_problem: ProblemFactory, seed: int) -> dict:
    """Return the best config, with a normal error of a tenth of each range."""
    space = Space(make_problem().space)
    point = space.encode(survey(make_problem)[1]["config"])[0]
    point = np.clip(point + np.random.default_rng(seed).normal(0, 0.1, len(point)), 0, 1)
    return space.decode(point)


def good_guess(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    return guessed(name, make_problem, seed, good_config(make_problem, seed), TRIALS)


def added_by_hand(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    """Run a search in which a good config is added as the sixth trial."""
    problem, config = make_problem(), good_config(make_problem, seed)
    searcher = make_searcher(name, problem.space, seed)
    results = [*run(problem, searcher, 5), {"loss": problem.loss(config)}]
    searcher.add_evaluated_point(config, results[-1]["loss"])
    return regret(make_problem, losses(results + run(problem, searcher, TRIALS - len(results))))


def bad_guess(name: str, make_problem: ProblemFactory, seed: int) -> np.ndarray:
    """Run a search whose guess is the worst of ten random configs."""
    ten = survey(make_problem)[0][10 * seed % 1000 :][:10]
    return guessed(name, make_problem, seed, ten[np.argmax(losses(ten))]["config"], LONGER)


def timed(name: str, make_problem: ProblemFactory, seed: int, cost: str | None) -> np.ndarray:
    """Return the regret at 100 moments of the time that 50 random trials take."""
    budget = TRIALS * np.mean([result["seconds"] for result in survey(make_problem)[0]])
    results = run(
        make_problem(), make_searcher(name, make_problem().space, seed, cost=cost), 6 * TRIALS, budget
    )
    ends = np.cumsum([result["seconds"] for result in results])
    regrets = regret(make_problem, np.array([math.nan, *losses(results)]))
    return regrets[np.searchsorted(ends, np.linspace(0.01, 1, 100) * budget, side="right")]


def limited(name: str, make_problem: ProblemFactory, seed: int, told: bool) -> np.ndarray:
    """Return the regret among trials that are as fast as the fastest quarter of random ones."""
    limit = np.quantile([result["seconds"] for result in survey(make_problem)[0]], 0.25)
    searcher = make_searcher(name, make_problem().space, seed, constraints=[f"seconds <= {limit}"] * told)
    results = run(make_problem(), searcher, TRIALS)
    return regret(make_problem, np.array([r["loss"] if r["seconds"] <= limit else math.nan for r in results]))


def ended(name: str, make_problem: ProblemFactory, seed: int) -> tuple[int, float]:
    """Return the trial, of 150, at which the search converges, and the regret that ending there leaves."""
    searcher, found, end = make_searcher(name, make_problem().space, seed), [], 0
    for number in range(1, 151):
        found += run(make_problem(), searcher, 1)
        end = end or number * (number == 150 or searcher.has_converged())
    regrets = 10 ** regret(make_problem, losses(found))
    return end, regrets[end - 1] - regrets[-1]


def measure(name: str, factories: Sequence[ProblemFactory], seeds: int) -> None:
    def runs(arm: Callable, *more: Any) -> np.ndarray:
        return np.array(
            [[arm(name, make_problem, seed, *more) for seed in range(seeds)] for make_problem in factories]
        )

    def show(what: str, ours: np.ndarray, plain: np.ndarray) -> None:
        each = (
            f"{f().name} {budget_share(ours[[i]], plain[[i]]).split()[0]}" for i, f in enumerate(factories)
        )
        print(f"{name}, {what}: {budget_share(ours, plain)} of the budget; {', '.join(each)}", flush=True)

    plain = runs(cold)
    for arm in (related, misleading, good_guess, bad_guess, added_by_hand):
        show(arm.__name__.replace("_", " "), runs(arm), plain)
    show("cost", runs(timed, "seconds"), runs(timed, None))
    show("constraint", runs(limited, True), runs(limited, False))
    ends, lost = np.array(
        [ended(name, make_problem, seed) for make_problem in factories for seed in range(seeds // 4)]
    ).T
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
    factories = problems.FAMILIES + fitted_problems.FAMILIES if options.development else held_out.FAMILIES
    for name in options.searchers:
        measure(name, factories, options.seeds)


if __name__ == "__main__":
    main()
