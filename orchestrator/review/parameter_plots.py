"""Plots how the parameters affect the metric. Each public function returns None if trials are too few."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from schuss.orchestrator.review.analysis import Analysis, divergence_log_odds
from schuss.orchestrator.review.canvas import (
    COLOURS,
    GOLD,
    TEXT_COLOUR,
    Canvas,
    ValueAxis,
    marker_kind,
    parameter_axis,
    plot_trials,
    safe_label,
)
from schuss.searchers.parameters import Array

_MAX_PANELS = 12
_MAX_BARS = 30
_MAX_DOTS = 1500
_BLUE, _GREY, _RED = COLOURS["completed"], COLOURS["stopped"], COLOURS["diverged"]
_PLANE_POINTS = 33


def importance(analysis: Analysis) -> Canvas | None:
    """Plot each parameter's share of the metric's variance."""
    found = dict(list(analysis.importances.items())[:_MAX_BARS])
    if len(found) < 2:
        return None
    share, low, high = np.array([(each.share, each.low, each.high) for each in found.values()]).T
    figure = Canvas(0.8 + 0.3 * len(found))
    (axes,) = figure.panels(1)
    rows = np.arange(len(found))
    axes.barh(rows, share, 0.66, color=_BLUE if analysis.is_predictable else _GREY, alpha=0.85)
    axes.errorbar(
        share, rows, xerr=[share - low, high - share], fmt="none", ecolor=TEXT_COLOUR, capsize=3, lw=1
    )
    for row in rows:
        text = f"{share[row]:.0%}" if share[row] >= 0.005 else "under 1%"
        axes.annotate(text, (high[row], row), (7, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, map(safe_label, found))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    metric = safe_label(analysis.history.settings.metric)
    axes.set(xlim=(0, 1.08), ylim=(len(found) - 0.5, -0.5), xlabel=f"share of the variance of {metric}")
    axes.grid(False, axis="y")
    return figure


def _panels(analysis: Analysis, row_height: float, **options: bool) -> tuple[Canvas, dict[str, Axes]]:
    names = list(analysis.importances)[:_MAX_PANELS]
    columns = 2 if len(names) == 4 else 3
    figure = Canvas(0.5 + row_height * math.ceil(len(names) / columns))
    panels = dict(zip(names, figure.panels(len(names), columns, **options), strict=True))
    for name, axes in panels.items():
        parameter_axis(axes.xaxis, name, analysis.space.parameters[name])
    return figure, panels


def _trials_to_plot(analysis: Analysis) -> tuple[np.ndarray, list[str]]:
    """Return the rows to plot and their marker kinds. Too many rows are thinned evenly by rank."""
    rows = analysis.order[:: math.ceil(len(analysis.order) / _MAX_DOTS)]
    return rows, [marker_kind(analysis.trials[row], analysis) for row in rows]


def _jittered_units(analysis: Analysis, name: str, rows: np.ndarray) -> Array:
    """Return the trials' units for one parameter, with jitter if it has few distinct values."""
    count, units = analysis.space.parameters[name].count, analysis.points[rows, analysis.space.columns[name]]
    return units + np.random.default_rng(0).uniform(-0.2, 0.2, len(rows)) / max(count, 3) * (count <= 32)


def effects(analysis: Analysis) -> Canvas | None:
    """Plot the GP's prediction along each of the most important parameters."""
    if not analysis.importances:
        return None
    figure, panels = _panels(analysis, 2.3, sharey=True)
    rows, kinds = _trials_to_plot(analysis)
    losses, sign = analysis.losses, analysis.history.sign
    # Cover the better half of the space, even if most trials are close to the best.
    worst = max(np.median(analysis.typical_losses), np.median(losses[np.isfinite(losses)]))
    scale = ValueAxis(
        sign * np.array([losses.min(), worst if worst > losses.min() else analysis.loss_cap]), sign, 0
    )
    for name, axes in panels.items():
        effect = analysis.effect(name)
        mean, low, high = map(scale.clip, (effect.mean, effect.low, effect.high))
        plot_trials(axes, _jittered_units(analysis, name, rows), scale.clip(analysis.values[rows]), kinds)
        for dots in axes.lines:
            dots.set_alpha(1 if dots.get_color() == GOLD else 0.45)
        if analysis.space.parameters[name].ordered:
            axes.fill_between(effect.units, low, high, color=_BLUE, alpha=0.18, lw=0)
            axes.plot(effect.units, effect.mean, color=TEXT_COLOUR, zorder=3)
        else:
            width = 0.6 / len(effect.units)
            axes.bar(effect.units, high - low, width, low, color=_BLUE, alpha=0.18)
            axes.hlines(mean, effect.units - width / 2, effect.units + width / 2, TEXT_COLOUR, zorder=3)
        is_first = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        scale.apply(axes.yaxis, analysis.history.settings.metric if is_first else None)
    band = Patch(color=_BLUE, alpha=0.18, lw=0, label="95% band")
    figure.add_legend(kinds, [Line2D([], [], color=TEXT_COLOUR, label="GP's mean"), band])
    return figure


def densities(analysis: Analysis) -> Canvas | None:
    """Plot TPE's densities of the good trials and of the others, for each parameter."""
    if not analysis.importances:
        return None
    from schuss.searchers import explain

    figure, panels = _panels(analysis, 1.6)
    losses, gamma = (
        np.where(analysis.is_feasible, analysis.losses, np.inf),
        analysis.history.settings.gamma,
    )
    losses = losses if np.isfinite(losses).any() else analysis.losses
    for name, axes in panels.items():
        units, *both = explain.densities(analysis.space, analysis.points, losses, name, gamma)
        for density, colour, side in zip(both, (_BLUE, _GREY), (-1, 1), strict=True):
            if len(units) > 32:
                axes.fill_between(units, density, color=colour, alpha=0.3, lw=0)
                axes.plot(units, density, color=colour)
            else:
                width = 0.35 * np.diff(units).min()
                axes.bar(units + side * width / 2, density, width, color=colour, alpha=0.8)
        axes.set(yticks=[], ylim=(0, None))
    figure.add_legend(
        [], [Patch(color=_BLUE, label="l: good trials"), Patch(color=_GREY, label="g: the others")]
    )
    return figure


def plane(analysis: Analysis) -> Canvas | None:
    """Plot the learning rate against the momentum, with the region that is likely to diverge."""
    pairs = analysis.lr_momentum_pairs[:2]
    if not pairs:
        return None
    figure, (rows, kinds) = Canvas(4.4), _trials_to_plot(analysis)
    more = {}
    for axes, names in zip(figure.panels(len(pairs)), pairs, strict=True):
        grid = np.meshgrid(*[np.linspace(0, 1, _PLANE_POINTS)] * 2)
        if analysis.surrogate:
            _shade_values(analysis, axes, names, grid)
        odds = divergence_log_odds(analysis, names, np.stack(grid, axis=-1))
        if odds is not None and odds.max() > 0:
            region = axes.contourf(*grid, odds, [0, np.inf], colors=["#f9dcd6"])
            region.set(edgecolor=_RED, linewidth=1)
            more["region"] = Patch(facecolor="#f9dcd6", edgecolor=_RED, label="likely to diverge")
        x, y = (_jittered_units(analysis, name, rows) for name in names)
        plot_trials(axes, x, y, kinds)
        for dots in axes.lines:
            if dots.get_color() != GOLD and not dots.get_rasterized():
                dots.set(markeredgecolor="white", markeredgewidth=0.6, markersize=dots.get_markersize() + 1.5)
        for axis, name in zip((axes.xaxis, axes.yaxis), names, strict=True):
            parameter_axis(axis, name, analysis.space.parameters[name])
        axes.grid(False)
    figure.add_legend(kinds, list(more.values()))
    return figure


def _shade_values(analysis: Analysis, axes: Axes, names: tuple[str, str], grid: tuple[Array, ...]) -> None:
    assert analysis.surrogate
    points = analysis.around_best({name: units.ravel() for name, units in zip(names, grid, strict=True)})
    warped = analysis.surrogate.predict(points)[0].reshape(grid[0].shape)
    if np.ptp(warped) < 1e-6:
        return
    levels = np.linspace(warped.min(), warped.max(), 9)
    shades = axes.contourf(*grid, warped, levels, cmap="YlGnBu_r", alpha=0.55)
    bar = axes.figure.colorbar(shades, ax=axes, pad=0.015, aspect=30)
    values = analysis.history.sign * analysis.surrogate.to_loss(levels[::2])
    bar.set_ticks(levels[::2].tolist(), labels=[f"{value:.3g}" for value in values])
    bar.set_label(f"predicted {safe_label(analysis.history.settings.metric)}")
    bar.outline.set_visible(False)
