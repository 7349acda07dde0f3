"""Bounds the disk that finished trials' checkpoints take."""

from concurrent.futures import ThreadPoolExecutor

from schuss.orchestrator.model.history import History, Trial
from schuss.orchestrator.storage.files import CHECKPOINTS, Files, trial_key


def worth_keeping(history: History, candidates: list[Trial]) -> list[Trial]:
    """The best of them, any that `confirm` might choose, and a Pareto front."""
    settings = history.settings
    if settings["keep_checkpoints"] == "all":
        return candidates
    count = max(settings["keep_checkpoints"], settings["confirm"]["top"] if settings["confirm"] else 0)
    ranked = sorted(candidates, key=history.rank)
    front = {trial.number for trial in history.goal.front(ranked)} if len(history.objectives) > 1 else set()
    return [
        trial for place, trial in enumerate(ranked) if place < count or trial.reruns or trial.number in front
    ]


class CheckpointKeeper:
    def __init__(self, history: History, files: Files) -> None:
        self._history, self._files = history, files
        self._keeps_all = history.settings["keep_checkpoints"] == "all"
        self._kept = worth_keeping(history, history.ranked())
        self._remover = ThreadPoolExecutor(1)  # large files and buckets are slow

    def add(self, trial: Trial) -> None:
        """Takes a trial whose end is in the journal."""
        if not (trial.is_candidate or (trial.is_scored and self._keeps_all)):
            self._remover.submit(self._drop, trial, None)
            return
        if "checkpoint" in trial.end:
            self._remover.submit(self._drop, trial, trial.end["checkpoint"])
        if not self._keeps_all:
            before = [*self._kept, trial]
            self._kept = worth_keeping(self._history, before)
            kept = {each.number for each in self._kept}
            for beaten in before:
                if beaten.number not in kept and "checkpoint" in beaten.end:
                    self._remover.submit(self._drop, beaten, None)

    def close(self) -> None:
        self._remover.shutdown()

    def _drop(self, trial: Trial, kept_epoch: int | None) -> None:
        folder = f"{trial_key(trial.number)}/{CHECKPOINTS}"
        if kept_epoch is None:
            self._files.remove(folder)
            return
        for epoch in {name.partition("/")[0] for name in self._files.names(folder)} - {str(kept_epoch)}:
            self._files.remove(f"{folder}/{epoch}")
