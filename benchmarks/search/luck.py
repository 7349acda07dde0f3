"""Measure how optimistic the best trial's value is, and what `confirm` reports instead.

OMP_NUM_THREADS=1 python benchmarks/search/luck.py [--seeds 20]

Every trial has a seed of its own. A config's true loss is its mean over 60 further seeds.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from held_out import FAMILIES
from problems import Problem

from schuss.orchestrator.model.settings import keys_of
from schuss.orchestrator.model.space import KINDS

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from simulation import Simulation

TRIALS, TOP, RERUNS, TRUE_SEEDS = 100, 3, 5, 60


def as_in_a_file(kind: object) -> dict:
    name = type(kind).__name__.lower()
    return {"type": name} | {key: getattr(kind, key) for key in keys_of(KINDS[name]) if hasattr(kind, key)}


def one_study(problem: Problem, searcher: str, seed: int) -> list[float]:
    """Return the bias of both reports, the gain in true loss, and whether the interval covers the truth."""

    def trial(config: dict, rng: np.random.Generator) -> float:
        return problem.loss(config, int(rng.integers(TRUE_SEEDS, 2**31)))

    def truth(config: dict) -> float:
        return np.nanmean([problem.loss(config, each) for each in range(TRUE_SEEDS)])

    space = {name: as_in_a_file(kind) for name, kind in problem.space.items()}
    with tempfile.TemporaryDirectory() as folder:
        study = Simulation(Path(folder), trial, space=space, searcher=searcher, seed=seed, trials=TRIALS)
        history = study.run(TRIALS).confirm(TOP, RERUNS).history
    lucky, winner = history.leader, history.confirmations()[0]
    before, after = truth(lucky.config), truth(winner.trial.config)
    low, high = winner.interval or (np.inf, np.inf)
    return [1 - lucky.value / before, 1 - winner.mean / after, 1 - after / before, low <= after <= high]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    print(
        "| Problem | Best trial too good by | Winner's mean too good by | True loss gained | Interval holds |"
    )
    for problem in (make_problem() for make_problem in FAMILIES):
        found = [one_study(problem, searcher, seed) for searcher in ("gp", "tpe") for seed in seeds]
        print(
            f"| {problem.name} | {' | '.join(f'{mean:.1%}' for mean in np.mean(found, axis=0))} |", flush=True
        )


if __name__ == "__main__":
    main()
