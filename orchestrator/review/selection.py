"""Picks and orders trials by the names that users know from their study file."""

from collections.abc import Iterable
from typing import Any

from schuss.common import did_you_mean, flatten
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.tables import row_of

_OWN = ("number", "state", "value", "epochs", "seconds", "node", "error", "stop_reason")


def select(
    history: History, where: Iterable[str] = (), sort: str | None = None, limit: int | None = None
) -> list[Trial]:
    """`sort` is a name, or one after a minus for the opposite order. Objectives go from best to worst."""
    trials, where = list(history.trials.values()), list(where)
    if not where and sort is None:
        return trials[:limit]
    fields = {trial.number: _fields(history, trial) for trial in trials}
    known = dict.fromkeys([*_OWN, *dict(history.objectives), *history.settings.parameters])
    for each in fields.values():
        known.update(each)
    for text in where:
        condition = _condition(text, known)
        trials = [trial for trial in trials if condition.holds(fields[trial.number])]
    if sort is not None:
        name = sort if sort in known else sort.removeprefix("-")
        if name not in known:
            raise InputError(f"cannot sort by {name}; {did_you_mean(name, _short(known))}")
        modes = {"value": history.settings.mode, **dict(history.objectives)}
        # Of equal values the best trial comes first, as in `best`.
        trials.sort(key=lambda trial: trial.state != "completed" and name in modes)
        keys = {trial.number: _key(fields[trial.number].get(name)) for trial in trials}
        is_falling = (modes.get(name) == "max") != (name != sort)
        valued = [trial for trial in trials if keys[trial.number]]
        valued.sort(key=lambda trial: keys[trial.number], reverse=is_falling)
        if name in ("value", history.settings.metric):  # values that are not comparable stay apart
            valued.sort(key=history.goal.tier, reverse=name != sort)
        trials = valued + [trial for trial in trials if not keys[trial.number]]
    return trials[:limit]


def _fields(history: History, trial: Trial) -> dict[str, Any]:
    """Where names clash, `config.` and `metrics.` tell them apart."""
    config, row = flatten(trial.config, history.settings.parameters), row_of(trial)
    return {
        **trial.metrics,
        **config,
        **{f"metrics.{name}": value for name, value in trial.metrics.items()},
        **{f"config.{name}": value for name, value in config.items()},
        history.settings.metric: trial.value,
        **{name: row[name] for name in _OWN},
        "trial": trial.number,
        "feasible": trial.is_feasible,
    }


def _short(known: Iterable[str]) -> list[str]:
    return [name for name in known if not name.startswith(("config.", "metrics."))]


def _condition(text: str, known: dict[str, Any]) -> Any:
    from schuss.searchers.constraints import Constraint

    try:
        condition = Constraint(text)
    except ValueError as error:
        raise InputError(str(error).replace("the constraint", "the filter", 1)) from None
    for name in sorted(condition.names - known.keys()):
        raise InputError(
            f"the filter {text!r} names {name}, which no trial has (text goes in quotes, as in "
            f"state == 'failed'); {did_you_mean(name, _short(known))}"
        )
    return condition


def _key(value: Any) -> tuple[Any, ...]:
    """Numbers come before all else. Nothing, for what has no place in an order."""
    if value is None or value != value:
        return ()
    return (0, value) if isinstance(value, int | float) else (1, str(value))
