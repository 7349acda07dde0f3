"""Races the searchers against Optuna's on the built-in trainable, and draws the regret curves.

OMP_NUM_THREADS=1 python benchmarks/search/race.py [--seeds 6] [--cache FOLDER]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from contest import OURS, best_so_far, budget_share, log_regret, make_searcher, study
from joblib import Memory

from schuss.searchers.space import Choice, Float, Int, momentum
from schuss.trainables import train

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "search-regret.png"
TRIALS, EPOCHS = 40, 6
SPACE = {
    "optimizer": Choice(["momentum", "nag"]),
    "lr": Float(1e-5, 10, log=True),
    "momentum": momentum(0.1, 0.999, lr="lr"),
    "weight_decay": Float(1e-6, 1e-1, log=True),
    "batch_size": Int(64, 512, log=True),
    "width": Int(8, 128, log=True),
    "label_smoothing": Float(0, 0.3),
    "schedule": Choice(["constant", "cosine"]),
}
COLOURS = {
    "GP-EI": "#0072B2",
    "TPE": "#D55E00",
    "Optuna GP": "#56B4E9",
    "Optuna TPE": "#E69F00",
    "random": "0.5",
}


def curve(name: str, seed: int) -> np.ndarray:
    def evaluate(config: dict) -> dict:
        settings = {**config, "data": "digits", "epochs": EPOCHS, "seed": seed}
        settings["model"] = {"name": "mlp", "width": settings.pop("width")}
        *_, last = train(settings)
        return {"loss": last["val_loss"]}

    return best_so_far(
        [result["loss"] for result in study(make_searcher(name, SPACE, seed), evaluate, TRIALS)]
    )


def draw(regrets: dict[str, np.ndarray]) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    trials = np.arange(1, TRIALS + 1)
    for name, runs in regrets.items():
        mean, error = runs.mean(axis=0), runs.std(axis=0, ddof=1) / np.sqrt(len(runs))
        axes.plot(trials, 10**mean, "-" if name in OURS else "--", color=COLOURS[name], label=name)
        axes.fill_between(
            trials, 10 ** (mean - error), 10 ** (mean + error), color=COLOURS[name], alpha=0.12, lw=0
        )
    axes.set(xlabel="trials", ylabel="regret (1 is random search after 5 trials)", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PICTURE, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--cache", help="a folder that keeps the rivals' runs")
    options = parser.parse_args()
    stored = Memory(options.cache, verbose=0).cache(curve)
    curves = {
        name: np.array(
            [(curve if name in ("GP-EI", "TPE") else stored)(name, seed) for seed in range(options.seeds)]
        )
        for name in reversed(COLOURS)
    }
    best, start = min(runs.min() for runs in curves.values()), np.median(curves["random"][:, 4])
    regrets = {name: log_regret(curves[name], best, start) for name in COLOURS}
    for name in COLOURS:
        print(f"{name}: median validation loss {np.median(curves[name][:, -1]):.4f}")
    for ours in ("GP-EI", "TPE"):
        for rival in ("Optuna GP", "Optuna TPE", "random"):
            share = budget_share(regrets[ours][None], regrets[rival][None])
            print(f"{ours} needs this share of the trials of {rival}: {share}")
    draw(regrets)


if __name__ == "__main__":
    main()
