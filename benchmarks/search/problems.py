"""Cheap problems to develop the searchers on. Each has related variants, and a cost for each trial."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from schuss.searchers.space import Choice, Float, Int, momentum


@dataclass(frozen=True)
class Problem:
    name: str
    space: dict
    loss: Callable[[dict], float]
    seconds: Callable[[dict], float]  # simulated; the slow tenth of trials takes about 10 times the fast


def _quadratic_risk(variant: int, config: dict) -> float:
    """Return the exact expected loss of mini-batch momentum on a noisy quadratic, after a number of steps."""
    curvatures = (1 + variant) / np.arange(1.0, 17) ** (2 + 0.2 * variant)
    rate, gamma = config["lr"], config["momentum"]
    stiffness = curvatures + config["weight_decay"]
    step = np.zeros((len(curvatures), 2, 2))  # on (distance from the fixed point, velocity)
    step[:, 0, 0], step[:, 0, 1] = 1 - rate * stiffness, -rate * gamma
    step[:, 1, 0], step[:, 1, 1] = stiffness, gamma
    moments = np.zeros((len(curvatures), 5, 5))  # on their second moments, and a constant
    moments[:, :4, :4], moments[:, 4, 4] = np.einsum("nab,ncd->nacbd", step, step).reshape(-1, 4, 4), 1
    moments[:, :4, 4] = np.outer(curvatures / config["batch_size"], [rate**2, -rate, -rate, 1])
    start = config["init"] - 1.0
    with np.errstate(all="ignore"):
        total = np.linalg.matrix_power(moments, config["steps"])
        spread = total[:, 0, 0] * (start**2 + config["init"] ** 2) + total[:, 0, 4]
        # Weight decay shrinks the true weights, but also the error of a finite training set.
        kept = curvatures / stiffness
        risk = float(curvatures @ (spread + (1 - kept) ** 2) + 0.002 * (kept**2).sum())
    return risk if 0 < risk < 1e3 else math.nan


def quadratic(variant: int = 0) -> Problem:
    space = {
        "lr": Float(1e-4, 10, log=True),
        "momentum": momentum(0.1, 0.999, lr="lr"),
        "weight_decay": Float(1e-6, 1, log=True),
        "batch_size": Int(8, 128, log=True),
        "steps": Int(100, 1000, log=True),
        "init": Float(0, 3),
    }
    return Problem(
        "quadratic", space, partial(_quadratic_risk, variant), lambda c: c["batch_size"] * c["steps"] / 1e4
    )


@cache
def _digits(variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal components of 320 images of five of the digits, and their classes."""
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(variant)
    classes = rng.permutation(10)[:5]
    rows = rng.permutation(np.flatnonzero(np.isin(labels, classes)))[:320]
    left, sizes, _ = np.linalg.svd(images[rows] - images[rows].mean(axis=0), full_matrices=False)
    return left * sizes, (labels[rows, None] == classes) - 0.2


def _kernel_error(variant: int, config: dict) -> float:
    x, y = _digits(variant)
    x = x[:, : config["components"]]
    x = x / x.std(axis=0) ** config["whitening"]
    x, size = x / math.sqrt(x.var(axis=0).sum()), config["examples"]
    r = cdist(np.vstack([x[:size], x[-160:]]), x[:size]) / config["length"]
    kernel = {
        "gauss": lambda: np.exp(-r * r),
        "laplace": lambda: np.exp(-r),
        "cauchy": lambda: 1 / (1 + r * r),
    }
    gram = kernel[config["kernel"]]()
    weights = np.linalg.solve(gram[:size] + config["ridge"] * np.eye(size), y[:size])
    return float(((gram[size:] @ weights - y[-160:]) ** 2).mean())


def kernel_ridge(variant: int = 0) -> Problem:
    space = {
        "kernel": Choice(["gauss", "laplace", "cauchy"]),
        "length": Float(0.03, 100, log=True),
        "ridge": Float(1e-7, 100, log=True),
        "components": Int(2, 48, log=True),
        "whitening": Float(-1, 1),
        "examples": Int(40, 160, log=True),
    }
    return Problem(
        "kernel ridge",
        space,
        partial(_kernel_error, variant),
        lambda c: c["examples"] * c["components"] / 1e3,
    )


def valleys(variant: int = 0) -> Problem:
    """Return a six-dimensional problem with four valleys of different depths, which a variant moves."""
    rng, own = np.random.default_rng(7), np.random.default_rng(variant)
    centres = rng.uniform(0.1, 0.9, (4, 6)) + own.normal(0, 0.04, (4, 6))
    sharpness, depths = np.exp(rng.uniform(0, 2.5, (4, 6))), np.array([3, 2.4, 1.5, 1])

    def loss(config: dict) -> float:
        x = np.array([config[f"x{i}"] for i in range(6)])
        return float(-depths @ np.exp(-(sharpness * (x - centres) ** 2).sum(axis=1)))

    space = {f"x{i}": Float(0, 1) for i in range(6)}
    return Problem("valleys", space, loss, lambda c: 8 ** (c["x0"] + c["x1"] - 1))


FAMILIES = (quadratic, kernel_ridge, valleys)
