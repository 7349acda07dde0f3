"""Suggests changes to a study, but only those that its trials clearly support."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from schuss.common import flatten
from schuss.orchestrator.review.analysis import Analysis, divergence_mask, estimate_noise
from schuss.orchestrator.wording import counted, listed, number, one_line
from schuss.searchers.features import Features
from schuss.searchers.parameters import Array, Float, Int, MomentumFloat

_EDGE, _INSIDE = 0.1, 0.25  # fractions of a range
_MIN_CONFIDENCE = 0.95
_DRAWS = 200
_MIN_TRIALS = 20  # for any advice that rests on the model
_MIN_DIVERGED = 4


@dataclass(frozen=True)
class Advice:
    """Describes one suggested change. `str(advice)` gives it as a few sentences.

    Attributes:
        kind: One of "bound", "noise", "tie", "improving", "converged", "no effect", "diverges" and
            "failures".
        headline: What to do or to know, in one sentence.
        explanation: What in the trials supports it.
        parameter: The parameter that it is about, if any.
        setting: The override that applies it, as `--set` takes it, if there is one.
    """

    kind: str
    headline: str
    explanation: str
    parameter: str | None = None
    setting: str | None = None

    @property
    def grounds(self) -> str:
        """Return `explanation`. Code that was written for earlier releases reads it under this name."""
        return self.explanation

    @property
    def option(self) -> str:
        """Return the command-line option that applies the advice, or an empty text."""
        return f"--set {shlex.quote(self.setting)}" if self.setting else ""

    def __str__(self) -> str:
        return f"{self.headline} {self.explanation} {self.option}".rstrip()


def advise(analysis: Analysis) -> list[Advice]:
    """Return all advice that applies to a study, the most useful first."""
    problems = [*_failure_advice(analysis), *_divergence_advice(analysis)]
    if analysis.best is None or analysis.best not in analysis.trials:
        return problems
    if len(analysis.history.objectives) > 1:  # the model covers only the first objective
        return [_converged_advice("the hypervolume of the front")] * analysis.has_converged + problems
    noise = estimate_noise(analysis)
    about_noise = list(_noise_advice(analysis, noise))
    if len(analysis.trials) < _MIN_TRIALS or not analysis.is_predictable:
        return [*about_noise, *problems]
    bounds = list(_range_advice(analysis, noise))
    budget = [] if bounds else _budget_advice(analysis, noise)
    return [*bounds, *about_noise, *budget, *_no_effect_advice(analysis, noise), *problems]


def _negligible_difference(analysis: Analysis) -> float:
    """Return a tenth of the difference between the best loss and that of a good random config."""
    return float(np.quantile(analysis.typical_losses, 0.25) - analysis.losses.min()) / 10


def _range_advice(analysis: Analysis, noise: float) -> Iterator[Advice]:
    """Advise widening each range whose best value is at a bound, if values improve towards that bound."""
    assert analysis.best
    config = flatten(analysis.best.config, analysis.space.parameters)
    for name in analysis.varied_parameters:
        kind, column = analysis.space.parameters[name], analysis.space.columns[name]
        unit = analysis.points[analysis.order[0], column]
        if not isinstance(kind, Float) or math.isnan(unit):
            continue
        side = "high" if unit > 0.5 else "low"
        edge = kind.snap(np.array([float(side == "high")]))[0]
        wider = _wider_bound(kind, side)
        if abs(unit - edge) > _EDGE or wider is None:
            continue
        # On a ridge, such as that of a learning rate and its momentum, trials further in do as well.
        is_inside = np.abs(analysis.points[:, column] - edge) > 1.5 * _EDGE
        rivals = analysis.losses[is_inside & analysis.is_feasible & (analysis.states == "completed")]
        if rivals.min(initial=np.inf) - analysis.losses[analysis.order[0]] <= max(
            _negligible_difference(analysis) / 2, noise
        ):
            continue
        inward = np.copysign(np.maximum([_EDGE, _INSIDE], 1 / kind.count), 0.5 - edge)
        samples = _sample_best_losses(analysis, name, edge + np.append(0, inward))
        near, far = (samples[:, 1:] - samples[:, :1]).T
        is_clear = (far > 0).mean() >= _MIN_CONFIDENCE and np.median(far) > max(
            _negligible_difference(analysis) / 2, noise
        )
        if is_clear and (near > 0).mean() >= 0.8:
            yield Advice(
                "bound",
                f"Widen the range of {name}.",
                f"The best trial has {number(config[name])}, near the {side} end of {number(kind.low)} to "
                f"{number(kind.high)}, and the model finds that values improve towards that end.",
                name,
                f"space.{name}.{side}={number(wider)}",
            )


def _sample_best_losses(analysis: Analysis, name: str, units: Array) -> Array:
    """Sample the losses at these units of a parameter.

    A learning rate is taken with its best momentum, and a momentum with its best learning rate.
    """
    assert analysis.global_model
    varied = {name: units}
    for partner in [
        other for pair in analysis.lr_momentum_pairs if name in pair for other in pair if other != name
    ][:1]:
        grid = np.meshgrid(units, np.linspace(0, 1, 33), indexing="ij")
        varied = {name: grid[0].ravel(), partner: grid[1].ravel()}
    samples = analysis.global_model.draws(analysis.around_best(varied), _DRAWS)
    return samples.reshape(_DRAWS, len(units), -1).min(axis=2)


def _wider_bound(kind: Float, side: str) -> float | None:
    """Return a round bound further out, or None if the present one looks like a natural limit."""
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


def _noise_advice(analysis: Analysis, noise: float) -> Iterator[Advice]:
    """Say so if the top trials tie, or differ by less than the noise."""
    history, metric = analysis.history, analysis.history.settings.metric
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
                f"Their means on fresh seeds differ by less than the noise: the reruns of one config "
                f"vary by {noise:.2g}. Take the cheapest, or confirm on more seeds.",
            )
        return
    ranked = [trial for trial in history.contenders() if trial.state == "completed" or trial is history.best]
    gaps_to_best = [abs((trial.value or 0) - (ranked[0].value or 0)) for trial in ranked]
    # The noise of a difference is √2 times that of one value.
    if (close := sum(gap < 2**0.5 * noise for gap in gaps_to_best)) > 1:
        yield Advice(
            "noise",
            f"The top {close} trials differ by less than the noise.",
            f"Nearly equal configs vary by about {noise:.2g} in {metric}, so trial "
            f"{ranked[0].number} may lead by chance, and its value is probably too optimistic. "
            "Rerun the top few on fresh seeds.",
            setting=None if history.settings.confirm else "confirm=true",
        )
    elif (ties := gaps_to_best.count(0)) > 1:
        yield Advice("tie", f"{ties} trials tie for the best {metric}.", "The earliest is shown as the best.")


def _budget_advice(analysis: Analysis, noise: float) -> Iterator[Advice]:
    """Say whether more trials are likely to help, if the trials show it."""
    history, model, losses = analysis.history, analysis.surrogate, analysis.losses
    assert model
    feasible = np.where(analysis.is_feasible, losses, np.inf)
    recent = len(losses) // 4
    gain = float(feasible[:-recent].min() - feasible.min())
    if analysis.has_converged:
        rng, best = np.random.default_rng(0), analysis.points[analysis.order[:8]].repeat(32, axis=0)
        nearby = analysis.space.snap(Features(analysis.space).mutate(best, 0.1, rng))
        candidates = np.vstack([best[:1], nearby, analysis.space.draw(rng, 256)])
        samples = model.to_loss(model.draws(candidates, _DRAWS, rng))
        expected_gain = float(np.maximum(samples[:, :1] - samples, 0).mean(axis=0).max())
        if not analysis.is_feasible.all() or expected_gain < max(_negligible_difference(analysis) / 5, noise):
            yield _converged_advice("what the earlier half gained")
    elif history.stop and math.inf > gain > max(_negligible_difference(analysis), 2 * noise):
        trials = history.settings.trials
        yield Advice(
            "improving",
            "The study was still improving.",
            f"Its last {recent} trials gained {gain:.2g} in {history.settings.metric}. "
            "Run it again with a larger budget to continue.",
            setting=f"trials={2 * trials}" if trials and history.searched >= trials else None,
        )


def _converged_advice(measure: str) -> Advice:
    headline = "More trials in this space are unlikely to help."
    return Advice("converged", headline, f"The later half of the trials added under 1% to {measure}.")


def _no_effect_advice(analysis: Analysis, noise: float) -> Iterator[Advice]:
    """Name each parameter that was well explored and has no visible effect."""
    assert analysis.global_model
    if not analysis.is_feasible.all():  # a parameter may matter only for the constraints
        return
    for name, importance in analysis.importances.items():
        units = analysis.points[:, analysis.space.columns[name]]
        units, kind = units[~np.isnan(units)], analysis.space.parameters[name]
        is_explored = np.ptp(units) >= 0.6 if kind.ordered else len(set(units)) == kind.count
        if importance.high > 0.02 or len(units) < _MIN_TRIALS or not is_explored:
            continue
        # Bad configs inflate the variance, so a small share can still matter among the good ones.
        effect = analysis.effect(name)
        effect_size = float(
            np.quantile(np.ptp(analysis.global_model.draws(effect.points, _DRAWS), axis=1), 0.9)
        )
        if max(effect_size, np.ptp(effect.mean)) < max(_negligible_difference(analysis), 2 * noise):
            yield Advice(
                "no effect",
                f"{name} has no effect that these trials can show.",
                f"Around the best config, its whole range moves {analysis.history.settings.metric} by "
                f"about {effect_size:.1g} at most. Make it a constant in the next study.",
                name,
            )


def _divergence_advice(analysis: Analysis) -> Iterator[Advice]:
    """Advise lowering a parameter's range if every trial above some value diverged."""
    rows = divergence_mask(analysis)
    diverged, options = analysis.states[rows] == "diverged", []
    for name, kind in analysis.space.parameters.items():
        units = analysis.points[rows, analysis.space.columns[name]]
        stable = units[~diverged & ~np.isnan(units)]
        if isinstance(kind, Float) and len(stable):
            count = int((units > stable.max()).sum())
            # The chance of such a run at the top, if divergence had nothing to do with this parameter.
            if count >= _MIN_DIVERGED and diverged[~np.isnan(units)].mean() ** count < 0.005:
                options.append((count, name, kind.to_value(stable.max())))
    if options:
        count, name, limit = max(options)
        yield Advice(
            "diverges",
            f"Lower the top of the range of {name}.",
            f"{count} trials with {name} above {number(limit)} diverged, and none succeeded.",
            name,
            f"space.{name}.high={limit if isinstance(limit, int) else number(limit)}",
        )


def _failure_advice(analysis: Analysis) -> Iterator[Advice]:
    """Quote the most common error if a tenth or more of the trials failed."""
    trials = [trial for trial in analysis.history.trials.values() if not trial.is_outdated]
    errors = [(trial.error or "").partition("\n")[0] for trial in trials if trial.state == "failed"]
    if errors and len(errors) >= len(trials) / 10:
        # Ignore numbers, since the same error may quote each trial's own sizes.
        kinds = [re.sub(r"\d[\d.e+-]*", "", error) for error in errors]
        kind, count = Counter(kinds).most_common(1)[0]
        yield Advice(
            "failures",
            f"{len(errors):,} of {counted(len(trials), 'trial')} failed.",
            f"{'The error' if count == len(errors) else f'The most common error, in {count} of them'}: "
            f"{one_line(errors[kinds.index(kind)], 300)}",
        )
