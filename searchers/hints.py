"""What is known before the first trial: guesses, earlier studies, and the steps that train well.

A hint scores points as the warped loss would: lower is better, on a scale of about 1. The models
follow a hint only as far as the study's own trials bear it out.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from schuss.searchers.evidence import Evidence
from schuss.searchers.features import Features
from schuss.searchers.gp import one_thread
from schuss.searchers.parameters import Array, SpaceError
from schuss.searchers.regression import Regression
from schuss.searchers.space import Space
from schuss.searchers.warp import Warp

_MOST_EARLIER_TRIALS = 160
# A hint's correlation with the ranks before any trial, and its worth in trials.
_FAITH, _FAITH_TRIALS = 0.9, 4
_TYPICAL_STEP = 0.5
_DIP = 0.2  # the width of the dip around a guess


class Hint(ABC):
    favourites: Array  # points to try first, best first, with NaN where the hint has no opinion
    explains: float  # the share of the losses' variance that it accounts for when it is right
    pull = 1.5  # what a unit of its score counts for against spreading out the first trials
    leeway = 0.4  # how far the trials may move its weight in a Gaussian process
    thrift = 0.0  # the share of GP-EI's exploring that it spares when it is right
    log_lengths: Array | None = None  # the length scales that it expects

    @abstractmethod
    def scores(self, points: Array) -> Array:
        """One number for each point."""


class TypicalStep(Hint):
    """Networks mostly train well with a long-run step η / (1 − γ) within a factor of ten of 0.5."""

    explains = 0.0

    def __init__(self, features: Features) -> None:
        self._features, self.favourites = features, np.empty((0, len(features.ordered)))

    def scores(self, points: Array) -> Array:
        away = np.abs(np.array(self._features.log_steps(points)) - math.log(_TYPICAL_STEP))
        return np.minimum(np.maximum(away - 0.7, 0) ** 2 / 8, 2).mean(axis=0)


class Belief(Hint):
    """The user's guesses: a dip around each guessed value."""

    def __init__(self, space: Space, features: Features) -> None:
        self.favourites = np.full((1, len(space.parameters)), np.nan)
        for name, value in space.guesses.items():
            self.favourites[0, space.columns[name]] = space.parameters[name].to_unit(value)
        self._ordered = features.ordered
        share = len(space.guesses) / len(space.parameters)
        self.explains, self.thrift = 0.5 * share, 0.4 * share

    def scores(self, points: Array) -> Array:
        gaps = np.abs(points - self.favourites)
        dips = np.where(self._ordered, np.exp(-((gaps / _DIP) ** 2) / 2), (gaps < 1e-9) / 2)
        count = (~np.isnan(self.favourites)).sum()
        return -2 * (np.nansum(dips, axis=1) - 0.4 * count) / math.sqrt(count)


class EarlierStudy(Hint):
    """A Gaussian process of another study's losses, over the parameters that both studies have."""

    # Its favourites lie close together, and trials among them cannot show whether it misleads.
    pull, leeway = 0.3, 1.0

    def __init__(self, features: Features, points: Array, losses: Array) -> None:
        self.points, self.losses = points, losses
        self._unknown = np.where(np.isnan(points).all(axis=0), np.nan, 0.0)
        self.explains = 0.8 * float(np.mean(self._unknown == 0))
        with one_thread():
            self._model = Regression(features, points, Warp(losses)(losses))
        self.log_lengths = self._model.theta[:-2]
        self.favourites = points[np.argsort(self._model.fitted, kind="stable")[:8]]

    def scores(self, points: Array) -> Array:
        return self._model.mean(points + self._unknown)


class Advice:
    """The hints, each weighted by how well its scores have agreed with the ranks of the trials."""

    def __init__(self, hints: Sequence[Hint], evidence: Evidence) -> None:
        self._hints, trust = hints, np.full(len(hints), _FAITH)
        known = ~np.isnan(evidence.losses[:, 0])
        if hints and (count := int(known.sum())) > 2:
            losses, scores = evidence.losses[known, 0], self.scores(evidence.trials.points[known])
            ranks = np.sort(losses).searchsorted(losses).astype(float)
            ranks, scores = ranks - ranks.mean(), scores - scores.mean(axis=0)
            agreement = ranks @ scores / (np.sqrt(ranks @ ranks * (scores * scores).sum(axis=0)) + 1e-9)
            trust = np.maximum(count * agreement + _FAITH_TRIALS * _FAITH, 0) / (count + _FAITH_TRIALS)
        self.weights = trust / max(trust.sum(), 1.0)
        pairs = list(zip(hints, trust.tolist(), strict=True))
        self.unexplained = 1 - max((hint.explains * faith for hint, faith in pairs), default=0.0)
        self.thrift = max((hint.thrift * faith for hint, faith in pairs), default=0.0)
        self.pulls = self.weights * [hint.pull for hint in hints]
        self.leeways = np.array([hint.leeway for hint in hints])
        self.log_lengths = next((hint.log_lengths for hint in hints if hint.log_lengths is not None), None)
        self.faith = max((faith for hint, faith in pairs if len(hint.favourites)), default=0.0)
        self.favourites = [point for hint, faith in pairs if faith > 0.1 for point in hint.favourites]

    def scores(self, points: Array) -> Array:
        """A column for each hint."""
        return (
            np.array([hint.scores(points) for hint in self._hints]).reshape(len(self._hints), len(points)).T
        )


def read_earlier_study(
    space: Space, trials: Iterable[tuple[Mapping[str, Any], float]]
) -> tuple[Array, Array] | None:
    """The points and losses of the best trials and of a sample of the rest, if they tell anything.

    A trial far outside a range is left out. If most are, that parameter is left out instead.
    """
    ranked = sorted(trials, key=lambda trial: trial[1])
    rows = np.arange(len(ranked))
    np.random.default_rng(0).shuffle(rows[_MOST_EARLIER_TRIALS // 3 :])
    ranked = [ranked[row] for row in rows[:_MOST_EARLIER_TRIALS]]
    points = np.full((len(ranked), len(space.parameters)), np.nan)
    for point, (config, _) in zip(points, ranked, strict=True):
        for name, value in space.flatten(config).items():
            if name in space.parameters:
                point[space.columns[name]] = _place(space, name, value)
    points[:, 2 * np.isinf(points).sum(axis=0) > len(points)] = np.nan
    usable = ~np.isinf(points).any(axis=1) & ~np.isnan(points).all(axis=1)
    losses = np.array([loss for _, loss in ranked], float)[usable]
    return (points[usable], losses) if np.isfinite(losses).any() else None


def _place(space: Space, name: str, value: Any) -> float:
    """A value's unit, NaN if it has none, or infinity if it is far outside the range."""
    kind = space.parameters[name]
    try:
        return kind.to_unit(value)
    except SpaceError:
        try:
            return kind.nearest_unit(value)
        except SpaceError:
            return math.inf
