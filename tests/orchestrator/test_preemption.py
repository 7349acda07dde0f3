"""Studies on real hosts that are drained, have a full disk or are suspended."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hosts import ray_hosts
from workspace import SCHUSS, Workspace, wait_for

pytestmark = pytest.mark.slow

WAITS_AT_EPOCH_3 = """
    import os, pathlib, time

    def fit(config):
        notes = pathlib.Path(os.environ["NOTES"])
        state = pathlib.Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
        for epoch in range(int(state.read_text()) + 1 if state.exists() else 1, 5):
            while epoch == 3 and (notes / "hold").exists():
                time.sleep(0.05)
            with (notes / "trained").open("a") as file:
                file.write(f"{epoch}\\n")
            state.write_text(str(epoch))
            yield {"loss": 1 / epoch}
"""


@pytest.fixture(scope="module")
def scratch():
    """The temporary folder of every host. Each worker has a disk of its own there."""
    with tempfile.TemporaryDirectory(prefix="t") as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def hosts(scratch):
    with ray_hosts(workers=2, cpus=1, gpus=0, hidden=[scratch], env={"TMPDIR": str(scratch)}) as made:
        yield made


@pytest.fixture
def on_head(hosts, tmp_path, empty_store):
    (tmp_path / "study/.schuss").mkdir(parents=True)
    shutil.copyfile(empty_store, tmp_path / "study/.schuss/mlflow.db")
    workspace = Workspace(tmp_path / "study", hosts.driver_env)
    with hosts.head.entered():
        yield workspace.write(WAITS_AT_EPOCH_3, trials=1, searcher="random", env={"NOTES": str(tmp_path)})
    workspace.close()


def events(workspace, name):
    return [record for record in workspace.storage.records() if record["event"] == name]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_drained_node_costs_one_attempt_and_no_saved_epoch(on_head, hosts, tmp_path, workers):
    (tmp_path / "hold").touch()
    process = on_head.write(resources={"workers": workers}).start()
    (trial,) = wait_for(lambda: [trial for trial in on_head.trials() if trial.epochs == 2])
    (node, _), *_ = [*trial.attempts[0].others, (trial.attempts[0].node, [])]
    (victim,) = (host for host in hosts.workers if host.ip == node)
    victim.preempt()
    hosts.workers.remove(victim)
    hosts.add_worker(cpus=1, gpus=0)
    wait_for(lambda: events(on_head, "lost"))  # Ray ends the node when its drain is over
    victim.kill()
    (tmp_path / "hold").unlink()
    on_head.finish(process)

    (trial,) = on_head.trials()
    assert (trial.state, trial.curve_epochs) == ("completed", [1, 2, 3, 4])
    assert [len(events(on_head, name)) for name in ("start", "lost", "end")] == [2, 1, 1]
    assert sorted((tmp_path / "trained").read_text().split()) == sorted("1234" * workers)


def test_a_node_with_a_full_disk_is_left_out_and_costs_no_trial(on_head, hosts, scratch, tmp_path):
    def limit_disk(host, inodes):
        subprocess.run(host.command("mount", "-o", f"remount,nr_inodes={inodes}", scratch), check=True)

    bad, good = hosts.workers
    # The study would make room by removing what earlier ones have left.
    subprocess.run(bad.command("sh", "-c", 'rm -rf "$0"/schuss-*', scratch), check=True)
    used = subprocess.check_output(bad.command("df", "--output=iused", scratch), text=True).split()[1]
    limit_disk(bad, int(used) + 2)  # Python needs to find a temporary folder that takes a file
    try:
        (tmp_path / "hold").touch()
        process = on_head.write(trials=4, early_stopping=False).start()
        wait_for(lambda: len(events(on_head, "lost")) >= 2 or process.poll() is not None)
        (tmp_path / "hold").unlink()
        assert f"gets no more trials in this run: on node {bad.ip}" in on_head.finish(process).stderr
    finally:
        limit_disk(bad, 10**6)
    assert [(trial.state, trial.attempts[-1].node) for trial in on_head.trials()] == [
        ("completed", good.ip)
    ] * 4


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_full_storage_stops_the_study_and_fails_no_trial(on_head, hosts, is_shared):
    code = """
        import os, pathlib

        def fit(config):
            pathlib.Path(os.environ["SCHUSS_CHECKPOINT"], "model").write_bytes(bytes(30 * 2**20))
            return 1
    """
    on_head.write(code)
    script = """
        cd "$0" && cp -r .schuss ../kept && mount -t tmpfs -o size=20m none .schuss && cp ../kept/* .schuss
        "$@"; cp -r .schuss ../full && umount .schuss && cp -r ../full/* .schuss
    """
    done = subprocess.run(
        hosts.head.command("sh", "-c", script, on_head.folder, *SCHUSS, "run", on_head.file),
        env=os.environ | ({} if is_shared else hosts.driver_env),
        capture_output=True,
        text=True,
    )
    assert "The journal is intact" in done.stderr
    assert ([trial.state for trial in on_head.trials()], events(on_head, "lost")) == (["running"], [])


def test_a_suspended_machine_charges_the_pause_to_no_limit(on_head, hosts, tmp_path):
    def send(number):
        for each in everything:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    (tmp_path / "hold").touch()
    process = on_head.write(time=15, timeout=15).start()
    wait_for(lambda: [trial for trial in on_head.trials() if trial.epochs == 2])
    everything = [each for host in (hosts.head, *hosts.workers) for each in host.processes()]
    send(signal.SIGSTOP)
    time.sleep(21)
    send(signal.SIGCONT)
    (tmp_path / "hold").unlink()
    on_head.finish(process)
    (trial,) = on_head.trials()
    assert (trial.state, trial.epochs, on_head.history().running_seconds < 15) == ("completed", 4, True)
