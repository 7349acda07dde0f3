"""Early stopping, as Ray Tune sees it."""

import math
import warnings
from typing import TYPE_CHECKING, Any

from ray.tune.schedulers import FIFOScheduler

from schuss.searchers.history import rungs_reached
from schuss.searchers.parameters import is_number
from schuss.searchers.stopping import milestones, should_stop

if TYPE_CHECKING:
    from schuss.searchers.adapter import SchussSearcher


class EarlyStopping(FIFOScheduler):
    """Stops a trial when it diverges, at `max_t`, or at one of the `milestones` if it is far behind.

    It knows nothing but the history of the searcher that made it.
    """

    def __init__(self, owner: "SchussSearcher", max_t: int, time_attr: str) -> None:
        super().__init__()
        if not is_number(max_t) or not 0 < max_t < math.inf:
            raise ValueError(f"max_t must be a number above 0, not {max_t!r}")
        self._owner = owner  # Ray would take an attribute named `searcher` for a wrapped searcher
        self.max_t, self.time_attr = max_t, time_attr
        # A trial that is behind in one objective may lead in another.
        self.milestones = milestones(max_t) if owner.goal.objectives == 1 else ()
        self._rungs = {rungs_reached(epoch) for epoch in self.milestones}

    @property
    def metric(self) -> str | None:
        return next(iter(self._owner.goal.metrics), None)

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        # Tune tells the searcher only if there is a param_space.
        return self._owner.set_search_properties(metric, mode, {})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        epoch, loss = result.get(self.time_attr), self._owner.goal.loss(result)
        if loss is not None and not math.isfinite(loss):
            self._owner.on_trial_result(trial.trial_id, result)
            return self.STOP
        if epoch is None:
            warnings.warn(f"no early stopping: the trial does not report {self.time_attr!r}", stacklevel=1)
            return self.CONTINUE
        history = self._owner.search.history
        row = history.running.get(trial.trial_id)
        if row is not None and loss is not None:
            before, reached = rungs_reached(history.epoch(row)), rungs_reached(epoch)
            self._owner.on_trial_result(trial.trial_id, result)
            at_milestone = any(before < rung <= reached for rung in self._rungs) and epoch < self.max_t
            if at_milestone and should_stop(history, row, self.max_t):
                self._owner.mark_stopped(trial.trial_id)
                return self.STOP
        return self.STOP if epoch >= self.max_t else self.CONTINUE

    def debug_string(self) -> str:
        return f"Schuss early stopping at {self.time_attr} {list(self.milestones)} of {self.max_t}"

    def save(self, checkpoint_path: str) -> None:
        self._owner.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self._owner.restore(checkpoint_path)
