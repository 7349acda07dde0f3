"""Pictures of what the parameters do. Each function returns None if the trials are too few for it."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from schuss.orchestrator.review.canvas import (
    COLOURS,
    GOLD,
    INK,
    Canvas,
    ValueAxis,
    label,
    mark,
    parameter_axis,
)
from schuss.orchestrator.review.course_figures import kind_of
from schuss.orchestrator.review.divergence import odds_of_diverging
from schuss.orchestrator.review.findings import Findings
from schuss.searchers.parameters import Array

MOST_PANELS = 12
_MOST_BARS = 30
_MOST_DOTS = 1500
_BLUE, _GREY, _RED = COLOURS["completed"], COLOURS["stopped"], COLOURS["diverged"]
_PLANE_POINTS = 33


def importance(findings: Findings) -> Canvas | None:
    found = dict(list(findings.importances.items())[:_MOST_BARS])
    if len(found) < 2:
        return None
    share, low, high = np.array([(each.share, each.low, each.high) for each in found.values()]).T
    figure = Canvas(0.8 + 0.3 * len(found))
    (axes,) = figure.panels(1)
    rows = np.arange(len(found))
    axes.barh(rows, share, 0.66, color=_BLUE if findings.is_predictable else _GREY, alpha=0.85)
    axes.errorbar(share, rows, xerr=[share - low, high - share], fmt="none", ecolor=INK, capsize=3, lw=1)
    for row in rows:
        text = f"{share[row]:.0%}" if share[row] >= 0.005 else "under 1%"
        axes.annotate(text, (high[row], row), (7, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, map(label, found))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    metric = label(findings.history.settings.metric)
    axes.set(xlim=(0, 1.08), ylim=(len(found) - 0.5, -0.5), xlabel=f"share of the variance of {metric}")
    axes.grid(False, axis="y")
    return figure


def _panels(findings: Findings, row_height: float, **options: bool) -> tuple[Canvas, dict[str, Axes]]:
    names = list(findings.importances)[:MOST_PANELS]
    across = 2 if len(names) == 4 else 3
    figure = Canvas(0.5 + row_height * math.ceil(len(names) / across))
    panels = dict(zip(names, figure.panels(len(names), across, **options), strict=True))
    for name, axes in panels.items():
        parameter_axis(axes.xaxis, name, findings.space.parameters[name])
    return figure, panels


def _dots(findings: Findings) -> tuple[np.ndarray, list[str]]:
    """The rows to draw, which are evenly spread over the ranks if there are too many, and their kinds."""
    rows = findings.order[:: math.ceil(len(findings.order) / _MOST_DOTS)]
    return rows, [kind_of(findings.trials[row], findings) for row in rows]


def _scattered(findings: Findings, name: str, rows: np.ndarray) -> Array:
    """The trials' units, moved a little where many share a value."""
    count, units = findings.space.parameters[name].count, findings.points[rows, findings.space.columns[name]]
    return units + np.random.default_rng(0).uniform(-0.2, 0.2, len(rows)) / max(count, 3) * (count <= 32)


def effects(findings: Findings) -> Canvas | None:
    if not findings.importances:
        return None
    figure, panels = _panels(findings, 2.3, sharey=True)
    rows, kinds = _dots(findings)
    losses, sign = findings.losses, findings.history.sign
    # The better half of the space, however closely the search crowded around its best.
    worst = max(np.median(findings.typical_losses), np.median(losses[np.isfinite(losses)]))
    scale = ValueAxis(
        sign * np.array([losses.min(), worst if worst > losses.min() else findings.ceiling]), sign, 0
    )
    for name, axes in panels.items():
        effect = findings.effect(name)
        mean, low, high = map(scale.hold, (effect.mean, effect.low, effect.high))
        mark(axes, _scattered(findings, name, rows), scale.hold(findings.values[rows]), kinds)
        for dots in axes.lines:
            dots.set_alpha(1 if dots.get_color() == GOLD else 0.45)
        if findings.space.parameters[name].ordered:
            axes.fill_between(effect.units, low, high, color=_BLUE, alpha=0.18, lw=0)
            axes.plot(effect.units, effect.mean, color=INK, zorder=3)
        else:
            width = 0.6 / len(effect.units)
            axes.bar(effect.units, high - low, width, low, color=_BLUE, alpha=0.18)
            axes.hlines(mean, effect.units - width / 2, effect.units + width / 2, INK, zorder=3)
        is_first = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        scale.apply(axes.yaxis, findings.history.settings.metric if is_first else None)
    band = Patch(color=_BLUE, alpha=0.18, lw=0, label="95% band")
    figure.key(kinds, [Line2D([], [], color=INK, label="GP's mean"), band])
    return figure


def densities(findings: Findings) -> Canvas | None:
    if not findings.importances:
        return None
    from schuss.searchers import explain

    figure, panels = _panels(findings, 1.6)
    losses, gamma = (
        np.where(findings.is_feasible, findings.losses, np.inf),
        findings.history.settings.gamma,
    )
    losses = losses if np.isfinite(losses).any() else findings.losses
    for name, axes in panels.items():
        units, *both = explain.densities(findings.space, findings.points, losses, name, gamma)
        for density, colour, side in zip(both, (_BLUE, _GREY), (-1, 1), strict=True):
            if len(units) > 32:
                axes.fill_between(units, density, color=colour, alpha=0.3, lw=0)
                axes.plot(units, density, color=colour)
            else:
                width = 0.35 * np.diff(units).min()
                axes.bar(units + side * width / 2, density, width, color=colour, alpha=0.8)
        axes.set(yticks=[], ylim=(0, None))
    figure.key([], [Patch(color=_BLUE, label="l: good trials"), Patch(color=_GREY, label="g: the others")])
    return figure


def plane(findings: Findings) -> Canvas | None:
    pairs = findings.planes[:2]
    if not pairs:
        return None
    figure, (rows, kinds) = Canvas(4.4), _dots(findings)
    more = {}
    for axes, names in zip(figure.panels(len(pairs)), pairs, strict=True):
        grid = np.meshgrid(*[np.linspace(0, 1, _PLANE_POINTS)] * 2)
        if findings.model:
            _shade_values(findings, axes, names, grid)
        odds = odds_of_diverging(findings, names, np.stack(grid, axis=-1))
        if odds is not None and odds.max() > 0:
            region = axes.contourf(*grid, odds, [0, np.inf], colors=["#f9dcd6"])
            region.set(edgecolor=_RED, linewidth=1)
            more["region"] = Patch(facecolor="#f9dcd6", edgecolor=_RED, label="likely to diverge")
        x, y = (_scattered(findings, name, rows) for name in names)
        mark(axes, x, y, kinds)
        for dots in axes.lines:
            if dots.get_color() != GOLD and not dots.get_rasterized():
                dots.set(markeredgecolor="white", markeredgewidth=0.6, markersize=dots.get_markersize() + 1.5)
        for axis, name in zip((axes.xaxis, axes.yaxis), names, strict=True):
            parameter_axis(axis, name, findings.space.parameters[name])
        axes.grid(False)
    figure.key(kinds, list(more.values()))
    return figure


def _shade_values(findings: Findings, axes: Axes, names: tuple[str, str], grid: tuple[Array, ...]) -> None:
    assert findings.model
    points = findings.around_best({name: units.ravel() for name, units in zip(names, grid, strict=True)})
    warped = findings.model.predict(points)[0].reshape(grid[0].shape)
    if np.ptp(warped) < 1e-6:
        return
    levels = np.linspace(warped.min(), warped.max(), 9)
    shades = axes.contourf(*grid, warped, levels, cmap="YlGnBu_r", alpha=0.55)
    bar = axes.figure.colorbar(shades, ax=axes, pad=0.015, aspect=30)
    values = findings.history.sign * findings.model.to_loss(levels[::2])
    bar.set_ticks(levels[::2].tolist(), labels=[f"{value:.3g}" for value in values])
    bar.set_label(f"predicted {label(findings.history.settings.metric)}")
    bar.outline.set_visible(False)
