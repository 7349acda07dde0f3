"""Trials that are told to end, held up by their driver, or given a GPU that they cannot use."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from schuss.orchestrator.controller.controller import Controller
from schuss.orchestrator.hooks import cuda_check
from schuss.orchestrator.model.messages import Question

HANDLES_SIGTERM = """
    def train():
        told, state = [], Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        for epoch in range(int(state.read_text()) + 1 if state.exists() else 1, 6):
            if told:
                {leave}
            state.write_text(str(epoch))
            yield {{"epoch": epoch, "loss": 1 / epoch}}
            os.kill(os.getpid(), signal.SIGTERM)

    def fit(config):
        yield from train()

    if __name__ == "__main__":
        for metrics in train():
            print(metrics)
"""


@pytest.mark.parametrize("leave", ["return", "sys.exit(0)", "raise RuntimeError('told to end')"])
@pytest.mark.parametrize("form", ["write", "write_script"])
def test_a_trial_that_leaves_through_its_own_handler_goes_on_from_its_checkpoint(local, form, leave):
    (trial,) = getattr(local, form)(HANDLES_SIGTERM.format(leave=leave), epochs=5).run()
    assert (trial.state, trial.curve_epochs, trial.lost_attempts) == ("completed", [1, 2, 3, 4, 5], 4)


def test_a_sigterm_to_a_trials_own_children_is_no_preemption(local):
    code = """
        def fit(config):
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
            if not (child := os.fork()):
                os.kill(os.getpid(), signal.SIGTERM)
            os.waitpid(child, 0)
            return 1
    """
    (trial,) = local.write(code).run()
    assert (trial.state, trial.lost_attempts) == ("completed", 0)


def test_the_wait_for_a_suspended_driver_is_not_charged_to_the_timeout(local, monkeypatch):
    receive, sleeps = Controller.receive, [6]

    def receive_late(controller, number, batch):
        if batch.question is Question.GO_ON and sleeps:
            time.sleep(sleeps.pop())
        return receive(controller, number, batch)

    monkeypatch.setattr(Controller, "receive", receive_late)
    code = """
        def fit(config):
            for epoch in range(8):
                yield {"loss": 1}
    """
    (trial,) = local.write(code, epochs=8, timeout=5).run()
    assert (sleeps, trial.state, trial.seconds < 5) == ([], "completed", True)


def test_a_suspended_process_measures_its_pause():
    code = """
import os, signal, time
from schuss.orchestrator.model.pauses import PauseMeter
meter = PauseMeter(time.time)
os.kill(os.getpid(), signal.SIGSTOP)
print(meter.paused_seconds())
"""
    process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
    os.waitpid(process.pid, os.WUNTRACED)
    threading.Timer(3, process.send_signal, [signal.SIGCONT]).start()
    assert float(process.communicate()[0]) >= 3


@pytest.mark.parametrize(
    ("form", "device", "given", "state"),
    [
        ("write", "nvidia0", "0", "failed"),
        ("write_script", "nvidia0", "0", "failed"),
        ("write", "nvidiactl", "0", "completed"),
        ("write", "nvidia0", "1", "completed"),
    ],
)
def test_a_real_gpu_that_torch_cannot_use_fails_the_trial(local, monkeypatch, form, device, given, state):
    if cuda_check.devices_to_check(1, frozenset()):
        pytest.skip("needs a machine without a GPU")
    (local.notes / device).touch()
    monkeypatch.setattr(cuda_check, "_DEVICES", local.notes)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    code = """
        import torch

        def fit(config):
            return 1

        print("loss=1")
    """
    (trial,) = getattr(local, form)(code, resources={"gpus": 1}).run()
    assert trial.state == state
    assert state == "completed" or ") cannot use GPU 0: " in trial.error
