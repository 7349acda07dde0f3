"""What a study still has to run, as far as its history can tell."""

import math

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.settings import Settings
from schuss.orchestrator.model.trial import Trial

OUT_OF_TIME = "the time budget is spent"
MOST_RECHECKS = 3
_TRIALS_PER_SLOT = 4  # a model learns nothing from trials that all start at once


def most_parallel(settings: Settings) -> float:
    """Return the limit on simultaneous trials that the study sets itself."""
    if settings.parallel:
        return min(settings.parallel, settings.trials or math.inf)
    if settings.trials and settings.searcher not in ("random", "grid"):
        return max(1, settings.trials // _TRIALS_PER_SLOT)
    return settings.trials or math.inf


def reason_for_no_new_trial(history: History) -> str | None:
    """Return why the budget or the target allows no further trial, if that is so."""
    settings, leader = history.settings, history.leader
    if leader and history.has_reached_target:
        return f"trial {leader.number} reached the target of {settings.target:g}"
    if settings.trials and history.searched >= settings.trials:
        return f"all {history.searched} trials have run"
    return None


def to_recheck(history: History) -> list[Trial]:
    """Return the leaders of earlier code that should still run with the present code, the best first.

    There are none once the values of the version before this one count again.
    """
    versions = history.versions
    if len(versions.runs) < 2:
        return []
    earlier = [trial for trial in history.ranked() if trial.version != versions.current]
    order = list(versions.runs)
    if not earlier or not max(earlier, key=lambda trial: order.index(trial.version)).is_outdated:
        return []
    done = [trial for trial in history.rechecks if trial.version == versions.current]
    seen, leaders = {trial.seed_key for trial in done}, []
    for trial in earlier:
        if trial.is_outdated and trial.seed_key not in seen:
            seen.add(trial.seed_key)
            leaders.append(trial)
    return leaders[: max(0, MOST_RECHECKS - len(done))]


def to_confirm(history: History) -> list[Trial]:
    """Return the top trials, each as often as it still has to run on a fresh seed, in turns."""
    if not (confirm := history.settings.confirm):
        return []
    distinct: dict[tuple[int, int], Trial] = {}
    for trial in history.contenders():
        if not trial.is_outdated:
            distinct.setdefault(trial.seed_key, trial)
    top = list(distinct.values())[: confirm.top]
    done = {trial.number: sum(not rerun.is_outdated for rerun in trial.reruns) for trial in top}
    return [trial for turn in range(confirm.seeds) for trial in top if turn >= done[trial.number]]


def reason_to_end(history: History, has_added: bool) -> str | None:
    """Return why nothing is left to run, not even an unfinished trial."""
    if to_confirm(history) or any(trial.confirms is not None for trial in history.unfinished.values()):
        return None
    if history.settings.time and history.running_seconds >= history.settings.time:
        return OUT_OF_TIME
    return None if history.unfinished or has_added else reason_for_no_new_trial(history)
