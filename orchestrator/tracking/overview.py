"""Keeps the parent run's description and pictures fresh. Only `finish` waits for any drawing."""

import hashlib
import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.tracking import entries
from schuss.orchestrator.tracking.description import Drawing, describe
from schuss.orchestrator.tracking.saved_view import save_view
from schuss.orchestrator.tracking.study_run import StudyRun

DESCRIPTION_TAG = "mlflow.note.content"
ERROR_TAG = "pictures_error"
_DRAWN_TAG = "schuss.drawn"
_TEXT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LEAST_PAUSE_SECONDS = 20.0, 30.0
_CPU_SHARE = 0.05  # of one core
_NICENESS = 10
_PATIENCE_SECONDS = 600.0


class Overview:
    def __init__(
        self,
        client: MlflowClient,
        parent: StudyRun,
        journal: Path,
        history: History,
        run_id: Callable[[Trial], str | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client, self._parent, self._journal, self._history = client, parent, journal, history
        self._run_id, self._clock = run_id, clock
        self._tags = dict(parent.first_tags)
        self._drawing, self._error = Drawing(), ""
        self._drawn = self._tags.get(_DRAWN_TAG, "")  # the state of the study that the pictures show
        self._painter: subprocess.Popen[bytes] | None = None
        self._job: tuple[str, Future[Drawing | str]] | None = None  # with the state that it draws
        self._waiter = ThreadPoolExecutor(1)
        self._state = (0, "")  # with the revision that it is of
        self._next_text = 0.0
        self._next_drawing: float | None = None
        self._has_seen_it_run = self._has_view = False

    def update(self) -> None:
        history, now = self._history, self._clock()
        self._has_seen_it_run |= not history.stop
        if self._job and self._job[1].done():
            self._collect()
        if history.stop:  # at once, while Ray shuts down and the last curves are copied
            self._start_last_drawing()
        elif history.trials and not self._job:
            self._next_drawing = self._next_drawing or now + _FIRST_PAUSE_SECONDS
            if now >= self._next_drawing and self._drawn != self._present():
                self._start(_NICENESS)
        if now >= self._next_text:
            self._write()

    def finish(self) -> None:
        """MLflow must have every trial by now, or the description would lack its links."""
        self._start_last_drawing()
        if self._job:
            self._collect()
        self._write(is_final=True)

    def close(self) -> None:
        self._cancel()
        self._waiter.shutdown()

    def _present(self) -> str:
        """Differs whenever the pictures would. Running a finished study again leaves it as it is."""
        history = self._history
        if self._state[0] != history.revision:
            latest = max((trial.revision for trial in history.trials.values()), default=0)
            parts = [latest, history.run["settings"], history.stop.get("state"), history.stop.get("reason")]
            self._state = history.revision, hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
        return self._state[1]

    def _start_last_drawing(self) -> None:
        history = self._history
        if self._present() not in (self._drawn, self._job and self._job[0]):
            self._cancel()
            # Whoever pressed Ctrl-C is waiting. `schuss sync` draws such a study.
            is_hurried = self._has_seen_it_run and history.stop.get("state") == "interrupted"
            if not is_hurried and any(trial.attempts for trial in history.trials.values()):
                self._start(niceness=0)

    def _start(self, niceness: int) -> None:
        module = "schuss.orchestrator.tracking.painter"
        self._painter = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(self._journal), str(niceness)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._job = self._present(), self._waiter.submit(self._deliver, self._painter)

    def _cancel(self) -> None:
        if self._painter:
            self._painter.kill()
        self._painter = self._job = None

    def _deliver(self, painter: "subprocess.Popen[bytes]") -> Drawing | str:
        """Sends the files once they are drawn. A failure to draw is text: it must not stop the copying."""
        try:
            output, errors = painter.communicate(timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            painter.kill()
            output, errors = painter.communicate()
        if painter.returncode:
            return errors.decode(errors="replace").strip().rpartition("\n")[2] or "the drawing was ended"
        drawing: Drawing = pickle.loads(output)
        with TemporaryDirectory(prefix="schuss-") as folder:
            for path, data in drawing.files.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_bytes(data)
            self._client.log_artifacts(self._parent.id, folder)
        return drawing

    def _collect(self) -> None:
        assert self._job
        self._drawn, result = self._job[0], self._job[1].result()
        self._painter = self._job = None
        self._drawing, self._error = (self._drawing, result) if isinstance(result, str) else (result, "")
        self._next_drawing = self._clock() + max(_LEAST_PAUSE_SECONDS, self._drawing.cpu_seconds / _CPU_SHARE)
        self._next_text = 0.0

    def _write(self, is_final: bool = False) -> None:
        history, parent = self._history, self._parent
        self._next_text = self._clock() + _TEXT_SECONDS
        if self._tags.get(_DRAWN_TAG) == self._present():
            return
        if not self._has_view:
            save_view(self._client, parent.experiment, parent.id, history)
            self._has_view = True
        tags = {DESCRIPTION_TAG: describe(history, self._drawing, parent.experiment, parent.id, self._run_id)}
        tags[_DRAWN_TAG] = self._drawn if is_final and not self._error else ""
        tags[ERROR_TAG] = self._error
        changed = {name: text for name, text in tags.items() if self._tags.get(name, "") != text}
        entries.log(self._client, parent.id, tags=changed)
        self._tags |= changed
