"""What TPE's candidates would add to the Pareto front, going by the trials nearest to each.

A ranking has one direction, so l/g alone cannot tell a gap in the front from a crowded part of it.
"""

import numpy as np
from scipy.spatial.distance import cdist

from schuss.searchers import pareto
from schuss.searchers.acquisition import log_expected_hypervolume_gain
from schuss.searchers.evidence import Evidence
from schuss.searchers.features import Features
from schuss.searchers.parameters import Array

_NEIGHBOURS = 24
_NEAR = 0.02  # the squared distance within which all neighbours weigh about the same
_RIDGE = 1e-3
_LEAST_SPREAD = 0.02


def log_front_gain(features: Features, evidence: Evidence, x: Array) -> Array | float:
    """For rows of coordinates. The spread of a forecast is the distance to the nearest trial."""
    if evidence.losses.shape[1] == 1 or not evidence.feasible.any():
        return 0.0
    known, losses = features(evidence.trials.points[evidence.valued]), evidence.warped[evidence.valued]
    squared = cdist(x, known, "sqeuclidean")
    rows = np.argsort(squared, axis=1)[:, :_NEIGHBOURS]
    squared = np.take_along_axis(squared, rows, axis=1)
    means = _plane_at(x, known[rows], losses[rows], (squared + _NEAR) ** -3)
    spreads = np.broadcast_to(np.sqrt(squared[:, :1]) + _LEAST_SPREAD, means.shape)
    return log_expected_hypervolume_gain(
        means, spreads, *pareto.room_to_gain(evidence.warped[evidence.feasible])
    )


def _plane_at(x: Array, neighbours: Array, losses: Array, weights: Array) -> Array:
    """A weighted ridge regression for each row of x, in the dual form, whose size is the neighbours'."""
    weights = (weights / weights.sum(axis=1, keepdims=True))[..., None]
    middle, level = ((weights * each).sum(axis=1, keepdims=True) for each in (neighbours, losses))
    offsets = neighbours - middle
    gram = offsets @ offsets.mT + _RIDGE / weights * np.eye(offsets.shape[1])
    return (level + (x[:, None] - middle) @ offsets.mT @ np.linalg.solve(gram, losses - level))[:, 0]
