"""Turn a sample of the history into the final losses, scales and ranks that the models learn from."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schuss.searchers.history import Mask, Rows, State, TrialArrays
from schuss.searchers.parameters import Array
from schuss.searchers.pareto import front, reference_point

_CENTRE_QUANTILE = 0.65  # maps to 0, the prior mean, since an untried point is probably mediocre


_AUGMENTATION = 0.3  # the weight of the mean beside the maximum in the scalarization


class Warp:
    """Maps losses to the scale that a Gaussian process is fitted on (output warping).

        y = (log(1 + (loss − minimum) / δ) − centre) / scale

    δ is the distance from the lowest loss to the median. Training losses have a long tail of failures
    and fine differences near the best, and a stationary kernel cannot follow both without this map.
    An infinite loss counts as the worst finite one.

    Args:
        losses: The losses that set the minimum, δ, the centre and the scale.
    """

    def __init__(self, losses: Array) -> None:
        finite = np.sort(np.clip(losses[np.isfinite(losses)], -1e150, 1e150))
        self._minimum = finite[0] if len(finite) else 0.0
        gaps = finite - self._minimum
        above = gaps[gaps > 0]
        if len(above):
            self._shift = max(gaps[(len(gaps) - 1) // 2], above[0])
            # One outlier must not press all the other losses together.
            self._max_gap = min(above[-1], 300 * self._shift)
        else:
            self._shift = self._max_gap = abs(self._minimum) or 1.0
        self._centre, self._scale = 0.0, 1.0
        if len(finite):
            logs = np.sort(self(losses[~np.isnan(losses)]))
            self._centre, self._scale = logs[round(_CENTRE_QUANTILE * (len(logs) - 1))], logs.std() or 1.0

    def __call__(self, losses: Array) -> Array:
        gaps = np.clip(losses - self._minimum, -0.9 * self._shift, self._max_gap)
        return (np.log1p(gaps / self._shift) - self._centre) / self._scale

    def to_loss(self, warped: Array) -> Array:
        """Map warped values back to losses."""
        return self._minimum + self._shift * np.expm1(np.minimum(warped * self._scale + self._centre, 300))


def final_losses(trials: TrialArrays) -> tuple[Array, Array]:
    """Return each trial's loss at the end of training, and the share of it that is extrapolated.

    An unfinished trial's loss is assumed to fall, from rung to rung, by the median fall of the trials
    that were seen at both rungs. The share is measured in log epochs. The loss is infinite for a failed
    trial, and NaN for one that has not reported.
    """
    losses = np.where(trials.failed, np.inf, np.clip(trials.losses[:, 0], -1e150, 1e150))
    partial = np.isfinite(losses) & (trials.states != int(State.COMPLETED)) & (trials.epochs >= 1)
    extrapolated = np.zeros(len(losses))
    if not partial.any():
        return losses, extrapolated
    known = np.isfinite(losses) & (trials.epochs >= 1)
    times = np.log2(np.maximum(trials.epochs, 1))
    end = times[known].max()
    last_rung = math.ceil(end)
    # The last column is each loss that was seen nearer to the end than to the rung before it.
    finals = np.where(times >= (last_rung - 1 + end) / 2, losses, np.nan)
    curves = np.column_stack([trials.rungs[:, :last_rung], finals])[known]
    changes = np.fmin(_medians(np.diff(np.clip(curves, -1e150, 1e150))), 0.0)
    levels = np.append(0.0, changes.cumsum())
    losses[partial] += levels[-1] - np.interp(times[partial], [*range(last_rung), end], levels)
    extrapolated[partial] = 1 - (times[partial] + 1) / (end + 1)
    return losses, extrapolated


def _medians(table: Array) -> Array:
    """Return the median of each column, ignoring NaN."""
    ordered, counts = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0)
    columns = np.arange(table.shape[1])
    return (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2


@dataclass(frozen=True)
class Observations:
    """Holds the final results, measured or extrapolated, of a sample of the trials."""

    trials: TrialArrays
    losses: Array  # at the trial's end: infinite if it failed, NaN while it has not reported
    extrapolated: Array  # the share of the way to that end that was not measured

    @classmethod
    def from_trials(cls, trials: TrialArrays) -> "Observations":
        """Build the observations, extrapolating the first loss of unfinished trials."""
        first, extrapolated = final_losses(trials)
        losses = np.clip(trials.losses, -1e150, 1e150)
        losses[:, 0] = first
        losses[first == np.inf] = np.inf
        return cls(trials, losses, extrapolated)

    @cached_property
    def has_value(self) -> Mask:
        """Return which trials have a finite loss for every objective."""
        return np.isfinite(self.losses.sum(axis=1))

    @cached_property
    def excesses(self) -> Array:
        """Return the excess over each constraint that any trial has reported.

        A trial that completed without reporting a constraint's value counts as breaking it.
        """
        excesses = self.trials.excesses[:, ~np.isnan(self.trials.excesses).all(axis=0)]
        return np.where(
            np.isnan(excesses) & (self.trials.states == int(State.COMPLETED))[:, None], np.inf, excesses
        )

    @cached_property
    def feasible(self) -> Mask:
        """Return which trials have a value and are known to meet the constraints."""
        return (
            self.has_value & (self.excesses <= 0).all(axis=1) if self.trials.excesses.size else self.has_value
        )

    @cached_property
    def warped(self) -> Array:
        """Return the losses of each objective on the models' scale."""
        return np.column_stack([Warp(column)(column) for column in self.losses.T])

    def ranking(self, rng: np.random.Generator) -> Rows:
        """Return all rows from best to worst.

        Feasible trials come first, then the others by their excess, then those without a value. Several
        objectives are combined by an augmented Chebyshev scalarization with a random direction w:

            s(y) = maxⱼ (yⱼ − rⱼ) / wⱼ + ρ mean(y − r) / mean(w)

        where y holds the warped losses, r is the reference point beyond the Pareto front, and ρ is
        `_AUGMENTATION`. Over many directions, this favours the trials that add hypervolume.
        """
        losses = self.losses[:, 0]
        if self.losses.shape[1] > 1:
            among = self.warped[self.feasible if self.feasible.any() else self.has_value]
            best = among[front(among)]
            reference = reference_point(best)
            direction = np.abs(rng.standard_normal(len(reference))) * (reference - best.min(axis=0))
            gaps = self.warped - reference
            scalarized = (gaps / direction).max(axis=1) + _AUGMENTATION * gaps.mean(axis=1) / direction.mean()
            losses = np.where(self.has_value, scalarized, np.inf)
        order = np.argsort(losses, kind="stable")
        if self.trials.excesses.size:
            shares = np.nan_to_num(self.excesses, nan=1e150, posinf=1e150).clip(0).T
            # A sum of ranks, since the constraints' units differ.
            rank_sums = sum(np.sort(column).searchsorted(column) for column in shares)
            order = order[np.argsort(np.where(self.has_value, rank_sums, np.inf)[order], kind="stable")]
        return order
