"""Measures how often each kind of advice is right and wrong, and the error of the importances.

python benchmarks/report_advice.py
"""

import sys
import tempfile
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from schuss.orchestrator.review.advice import advise
from schuss.orchestrator.review.analysis import Analysis

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from simulation import UNIT, Simulation

NAMES = "abcd"
SEARCHERS, SEEDS, TRIALS = ("gp", "tpe", "random"), range(100, 108), 60


def run_study(seed: int, searcher: str) -> tuple[Analysis, dict[str, set[str]], np.ndarray]:
    """Search a random function, and return the analysis, the true advice, and the true importances."""
    rng = np.random.default_rng([seed, SEARCHERS.index(searcher)])
    weights = rng.permutation([1, *rng.uniform(0.15, 0.8, 2), 0])
    centres = rng.uniform(0.25, 0.75, len(NAMES))
    outside = int(weights.argmax()) if seed % 2 else None
    if outside is not None:
        centres[outside] = 1.3
    noise = 0.01 * (seed // 2 % 2)

    def terms(units: np.ndarray) -> np.ndarray:
        return weights * np.log1p(4 * (units - centres) ** 2)

    def trial(config: dict, rng: np.random.Generator) -> float:
        return float(terms(np.array([config[name] for name in NAMES])).sum() + rng.normal(0, noise))

    with tempfile.TemporaryDirectory() as folder:
        settings = {"space": dict.fromkeys(NAMES, UNIT), "searcher": searcher, "trials": TRIALS, "seed": seed}
        history = Simulation(Path(folder), trial, **settings).finish().history
    regret = sum(terms(np.array([history.best.config[name] for name in NAMES])) - terms(centres.clip(0, 1)))
    expected = {
        "bound": set() if outside is None else {NAMES[outside]},
        "no effect": {NAMES[weights.argmin()]},
        "noise": {"study"} if noise else set(),
        "converged": {"study"} if regret < max(noise, 0.005) and outside is None else set(),
    }
    variances = terms(np.linspace(0, 1, 1001)[:, None]).var(axis=0)
    return Analysis(history), expected, variances / variances.sum()


def main() -> None:
    """Run all studies, and print the table for docs/review.md."""
    counts: dict[str, Counter] = defaultdict(Counter)
    errors: dict[str, list[float]] = defaultdict(list)
    for seed, searcher in product(SEEDS, SEARCHERS):
        analysis, expected, shares = run_study(seed, searcher)
        advice = advise(analysis)
        for kind, true in expected.items():
            advised = {each.parameter or "study" for each in advice if each.kind == kind}
            chances = len(NAMES) if kind in ("bound", "no effect") else 1
            counts[kind].update(true=len(true), hit=len(advised & true), wrong=len(advised - true))
            counts[kind].update(false=chances - len(true))
        found = [analysis.importances[name].share for name in NAMES]
        errors[searcher].append(float(np.abs(found - shares).max()))
    print("| advice | given where true | given where false |\n| --- | --- | --- |")
    for kind, count in counts.items():
        print(f"| {kind} | {count['hit']} of {count['true']} | {count['wrong']} of {count['false']} |")
    for searcher, each in errors.items():
        middle, worst = np.median(each), max(each)
        print(f"Largest error of a study's shares, {searcher}: median {middle:.2f}, worst {worst:.2f}")


if __name__ == "__main__":
    main()
