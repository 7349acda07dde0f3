"""Trials of several workers on one machine. test_hosts.py has them across hosts."""

import pytest

SUMS_OVER_ITS_WORKERS = """
    import pathlib, time
    import ray.train, torch
    import torch.distributed as dist

    def fit(config):
        pathlib.Path(f"{config['x']}.here").touch()
        while len(list(pathlib.Path().glob("*.here"))) < 2:
            time.sleep(0.05)
        for _ in range(config["epochs"]):
            total = torch.tensor(float(config["x"]))
            dist.all_reduce(total)
            ray.train.report({"loss": total.item()})
"""


@pytest.mark.slow
def test_two_such_trials_run_at_once_and_a_weak_third_stops_early(workspace):
    workspace.write(
        SUMS_OVER_ITS_WORKERS,
        trials=3,
        shared=".",
        parallel=2,
        epochs=8,
        resources={"workers": 2},
        space={"x": {"type": "int", "low": 1, "high": 9}},
        start=[{"x": 1}, {"x": 2}, {"x": 9}],
    ).schuss()
    best, _, weak = workspace.trials()
    assert (best.state, best.epochs, best.value) == ("completed", 8, 2.0)
    assert (weak.state, weak.epochs, weak.value) == ("stopped", 2, 18.0)


@pytest.mark.slow
def test_a_trial_runs_again_after_a_sigterm_to_one_workers_process(workspace):
    code = """
        import os, pathlib, signal, time
        import torch.distributed as dist

        def fit(config):
            mark = pathlib.Path(os.environ["SCHUSS_FOLDER"], "told")
            if dist.get_rank() == 1 and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)
            dist.barrier()
            return 1
    """
    workspace.write(code, trials=1, resources={"workers": 2}).schuss()
    assert [(trial.state, trial.lost_attempts) for trial in workspace.trials()] == [("completed", 1)]
