"""What a study still has to run, as far as its history can tell."""

import math

from schuss.orchestrator.model.history import History, Trial
from schuss.orchestrator.study.schema import Settings

OUT_OF_TIME = "the time budget is spent"
_TRIALS_PER_SLOT = 4  # a model learns nothing from trials that all start at once


def most_parallel(settings: Settings) -> float:
    """The limit that the study sets itself."""
    if settings.parallel:
        return min(settings.parallel, settings.trials or math.inf)
    if settings.trials and settings.searcher in ("gp", "tpe"):
        return max(1, settings.trials // _TRIALS_PER_SLOT)
    return settings.trials or math.inf


def reason_for_no_new_trial(history: History) -> str | None:
    settings, leader = history.settings, history.leader
    if leader and history.has_reached_target:
        return f"trial {leader.number} reached the target of {settings['target']:g}"
    if settings["trials"] and history.searched >= settings["trials"]:
        return f"all {history.searched} trials have run"
    return None


def to_confirm(history: History) -> list[Trial]:
    """The top trials, each as often as it still has to run again, in turns."""
    if not (confirm := history.settings["confirm"]):
        return []
    top = history.ranked()[: confirm["top"]]
    return [trial for turn in range(confirm["seeds"]) for trial in top if turn >= len(trial.reruns)]


def reason_to_end(history: History, has_added: bool) -> str | None:
    """Why nothing is left to run, not even an unfinished trial."""
    if to_confirm(history) or any(trial.confirms is not None for trial in history.unfinished.values()):
        return None
    if history.settings["time"] and history.running_seconds >= history.settings["time"]:
        return OUT_OF_TIME
    return None if history.unfinished or has_added else reason_for_no_new_trial(history)
