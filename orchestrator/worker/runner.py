"""The process in which the user's code runs, one trial after another.

It is apart from the Ray worker, so that a crash or a hang ends only the trial and has a known cause.
"""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from schuss.orchestrator.hooks import mlflow_logging as own_tracking
from schuss.orchestrator.hooks.ray_tune import SESSION_MODULE, stand_in_for_session
from schuss.orchestrator.model.messages import Call, Called, Outcome, Question, Task
from schuss.orchestrator.worker import hygiene, user_code
from schuss.orchestrator.worker.family import post_guard
from schuss.orchestrator.worker.reporter import Reporter, StopTrial

_ERROR_CHARACTERS = 2000
_HARNESS = str(Path(__file__).parents[1])


class Runner:
    def __init__(self, supervisor: Connection) -> None:
        self._supervisor = supervisor
        self._task: Task = supervisor.recv()
        self._trainable: user_code.Trainable | None = None
        self._baseline: hygiene.Baseline | None = None
        self.reporter: Reporter
        self._is_in_trial = False
        # What each library needs before a trial uses it, whether it loads before the trial or in it.
        self._preparations: dict[str, Callable[[Any], None]] = {
            **dict.fromkeys(hygiene.SEEDERS, self._seed),
            "mlflow": self._join_mlflow_run,
            SESSION_MODULE: lambda module: stand_in_for_session(module, self.reporter),
        }
        for name in self._preparations:
            register_post_import_hook(self._prepare, name)

    def serve_one(self) -> None:
        self._supervisor.send(self._run(self._supervisor.recv()))

    def _run(self, call: Call) -> Outcome:
        self.reporter = reporter = Reporter(self._task, call, self._supervisor)
        with reporter.folder.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        self._set_environment(call)
        if self._trainable is None:
            try:
                self._trainable = user_code.load(self._task)
            except BaseException as error:
                return Outcome("failed", "import", _explain(error, with_place=True))
            self._baseline = hygiene.Baseline()
        assert self._baseline
        outcome = self._call(self._trainable)
        outcome.usage = hygiene.take_gpu_usage()
        outcome.is_clean = outcome.state != "failed" and self._baseline.restore()
        return outcome

    def _call(self, trainable: user_code.Trainable) -> Outcome:
        reporter = self.reporter
        try:
            self._is_in_trial = True
            for name in self._preparations.keys() & sys.modules.keys():
                self._prepare(sys.modules[name])
            if self._task.command_uses_mlflow:
                self._join_mlflow_run(None)
            reporter.deadline = reporter.call.time_left.ends(time.time())
            self._supervisor.send(Called())
            returned = None
            with suppress(StopTrial):
                returned = user_code.call(trainable, reporter)
            hygiene.wait_for_gpu()
            return reporter.conclude(returned)
        except BaseException as error:
            return Outcome("failed", error=_explain(error))
        finally:
            self._is_in_trial = False
            own_tracking.leave_run()

    def _set_environment(self, call: Call) -> None:
        os.environ.update(
            SCHUSS_ARTIFACTS=str(self.reporter.folder.artifacts),
            SCHUSS_CHECKPOINT=str(self.reporter.folder.working_checkpoint),
            SCHUSS_METRIC=self._task.metric,
            SCHUSS_MODE=self._task.mode,
            SCHUSS_SCORE=self._task.score,
            SCHUSS_SEED=str(call.seed),
            SCHUSS_TRIAL=str(call.number),
        )

    def _prepare(self, module: Any) -> None:
        if self._is_in_trial:
            self._preparations[module.__name__](module)

    def _seed(self, module: Any) -> None:
        hygiene.SEEDERS[module.__name__](module, self.reporter.call.seed)
        if module.__name__ == "torch" and self._baseline:
            self._baseline.note_torch(module)

    def _join_mlflow_run(self, _: Any) -> None:
        reporter, uri = self.reporter, self._task.tracking_uri
        own_tracking.join_run(reporter.ask(Question.RUN_ID) if uri else None, reporter.folder.path, uri)


def _explain(error: BaseException, with_place: bool = False) -> str:
    """Puts the traceback in the log, without the harness's frames, and returns the cause in short."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith((_HARNESS, "<frozen importlib"))
    ]
    with suppress(OSError):
        os.write(2, "".join(report.format()).encode(errors="replace"))
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SystemExit):
        cause = f"the trial called sys.exit({error.code!r})"
    if with_place and report.stack:
        cause += f" ({report.stack[-1].filename}, line {report.stack[-1].lineno})"
    return cause[:_ERROR_CHARACTERS]


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    post_guard(lifeline, others=[channel])
    hygiene.adopt_orphans()
    os.set_inheritable(channel, False)
    # Ray's workers block Ctrl-C, and a trial's own children should not inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with suppress(EOFError):
        runner = Runner(Connection(channel))
        while True:
            runner.serve_one()


if __name__ == "__main__":
    main()
