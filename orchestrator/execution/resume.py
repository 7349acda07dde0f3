"""Opens a study's journal for a run, and settles what its stored trials still mean."""

import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.execution.warm_start import read_prior
from schuss.orchestrator.model.history import History, Trial
from schuss.orchestrator.storage.storage import Recorder
from schuss.orchestrator.study.definition import breaking_changes, describe, shareable_text
from schuss.orchestrator.study.loading import StudyFile

_REMEDIES = ("timeout", "resources", "requirements", "constraints")  # whose change may mend a failure
_PACKAGES = ("schuss", "ray", "mlflow", "torch", "numpy", "scipy")


@contextmanager
def resumed(study: StudyFile, fresh: bool, notices: list[str]) -> Iterator[Recorder]:
    """Holds the study's lock. What the user should hear of is added to `notices`."""
    storage = study.storage
    with storage.locked():
        if storage.exists() and (fresh or _is_false_start(study)):
            notices.append(f"The stored study was set aside as {storage.set_aside()}.")
        with storage.recording() as recorder:
            _begin_run(study, recorder, notices)
            yield recorder


def _is_false_start(study: StudyFile) -> bool:
    """Whether the stored study is another one that never gave a value, such as with a misspelt metric."""
    history = study.storage.read()
    changes = list(breaking_changes(history.settings, describe(study))) if history.run else []
    if changes and _has_values(history):
        raise InputError(
            f"the {len(history.trials)} stored trials do not hold for this study file: "
            f"{'; '.join(changes)}. Undo that, or start over with --fresh, which sets the old study aside, "
            "or give this one another name and learn from the old one with warm_start."
        )
    return bool(changes)


def _has_values(history: History) -> bool:
    return any(trial.curve_values for trial in history.trials.values())


def _begin_run(study: StudyFile, recorder: Recorder, notices: list[str]) -> None:
    history, code, settings = recorder.history, study.sources.digests, describe(study)
    before = history.run.get("code", code)
    changed = sorted(name for name in before.keys() | code.keys() if before.get(name) != code.get(name))
    for index, source in enumerate(settings["warm_start"]):
        if not history.prior_for(source):
            recorder.record("prior", source=source, **read_prior(study, index))
            notices.append(f"Learning from {len(history.priors[-1]['trials'])} earlier trials.")
    if history.trials:
        ended = len(history.trials) - len(history.unfinished)
        notices.append(f"Resuming {study.settings.name}: {ended} trials have ended.")
    if history.trials and changed:
        notices.append(f"The trials' code has changed since the last run: {', '.join(changed)}.")
    # Before the record of the change, so that a kill between the two cannot hide it from the next run.
    if again := _trials_to_repeat(history, settings, bool(changed)):
        notices.append(f"{len(again)} trials that gave no value run again.")
        for trial in again:
            recorder.record("reopen", trial=trial.number)
    recorder.record(
        "run",
        settings=settings,
        text=shareable_text(study),
        code=code,
        changed=changed,
        commit=_git_commit(study.folder),
        versions=_versions(),
    )


def _trials_to_repeat(history: History, settings: dict, has_new_code: bool) -> list[Trial]:
    """Those that a fault held back, if it may have been mended, and those that never had their turn."""
    if not history.trials:
        return []
    has_new_room = any(history.settings[key] != settings[key] for key in _REMEDIES)
    may_be_mended = has_new_code or has_new_room or not _has_values(history)
    has_time = (settings["time"] or float("inf")) > history.running_seconds
    return [
        trial
        for trial in history.trials.values()
        if (trial.state == "failed" and may_be_mended)
        or (trial.end.get("cause") == "time budget" and trial.value is None and has_time)
    ]


def _versions() -> str:
    lines = [f"# Python {platform.python_version()}\n"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            lines.append(f"{name}=={version(name)}\n")
    return "".join(lines)


def _git_commit(folder: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return None
