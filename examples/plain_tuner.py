"""Tune an MLP on the digits with an ordinary Ray Tune program: no study file and no MLflow.

python examples/plain_tuner.py
"""

from ray import tune

from schuss.searchers import GPSearcher, momentum
from schuss.trainables import train

EPOCHS = 12
SPACE = {
    "data": "digits",
    "epochs": EPOCHS,
    "optimizer": "nag",
    "lr": tune.loguniform(1e-4, 1),
    "momentum": momentum(0.5, 0.99, lr="lr"),
    "model": {"name": "mlp", "width": tune.lograndint(16, 257)},
}


def search(trials: int = 20, run_config: tune.RunConfig | None = None) -> tune.ResultGrid:
    searcher = GPSearcher(seed=0)
    settings = tune.TuneConfig(
        metric="val_loss",
        mode="min",
        search_alg=searcher,
        scheduler=searcher.scheduler(max_t=EPOCHS),  # `train` reports once an epoch
        num_samples=trials,
        max_concurrent_trials=2,
        reuse_actors=True,  # so that torch is imported once in each worker
    )
    return tune.Tuner(train, param_space=SPACE, tune_config=settings, run_config=run_config).fit()


if __name__ == "__main__":
    best = search().get_best_result()
    print(f"Validation accuracy {best.metrics['val_accuracy']:.1%} with {best.config}")
