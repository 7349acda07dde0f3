"""Which finished trials keep their checkpoints and their large outputs."""

from itertools import groupby

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial


def worth_keeping(history: History, candidates: list[Trial]) -> list[Trial]:
    """Return the best of the candidates, any that `confirm` might choose, and a Pareto front.

    Each version of the code keeps its own, since the values of an earlier one may come to count again.
    """
    settings = history.settings
    if settings.keep_checkpoints == "all":
        return candidates
    count = max(settings.keep_checkpoints, settings.confirm.top if settings.confirm else 0)
    kept = []
    by_version = sorted(candidates, key=lambda trial: (trial.version, history.rank(trial)))
    for _, group in groupby(by_version, lambda trial: trial.version):
        ranked = list(group)
        rivals = [trial for trial in ranked if history.goal.tier(trial) == history.goal.tier(ranked[0])]
        front = (
            {trial.number for trial in history.goal.front(rivals)} if len(history.objectives) > 1 else set()
        )
        kept += [
            trial
            for place, trial in enumerate(ranked)
            if place < count or trial.reruns or trial.number in front
        ]
    return sorted(kept, key=history.rank)


def has_large_files(history: History, trial: Trial) -> bool:
    """Return whether the storage still holds the checkpoint and large outputs of a finished trial."""
    if trial.state == "failed" or (trial.is_scored and history.settings.keep_checkpoints == "all"):
        return True
    return any(trial is kept for kept in worth_keeping(history, history.ranked()))
