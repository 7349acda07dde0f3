"""Held-out learning problems for `knowledge.py`. No constant of the searchers was chosen on them.

Once a problem here has guided a change, move it to `fitted_problems.py`, which has the same form, and
write a new one.
"""

import math
from functools import cache, partial

import numpy as np
from problems import Problem
from scipy.special import log_softmax, logsumexp
from sklearn.datasets import load_breast_cancer, load_digits

from schuss.searchers.space import Choice, Float, Int


@cache
def _mislabelled_digits(variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 600 images. The first 200 are for training, and a tenth of those have a random label."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng([4, variant])
    rows = rng.permutation(len(y))[:600]
    labels = np.where((np.arange(600) < 200) & (rng.random(600) < 0.1), rng.integers(10, size=600), y[rows])
    return (x[rows] - x.mean(axis=0)) / (6 + 2 * variant), np.eye(10)[labels]


def _softmax_loss(variant: int, config: dict, seed: int = 0) -> float:
    """Return the loss of a linear classifier that AdamW trains on noisy inputs."""
    (x, y), rng = _mislabelled_digits(variant), np.random.default_rng(seed)
    weights, mean, square = np.zeros((3, 64, 10))
    for step, rows in enumerate(rng.integers(200, size=(config["steps"], config["batch_size"])), 1):
        inputs = x[rows] + config["noise"] * rng.standard_normal((len(rows), 64))
        odds = np.exp((logits := inputs @ weights) - logits.max(axis=1, keepdims=True))
        gradient = inputs.T @ (odds / odds.sum(axis=1, keepdims=True) - y[rows]) / len(rows)
        mean += (1 - config["beta1"]) * (gradient - mean)
        square += 0.01 * (gradient**2 - square)
        update = mean / (1 - config["beta1"] ** step) / (np.sqrt(square / (1 - 0.99**step)) + config["eps"])
        weights -= config["lr"] * (update + config["weight_decay"] * weights)
    return float(-(log_softmax(x[200:] @ weights, axis=1) * y[200:]).sum(axis=1).mean())


def softmax(variant: int = 0) -> Problem:
    space = {
        "lr": Float(1e-4, 1, log=True),
        "beta1": Float(0, 0.99),
        "eps": Float(1e-8, 1, log=True),
        "weight_decay": Float(1e-4, 1, log=True),
        "noise": Float(0, 2),
        "batch_size": Int(4, 48, log=True),
        "steps": Int(20, 120, log=True),
    }
    return Problem(
        "softmax", space, partial(_softmax_loss, variant), lambda c: c["batch_size"] * c["steps"] / 1e3
    )


@cache
def _series(variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input and output of a nonlinear autoregressive system. The variant sets its memory."""
    lag, inputs, outputs = (
        5 + variant,
        np.random.default_rng([5, variant]).uniform(0, 0.5, 500),
        np.zeros(500),
    )
    for now in range(lag, 500):
        echo = outputs[now - 1] * (0.3 + 0.05 * outputs[now - lag : now].sum())
        outputs[now] = np.tanh(echo + 1.5 * inputs[now - lag + 1] * inputs[now] + 0.1)
    return 4 * inputs - 1, (outputs - outputs.mean()) / outputs.std()


def _reservoir_error(variant: int, config: dict, seed: int = 0) -> float:
    """Return the error of an echo state network: a random recurrent layer with a ridge readout."""
    (inputs, outputs), rng, size = _series(variant), np.random.default_rng(seed), config["size"]
    links = rng.normal(0, config["radius"] / math.sqrt(size), (size, size))
    drives = np.outer(inputs, rng.normal(0, config["input_scale"], size)) + rng.normal(
        0, config["bias"], size
    )
    states = np.zeros((501, size))
    for now, drive in enumerate(drives):
        states[now + 1] = states[now] + config["leak"] * (np.tanh(links @ states[now] + drive) - states[now])
    fitted = slice(20, 20 + config["samples"])
    x, level = states[1:] - states[1:][fitted].mean(axis=0), outputs[fitted].mean()
    readout = np.linalg.solve(
        x[fitted].T @ x[fitted] + config["ridge"] * np.eye(size), outputs[fitted] @ x[fitted]
    )
    return float(((x[350:] @ readout + level - outputs[350:]) ** 2).mean())


def reservoir(variant: int = 0) -> Problem:
    space = {
        "size": Int(10, 100, log=True),
        "samples": Int(60, 330, log=True),
        "radius": Float(0.05, 1.6),
        "input_scale": Float(0.01, 10, log=True),
        "bias": Float(0.01, 3, log=True),
        "leak": Float(0.1, 1),
        "ridge": Float(1e-9, 10, log=True),
    }
    return Problem(
        "reservoir", space, partial(_reservoir_error, variant), lambda c: c["size"] * c["samples"] / 1e4
    )


@cache
def _cells(variant: int) -> np.ndarray:
    """Return eight standardized features of the Wisconsin breast cancer data (Wolberg et al.)."""
    x, rng = load_breast_cancer().data, np.random.default_rng([6, variant])
    x = rng.permutation(x)[:, rng.permutation(x.shape[1])[:8]]
    return (x - x.mean(axis=0)) / x.std(axis=0)


def _mixture_loss(variant: int, config: dict, seed: int = 0) -> float:
    """Return the perplexity of a feature under a mixture of normals, which EM fits to 150 samples."""
    x, rng, count = _cells(variant), np.random.default_rng(seed), config["components"]
    train, target = x[:150], {"pooled": np.cov(x[:150].T), "identity": np.eye(8)}[config["target"]]
    shares = np.exp(
        log_softmax(-((train - train[rng.choice(150, count, False), None]) ** 2).sum(axis=2), axis=0)
    )
    for rounds_left in reversed(range(config["rounds"])):
        sizes = shares.sum(axis=1) + 1e-9
        gaps = (train if rounds_left else x) - (shares @ train / sizes[:, None])[:, None]
        scatter = (gaps[:, :150].mT * shares[:, None]) @ gaps[:, :150] + config["prior"] * target
        covariances = scatter / (sizes + config["prior"])[:, None, None] * config["inflation"]
        covariances += config["floor"] * np.eye(8)
        logs = -((gaps @ np.linalg.inv(covariances)) * gaps).sum(axis=2) / 2
        logs += (np.log(sizes / 150) - np.linalg.slogdet(2 * math.pi * covariances)[1] / 2)[:, None]
        shares = np.exp(log_softmax(logs / config["temperature"], axis=0))
    return math.exp(min(-logsumexp(logs[:, 150:], axis=0).mean() / 8, 20))


def mixture(variant: int = 0) -> Problem:
    space = {
        "target": Choice(["pooled", "identity"]),
        "components": Int(1, 12, log=True),
        "rounds": Int(2, 12, log=True),
        "prior": Float(0.01, 300, log=True),
        "floor": Float(1e-5, 1, log=True),
        "inflation": Float(0.3, 5, log=True),
        "temperature": Float(0.2, 5, log=True),
    }
    return Problem(
        "mixture", space, partial(_mixture_loss, variant), lambda c: c["components"] * c["rounds"] / 10
    )


FAMILIES = (softmax, reservoir, mixture)
