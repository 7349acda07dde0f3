"""Searches with any Ray Tune `Searcher`, which a study file names as `searcher: my.py:make`."""

import inspect
import itertools
import logging
import math
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import Searcher

from schuss.common import did_you_mean, import_file
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.execution.search import BuiltInSearch
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.study.study_file import StudyFile
from schuss.searchers.adapter import SchussSearcher
from schuss.searchers.constraints import Region
from schuss.searchers.parameters import Array, Choice, Float, Int, is_number
from schuss.searchers.space import Config, Space
from schuss.searchers.strategy import Proposal, Strategy

_MOST_REJECTIONS = 200  # in a row, beyond one for each stored trial that a seeded searcher may replay


class CustomSearch(BuiltInSearch):
    """The user's own searcher, as the controller's `Search`.

    The base class still gives the `start` configs, stops weak trials and detects convergence. A suggestion
    that has been tried, or that breaks a constraint, does not run: the searcher is told its known value, or
    the worst value so far, and is asked again.
    """

    def __init__(self, study: StudyFile, history: History) -> None:
        self._history, self._space = history, study.space
        self._region = Region(study.space, study.constraints[0])
        # On a resume, the same seed would only repeat the stored trials.
        self._custom = _load_searcher(study, study.settings.seed + len(history.trials))
        self._next_id = itertools.count(history.next_number)
        self._ids: dict[int, str] = {}  # the searcher's id for each running trial that it suggested
        self._reports: Counter[int] = Counter()  # how many it has been told of each
        self._tried: dict[bytes, int] = {}  # the trial at each point of the space
        self._worst: dict[str, float] = {}
        self._end: str | None = None
        super().__init__(study, history)

    @property
    def reason_to_end(self) -> str | None:
        return self._end or super().reason_to_end

    def suggest(self, number: int) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (config := self._searcher.suggest(str(number))) != Searcher.FINISHED:
            self._tried[self._key(config)] = number
            return config, self._searcher.reason(str(number))
        self._is_exhausted = self._searcher.search.history.distinct >= self._space.size
        if self._is_exhausted:
            return None
        for _ in range(_MOST_REJECTIONS + number):
            name = str(next(self._next_id))
            if (suggestion := self._call("suggest", name)) is None:
                return None
            if suggestion == Searcher.FINISHED:
                self._end = "the searcher has finished"
                return None
            point, config = _read_suggestion(self._study, suggestion)
            if (earlier := self._tried.get(key := self._key(config))) is not None:
                self._complete(name, self._history.trials[earlier])
            elif self._region.broken_by(point, config):
                result = {**self._worst, "training_iteration": 1} if self._worst else None
                self._call("on_trial_complete", name, result=result, error=not result)
            else:
                self._ids[number], self._tried[key] = name, number
                self._searcher.add_trial(str(number), config)
                return config, {"source": self._settings.searcher}
        self._end = "the searcher suggests only configs that have been tried or that break a constraint"
        return None

    def add(self, trial: Trial) -> None:
        super().add(trial)
        if trial.confirms is None:
            self._tried[self._key(self._study.restore(trial.config))] = trial.number
            if trial.end:
                self._learn(trial)

    def report(self, trial: Trial, epoch: float, value: float) -> bool:
        if trial.number in self._ids and math.isfinite(value):
            self._reports[trial.number] += 1
            result = {**trial.metrics, self._settings.metric: value}
            result["training_iteration"] = self._reports[trial.number]
            self._call("on_trial_result", self._ids[trial.number], result)
        return super().report(trial, epoch, value)

    def finish(self, trial: Trial) -> None:
        super().finish(trial)
        if trial.confirms is None:
            self._learn(trial)

    def _make_searcher(self, **options: Any) -> SchussSearcher:
        return _StartsOnly(self._space, **options)

    def _learn(self, trial: Trial) -> None:
        """Tell the searcher of a trial that has ended, whether or not it suggested that trial."""
        values = self._values(trial)
        for (metric, value), mode in zip(values.items(), self._settings.modes, strict=False):
            self._worst[metric] = (max if mode == "min" else min)(self._worst.get(metric, value), value)
        self._reports.pop(trial.number, None)
        if name := self._ids.pop(trial.number, None):
            self._complete(name, trial)
            return
        point, is_inside = self._space.encode(config := self._study.restore(trial.config))
        if not is_inside or not (values or _has_failed(trial)):
            return
        # The searcher knows no conditions, so it needs a value for an inactive parameter too.
        flat, units = self._space.flatten(config), np.random.default_rng(trial.number).random(len(point))
        parameters = {
            name: kind.to_value(units[column]) if math.isnan(point[column]) else flat[name]
            for column, (name, kind) in enumerate(self._space.parameters.items())
        }
        value = _one_or_all(list(values.values())) if values else math.nan
        # Many searchers take no such points, or only those that fit a space of their own.
        with _user_errors(self._study), suppress(NotImplementedError, TypeError, ValueError):
            self._custom.add_evaluated_point(parameters, value, error=not values)

    def _complete(self, name: str, trial: Trial) -> None:
        """End the searcher's suggestion with what is known of a trial."""
        values, result = self._values(trial), None
        if values:
            result = {**trial.metrics, **values, "training_iteration": len(trial.curve_values), "done": True}
        self._call("on_trial_complete", name, result=result, error=_has_failed(trial))

    def _values(self, trial: Trial) -> dict[str, float]:
        """Return a trial's value for each metric, or nothing unless all are known for the present code."""
        if not trial.is_scored or trial.is_outdated:
            return {}
        final = self._final_result(trial)
        values = {metric: final.get(metric, math.nan) for metric in self._settings.metrics}
        return values if all(map(math.isfinite, values.values())) else {}

    def _key(self, config: Config) -> bytes:
        return np.nan_to_num(self._space.encode(config)[0], nan=-1).round(11).tobytes()

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with _user_errors(self._study):
            return getattr(self._custom, method)(*arguments, **options)


def check_searcher(study: StudyFile) -> None:
    """Build the study's own searcher and ask it for one config. Raise InputError if that fails."""
    searcher = _load_searcher(study, study.settings.seed)
    with _user_errors(study):
        suggestion = searcher.suggest("check")
    if suggestion is not None and suggestion != Searcher.FINISHED:
        _read_suggestion(study, suggestion)
        with _user_errors(study):
            searcher.on_trial_complete("check", result=None, error=True)


class _NoProposals(Strategy):
    exhaustive = True

    def propose(self, history: Any, rng: np.random.Generator) -> Iterator[Proposal]:
        return iter(())


class _StartsOnly(SchussSearcher):
    """Suggests the `start` configs and nothing else. Its history is what early stopping reads."""

    _make_strategy = _NoProposals


def _load_searcher(study: StudyFile, seed: int) -> Searcher:
    """Call the function or class that the study names, and prepare its searcher as a `Tuner` would."""
    settings = study.settings
    location, _, name = settings.searcher.rpartition(":")
    metric, mode = _one_or_all(settings.metrics), _one_or_all(settings.modes)
    offered = {"space": _domains(study.space), "metric": metric, "mode": mode, "seed": seed}
    logging.getLogger("ray.tune").setLevel(logging.ERROR)  # it warns of every space that it converts
    with _user_errors(study):
        if str(study.folder) not in sys.path:
            sys.path.append(str(study.folder))
        is_file = location.endswith(".py")
        module = import_file(study.folder / location, fresh=True) if is_file else import_module(location)
        make: Any = reduce(getattr, name.split("."), module)
        wanted = inspect.signature(make).parameters
        searcher = make(**{key: value for key, value in offered.items() if key in wanted})
    if not isinstance(searcher, Searcher):
        raise _error(study, f"returned {type(searcher).__name__}, and not a ray.tune.search.Searcher")
    for key, ours in (("metric", metric), ("mode", mode)):
        if (theirs := getattr(searcher, key, None)) not in (None, ours, [ours]):
            raise _error(study, f"has the {key} {theirs!r}, but the study's {key} is {ours!r}")
    with _user_errors(study):
        takes_spec = len(inspect.signature(searcher.set_search_properties).parameters) > 3
        spec = {"num_samples": settings.trials or sys.maxsize} if takes_spec else {}
        searcher.set_search_properties(metric, mode, _domains(study.space), **spec)
    return searcher


def _domains(space: Space) -> dict[str, Any]:
    """Return a Tune domain for each parameter, under its dotted name."""
    return {name: _domain(kind) for name, kind in space.parameters.items()}


def _domain(kind: Any) -> Any:
    """Return the nearest Tune domain. Where Tune cannot express the steps, suggestions are rounded later."""
    if isinstance(kind, Choice):
        return tune.choice(kind.values)
    if kind.count == 1:
        return tune.choice([kind.low])
    if isinstance(kind, Int) and kind.step == 1:
        return (tune.lograndint if kind.log else tune.randint)(kind.low, kind.high + 1)
    if kind.step and not kind.log and math.isclose(kind.low / kind.step, round(kind.low / kind.step)):
        return (tune.qrandint if isinstance(kind, Int) else tune.quniform)(
            kind.low, kind.to_value(1), kind.step
        )
    return (tune.loguniform if kind.log else tune.uniform)(kind.low, kind.high)


def _read_suggestion(study: StudyFile, suggestion: Any) -> tuple[Array, Config]:
    """Return the point and the whole config for a suggestion, with constants and inactive parameters set."""
    space = study.space
    if not isinstance(suggestion, Mapping):
        raise _error(study, f"suggested {suggestion!r:.80}, which is not a config")
    flat = space.flatten(suggestion)
    if unknown := sorted(flat.keys() - {*space.parameters, *space.constants}):
        hint = did_you_mean(unknown[0], space.parameters)
        raise _error(study, f"suggested {unknown[0]}, which is not in the study's space; {hint}")
    point, _ = space.encode(flat)
    if (np.isnan(point) != np.isnan(space.snap(np.nan_to_num(point, nan=0.5)[None])[0])).any():
        raise _error(study, f"suggested {flat!r:.200}, which lacks a parameter or lies outside the space")
    exact = {
        name: kind.exact(flat[name])
        for unit, (name, kind) in zip(point, space.parameters.items(), strict=True)
        if isinstance(kind, Float) and not kind.step and not math.isnan(unit)
        if is_number(flat[name]) and kind.low <= flat[name] <= kind.high
    }
    return point, space.decode(point, exact)


@contextmanager
def _user_errors(study: StudyFile) -> Iterator[None]:
    """Turn an error of the user's searcher into a short message with the line that raised it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(study.folder)]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise _error(study, f"failed{place} with {type(error).__name__}: {error}") from error


def _error(study: StudyFile, problem: str) -> InputError:
    return study.document.error(("searcher",), f"{study.settings.searcher} {problem}")


def _has_failed(trial: Trial) -> bool:
    """Return whether a trial failed with the present code, through the fault of its config."""
    is_lost = trial.end.get("cause") == "lost"
    return trial.state in ("failed", "diverged") and not trial.is_outdated and not is_lost


def _one_or_all(values: list[Any]) -> Any:
    """Return one metric, mode or value as it is, and several as a list, as Tune's searchers expect."""
    return list(values) if len(values) > 1 else values[0]
