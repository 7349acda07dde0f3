"""Writes a study's journal as a run would, with no Ray."""

import time
from contextlib import contextmanager

from schuss.orchestrator.execution.run_start import resumed


class Recording:
    def __init__(self, recorder, notices):
        self.record, self.history, self.notices = recorder.record, recorder.history, notices
        self.flush = recorder.flush

    def begin(self, config=None, **fields):
        number = len(self.history.trials)
        self.record("trial", trial=number, config=config or {"x": 0.5}, reason={"source": "random"}, **fields)
        self.start(number)
        return number

    def start(self, number, epoch=0):
        self.record("start", trial=number, reports=epoch, node="10.0.0.1", gpus=[], seconds=0.0)

    def report(self, number, losses, **others):
        first = self.history.trials[number].epochs + 1
        epochs = list(range(first, first + len(losses)))
        times = [round(time.time(), 3)] * len(losses)
        self.record(
            "reports",
            trial=number,
            seconds=1.0,
            epochs=epochs,
            times=times,
            metrics={"loss": losses, **others},
        )

    def trial(self, losses, config=None, state="completed", confirms=None, **others):
        """A whole trial."""
        number = self.begin(config, **({} if confirms is None else {"confirms": confirms}))
        if losses:
            self.report(number, losses, **others)
        self.record(
            "end", trial=number, state=state, **({"error": "ValueError: bug"} if state == "failed" else {})
        )
        return self.history.trials[number]

    def stop(self, state="finished"):
        self.record("stop", state=state, reason="the test is over")


@contextmanager
def recording(study, fresh=False, keep_results=False):
    notices = []
    with resumed(study, notices.append, fresh, keep_results) as recorder:
        yield Recording(recorder, notices)
