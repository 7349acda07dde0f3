"""Small learning problems to develop the searchers on.

A variant is another data set of the same kind. Every model is really fitted, in a few milliseconds,
and each loss also takes the `seed` of the fit.
"""

import math
from functools import cache, partial

import numpy as np
from problems import Problem
from sklearn.datasets import load_diabetes

from schuss.searchers.space import Choice, Float, Int, momentum


@cache
def _teacher_samples(variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy outputs of a random network with six hidden units."""
    rng = np.random.default_rng([1, variant])
    x = rng.standard_normal((600, 6 + variant))
    y = np.abs(x @ rng.standard_normal((x.shape[1], 6))) @ rng.standard_normal(6)
    return x, (y - y.mean()) / y.std() + rng.normal(0, 0.2, len(y))


def _network_error(variant: int, config: dict, seed: int = 0) -> float:
    """Return the error of a network with one hidden layer, trained with momentum on half of the samples."""
    (x, y), rng, width = _teacher_samples(variant), np.random.default_rng(seed), config["width"]
    first = rng.normal(0, config["init"] / math.sqrt(x.shape[1]), (x.shape[1], width))
    weights = [first, np.zeros(width), rng.normal(0, 1 / math.sqrt(width), width)]
    velocities = [np.zeros_like(each) for each in weights]
    steps = config["steps"]
    with np.errstate(all="ignore"):
        for step, rows in enumerate(rng.integers(300, size=(steps, 32))):
            hidden = np.maximum(x[rows] @ weights[0] + weights[1], 0)
            errors = (hidden @ weights[2] - y[rows]) / len(rows)
            back = np.outer(errors, weights[2]) * (hidden > 0)
            gradients = x[rows].T @ back, back.sum(axis=0), errors @ hidden
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                velocity *= config["momentum"]
                velocity += gradient + config["weight_decay"] * weight
                weight -= config["lr"] * (1 - step / steps) * velocity
        error = float(((np.maximum(x[300:] @ weights[0] + weights[1], 0) @ weights[2] - y[300:]) ** 2).mean())
    return error if error < 100 else math.nan


def network(variant: int = 0) -> Problem:
    space = {
        "lr": Float(1e-4, 3, log=True),
        "momentum": momentum(0.1, 0.995, lr="lr"),
        "weight_decay": Float(1e-6, 0.3, log=True),
        "width": Int(4, 64, log=True),
        "steps": Int(40, 200, log=True),
        "init": Float(0.01, 10, log=True),
    }
    return Problem(
        "network", space, partial(_network_error, variant), lambda c: c["width"] * c["steps"] / 1e3
    )


@cache
def _ratings(variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a noisy table with falling singular values and column offsets, and which cells are known."""
    rng = np.random.default_rng([2, variant])
    table = rng.standard_normal((60, 10)) / np.arange(1, 11) ** 0.7 @ rng.standard_normal((10, 40))
    table += rng.normal(0, 0.7, 40) + rng.normal(0, 0.3 + 0.1 * variant, table.shape)
    return table, rng.random(table.shape) < 0.4 - 0.03 * variant


def _completion_error(variant: int, config: dict, seed: int = 0) -> float:
    """Return the error of alternating least squares on the cells that it has not seen."""
    (table, known), rank = _ratings(variant), config["rank"]
    offsets = (table * known).sum(axis=0) / (known.sum(axis=0) + config["damping"])

    def solve(others: np.ndarray, values: np.ndarray, mask: np.ndarray, penalty: float) -> np.ndarray:
        grams = mask @ (others[:, :, None] * others[:, None]).reshape(len(others), -1)
        counts = np.maximum(mask.mean(axis=1), 0.01) ** config["count_power"]
        grams = grams.reshape(-1, rank, rank) + penalty * counts[:, None, None] * np.eye(rank)
        return np.linalg.solve(grams, ((values * mask) @ others)[..., None])[..., 0]

    columns = np.random.default_rng(seed).normal(0, config["init"], (40, rank))
    for _ in range(config["sweeps"]):
        rows = solve(columns, table - offsets, known, config["row_penalty"])
        columns = solve(rows, (table - offsets).T, known.T, config["column_penalty"])
    return float(((rows @ columns.T + offsets - table)[~known] ** 2).mean())


def factorisation(variant: int = 0) -> Problem:
    space = {
        "rank": Int(1, 16, log=True),
        "row_penalty": Float(1e-3, 100, log=True),
        "column_penalty": Float(1e-3, 100, log=True),
        "count_power": Float(0, 2),
        "damping": Float(0.1, 300, log=True),
        "init": Float(1e-3, 10, log=True),
        "sweeps": Int(2, 12, log=True),
    }
    loss = partial(_completion_error, variant)
    return Problem("factorisation", space, loss, lambda c: c["rank"] * c["sweeps"] / 10)


@cache
def _patients(variant: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return every split of every feature of the diabetes data (Efron et al.), in the variant's order."""
    x, y = load_diabetes(return_X_y=True)
    order = np.random.default_rng([3, variant]).permutation(len(y))
    edges = np.quantile(x, np.arange(1, bins) / bins, axis=0)
    return (x[order, None] <= edges).reshape(len(y), -1).astype(float), (y[order] - y.mean()) / y.std()


def _boosting_error(variant: int, config: dict, seed: int = 0) -> float:
    """Return the error of gradient-boosted stumps that are fitted to 250 patients."""
    (splits, y), rng = _patients(variant, config["bins"]), np.random.default_rng(seed)
    predictions = np.zeros(len(y))
    for _ in range(config["rounds"]):
        used, errors = rng.random(250) < config["subsample"], (y - predictions)[:250]
        errors = {"square": errors, "huber": errors.clip(-0.7, 0.7), "absolute": np.sign(errors)}[
            config["loss"]
        ]
        sums, counts = np.array([errors * used, used]) @ splits[:250]
        rest = errors @ used - sums
        left, right = sums / (counts + config["penalty"]), rest / (used.sum() - counts + config["penalty"])
        best = ((left * sums + right * rest) * (rng.random(len(sums)) < config["split_share"])).argmax()
        predictions += config["rate"] * np.where(splits[:, best], left[best], right[best])
    return float(((y - predictions)[250:] ** 2).mean())


def boosting(variant: int = 0) -> Problem:
    space = {
        "loss": Choice(["square", "huber", "absolute"]),
        "rate": Float(1e-3, 1.5, log=True),
        "rounds": Int(10, 120, log=True),
        "bins": Int(2, 16, log=True),
        "subsample": Float(0.1, 1),
        "split_share": Float(0.03, 1, log=True),
        "penalty": Float(0.01, 1000, log=True),
    }
    return Problem(
        "boosting", space, partial(_boosting_error, variant), lambda c: c["rounds"] * c["bins"] / 100
    )


FAMILIES = (network, factorisation, boosting)
