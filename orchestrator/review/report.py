"""One HTML page that holds all that it shows."""

import base64
import os
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import summary, tables, winner
from schuss.orchestrator.review.advice import Advice, advise
from schuss.orchestrator.review.figures import Picture, pictures
from schuss.orchestrator.review.findings import LEAST_VALUES, Findings
from schuss.orchestrator.wording import number, printable, reason_line

MOST_ROWS = 1000


def write_report(history: History, output: Path | None, is_running: bool) -> Path:
    path = output or Path(f"{history.settings.name}-report.html")
    findings = Findings(history)
    text = page(findings, advise(findings), list(pictures(findings)), is_running)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {os.strerror(error.errno or 0)}") from None
    return path


def page(findings: Findings, advice: list[Advice], drawn: list[Picture], is_running: bool) -> str:
    history, best = findings.history, findings.best
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(number(value)),
    )
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        history=history,
        study_text=history.run["text"].replace("\r\n", "\n"),
        best=best,
        summary=summary,
        status=summary.status(history, is_running),
        config=best and winner.best_as_text(history),
        advice=advice,
        pictures=[(picture, base64.b64encode(picture.svg).decode()) for picture in drawn],
        least_values=None if findings.model else LEAST_VALUES,
        front=_table(history, history.front()) if len(history.objectives) > 1 else None,
        trials=_table(history, _best_first(history)),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )


def _best_first(history: History) -> list[Trial]:
    ranked, best = history.ranked(), history.best
    ranked.sort(key=lambda trial: trial is not best)
    return ranked + [trial for trial in history.trials.values() if not trial.is_candidate]


def _table(history: History, trials: list[Trial]) -> dict[str, Any]:
    columns, shown = tables.columns_of(history), trials[:MOST_ROWS]
    rows = [
        (
            trial,
            [
                *tables.cells_of(row, columns),
                reason_line(trial.reason),
                "" if trial is history.best else tables.remark(history, trial, None),
            ],
        )
        for trial, row in zip(shown, tables.flat_rows(history, shown), strict=True)
    ]
    return {"titles": [*columns.values(), "chosen because", "note"], "rows": rows, "total": len(trials)}
