"""A study file's whole job, from Python."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from schuss.orchestrator.launching.reading import find
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import tables
from schuss.orchestrator.review.best import best_as_row, download_trial
from schuss.orchestrator.storage.stored_study import StoredStudy
from schuss.orchestrator.study.study_file import StudyFile

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from schuss.orchestrator.review.advice import Advice
    from schuss.orchestrator.review.analysis import Analysis


class Study:
    """A study file, with keys overridden as by `--set`: `Study("digits.yaml", trials=100)`.

    A nested key is given as `**{"space.lr.high": 0.3}`. Faults are raised as `SchussError`.
    """

    def __init__(self, path: str | PathLike[str], /, **overrides: Any) -> None:
        self._file = StudyFile.load(Path(path), _as_overrides(overrides))
        self._has_run = False

    def run(self, fresh: bool = False, quiet: bool = False, keep_results: bool = False) -> Self:
        """Runs, resumes or extends the study, on the Ray that this process has joined if there is one."""
        from schuss.orchestrator.execution.run import run_study

        run_study(self._file, fresh, quiet, keep_results)
        self._has_run = True
        return self

    def trials(
        self, where: str | None = None, sort: str | None = None, limit: int | None = None
    ) -> "pd.DataFrame":
        """What `schuss trials --csv` prints: parameters under `config.`, and results under `metrics.`."""
        history = self._find().history
        return _frame(history, tables.select(history, [where] if where else [], sort, limit))

    def front(self) -> "pd.DataFrame":
        """The trials that no other beats in every objective."""
        history = self._find().history
        return _frame(history, history.front())

    def importance(self) -> "pd.DataFrame":
        """Each parameter's `share` of the metric's variance, with a 90% interval from `low` to `high`."""
        import pandas as pd

        found = self._analysis().importances
        rows = [asdict(each) for each in found.values()]
        return pd.DataFrame(rows, pd.Index(found, name="parameter"), ["share", "low", "high"])

    def advice(self) -> list["Advice"]:
        """What to change. Each prints as a few sentences."""
        from schuss.orchestrator.review.advice import advise

        return advise(self._analysis())

    def figures(self) -> dict[str, "Figure"]:
        """The report's pictures by name, as far as the study has the data for them."""
        from schuss.orchestrator.review.report import pictures

        return {picture.name: picture.figure for picture in pictures(self._analysis())}

    def report(self, output: str | PathLike[str] | None = None) -> Path:
        """Writes what `schuss report` writes, and returns its path."""
        from schuss.orchestrator.review.report import write_report

        path = None if output is None else Path(output)
        found = self._find()
        return write_report(found.history, path, found.is_running())

    def _find(self) -> StoredStudy:
        """As the commands do, but what this object has run itself is what it shows."""
        return (
            StoredStudy.read(self._file)
            if self._has_run
            else find(self._file, logging.getLogger("schuss").warning)
        )

    def _analysis(self) -> "Analysis":
        from schuss.orchestrator.review.analysis import Analysis

        return Analysis(self._find().history)

    def best(self) -> dict[str, Any]:
        """What `schuss best --json` prints."""
        found = self._find()
        return best_as_row(found.history, found.address)

    def download(self, folder: str | PathLike[str], trial: int | None = None) -> Path:
        """Copies a trial's artifacts, by default the best one's, to a new folder, and returns that."""
        found = self._find()
        return download_trial(
            found.history, found.files, trial, Path(folder), logging.getLogger("schuss").warning
        )

    def add(self, config: dict[str, Any]) -> dict[str, Any]:
        """Queues a config as `schuss add` does, and returns it whole."""
        from schuss.orchestrator.controller.adding import add_config

        return add_config(self._file, self._find(), config)

    def sync(self) -> None:
        """Sends MLflow what it still lacks."""
        from schuss.orchestrator.tracking.tracker import sync

        sync(self._file, notify=lambda _: None)


def _frame(history: History, trials: list[Trial]) -> "pd.DataFrame":
    import pandas as pd

    rows = tables.flat_rows(history, trials)
    return pd.DataFrame(rows, columns=None if rows else list(tables.columns_of(history))).set_index("number")


def _as_overrides(values: dict[str, Any]) -> Iterable[str]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return (f"{key}={json.dumps(value, ensure_ascii=False, default=plain)}" for key, value in values.items())
