"""Trials as rows, for programs, spreadsheets and the terminal."""

import csv
import json
import math
from collections.abc import Iterable
from typing import Any, TextIO

from rich.cells import cell_len

from schuss.common import flatten
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.caveats import caveats
from schuss.orchestrator.wording import number, one_line, printable

Row = dict[str, Any]

_LEADING = ("number", "state", "value", "epochs", "seconds")
_CELL_WIDTH = 40


def row_of(trial: Trial) -> Row:
    attempt = trial.attempts[-1] if trial.attempts else None
    return {
        "number": trial.number,
        "state": trial.state,
        "config": trial.config,
        "value": trial.value,
        "epochs": trial.epochs,
        "seconds": round(trial.seconds, 3),
        "node": attempt.node if attempt else None,
        "gpus": attempt.gpus if attempt else [],
        "mlflow_run_id": trial.run_id,
        "error": trial.error,
        "stop_reason": trial.end.get("cause"),
        "metrics": trial.metrics,
        "reason": trial.reason,
        "outdated": trial.is_outdated,
        "checkpoint_epoch": trial.checkpoint_epoch,
    }


def flat_rows(history: History, trials: Iterable[Trial]) -> list[Row]:
    """One column for each parameter and metric, under `config.` and `metrics.`."""
    whole = {f"config.{name}" for name in history.settings.parameters} | {"reason"}
    rows = (row_of(trial) for trial in trials)
    return [flatten({key: value for key, value in row.items() if value != {}}, whole) for row in rows]


def as_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def write_csv(rows: list[Row], file: TextIO) -> None:
    columns = list(dict.fromkeys([*_LEADING, *(name for row in rows for name in row)]))
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return as_json(value)
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def side_metrics(history: History) -> list[str]:
    """The further objectives, and the results that constraints name."""
    settings, names = history.settings, [name for name, _ in history.objectives]
    if settings.constraints:
        from schuss.searchers.constraints import Constraint

        named = {name for text in settings.constraints for name in Constraint(text).names}
        names += sorted(named - {*names, *settings.parameters, *settings.constants, "epochs"})
    return names[1:]


def columns_of(history: History) -> dict[str, str]:
    """The keys of a flat row that people are shown, with their titles."""
    settings = history.settings
    return {
        "number": "trial",
        "state": "state",
        "value": settings.metric,
        **{f"metrics.{name}": name for name in side_metrics(history)},
        "epochs": "epochs" if history.progress_name == "epoch" else history.progress_name,
        "seconds": "seconds",
        **{f"config.{name}": name for name in settings.parameters},
    }


def cells_of(row: Row, columns: Iterable[str]) -> list[str]:
    row = row | {"seconds": round(row["seconds"], 1 if row["seconds"] >= 1 else 3)}
    return [_cell(row.get(name)) for name in columns]


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, float) else one_line(number(value), _CELL_WIDTH)


def remark(history: History, trial: Trial, best: Trial | None) -> str:
    """Return what sets a trial apart."""
    if trial is best:
        return " ".join(["best.", *notes]) if (notes := caveats(history, trial)) else "best"
    if trial.error:
        return one_line(trial.error, 200)
    original = trial.rechecks if trial.confirms is None else trial.confirms
    remarks = {
        f"rerun of {original}": original is not None,
        "earlier code": trial.is_outdated,
        "breaks a constraint": not trial.is_feasible,
    }
    return ", ".join(text for text, holds in remarks.items() if holds)


def as_text(history: History, trials: list[Trial]) -> str:
    columns, best = columns_of(history), history.best
    table = [[one_line(title, _CELL_WIDTH) for title in columns.values()]]
    table += [cells_of(row, columns) for row in flat_rows(history, trials)]
    remarks = ["", *(remark(history, trial, best) for trial in trials)]
    lines = zip(*map(_padded, zip(*table, strict=True)), remarks, strict=True)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _padded(column: tuple[str, ...]) -> list[str]:
    """To one width on a terminal, where some letters take two places."""
    widths = list(map(len if "".join(column).isascii() else cell_len, column))
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]
