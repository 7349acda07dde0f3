"""Pareto fronts and their hypervolume. Every function takes a row of losses for each trial."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from schuss.searchers.parameters import Array

_MARGIN = 0.5
_MAX_FRONT = 32


def front(losses: ArrayLike) -> NDArray[np.intp]:
    """Return the indices of the rows that no other row dominates, in rising order.

    Args:
        losses: A row for each trial and a column for each objective. Rows that are not finite are left out.

    Example:
        >>> front([[1, 3], [2, 4], [3, 1]]).tolist()
        [0, 2]
    """
    table = np.asarray(losses, float)
    if not table.size:
        return np.empty(0, np.intp)
    rows = np.flatnonzero(np.isfinite(table).all(axis=1))
    rows = rows[np.lexsort(table[rows].T[::-1])]
    kept = []
    while len(rows):  # no row dominates the first in this order
        kept.append(rows[0])
        best, rest = table[rows[0]], table[rows[1:]]
        rows = rows[1:][(rest < best).any(axis=1) | (rest == best).all(axis=1)]
    return np.sort(np.array(kept, np.intp))


def hypervolume(losses: ArrayLike, reference: ArrayLike) -> float:
    """Return the volume that the rows dominate below a reference point.

    Args:
        losses: A row for each trial and a column for each objective.
        reference: The worst loss that still counts, for each objective.

    Example:
        >>> hypervolume([[1, 3], [3, 1]], reference=[4, 4])
        5.0
    """
    corner = np.asarray(reference, float)
    table = np.asarray(losses, float).reshape(-1, len(corner))
    table = table[np.isfinite(table).all(axis=1) & (table < corner).all(axis=1)]
    table = table[np.argsort(table[:, -1])]
    heights = np.diff(table[:, -1], append=corner[-1])
    if len(corner) <= 2:
        return float((heights * (corner[:-1] - np.minimum.accumulate(table[:, :-1])).prod(axis=1)).sum())
    return sum(h * hypervolume(table[: row + 1, :-1], corner[:-1]) for row, h in enumerate(heights.tolist()))


def reference_point(warped_front: Array) -> Array:
    """Return a point a little worse than a whole warped front, so that extending its ends pays."""
    return warped_front.max(axis=0) + _MARGIN


def improvement_boxes(warped: Array) -> tuple[Array, Array]:
    """Return the lower and upper corners of the boxes in which a new row would add hypervolume.

    A large front is thinned first, to bound the number of boxes.
    """
    best = warped[front(warped)]
    return non_dominated_boxes(best[crowding_order(best, _MAX_FRONT)], reference_point(best))


def non_dominated_boxes(losses: Array, reference: Array) -> tuple[Array, Array]:
    """Return the corners of disjoint boxes that cover the undominated region below `reference`."""
    lower, upper = np.full((1, len(reference)), -np.inf), reference[None].copy()
    for row in losses[np.argsort(losses[:, -1])]:
        hit = (row < upper).all(axis=1)
        lowers, uppers, low, high = [lower[~hit]], [upper[~hit]], lower[hit], upper[hit]
        for axis in reversed(range(len(row))):  # peel off the slab below the row on each axis
            slab = high.copy()
            slab[:, axis] = row[axis]
            thick = low[:, axis] < row[axis]
            lowers.append(low[thick])
            uppers.append(slab[thick])
            low[:, axis] = np.maximum(low[:, axis], row[axis])
        lower, upper = np.vstack(lowers), np.vstack(uppers)
    return lower, upper


def crowding_order(losses: Array, count: int) -> NDArray[np.intp]:
    """Return up to `count` well-spread rows: the best of each column, then always the farthest one."""
    scaled = (losses - losses.min(axis=0)) / np.maximum(np.ptp(losses, axis=0), 1e-300)
    chosen = list(dict.fromkeys(scaled.argmin(axis=0).tolist()))
    gaps = np.abs(scaled[:, None] - scaled[chosen]).sum(axis=2).min(axis=1)
    while len(chosen) < count and gaps.any():
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.abs(scaled - scaled[chosen[-1]]).sum(axis=1))
    return np.array(chosen[:count], np.intp)
