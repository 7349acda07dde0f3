"""Read Ray Tune's domains as Schuss parameters, and wrap Schuss parameters as domains for `param_space`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ray.tune.search import sample
from scipy.special import ndtr, ndtri

from schuss.searchers import parameters
from schuss.searchers.parameters import Array, Choice, Float, Int, Parameter, SpaceError, finite_number
from schuss.searchers.space import Space, holds_parameter


class Normal(Parameter):
    """Describes a normally distributed number, optionally in steps. Its unit is its quantile."""

    _TAIL = 1e-6  # the ends of the unit interval lie 4.75 standard deviations out

    def __init__(self, mean: float, sd: float, step: float | None = None) -> None:
        self.mean, self.sd, self.step = mean, sd, step
        if step is not None:
            first, last = (round(self._quantile(end) / step) for end in (0.0, 1.0))
            self._multiples = range(first, last + 1)
            self.count = len(self._multiples)

    def _quantile(self, units: Any) -> Any:
        return self.mean + self.sd * ndtri(np.clip(units, self._TAIL, 1 - self._TAIL))

    def _unit_of(self, values: Any) -> Any:
        return np.clip(ndtr((values - self.mean) / self.sd), self._TAIL, 1 - self._TAIL)

    def _round(self, values: Any) -> Any:
        return values if self.step is None else np.rint(values / self.step) * self.step

    def to_value(self, unit: float) -> float:
        value = float(self._round(self._quantile(unit)))
        return value if self.step is None else float(f"{value:.15g}") + 0.0

    def to_unit(self, value: Any) -> float:
        if not math.isclose(self._round(finite_number(value, "the value")), value, abs_tol=1e-9 * self.sd):
            raise SpaceError(f"{value} is not a multiple of {self.step}")
        return float(self._unit_of(self._round(value)))

    def snap(self, units: Array) -> Array:
        return self._unit_of(self._round(self._quantile(units)))

    def exact(self, value: Any) -> float:
        return float(value)

    def grid(self, points: int) -> Iterable[float]:
        if self.step is None:
            return ((np.arange(points) + 0.5) / points).tolist()
        return (float(self._unit_of(multiple * self.step)) for multiple in self._multiples)

    def __repr__(self) -> str:
        return f"Normal({self.mean}, {self.sd}, step={self.step})"


class SchussDomain(sample.Domain):
    """Wraps a Schuss parameter as a Tune domain, since Tune hides any other object from searchers."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.parameter!r} needs one of the searchers in schuss.searchers as search_alg")


def momentum(low: float, high: float, lr: str | None = None) -> SchussDomain:
    """Describe a momentum γ, which is searched evenly in log(1 − γ).

    On that scale, 0.9 is as far from 0.99 as 0.99 is from 0.999.

    Args:
        low: The lowest value, at least 0.
        high: The highest value, below 1.
        lr: The dotted name of the learning rate η. With it, the models also see the effective step
            η / (1 − γ), and start where that step usually trains well.

    Example:
        >>> from ray import tune
        >>> space = {"lr": tune.loguniform(1e-4, 1), "momentum": momentum(0.5, 0.999, lr="lr")}
    """
    return SchussDomain(parameters.momentum(low, high, lr))


def when(parent: str, values: Iterable[Any], parameter: Any) -> SchussDomain:
    """Make a parameter conditional on another. While it is inactive, its value is None.

    Args:
        parent: The dotted name of the other parameter, which must not be continuous.
        values: The parent's values that make this parameter active.
        parameter: A parameter, a constant, or a nested group of them.

    Example:
        >>> from ray import tune
        >>> space = {
        ...     "optimizer": tune.choice(["nag", "adamw"]),
        ...     "beta2": when("optimizer", ["adamw"], tune.uniform(0.9, 0.999)),
        ... }
    """
    return SchussDomain(parameters.when(parent, values, parameter))


def guess(value: Any, parameter: Any) -> SchussDomain:
    """Attach a best guess to a parameter. The search starts there, and moves away if the guess is wrong.

    Args:
        value: The value that you expect to be best.
        parameter: The parameter, which must allow that value.

    Example:
        >>> from ray import tune
        >>> space = {"lr": guess(0.03, tune.loguniform(1e-4, 1))}
    """
    return SchussDomain(parameters.guess(value, _read_through_conditions(parameter)))


def _read_through_conditions(node: Any) -> Any:
    node = read_domain(node)
    if isinstance(node, parameters.Conditional):
        return replace(node, parameter=_read_through_conditions(node.parameter))
    return node


def read_space(space: Space | Mapping[str, Any]) -> Space:
    """Build a `Space` from a mapping that may hold Tune's domains."""
    return space if isinstance(space, Space) else Space(space, read_domain)


def read_domain(node: Any) -> Any:
    """Return the Schuss parameter for a Tune domain. Any other node is returned as it is."""
    if isinstance(node, SchussDomain):
        return node.parameter
    if (isinstance(node, Mapping) and "grid_search" in node) or (
        isinstance(node, sample.Domain) and node.is_grid()
    ):
        raise SpaceError(
            "tune.grid_search is not supported; use tune.choice, and GridSearcher for a full grid"
        )
    if isinstance(node, sample.Function):
        raise SpaceError(
            "tune.sample_from is not supported, because it cannot be modelled; use when() instead"
        )
    if isinstance(node, sample.Categorical):
        if holds_parameter(node.categories, read_domain):
            raise SpaceError("a domain inside tune.choice is not supported; use when() for a condition")
        return Choice(node.categories)
    if isinstance(node, sample.Float | sample.Integer):
        return _read_number(node)
    if isinstance(node, sample.Domain):
        raise SpaceError(f"the domain {type(node).__name__} is not supported")
    return node


def _read_number(domain: sample.Float | sample.Integer) -> Parameter:
    sampler: Any = domain.get_sampler()
    step = None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.get_sampler(), sampler.q
        if step <= 0:
            raise SpaceError(f"q must be above 0, not {step}")
    if isinstance(sampler, sample.Normal):
        return Normal(sampler.mean, sampler.sd, step)
    if not isinstance(sampler, sample.Uniform | sample.LogUniform):
        raise SpaceError(f"the sampler {type(sampler).__name__} is not supported")
    log = isinstance(sampler, sample.LogUniform)
    if isinstance(domain, sample.Float):
        return Float(domain.lower, domain.upper, log, step)
    # Ray leaves out the upper bound, unless the values are multiples of a q above 1.
    if step is None or step == 1:
        return Int(domain.lower, domain.upper - 1, log)
    return Int(math.ceil(domain.lower / step) * step, domain.upper, log, int(step))
