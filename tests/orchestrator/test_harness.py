"""A trial in its real process under its supervisor, with this test in the driver's place."""

import math
import os
import textwrap
import time
from dataclasses import dataclass

import psutil
import pytest
from workspace import wait_for

from schuss.orchestrator.model.messages import Assignment, Outcome, Question, Start, Task, TimeLeft
from schuss.orchestrator.storage.files import LocalFiles
from schuss.orchestrator.worker.folder import MirroredFolder, TrialFolder
from schuss.orchestrator.worker.process import RunnerProcess
from schuss.orchestrator.worker.supervisor import Limits, Supervisor

PRELUDE = "import os, sys, time, pathlib, signal, subprocess, threading\n"


@dataclass
class Result:
    outcome: Outcome
    reports: list
    folder: TrialFolder

    @property
    def losses(self):
        return [report.metrics.get("loss") for report in self.reports]


class Bench:
    def __init__(self, folder):
        self.folder, self.runner = folder, None

    def load(self, code, **task):
        (self.folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))
        defaults = {"trainable": "train.py:fit", "command": None, "command_style": "argparse", "epochs": None}
        defaults |= {"command_uses_mlflow": False, "metric": "loss", "mode": "min", "score": "last"}
        defaults |= {"other_metrics": frozenset(), "milestones": frozenset(), "tracking_uri": ""}
        self.task = Task(**defaults | task)
        return self

    def run(
        self, number=0, recorded=None, stop_at=None, timeout=None, memory=None, folder=None, deadline=math.inf
    ):
        if not (self.runner and self.runner.is_alive()):
            self.runner = RunnerProcess(self.task, self.folder, os.environ)
        folder = folder or TrialFolder(self.folder / f"trials/{number}")
        assignment = Assignment(
            number, {"x": 1}, number, recorded is None, recorded or 0, [], TimeLeft(deadline=deadline), 0.0
        )
        start = Start(folder.open(assignment.recorded_epochs, assignment.is_new), "node", [])
        supervisor = Supervisor(self.task, Limits(timeout, memory), assignment, folder, self.runner, start)
        reports = []
        while True:
            batch = supervisor.collect()
            reports += batch.reports
            if batch.question:
                supervisor.answer(reports[-1].epoch != stop_at if batch.question is Question.GO_ON else None)
            if batch.outcome:
                return Result(batch.outcome, reports, folder)


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    yield made
    made.runner.end()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("body", "losses"),
    [
        ("return 0.5", [0.5]),
        ("return {'loss': 1, 'label': 'cat'}", [1.0]),
        ("yield {'loss': 2}; yield 1", [2.0, 1.0]),
        ("import numpy as np; yield {'loss': np.float32(0.5)}; yield np.array([2])", [0.5, 2.0]),
        ("import torch; return {'loss': torch.ones(1, requires_grad=True).sum()}", [1.0]),
    ],
)
def test_ways_to_report(bench, body, losses):
    result = bench.load(f"def fit(config): {body}").run()
    assert (result.outcome.state, result.losses) == ("completed", losses)
    assert all(type(loss) is float for loss in result.losses)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise ValueError('bad shape')", "ValueError: bad shape"),
        ("sys.exit(3)", "the trial called sys.exit(3)"),
        ("os._exit(4)", "exited with status 4"),
        ("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "most likely out of memory"),
        ("return {'los': 1, 'acc': 2}", "never reported loss; it reported los, acc"),
        ("return {'loss': [1, 2]}", "loss must be one number"),
    ],
)
def test_a_failure_names_its_cause_and_spares_the_next_trial(bench, body, error):
    bench.load(f"def fit(config):\n    if os.environ['SCHUSS_TRIAL'] == '0': {body}\n    return 1")
    failed = bench.run()
    assert failed.outcome.state == "failed"
    assert error in failed.outcome.error
    assert bench.run(1).outcome.state == "completed"


def test_the_log_has_the_output_and_a_traceback_of_the_users_code_alone(bench):
    log = bench.load("def fit(config):\n    print('hello')\n    1 / 0").run().folder.log.read_text()
    assert "hello" in log
    assert 'train.py", line 4' in log
    assert "orchestrator" not in log


def test_code_that_does_not_import(bench):
    outcome = bench.load("import no_such_module").run().outcome
    assert outcome.cause == "import"
    assert "no_such_module" in outcome.error


def test_a_value_that_is_not_finite_ends_the_trial_at_once(bench):
    result = bench.load("def fit(config): yield 1; yield float('inf'); yield 0").run()
    assert (result.outcome.state, result.losses) == ("diverged", [1, math.inf])


def test_a_hang_ends_at_the_timeout_with_all_its_children(bench):
    result = bench.load("""
        def fit(config):
            subprocess.run("setsid sleep 600 & echo $! > child", shell=True)
            yield 1
            sum(range(10**15))  # holds the interpreter's lock
    """).run(timeout=2)
    assert "timeout" in result.outcome.error
    assert "line 6 in fit" in result.folder.log.read_text()
    assert wait_for(lambda: is_gone(int((bench.folder / "child").read_text())))


def test_a_trial_is_held_to_its_memory(bench):
    result = bench.load("def fit(config):\n    held = b'x' * 10**8\n    time.sleep(600)").run(
        memory=5 * 10**7
    )
    assert "out of memory" in result.outcome.error


def test_early_stopping_acts_at_its_epoch_however_fast_the_trial_is(bench):
    result = bench.load(
        """
        def fit(config):
            try:
                while True:
                    yield 1
            finally:
                pathlib.Path(os.environ["SCHUSS_ARTIFACTS"], "weights").touch()
        """,
        milestones=frozenset([1, 2, 4]),
    ).run(stop_at=4)
    assert (result.outcome.state, len(result.reports)) == ("stopped", 4)
    assert (result.folder.artifacts / "weights").exists()


def test_the_studys_time_ends_a_trial_at_its_next_report(bench):
    result = bench.load("def fit(config): yield 1; yield 2").run(deadline=time.time() + 600)
    assert result.outcome.state == "completed"
    result = bench.run(1, deadline=time.time() - 1)
    assert (result.outcome.cause, result.losses) == ("time budget", [1])


def test_a_clean_process_is_reused_with_fresh_seeds_and_surroundings(bench):
    bench.load("""
        import random
        def fit(config):
            spoilt = "LEFT" in os.environ or os.getcwd() == "/"
            found = {"loss": random.random(), "pid": os.getpid(), "spoilt": spoilt}
            os.environ["LEFT"] = "over"
            os.chdir("/")
            return found
    """)
    first, other, again = (bench.run(number).reports[0].metrics for number in (0, 1, 0))
    assert first == again
    assert (other["pid"], other["spoilt"]) == (first["pid"], 0)
    assert other["loss"] != first["loss"]


@pytest.mark.parametrize(
    "leak",
    ["threading.Thread(target=time.sleep, args=[600]).start()", "subprocess.run('sleep 600 &', shell=True)"],
)
def test_a_process_with_leftovers_is_replaced(bench, leak):
    bench.load(f"def fit(config):\n    {leak}\n    return os.getpid()")
    first, second = bench.run(), bench.run(1)
    assert first.outcome.state == "completed"
    assert first.losses != second.losses


CHECKPOINTING = """
    def fit(config):
        state = pathlib.Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
        for epoch in range(int(state.read_text()) if state.exists() else 0, 5):
            if epoch == 3 and not os.path.exists("preempted"):
                pathlib.Path("preempted").touch()
                state.write_text("half writt")
                os.kill(os.getpid(), signal.SIGTERM)
            state.write_text(str(epoch + 1))
            pathlib.Path(os.environ["SCHUSS_ARTIFACTS"], str(epoch)).touch()
            yield abs(epoch - 1)
"""


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_preempted_trial_goes_on_from_its_last_whole_checkpoint(bench, is_mirrored):
    def folder(host):
        storage = LocalFiles(bench.folder)
        return MirroredFolder(bench.folder / host, storage, "trials/0") if is_mirrored else None

    first = bench.load(CHECKPOINTING).run(folder=folder("a"))
    assert (first.outcome.cause, len(first.reports)) == ("lost", 3)
    second = bench.run(recorded=3, folder=folder("b"))
    assert [report.epoch for report in second.reports] == [4, 5]
    assert (bench.folder / f"trials/0/checkpoints/{second.outcome.checkpoint}/epoch").read_text() == "5"
    assert len(list((bench.folder / "trials/0/artifacts").iterdir())) == 5


def test_the_kept_checkpoint_is_the_scored_epochs_and_few_others_remain(bench):
    (bench.folder / "preempted").touch()
    result = bench.load(CHECKPOINTING.replace("0, 5", "0, 50"), score="best").run()
    assert result.outcome.checkpoint == 2
    assert sorted(result.folder.checkpoint_epochs()) == [2, 50]


@pytest.mark.parametrize(
    "code",
    [
        """
        import tempfile
        from ray import tune
        def fit(config):
            checkpoint = tune.get_checkpoint()
            done = int(pathlib.Path(checkpoint.path, "n").read_text()) if checkpoint else 0
            for epoch in range(done + 1, 5):
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, "n").write_text(str(epoch))
                    tune.report({"loss": epoch}, checkpoint=tune.Checkpoint.from_directory(folder))
        """,
        """
        from ray import tune
        class fit(tune.Trainable):
            def setup(self, config): self.n = 0
            def step(self):
                self.n += 1
                return {"loss": self.n, "done": self.n == 4}
            def save_checkpoint(self, folder): return {"n": self.n}
            def load_checkpoint(self, state): self.n = state["n"]
        """,
    ],
    ids=["function", "class"],
)
def test_ray_tune_trainables_run_and_resume_unchanged(bench, code):
    bench.load(code, milestones=frozenset([2]))
    assert bench.run(stop_at=2).losses == [1, 2]
    assert bench.run(recorded=2).losses == [3, 4]
