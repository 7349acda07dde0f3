"""What Schuss replaces: Ray Tune with Optuna and Ray's MLflow callback."""

from collections.abc import Callable
from pathlib import Path

from schuss.orchestrator.environment import variables


def tune_with_optuna(trial: Callable, space: dict, folder: Path, trials: int, slots: int) -> None:
    """With all that speeds it up: reused actors, a pending trial a slot, no local loggers, no table."""
    import optuna
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    uri = f"sqlite:///{folder}/.schuss/mlflow.db"
    tracker = MLflowLoggerCallback(uri, experiment_name="Default", save_artifact=True)
    settings = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_MAX_PENDING_TRIALS_PG": str(slots)}
    with variables(settings | {"RAY_AIR_NEW_OUTPUT": "0", "MLFLOW_TRACKING_URI": uri}):
        results = tune.Tuner(
            trial,
            param_space=space,
            tune_config=tune.TuneConfig(
                "min",
                "loss",
                OptunaSearch(seed=0),
                num_samples=trials,
                max_concurrent_trials=slots,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=str(folder), verbose=0, callbacks=[tracker]),
        ).fit()
    assert not results.errors, results.errors[0]
