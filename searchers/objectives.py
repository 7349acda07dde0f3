"""What a search optimizes, and how those values are read from a trial's reports."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from schuss.searchers.constraints import Constraint

Names = str | Sequence[str] | None
_MISSING = object()
_UNNAMED_METRIC = "_metric"  # Tune's DEFAULT_METRIC: the key of a number that a trainable returns


def _as_list(names: Names) -> list:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def _look_up(result: Mapping[str, Any], name: str) -> Any:
    """Return a reported value by its key, or by its path through nested mappings with dots or slashes."""
    for key in (name, name.replace(".", "/")):
        if key in result:
            return result[key]
    value: Any = result
    for key in name.replace(".", "/").split("/"):
        value = value.get(key, _MISSING) if isinstance(value, Mapping) else _MISSING
    return value


def _number(result: Mapping[str, Any], name: str) -> float | None:
    value = _look_up(result, name)
    try:
        return None if value is None or value is _MISSING else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"the metric {name} must be a number, not {value!r}") from None


@dataclass
class ObjectiveSpec:
    """Holds one to three metrics with their modes, the constraints on results, and the cost's key.

    Example:
        >>> ObjectiveSpec(["accuracy"], ["max"]).loss({"accuracy": 0.9})
        -0.9
    """

    metrics: list[str] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    cost: str | None = None

    def set_metrics(self, metric: Names, mode: Names) -> None:
        """Set the metrics and modes that are not set yet. Raise ValueError if they contradict."""
        metrics, modes = _as_list(metric), _as_list(mode)
        if any(mode not in ("min", "max") for mode in modes):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}')
        if not all(isinstance(name, str) for name in metrics) or not len(set(metrics)) == len(metrics) <= 3:
            raise ValueError(f"metric must name one, two or three different reported values, not {metric!r}")
        if (
            self.objectives > 1
            and len(metrics) <= 1
            and len(modes) <= 1
            and set(metrics) <= set(self.metrics)
        ):
            return  # a TuneConfig can name only one of several
        for what, ours, given in (("metric", self.metrics, metrics), ("mode", self.modes, modes)):
            if ours and given and ours != given:
                raise ValueError(
                    f"the searcher already has the {what} {', '.join(ours)}, not {', '.join(given)}"
                )
        metrics, modes = self.metrics or metrics, self.modes or modes
        if max(len(metrics), len(modes)) > 1 and len(metrics) != len(modes):
            raise ValueError(
                f"several metrics need one mode each; got the metrics {metrics} and the modes {modes}"
            )
        self.metrics, self.modes = metrics, modes

    @property
    def objectives(self) -> int:
        """Return the number of objectives."""
        return max(len(self.metrics), 1)

    def sign(self, objective: int = 0) -> float:
        """Return the factor, 1 or −1, that turns a metric into a loss and back."""
        if not self.modes:
            raise RuntimeError('the searcher has no mode: pass "min" or "max" to it or to the TuneConfig')
        return -1.0 if self.modes[objective] == "max" else 1.0

    def loss(self, result: Mapping[str, Any], objective: int = 0) -> float | None:
        """Return one metric of a report as a loss, or None if the report lacks it."""
        value = _number(result, self.metrics[objective] if self.metrics else _UNNAMED_METRIC)
        return None if value is None else self.sign(objective) * value

    def other_results(self, result: Mapping[str, Any], flat_config: Mapping[str, Any]) -> list[float]:
        """Return the other objectives' losses, each constraint's excess, and the cost.

        A value that was not reported is NaN.
        """
        values = [self.loss(result, objective) for objective in range(1, self.objectives)]
        for constraint in self.constraints:
            named = {n: flat_config[n] if n in flat_config else _look_up(result, n) for n in constraint.names}
            is_missing = any(value is _MISSING for value in named.values())
            values.append(None if is_missing else max(constraint.excess(named), -1e150))
        values.append(_number(result, self.cost) if self.cost else None)
        return [
            math.nan if value is None else value if math.isfinite(value) else math.inf for value in values
        ]

    @property
    def constraint_names(self) -> set[str]:
        """Return all names that occur in the constraints."""
        return {name for constraint in self.constraints for name in constraint.names}

    @property
    def is_single_metric(self) -> bool:
        """Return whether there is only one metric, with no constraint on results and no cost."""
        return self.objectives == 1 and not self.constraints and not self.cost
