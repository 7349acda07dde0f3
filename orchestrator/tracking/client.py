"""The driver's handle on the process that copies the journal to MLflow. No call here waits but the last."""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self

from schuss.orchestrator.environment import QUIET_MLFLOW
from schuss.orchestrator.errors import Interrupted, SchussError
from schuss.orchestrator.storage.storage import Recorder
from schuss.orchestrator.storage.stored_study import storage_of
from schuss.orchestrator.study.study_file import StudyFile
from schuss.orchestrator.tracking.target import Target

_RUN_ID_PATIENCE_SECONDS = 120.0
_INTERRUPT_PATIENCE_SECONDS = 10.0
_RESTART_SECONDS = 10.0
# The follower tries again itself, with a look at what arrived.
_CLIENT_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class Tracker:
    def __init__(self, study: StudyFile, recorder: Recorder, notify: Callable[[str], None]) -> None:
        self.target = Target.of(study)
        self.problem: str | None = None  # why MLflow is behind
        self._study, self._recorder, self._notify = study, recorder, notify
        self._news: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._parent: str | None = None
        self._askers: dict[int, tuple[Callable[[str | None], Any], float]] = {}

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_hurried = isinstance(error, Interrupted | KeyboardInterrupt)
        try:
            if not is_hurried and self._process.poll() is not None:
                self._start()
            self._send("finish")
            deadline = time.monotonic() + (_INTERRUPT_PATIENCE_SECONDS if is_hurried else float("inf"))
            while self._listener.is_alive() and time.monotonic() < deadline:
                self._listener.join(0.05)
                with suppress(SchussError):  # the ids are looked up again if the journal cannot take them
                    self._take_news()
        finally:
            is_whole = not self._listener.is_alive() and self._process.wait() == 0
            self._end_process()
        with suppress(SchussError):
            self._take_news()
        if not is_whole:
            self.problem = self.problem or "it was still being written"
            self._notify(f"MLflow lacks part of the study ({self.problem}). `schuss sync` sends the rest.")

    def when_tracked(self, number: int, answer: Callable[[str | None], Any]) -> None:
        """Answers with the id of the trial's run once it has one, or with None if MLflow is out of reach."""
        self._askers[number] = answer, time.monotonic() + _RUN_ID_PATIENCE_SECONDS

    def poll(self) -> None:
        self._take_news()
        now = time.monotonic()
        for number, (answer, deadline) in list(self._askers.items()):
            trial = self._recorder.history.trials[number]
            is_tracked = self._parent is not None and trial.parent_run_id == self._parent
            if is_tracked or self.problem or now > deadline:
                del self._askers[number]
                answer(trial.run_id if is_tracked and not self.problem else None)
        if now > self._started + _RESTART_SECONDS and not self._listener.is_alive():
            self._start()

    def _take_news(self) -> None:
        with suppress(Empty):
            while True:
                news = self._news.get_nowait()
                if "problem" in news:
                    self._note_problem(news["problem"])
                    continue
                self._parent = news["parent"]
                if news["runs"] or self._parent != self._recorder.history.parent_run_id:
                    self._recorder.record("tracked", **news)

    def _note_problem(self, problem: str | None) -> None:
        if problem and not self.problem:
            self._notify(
                f"MLflow at {self.target} cannot be written: {problem}. The journal keeps everything."
            )
        elif self.problem and not problem:
            self._notify("MLflow answers again, and is catching up.")
        self.problem = problem

    def _start(self) -> None:
        if hasattr(self, "_process"):
            self._end_process()
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "schuss.orchestrator.tracking.follower"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # MLflow's own warnings may quote the address with its password
            env={**_CLIENT_DEFAULTS, **os.environ, **QUIET_MLFLOW, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        self._send((self.target, self._recorder.storage, self._study.folder))
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True)
        self._listener.start()

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _listen(self, lines: Any) -> None:
        with lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._news.put(json.loads(line))

    def _end_process(self) -> None:
        """Its input's end tells the follower to go, with all that it started."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()
        self._process.wait()


def sync(study: StudyFile, notify: Callable[[str], None]) -> Target:
    """Sends MLflow what it lacks of a stored study."""
    storage = storage_of(study)
    storage.require()
    with (
        storage.locked(),
        storage.recording() as recorder,
        Tracker(study, recorder, notify=lambda _: None) as tracker,
    ):
        notify(f"Sending {len(recorder.history.trials)} trials to {tracker.target}")
    if tracker.problem:
        raise SchussError(f"MLflow at {tracker.target} cannot be written: {tracker.problem}")
    return tracker.target
