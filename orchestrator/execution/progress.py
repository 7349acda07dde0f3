"""What the terminal shows while a study runs: a live summary, or plain lines where it is no terminal."""

import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.summary import caveats, position
from schuss.orchestrator.wording import config_line, duration, number, printable

_REDRAW_SECONDS = 0.5


class Progress:
    """Shows a running study on standard error."""

    def __init__(self, history: History, quiet: bool = False) -> None:
        self._history = history
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
        self._live: Live | None = None
        self._next_redraw = 0.0

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def notice(self, text: str, style: str | None = None) -> None:
        """Print a line that stays."""
        self._console.print(printable(text), style=style, soft_wrap=True)

    def trial_ended(self, trial: Trial) -> None:
        """Print how a trial has ended. Under the live summary, only failures and new bests are printed."""
        is_best = trial is self._history.best
        if self._live and not is_best and not trial.error:
            return
        line = f"Trial {trial.number} {trial.state}"
        if trial.error:
            line += ": " + trial.error.partition("\n")[0]
        elif trial.value is not None:
            line += f": {self._history.settings.metric} {number(trial.value)}"
            line += (
                f" at {position(self._history, trial.epochs)}" * (trial.epochs > 1)
                + ", the best so far" * is_best
            )
        self.notice(line, "red" if trial.error else "green" if is_best else None)

    def refresh(self, running: int) -> None:
        """Redraw the live summary if that is due."""
        if self._live and time.monotonic() > self._next_redraw:
            self._next_redraw = time.monotonic() + _REDRAW_SECONDS
            self._live.update(self._summary(running), refresh=True)

    def finishing(self) -> None:
        """Say that only the copy to MLflow is left."""
        if self._live:
            self._live.update(Text("Sending the rest to MLflow."), refresh=True)

    def _summary(self, running: int) -> Group:
        history, settings = self._history, self._history.settings
        ended, trials, seconds = (
            history.searched - sum(trial.confirms is None for trial in history.unfinished.values()),
            settings.trials,
            settings.time,
        )
        spent = max(ended / (trials or float("inf")), history.running_seconds / (seconds or float("inf")))
        counts = f"{ended}{f' of {trials}' if trials else ''} trials, {running} running, "
        counts += duration(history.running_seconds) + (f" of {duration(seconds)}" if seconds else "")
        top = Table.grid(padding=(0, 1))
        top.add_row(Text(printable(settings.name), "bold"), ProgressBar(1, spent, width=24), Text(counts))
        if not (best := history.best):
            return Group(top)
        line = f"Best {settings.metric} {number(best.value)} (trial {best.number}): "
        line += config_line(best.config, settings.parameters)
        lines = [line, *caveats(history, best)]
        return Group(top, *(Text(printable(each), no_wrap=True, overflow="ellipsis") for each in lines))
