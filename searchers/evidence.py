"""What a sample of the history says about each trial's final results."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schuss.searchers.forecast import final_losses
from schuss.searchers.history import Mask, Rows, State, Trials
from schuss.searchers.parameters import Array
from schuss.searchers.pareto import front, reference_point
from schuss.searchers.warp import Warp

_ALL_ROUND = 0.3  # what the objectives count for beside the one that limits a trial along a ray


@dataclass(frozen=True)
class Evidence:
    trials: Trials
    losses: Array  # at the trial's end: infinite if it broke, NaN while it has not reported
    guessed: Array  # the share of the way to that end that is a forecast

    @classmethod
    def of(cls, trials: Trials) -> "Evidence":
        first, guessed = final_losses(trials)
        losses = np.clip(trials.losses, -1e150, 1e150)
        losses[:, 0] = first
        losses[first == np.inf] = np.inf
        return cls(trials, losses, guessed)

    @cached_property
    def valued(self) -> Mask:
        return np.isfinite(self.losses.sum(axis=1))

    @cached_property
    def excesses(self) -> Array:
        """Of the constraints that any trial has reported. To complete without a report is to break one."""
        excesses = self.trials.excesses[:, ~np.isnan(self.trials.excesses).all(axis=0)]
        return np.where(
            np.isnan(excesses) & (self.trials.states == int(State.COMPLETED))[:, None], np.inf, excesses
        )

    @cached_property
    def feasible(self) -> Mask:
        """Has a value, and is known to meet the constraints."""
        return self.valued & (self.excesses <= 0).all(axis=1) if self.trials.excesses.size else self.valued

    @cached_property
    def warped(self) -> Array:
        """The losses, each on the scale that the models see."""
        return np.column_stack([Warp(column)(column) for column in self.losses.T])

    def ranking(self, rng: np.random.Generator) -> Rows:
        """All rows in order of merit: the feasible, the others by their excess, then those without a value.

        Several objectives are ranked by how far each trial reaches along a random ray from beyond the
        front's worst corner. Over many rays, that favours what adds hypervolume.
        """
        losses = self.losses[:, 0]
        if self.losses.shape[1] > 1:
            among = self.warped[self.feasible if self.feasible.any() else self.valued]
            best = among[front(among)]
            corner = reference_point(best)
            ray = np.abs(rng.standard_normal(len(corner))) * (corner - best.min(axis=0))
            gaps = self.warped - corner
            reach = (gaps / ray).max(axis=1) + _ALL_ROUND * gaps.mean(axis=1) / ray.mean()
            losses = np.where(self.valued, reach, np.inf)
        order = np.argsort(losses, kind="stable")
        if self.trials.excesses.size:
            shares = np.nan_to_num(self.excesses, nan=1e150, posinf=1e150).clip(0).T
            # A sum of ranks, since the constraints' units differ.
            places = sum(np.sort(column).searchsorted(column) for column in shares)
            order = order[np.argsort(np.where(self.valued, places, np.inf)[order], kind="stable")]
        return order
