"""The best trial, for people and for programs."""

import io

from ruamel.yaml import YAML

from schuss.orchestrator.errors import SchussError
from schuss.orchestrator.model.goal import Confirmation
from schuss.orchestrator.model.history import History, Trial
from schuss.orchestrator.review.summary import results
from schuss.orchestrator.review.tables import Row, row_of
from schuss.orchestrator.wording import config_line, number, printable


def best_trial(history: History) -> Trial:
    if history.best:
        return history.best
    if any(trial.is_scored for trial in history.trials.values()):
        raise SchussError(f"no trial met the constraints: {' and '.join(history.settings['constraints'])}")
    errors = [trial.error for trial in history.trials.values() if trial.error]
    raise SchussError("no trial gave a value" + (f"; the first error was: {errors[0]}" if errors else ""))


def best_as_row(history: History) -> Row:
    best = best_trial(history)
    row = row_of(best)
    for found in history.confirmations():
        if found.trial is best:
            row["confirmed"] = {
                name: getattr(found, name) for name in ("mean", "interval", "values", "failures")
            }
    if len(history.objectives) > 1:
        row["front"] = [row_of(trial) for trial in history.front()]
    return row


def best_as_text(history: History) -> str:
    """YAML, so that it can be saved as a config or pasted under `start`."""
    best = best_trial(history)
    notes = [f"Best of {history.searched}: trial {best.number}, {results(history, best)}"]
    notes += [_confirmation_line(found) for found in history.confirmations()]
    if len(history.objectives) > 1:
        notes.append("The Pareto front:")
        names = history.settings["parameters"]
        notes += [
            f"- trial {trial.number}, {results(history, trial)}: {config_line(trial.config, names)}"
            for trial in history.front()
        ]
    text = io.StringIO()
    text.writelines(f"# {' '.join(note.split())}\n" for note in notes)
    YAML(pure=True).dump(best.config, text)
    return printable(text.getvalue().rstrip())


def _confirmation_line(found: Confirmation) -> str:
    line = f"Trial {found.trial.number} on {len(found.values)} fresh seeds: mean {number(found.mean)}"
    if interval := found.interval:
        line += f", 95% interval {number(interval[0])} to {number(interval[1])}"
    return line + f"; {found.failures} more gave no value" * (found.failures > 0)
