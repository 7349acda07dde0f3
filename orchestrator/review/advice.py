"""What to change in a study, said only where its trials give grounds."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from schuss.common import flatten
from schuss.orchestrator.review.divergence import judged
from schuss.orchestrator.review.findings import Findings
from schuss.orchestrator.review.noise import noise_of
from schuss.orchestrator.wording import counted, listed, number, one_line
from schuss.searchers.features import Features
from schuss.searchers.parameters import Array, Float, Int, MomentumFloat

_EDGE, _INSIDE = 0.1, 0.25  # shares of a range
_SURE = 0.95
_DRAWS = 200
_LEAST_TRIALS = 20  # for any advice that rests on the model
_LEAST_DIVERGED = 4


@dataclass(frozen=True)
class Advice:
    kind: str
    headline: str
    grounds: str
    parameter: str | None = None
    setting: str | None = None  # that follows it, as `--set` takes it

    @property
    def option(self) -> str:
        return f"--set {shlex.quote(self.setting)}" if self.setting else ""

    def __str__(self) -> str:
        return f"{self.headline} {self.grounds} {self.option}".rstrip()


def advise(findings: Findings) -> list[Advice]:
    """The most useful first."""
    faults = [*_failures(findings), *_divergence(findings)]
    if findings.best is None or findings.best not in findings.trials:
        return faults
    if len(findings.history.objectives) > 1:  # the model knows only the first
        return [_converged("the hypervolume of the front")] * findings.has_converged + faults
    noise = noise_of(findings)
    luck = list(_luck(findings, noise))
    if len(findings.trials) < _LEAST_TRIALS or not findings.is_predictable:
        return [*luck, *faults]
    bounds = list(_bounds(findings, noise))
    budget = [] if bounds else _budget(findings, noise)
    return [*bounds, *luck, *budget, *_idle_parameters(findings, noise), *faults]


def _slight(findings: Findings) -> float:
    """A difference that nobody would miss: a tenth of the way from the best to a good random config."""
    return float(np.quantile(findings.typical_losses, 0.25) - findings.losses.min()) / 10


def _bounds(findings: Findings, noise: float) -> Iterator[Advice]:
    assert findings.best
    config = flatten(findings.best.config, findings.space.parameters)
    for name in findings.varied:
        kind, column = findings.space.parameters[name], findings.space.columns[name]
        unit = findings.points[findings.order[0], column]
        if not isinstance(kind, Float) or math.isnan(unit):
            continue
        side = "high" if unit > 0.5 else "low"
        edge = kind.snap(np.array([float(side == "high")]))[0]
        wider = _wider(kind, side)
        if abs(unit - edge) > _EDGE or wider is None:
            continue
        # On a ridge, such as that of a learning rate and its momentum, trials further in do as well.
        is_inside = np.abs(findings.points[:, column] - edge) > 1.5 * _EDGE
        rivals = findings.losses[is_inside & findings.is_feasible & (findings.states == "completed")]
        if rivals.min(initial=np.inf) - findings.losses[findings.order[0]] <= max(
            _slight(findings) / 2, noise
        ):
            continue
        inward = np.copysign(np.maximum([_EDGE, _INSIDE], 1 / kind.count), 0.5 - edge)
        drawn = _best_drawn(findings, name, edge + np.append(0, inward))
        near, far = (drawn[:, 1:] - drawn[:, :1]).T
        is_clear = (far > 0).mean() >= _SURE and np.median(far) > max(_slight(findings) / 2, noise)
        if is_clear and (near > 0).mean() >= 0.8:
            yield Advice(
                "bound",
                f"Widen the range of {name}.",
                f"The best trial has {number(config[name])}, near the {side} end of {number(kind.low)} to "
                f"{number(kind.high)}, and the model finds that values improve towards that end.",
                name,
                f"space.{name}.{side}={number(wider)}",
            )


def _best_drawn(findings: Findings, name: str, units: Array) -> Array:
    """Drawn losses at these units. A learning rate and its momentum each get the best of the other."""
    assert findings.overall
    varied = {name: units}
    for partner in [other for pair in findings.planes if name in pair for other in pair if other != name][:1]:
        grid = np.meshgrid(units, np.linspace(0, 1, 33), indexing="ij")
        varied = {name: grid[0].ravel(), partner: grid[1].ravel()}
    drawn = findings.overall.draws(findings.around_best(varied), _DRAWS)
    return drawn.reshape(_DRAWS, len(units), -1).min(axis=2)


def _wider(kind: Float, side: str) -> float | None:
    """A round bound further out, or None where the bound looks like a natural limit."""
    bound, outward = getattr(kind, side), 1 if side == "high" else -1
    if bound == 0 or (side == "low" and isinstance(kind, Int) and bound == 1):
        return None
    if isinstance(kind, MomentumFloat):
        return round(max(1 - (1 - bound) * 3.0**-outward, 0), 6)
    wider = float(kind.smooth_values(0.5 + outward * (0.75 if kind.log else 1)))
    wider = float(f"{wider:.1g}" if kind.log and kind.high > 5 * kind.low else f"{wider:.3g}")
    if side == "high" and not kind.log and kind.low >= 0 and bound < 1 <= wider:
        wider = round((1 + bound) / 2, 6)  # it may be a probability
    if kind.step is not None:
        steps = max(round(abs(wider - bound) / kind.step), 1)
        if side == "low" and bound > 0:
            steps = min(steps, math.ceil(bound / kind.step) - 1)
        return round(bound + outward * steps * kind.step, 12) if steps else None
    wider = max(wider, 0.0) if bound > 0 else wider
    return wider if (wider - bound) * outward > 0 else None


def _luck(findings: Findings, noise: float) -> Iterator[Advice]:
    history, metric = findings.history, findings.history.settings.metric
    if confirmed := [each for each in history.confirmations() if each.interval]:
        first, *others = confirmed
        gaps = [
            (each.trial.number, abs(each.mean - first.mean), 1 / len(each.values) + 1 / len(first.values))
            for each in others
        ]
        if rivals := [trial for trial, gap, weight in gaps if gap < 2 * noise * weight**0.5]:
            yield Advice(
                "noise",
                f"Trials {listed([first.trial.number, *rivals])} are about equally good.",
                f"Their means on fresh seeds differ by less than the noise: one config's reruns "
                f"scatter by {noise:.2g}. Take the cheapest, or confirm on more seeds.",
            )
        return
    ranked = [trial for trial in history.contenders() if trial.state == "completed" or trial is history.best]
    gaps_to_best = [abs((trial.value or 0) - (ranked[0].value or 0)) for trial in ranked]
    # The noise of a difference is √2 times that of one value.
    if (close := sum(gap < 2**0.5 * noise for gap in gaps_to_best)) > 1:
        yield Advice(
            "noise",
            f"The top {close} trials differ by less than the noise.",
            f"Nearly equal configs scatter by about {noise:.2g} in {metric}, so trial "
            f"{ranked[0].number} may lead by luck, and its value is likely to flatter it. "
            "Rerun the top few on fresh seeds.",
            setting=None if history.settings.confirm else "confirm=true",
        )
    elif (ties := gaps_to_best.count(0)) > 1:
        yield Advice("tie", f"{ties} trials tie for the best {metric}.", "The earliest is shown as the best.")


def _budget(findings: Findings, noise: float) -> Iterator[Advice]:
    history, model, losses = findings.history, findings.model, findings.losses
    assert model
    feasible = np.where(findings.is_feasible, losses, np.inf)
    recent = len(losses) // 4
    gain = float(feasible[:-recent].min() - feasible.min())
    if findings.has_converged:
        rng, best = np.random.default_rng(0), findings.points[findings.order[:8]].repeat(32, axis=0)
        nearby = findings.space.snap(Features(findings.space).mutate(best, 0.1, rng))
        candidates = np.vstack([best[:1], nearby, findings.space.draw(rng, 256)])
        drawn = model.to_loss(model.draws(candidates, _DRAWS, rng))
        hope = float(np.maximum(drawn[:, :1] - drawn, 0).mean(axis=0).max())
        if not findings.is_feasible.all() or hope < max(_slight(findings) / 5, noise):
            yield _converged("what the earlier half gained")
    elif history.stop and math.inf > gain > max(_slight(findings), 2 * noise):
        trials = history.settings.trials
        yield Advice(
            "improving",
            "The study was still improving.",
            f"Its last {recent} trials gained {gain:.2g} in {history.settings.metric}. "
            "A larger budget extends it.",
            setting=f"trials={2 * trials}" if trials and history.searched >= trials else None,
        )


def _converged(measure: str) -> Advice:
    headline = "More trials in this space are unlikely to help."
    return Advice("converged", headline, f"The later half of the trials added under 1% to {measure}.")


def _idle_parameters(findings: Findings, noise: float) -> Iterator[Advice]:
    assert findings.overall
    if not findings.is_feasible.all():  # it may be what keeps a trial within the constraints
        return
    for name, importance in findings.importances.items():
        units = findings.points[:, findings.space.columns[name]]
        units, kind = units[~np.isnan(units)], findings.space.parameters[name]
        is_explored = np.ptp(units) >= 0.6 if kind.ordered else len(set(units)) == kind.count
        if importance.high > 0.02 or len(units) < _LEAST_TRIALS or not is_explored:
            continue
        # A small share of a variance that bad configs make large can still decide among the good ones.
        effect = findings.effect(name)
        reach = float(np.quantile(np.ptp(findings.overall.draws(effect.points, _DRAWS), axis=1), 0.9))
        if max(reach, np.ptp(effect.mean)) < max(_slight(findings), 2 * noise):
            yield Advice(
                "no effect",
                f"{name} has no effect that these trials can show.",
                f"Around the best config, its whole range moves {findings.history.settings.metric} by "
                f"about {reach:.1g} at most. Make it a constant in the next study.",
                name,
            )


def _divergence(findings: Findings) -> Iterator[Advice]:
    """Names the parameter above some value of which every trial diverged."""
    rows = judged(findings)
    diverged, options = findings.states[rows] == "diverged", []
    for name, kind in findings.space.parameters.items():
        units = findings.points[rows, findings.space.columns[name]]
        healthy = units[~diverged & ~np.isnan(units)]
        if isinstance(kind, Float) and len(healthy):
            count = int((units > healthy.max()).sum())
            # The chance of such a run at the top, if divergence had nothing to do with this parameter.
            if count >= _LEAST_DIVERGED and diverged[~np.isnan(units)].mean() ** count < 0.005:
                options.append((count, name, kind.to_value(healthy.max())))
    if options:
        count, name, limit = max(options)
        yield Advice(
            "diverges",
            f"Lower the top of the range of {name}.",
            f"{count} trials with {name} above {number(limit)} diverged, and none came through.",
            name,
            f"space.{name}.high={limit if isinstance(limit, int) else number(limit)}",
        )


def _failures(findings: Findings) -> Iterator[Advice]:
    trials = findings.history.trials.values()
    errors = [(trial.error or "").partition("\n")[0] for trial in trials if trial.state == "failed"]
    if errors and len(errors) >= len(trials) / 10:
        # One fault may name each trial's own sizes.
        kinds = [re.sub(r"\d[\d.e+-]*", "", error) for error in errors]
        kind, count = Counter(kinds).most_common(1)[0]
        yield Advice(
            "failures",
            f"{len(errors):,} of {counted(len(trials), 'trial')} failed.",
            f"{'The error' if count == len(errors) else f'The commonest error, in {count} of them'}: "
            f"{one_line(errors[kinds.index(kind)], 300)}",
        )
