"""A study in a few plain sentences, for the report and for MLflow's description."""

from collections import Counter
from typing import Any

from schuss.common import flatten
from schuss.orchestrator.model.goal import Confirmation
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.caveats import caveats
from schuss.orchestrator.study.space import stored_space
from schuss.orchestrator.wording import counted, duration, listed, number

_STATES = ("completed", "stopped", "diverged", "failed", "running")
_SEARCHERS = {"gp": "GP-EI", "tpe": "TPE", "random": "random search", "grid": "grid search"}


def status(history: History, is_running: bool = True) -> str:
    if not history.stop:
        return "Still running." if is_running else "Not finished: its run was cut off."
    state, reason = history.stop["state"], history.stop["reason"].partition("\n")[0]
    return f"{reason[:1].upper()}{reason[1:]}." if reason.startswith(state) else f"{state.title()}: {reason}."


def results(history: History, trial: Trial) -> str:
    return ", ".join(f"{metric} {number(trial.metrics.get(metric))}" for metric, _ in history.objectives)


def why_no_best(history: History) -> str:
    if any(trial.is_scored for trial in history.trials.values()):
        return "No trial has met the constraints."
    return "No trial has given a value." if history.trials else "No trial has started."


def certainty(history: History) -> str:
    """How the best trial stands against its rivals."""
    best = history.best
    assert best
    return " ".join([*caveats(history, best), _against_rivals(history, best)])


def _against_rivals(history: History, best: Trial) -> str:
    if len(history.objectives) > 1:
        size = counted(len(history.front()), "trial")
        return f"The Pareto front has {size}; this one leads in {history.settings['metric']}."
    for found in history.confirmations():
        if found.trial is best:
            return confirmation(found)
    rivals = [trial for trial in history.contenders()[:2] if trial is not best]
    if not rivals:
        return "There is no other trial to compare it with."
    return f"That is from one run; the next best is trial {rivals[0].number} at {number(rivals[0].value)}."


def best_parameters(history: History) -> dict[str, Any]:
    assert history.best
    flat = flatten(history.best.config, history.settings["parameters"])
    return {name: flat[name] for name in history.settings["parameters"] if flat.get(name) is not None}


def confirmation(found: Confirmation) -> str:
    line = f"On {counted(len(found.values), 'fresh seed')} its mean is {number(found.mean)}"
    if interval := found.interval:
        low, high = map(number, interval)
        line += ", with no scatter" if low == high else f", 95% interval {low} to {high}"
    return line + f"; {found.failures} more gave no value" * bool(found.failures) + "."


def facts(history: History) -> dict[str, str]:
    """Lines by their title. Those that do not apply to this study are left out."""
    settings, trials = history.settings, history.trials.values()
    searched = [trial for trial in trials if trial.confirms is None]
    states = Counter[str](trial.state for trial in searched)
    tally = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    aims = listed(
        f"{'minimise' if mode == 'min' else 'maximise'} {name}" for name, mode in history.objectives
    )
    broken = sum(not trial.is_feasible for trial in searched)
    added = [trial.number for trial in trials if trial.reason.get("source") == "added"]
    outdated = sum(trial.is_outdated for trial in searched)
    reruns = len(trials) - len(searched)
    budget = f" of {settings['trials']:,}" if len(searched) < (settings["trials"] or 0) else ""
    lines = {
        "Goal": f"{aims}, with {_SEARCHERS.get(settings['searcher'], settings['searcher'])}",
        "Trials": f"{len(searched):,}{budget}" + f" ({tally})" * bool(tally),
        "Time": f"{duration(history.running_seconds)} running, {duration(history.trial_seconds)} in trials",
        "Target": _target(history),
        "Constraints": "; ".join(settings["constraints"])
        + f" (broken by {counted(broken, 'trial')})" * bool(broken),
        "Warm start": "; ".join(_prior(history, source) for source in settings["warm_start"]),
        "Guesses": ", ".join(
            f"{name} {number(value)}" for name, value in stored_space(settings).guesses.items()
        ),
        "Added by hand": added and f"trial{'s' * (len(added) > 1)} {listed(added)}",
        "Earlier code": outdated and f"{counted(outdated, 'trial')}, not ranked against the others",
        "Reruns": reruns and f"{counted(reruns, 'trial')} on fresh seeds",
    }
    return {title: str(line) for title, line in lines.items() if line}


def _target(history: History) -> str:
    if (target := history.settings["target"]) is None:
        return ""
    return f"{number(target)}, {'reached' if history.has_reached_target else 'not reached'}"


def _prior(history: History, source: Any) -> str:
    name = source if isinstance(source, str) else f"the MLflow experiment {source['experiment']}"
    return f"{counted(len(history.prior_for(source).get('trials', ())), 'trial')} from {name}"
