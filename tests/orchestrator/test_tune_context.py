"""A Ray Tune function gets the same from Schuss as from a plain Tuner."""

import json
import runpy

from ray import tune

PROBE = """
    import json, tempfile
    import ray.train
    from ray import tune

    def kind_of(call):
        try:
            return type(call()).__name__
        except Exception as error:
            return f"raises {type(error).__name__}"

    def probe(config, data):
        context = tune.get_context()
        calls = {name: getattr(context, name) for name in dir(context) if name.startswith("get_")}
        calls |= {
            "get_storage": lambda: context.get_storage().storage_filesystem,
            "get_storage path": lambda: context.get_storage().trial_fs_path,
            "get_checkpoint": tune.get_checkpoint,
            "train.get_checkpoint": ray.train.get_checkpoint,
            "train.get_context": ray.train.get_context,
            "train.report": lambda: ray.train.report({"loss": 9.0}),
        }
        seen = {name: kind_of(call) for name, call in calls.items()}
        seen |= {
            "experiment": context.get_experiment_name(),
            "cpus": context.get_trial_resources().required_resources["CPU"],
            "has folder": os.path.isdir(context.get_trial_dir()),
            "data": data,
        }
        Path(config["file"]).write_text(json.dumps(seen))
        for step in range(1, 6):
            tune.report({"loss": 1 / step, "done": step == 2})

    fit = tune.with_resources(tune.with_parameters(probe, data=[1, 2]), {"cpu": 1})
"""


def test_the_context_and_done_are_as_under_a_plain_tuner(workspace, tmp_path):
    code = "\n    import os\n    from pathlib import Path" + PROBE
    space = workspace.settings["space"] | {"file": str(tmp_path / "schuss.json")}
    workspace.write(code, trials=1, space=space).schuss()
    (trial,) = workspace.trials()

    (result,) = tune.Tuner(
        runpy.run_path(workspace.folder / "train.py")["fit"],
        param_space={"file": str(tmp_path / "tuner.json")},
        run_config=tune.RunConfig(name="study", storage_path=str(tmp_path), verbose=0),
    ).fit()
    ours, theirs = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("schuss", "tuner"))
    assert ours == theirs
    assert (trial.state, trial.value) == ("completed", result.metrics["loss"])
    assert len(trial.curve_values) == result.metrics["training_iteration"]


def test_setup_mlflow_logs_to_the_trials_run(workspace):
    code = """
        from ray import tune
        from ray.air.integrations.mlflow import setup_mlflow

        def fit(config):
            setup_mlflow(config).log_metric("mine", 7)
            tune.report({"loss": 1.0})
    """
    workspace.write(code, trials=1).schuss()
    _, (run,) = workspace.runs()
    assert (run.data.metrics["mine"], run.data.metrics["loss"]) == (7, 1)


def test_a_class_has_the_trials_folder_and_counts_on_after_a_resume(local):
    (trial,) = local.write(
        """
        from ray import tune

        class fit(tune.Trainable):
            def step(self):
                if self.iteration == 2 and not (mark := Path(os.environ["NOTES"], "killed")).exists():
                    mark.touch()
                    os.kill(os.getpid(), signal.SIGTERM)
                is_own = os.path.samefile(self.logdir, os.environ["SCHUSS_ARTIFACTS"])
                return {"loss": self.iteration, "is_own": is_own}

            def save_checkpoint(self, folder):
                return {"state": 1}

            def load_checkpoint(self, state):
                pass
        """,
        epochs=4,
    ).run()
    assert (list(trial.curve_values), len(trial.attempts)) == ([0, 1, 2, 3], 2)
    assert trial.metrics["is_own"]


def test_each_of_several_workers_has_the_context_of_ray_train(workspace):
    code = """
        import ray.train

        def fit(config):
            context = ray.train.get_context()
            ray.train.report({"loss": context.get_world_size() + context.get_world_rank()})
    """
    workspace.write(code, trials=1, resources={"workers": 2}).schuss()
    assert workspace.trials()[0].value == 2
