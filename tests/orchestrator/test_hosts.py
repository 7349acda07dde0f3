"""Studies on several hosts, whose workers see neither the code nor the storage."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hosts import ray_hosts
from trial_code import RESUMABLE, assert_each_epoch_was_trained_once, held
from workspace import Workspace, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def hosts(private):
    with ray_hosts(workers=2, cpus=1, gpus=1, hidden=[private]) as made:
        yield made


@pytest.fixture
def on_head(hosts, private, empty_store):
    folder = Path(tempfile.mkdtemp(dir=private))
    (folder / ".schuss").mkdir()
    shutil.copyfile(empty_store, folder / ".schuss/mlflow.db")
    workspace = Workspace(folder, hosts.driver_env)
    with hosts.head.entered():
        yield workspace
    workspace.close()


DISTRIBUTED = """
    import os, pathlib, signal
    import torch.distributed as dist
    from schuss.trainables import train

    def fit(config):
        marker = pathlib.Path(os.environ["NOTES"], "preempted")
        for epoch, metrics in enumerate(train(config), start=1):
            if config["lr"] > 0.15 and dist.get_rank() == 1:
                raise ValueError("too fast")
            yield metrics
            if epoch == 2 and not marker.exists():
                signal.pause()
"""


def test_two_workers_on_two_hosts_reach_the_weights_of_one_with_the_doubled_batch(
    on_head, hosts, tmp_path, monkeypatch
):
    from schuss.trainables import train

    constants = {"data": "digits", "seed": 0, "batch_size": 16, "checkpoint_seconds": 0}
    on_head.write(
        DISTRIBUTED,
        metric="val_loss",
        searcher="grid",
        epochs=4,
        parallel=2,
        resources={"workers": 2},
        env={"NOTES": str(tmp_path)},
        space={"lr": {"type": "choice", "values": [0.05]}, **constants},
    )
    process = on_head.start()
    wait_for(lambda: [trial for trial in on_head.trials() if trial.epochs == 2])
    process.kill()
    (tmp_path / "preempted").touch()
    on_head.write(space={"lr": {"type": "choice", "values": [0.05, 0.2]}, **constants}).schuss()

    good, bad = on_head.trials()
    assert (good.state, good.epochs, bad.error) == ("completed", 4, "worker 1: ValueError: too fast")
    assert [report["epochs"][0] for report in good.reports].count(1) == 1
    attempt = good.attempts[-1]
    assert {attempt.node, attempt.others[0][0]} == {worker.ip for worker in hosts.workers}
    monkeypatch.setenv("SCHUSS_ARTIFACTS", str(tmp_path))
    list(train(good.config | {"batch_size": 32}))
    together = on_head.storage.folder / "trials/0/artifacts/weights.pt"
    alone = tmp_path / "weights.pt"
    torch.testing.assert_close(
        torch.load(together)["network"], torch.load(alone)["network"], atol=1e-4, rtol=0
    )


def test_trials_move_from_a_dead_host_to_one_that_joins(on_head, hosts, tmp_path):
    (tmp_path / "hold").touch()
    on_head.write(RESUMABLE, searcher="random", resources={"gpus": 1}, env={"NOTES": str(tmp_path)})
    process = on_head.start()
    wait_for(lambda: len(held(on_head)) == 2)
    dead = hosts.workers[0]
    (victim,) = [trial for trial in held(on_head) if trial.attempts[-1].node == dead.ip]
    dead.kill()
    joined = hosts.add_worker(cpus=1, gpus=1)
    wait_for(lambda: len(on_head.trials()[victim.number].attempts) == 2)
    (tmp_path / "hold").unlink()
    assert f"Trial {victim.number} runs again: its node" in on_head.finish(process).stderr

    moved = on_head.trials()[victim.number]
    assert (moved.state, moved.attempts[-1].node, moved.attempts[-1].gpus) == ("completed", joined.ip, ["0"])
    assert_each_epoch_was_trained_once(tmp_path, trials=4)
    on_head.assert_mlflow_equals_journal()
    assert len(on_head.client().list_artifacts(moved.run_id)) == 5
