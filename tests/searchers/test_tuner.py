"""The searchers in a plain Ray Tune Tuner."""

import pytest
from ray import tune

from schuss.searchers import GPSearcher, TPESearcher, guess, momentum, when

pytestmark = pytest.mark.usefixtures("ray_session")


def space():
    return {
        "lr": guess(0.02, tune.loguniform(1e-4, 1)),
        "momentum": momentum(0.5, 0.999, lr="lr"),
        "optimizer": tune.choice(["nag", "adamw"]),
        "adam": {"beta2": when("optimizer", ["adamw"], tune.uniform(0.9, 0.9999))},
        "data": "digits",
    }


def fit(tmp_path, param_space, **options):
    class Train(tune.Trainable):
        def step(self):
            loss = abs(self.config["lr"] - 0.02) + 1 / (self.iteration + 1)
            return {"loss": loss, "size": {"mb": self.config["momentum"]}, "done": self.iteration == 7}

        def reset_config(self, new_config):
            return True

    tuner = tune.Tuner(
        tune.with_resources(Train, {"cpu": 3}),  # one runs and one waits, so that one process serves all
        param_space=param_space,
        tune_config=tune.TuneConfig(num_samples=10, max_concurrent_trials=2, reuse_actors=True, **options),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    results = tuner.fit()
    assert (len(results), results.num_errors) == (10, 0)
    for result in results:
        assert (result.config["adam"]["beta2"] is None) == (result.config["optimizer"] == "nag")
        assert result.config["data"] == "digits"
    return results


def test_with_the_space_and_the_goal_from_the_tuner_and_early_stopping(tmp_path):
    searcher = GPSearcher(seed=0)
    results = fit(
        tmp_path, space(), search_alg=searcher, scheduler=searcher.scheduler(8), metric="loss", mode="min"
    )
    assert results.get_best_result().config["lr"] == pytest.approx(0.02)
    assert min(result.metrics["training_iteration"] for result in results) < 8


def test_with_its_own_space_and_two_objectives(tmp_path):
    searcher = TPESearcher(space(), ["loss", "size/mb"], ["min", "max"], seed=0, constraints=["lr < 0.5"])
    results = fit(tmp_path, None, search_alg=searcher)
    assert all(result.config["lr"] < 0.5 for result in results)
    assert len(searcher.search.history.finished_rows) == 10
