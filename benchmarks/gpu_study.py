"""Trials an hour of a whole study on one shared GPU, beside the usual loop on Ray Tune, Optuna and MLflow.

Both tune the rate and the width of the CNN on the digits, four trials at a time, and stop none early. The
peer reports only its last epoch. The difference between a short and a long study leaves out the start.
"""

import os
import time
from pathlib import Path

import torch
from peer import tune_with_optuna
from stage import staged

from schuss.orchestrator import Study
from schuss.orchestrator.environment import QUIET_MLFLOW, variables
from schuss.orchestrator.execution.ray_session import embedded_ray

SLOTS, EPOCHS = 4, 15
RATES, WIDTHS = (1e-3, 0.1), (8, 64)
CONSTANTS = {"data": "digits", "batch_size": 64, "optimizer": "torch_nag", "schedule": "cosine"}
CONSTANTS |= {"momentum": 0.9, "weight_decay": 1e-4}
STUDY = {
    "trainable": "schuss.trainables:train",
    "metric": "val_accuracy",
    "mode": "max",
    "epochs": EPOCHS,
    "early_stopping": False,
    "parallel": SLOTS,
    "resources": {"gpus": 1 / SLOTS},
    "space": {
        **CONSTANTS,
        "lr": {"type": "float", "low": RATES[0], "high": RATES[1], "log": True},
        "model": {"name": "cnn", "width": {"type": "int", "low": WIDTHS[0], "high": WIDTHS[1]}},
    },
}


def run_schuss(file: Path, trials: int) -> None:
    Study(file, trials=trials).run(quiet=True)


def run_peer(file: Path, trials: int) -> None:
    import training_speed
    from ray import cloudpickle, tune

    def trial(config: dict) -> None:
        os.environ["SCHUSS_ARTIFACTS"] = "."
        torch.set_num_threads(1)
        tune.report({"loss": 1 - training_speed.usual_trial(config)})

    cloudpickle.register_pickle_by_value(training_speed)
    model = {"name": "cnn", "width": tune.randint(WIDTHS[0], WIDTHS[1] + 1)}
    space = CONSTANTS | {"epochs": EPOCHS, "lr": tune.loguniform(*RATES), "model": model}
    tune_with_optuna(
        tune.with_resources(trial, {"cpu": 1, "gpu": 1 / SLOTS}), space, file.parent, trials, SLOTS
    )


def trials_an_hour(side, short: int, long: int) -> float:
    seconds = []
    for trials in (SLOTS, short, long):  # the first fills the caches
        with staged(**STUDY, trials=trials) as file:
            start = time.perf_counter()
            side(file, trials)
            seconds.append(time.perf_counter() - start)
        print(f"  {side.__name__}: {trials} trials in {seconds[-1]:.1f} s", flush=True)
    return 3600 * (long - short) / (seconds[2] - seconds[1])


if __name__ == "__main__":
    with variables(QUIET_MLFLOW), embedded_ray():
        ours, theirs = trials_an_hour(run_schuss, 20, 520), trials_an_hour(run_peer, 20, 100)
    print(f"Trials an hour: {ours:,.0f} beside {theirs:,.0f}, or {ours / theirs:.1f}x")
