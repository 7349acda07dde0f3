"""The best trial, for people and for programs."""

import io

from ruamel.yaml import YAML

from schuss.orchestrator.errors import SchussError
from schuss.orchestrator.model.goal import Confirmation
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.retention import has_large_files
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.caveats import caveats, position
from schuss.orchestrator.review.summary import results
from schuss.orchestrator.review.tables import Row, row_of
from schuss.orchestrator.storage.files import ARTIFACTS, CHECKPOINTS, OUTPUTS, trial_key
from schuss.orchestrator.wording import config_line, number, printable


def best_trial(history: History) -> Trial:
    if history.best:
        return history.best
    if any(trial.is_scored for trial in history.trials.values()):
        raise SchussError(f"no trial met the constraints: {' and '.join(history.settings.constraints)}")
    errors = [trial.error for trial in history.trials.values() if trial.error]
    raise SchussError("no trial gave a value" + (f"; the first error was: {errors[0]}" if errors else ""))


def locations(history: History, trial: Trial, address: str) -> dict[str, str]:
    """Return where a trial's files are, by their kind. `address` is that of the stored study."""
    parts = {part: part for part in trial.end.get("outputs", ())}
    if trial.end.get("artifacts", "version" not in history.run):  # format 1 does not say
        parts[ARTIFACTS] = ARTIFACTS
    parts |= {
        key: f"{CHECKPOINTS}/{trial.end[key]}"
        for key in ("checkpoint", "last_checkpoint")
        if key in trial.end
    }
    if not has_large_files(history, trial):
        parts = {kind: part for kind, part in parts.items() if kind in (ARTIFACTS, OUTPUTS)}
    return {kind: f"{address}/{trial_key(trial.number)}/{part}" for kind, part in parts.items()}


def best_as_row(history: History, address: str) -> Row:
    best = best_trial(history)
    row = row_of(best) | {"caveats": caveats(history, best), "files": locations(history, best, address)}
    for found in history.confirmations():
        if found.trial is best:
            row["confirmed"] = {
                name: getattr(found, name) for name in ("mean", "interval", "values", "failures")
            }
    if len(history.objectives) > 1:
        row["front"] = [row_of(trial) for trial in history.front()]
    return row


def best_as_text(history: History, address: str | None = None) -> str:
    """Return the best trial as YAML, so that it can be saved as a config or pasted under `start`.

    With the address of the stored study, a comment also says where the trial's files are.
    """
    best = best_trial(history)
    notes = [f"Best of {history.searched}: trial {best.number}, {results(history, best)}"]
    notes += caveats(history, best)
    notes += [_confirmation_line(found) for found in history.confirmations()]
    if len(history.objectives) > 1:
        notes.append("The Pareto front:")
        names = history.settings.parameters
        notes += [
            f"- trial {trial.number}, {results(history, trial)}: {config_line(trial.config, names)}"
            for trial in history.front()
        ]
    notes += [
        f"{_title(history, best, kind)}: {path}"
        for kind, path in (locations(history, best, address) if address else {}).items()
    ]
    text = io.StringIO()
    text.writelines(f"# {' '.join(note.splitlines())}\n" for note in notes)
    YAML(pure=True).dump(best.config, text)
    return printable(text.getvalue().rstrip())


def _title(history: History, trial: Trial, kind: str) -> str:
    if kind != "checkpoint" or trial.checkpoint_epoch is None:
        return kind.replace("_", " ").replace("-", " ").capitalize()
    title = f"Checkpoint of {position(history, trial.checkpoint_epoch)}"
    is_scored = trial.checkpoint_epoch == trial.scored_epoch
    return title if is_scored else f"{title}, while the value is of {position(history, trial.scored_epoch)}"


def _confirmation_line(found: Confirmation) -> str:
    line = f"Trial {found.trial.number} on {len(found.values)} fresh seeds: mean {number(found.mean)}"
    if interval := found.interval:
        line += f", 95% interval {number(interval[0])} to {number(interval[1])}"
    return line + f"; {found.failures} more gave no value" * (found.failures > 0)
