"""Runs the user's function or command in a trial's own process.

That process is apart from the Ray worker, so that a crash or a hang ends only the trial and has a known cause.
"""

import faulthandler
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from schuss.orchestrator.hooks import client, installation
from schuss.orchestrator.hooks.client import StopTrial, as_numbers
from schuss.orchestrator.hooks.libraries import LIBRARIES, LibraryWatcher
from schuss.orchestrator.hooks.ray_tune import is_tune_class
from schuss.orchestrator.model import protocol
from schuss.orchestrator.model.protocol import Call, Finished
from schuss.orchestrator.worker import gpu, user_code
from schuss.orchestrator.worker.reuse import Baseline

_ERROR_CHARACTERS = 2000
_HARNESS = str(Path(__file__).parents[1])


def serve(address: str, preloaded: Collection[str] = ()) -> None:
    """Run one trial, and further ones if the study reuses processes and this one stays clean.

    Args:
        address: The supervisor's socket.
        preloaded: The modules that were imported ahead of time, which the user's own may have to replace.
    """
    trial = client.connect(address)
    call: Call = _take_call(trial)
    if call.arguments:
        _execute(trial, call)
        return
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    runner = _FunctionRunner(trial, call, preloaded)
    while (finished := runner.run(call)).stays:
        trial.ask(finished)
        call = _take_call(trial)
    trial.ask(finished)


def _take_call(trial: client.Client) -> Call:
    call: Call = trial.ask(protocol.Ready())
    trial.info = call.info
    for descriptor, path in enumerate(call.streams, start=1):
        opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(call.info.working_folder)
    paths = dict.fromkeys([installation.STARTUP_FOLDER, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ.update(call.variables, PYTHONPATH=os.pathsep.join(filter(None, paths)), PWD=os.getcwd())  # noqa: PTH109
    return call


def _execute(trial: client.Client, call: Call) -> None:
    """Replace this process with the command."""
    assert call.arguments
    program, *arguments = call.arguments
    if call.uses_mlflow:
        _mlflow_logging().begin_trial()
    trial.ask(protocol.Called(source=None))
    os.environ.update({"PYTHONUNBUFFERED": "1", installation.SEED_VARIABLE: str(call.seed)})
    # This interpreter has the study's packages, and need not be on the PATH.
    path = sys.executable if program in ("python", "python3") else program
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(path, [path, *arguments])
    except OSError as error:
        trial.ask(Finished(error=f"Cannot start {program}: {error.strerror}."))


class _FunctionRunner:
    """Loads the user's function once, and calls it for each trial that this process gets."""

    def __init__(self, trial: client.Client, call: Call, preloaded: Collection[str]) -> None:
        self._trial, self._preloaded = trial, preloaded
        self._libraries = LibraryWatcher()
        self._trainable: user_code.Trainable | None = None
        self._baseline: Baseline | None = None
        self._may_preload = True
        self._sets_variables = call.sets_variables
        sys.addaudithook(self._note_variable)
        installation.install(call.info)

    def run(self, call: Call) -> Finished:
        if self._trainable is None:
            try:
                self._trainable = self._load(call)
            except BaseException as error:
                return Finished(error=_explain(error, with_place=True), is_import_error=True)
        elif "mlflow" in sys.modules:
            _mlflow_logging().begin_trial()
        loaded = set(sys.modules) if call.sets_variables else LIBRARIES
        try:
            returned = self._call(self._trainable, call)
        except BaseException as error:
            return Finished(error=_explain(error), usage=gpu.take_usage())
        finally:
            if "mlflow" in sys.modules:
                _mlflow_logging().end_trial()
            # Another config might set a variable before it imports a library for the first time.
            self._offer_libraries(among=loaded)
        return Finished(
            returned, usage=gpu.take_usage(), stays=bool(self._baseline and self._baseline.restore())
        )

    def _load(self, call: Call) -> user_code.Trainable:
        assert call.trainable
        self._libraries.seed(call.import_seed)
        trainable = user_code.load(call.trainable, self._preloaded)
        self._offer_libraries()
        self._baseline = Baseline() if call.reuse_process else None
        return trainable

    def _call(self, trainable: user_code.Trainable, call: Call) -> dict[str, float] | None:
        self._libraries.seed(call.seed)
        reports_itself = inspect.isgeneratorfunction(trainable) or is_tune_class(trainable)
        self._trial.ask(protocol.Called("code" if reports_itself else None))
        returned = None
        with suppress(StopTrial):
            returned = user_code.call(trainable, self._trial)
        gpu.synchronize()
        return None if returned is None else as_numbers(returned, call.info.metric)

    def _offer_libraries(self, among: Collection[str] = LIBRARIES) -> None:
        modules = [name for name in self._libraries.imported if name.partition(".")[0] in among]
        self._libraries.imported.clear()
        if modules and self._may_preload:
            self._trial.ask(protocol.Imported(modules))

    def _note_variable(self, event: str, _: tuple[Any, ...]) -> None:
        """A library may read a variable as it loads, so none is preloaded once the user has set one."""
        if event not in ("os.putenv", "os.unsetenv") or self._libraries.is_importing:
            return
        if self._trainable is None:
            self._offer_libraries()
        if self._trainable is None or self._sets_variables:  # else a library sets it, as the trial runs
            self._may_preload = False


def _mlflow_logging() -> Any:
    from schuss.orchestrator.hooks import mlflow_logging

    return mlflow_logging


def _explain(error: BaseException, with_place: bool = False) -> str:
    """Put the traceback in the log, without the frames of Schuss, and return the cause in short."""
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
        place = report.stack[-1]
        cause += f" ({place.filename.removeprefix(os.environ['PWD'] + os.sep)}, line {place.lineno})"
    return cause[:_ERROR_CHARACTERS]
