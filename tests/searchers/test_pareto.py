import itertools

import numpy as np
import pytest

from schuss.searchers.pareto import crowding_order, front, hypervolume, non_dominated_boxes

CASES = list(itertools.product([1, 2, 3], range(4)))


def whole_losses(objectives, seed):
    return np.random.default_rng(seed).integers(0, 8, (12, objectives)).astype(float)


@pytest.mark.parametrize(("objectives", "seed"), CASES)
def test_the_front_is_what_nothing_dominates(objectives, seed):
    losses = whole_losses(objectives, seed)
    undominated = [
        i for i, row in enumerate(losses) if not any((o <= row).all() and (o < row).any() for o in losses)
    ]
    assert front(losses).tolist() == undominated


@pytest.mark.parametrize(("objectives", "seed"), CASES)
def test_hypervolume_and_open_boxes_split_the_unit_cells(objectives, seed):
    losses, reference = whole_losses(objectives, seed), np.full(objectives, 6.0)
    cells = np.array(list(itertools.product(np.arange(-1, 6) + 0.5, repeat=objectives)))[:, None]
    dominated = (losses <= cells).all(axis=2).any(axis=1)
    assert hypervolume(losses, reference) == dominated.sum()
    lower, upper = non_dominated_boxes(losses, reference)
    np.testing.assert_array_equal(((lower < cells) & (cells < upper)).all(axis=2).sum(axis=1), ~dominated)


def test_rows_that_are_not_finite_count_for_nothing():
    losses = [[np.nan, 0], [1, 1], [np.inf, -5]]
    assert front(losses).tolist() == [1]
    assert hypervolume(losses, [2, 3]) == 2
    assert front([]).tolist() == []
    assert hypervolume([], [1, 1]) == 0


def test_crowding_takes_the_ends_and_then_the_middle():
    losses = np.array([[0, 10], [1, 9], [5, 5], [9, 1], [10, 0]], float)
    assert crowding_order(losses, 3).tolist() == [0, 4, 2]
