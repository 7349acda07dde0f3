"""Provides what all pictures share: the style, the axes, the trials' markers and safe labels."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review.analysis import Analysis
from schuss.orchestrator.wording import number, one_line
from schuss.searchers.parameters import Array, Float, MomentumFloat, Parameter

_INCHES = 9.0
_PIXELS = 700  # MLflow shows a picture at its own width, and a wider one breaks its page
TEXT_COLOUR, LINE_COLOUR, GOLD = "#1f2933", "#c5ccd3", "#e69f00"
# Safe for red-green colour blindness. The markers' shapes differ too.
COLOURS = {
    "completed": "#1f6fb2",
    "stopped": "#93a1ad",
    "diverged": "#d1452b",
    "failed": "#6b2d5c",
    "running": "#1b9e77",
    "infeasible": "#b08968",
    "rerun": "#7b6fd0",
    "best": GOLD,
}
_MARKERS = {"stopped": "s", "diverged": "X", "failed": "P", "infeasible": "v", "rerun": "D", "best": "*"}
_LEGEND = {"stopped": "stopped early", "infeasible": "breaks a constraint"}
_MAX_VECTOR_MARKERS = 300  # more are rasterized, to keep an SVG small
_FALLBACK_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Arial Unicode MS")
_STYLE = {
    "font.size": 10,
    "text.color": TEXT_COLOUR,
    "axes.edgecolor": LINE_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed position is faster than an automatic one
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f2",
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "schuss",
}


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"]


@contextmanager
def style() -> Iterator[None]:
    """Apply our style and ignore the user's matplotlibrc, which could send names through TeX."""
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if "backend" not in key}
    with matplotlib.rc_context(defaults | _STYLE | {"font.family": _fonts()}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


class Canvas(Figure):
    """Extends matplotlib's figure with panels and a legend. It displays in a notebook without pyplot."""

    def __init__(self, height: float) -> None:
        super().__init__((_INCHES, height), layout="constrained")

    def svg(self) -> bytes:
        """Render the figure as SVG. Text stays text, so the browser can pick a font that has its letters."""
        drawn = self._render("svg", metadata={"Date": None})
        height = round(_PIXELS * self.get_figheight() / _INCHES)
        return re.sub(
            rb'width="\S+" height="\S+"', b'width="%d" height="%d"' % (_PIXELS, height), drawn, count=1
        )

    def _repr_png_(self) -> bytes:
        return self._render("png")

    def _render(self, kind: str, **options: Any) -> bytes:
        file, layout = io.BytesIO(), self.get_layout_engine()
        with style():
            if layout:  # savefig would draw every trial twice to do the layout
                layout.execute(self)
                self.set_layout_engine(None)
            self.savefig(file, format=kind, dpi=120, **options)
        return file.getvalue()

    def panels(self, count: int, max_columns: int = 3, **options: Any) -> list[Axes]:
        """Create a grid of `count` axes, and return them. `options` go to `subplots`."""
        columns = min(count, max_columns)
        grid = list(self.subplots(math.ceil(count / columns), columns, squeeze=False, **options).flat)
        for unused in grid[count:]:
            unused.remove()
        return grid[:count]

    def add_legend(self, kinds: Sequence[str], more: Sequence[Any] = ()) -> None:
        """Add a legend of these kinds of trial, and of the labelled artists in `more`."""
        handles = [
            Line2D([], [], label=_LEGEND.get(kind, kind), **_marker_style(kind, 6))
            for kind in COLOURS
            if kind in kinds
        ]
        self.legend(
            handles=[*handles, *more],
            loc="outside upper right",
            ncols=6,
            handletextpad=0.4,
            columnspacing=1.2,
        )


def safe_label(text: Any, width: int = 32) -> str:
    """Shorten a user's text for a label, and escape the dollar signs that would start a formula."""
    return one_line(str(text), width).replace("$", r"\$")


def marker_kind(trial: Trial, analysis: Analysis) -> str:
    """Return the key in `COLOURS` that a trial is drawn with."""
    if trial is analysis.best:
        return "best"
    if trial.is_scored and not trial.is_candidate:
        return "infeasible" if trial.confirms is None else "rerun"
    return trial.state


def _marker_style(kind: str, size: float) -> dict[str, Any]:
    is_best = kind == "best"
    return {
        "color": COLOURS[kind],
        "marker": _MARKERS.get(kind, "o"),
        "markersize": 14 if is_best else size * {"stopped": 0.8, "diverged": 1.4}.get(kind, 1),
        "markeredgecolor": TEXT_COLOUR,
        "markeredgewidth": 0.6 * is_best,
        "linestyle": "",
    }


def is_crowded(count: int) -> bool:
    """Return whether so many markers should be small and rasterized."""
    return count > _MAX_VECTOR_MARKERS


def plot_trials(axes: Axes, x: Any, y: Any, kinds: Any) -> None:
    """Draw a marker for each trial, in the style of its kind."""
    x, y, kinds = np.asarray(x, float), np.asarray(y, float), np.asarray(kinds, str)
    size = 5 if not is_crowded(len(x)) else 3 if len(x) < 3000 else 1.8
    for kind in np.unique(kinds).tolist():
        chosen, layer = kinds == kind, {"stopped": 2.1, "best": 5}.get(kind, 2.2)
        is_rasterized = is_crowded(len(x)) and kind != "best"
        axes.plot(x[chosen], y[chosen], zorder=layer, rasterized=is_rasterized, **_marker_style(kind, size))


class ValueAxis:
    """Scales a metric's axis so that the good values can be told apart. Bad outliers are clipped.

    Args:
        values: The values that the axis should cover.
        sign: 1 if lower values are better, and -1 if higher ones are.
        worst_share: The largest fraction of the values that may be clipped.
    """

    def __init__(self, values: Any, sign: int, worst_share: float = 0.1) -> None:
        finite = np.asarray(values, float)
        finite = np.clip(finite[np.isfinite(finite)], -1e50, 1e50)
        self._sign, losses = sign, sign * finite if len(finite) else np.array([0.0, 1.0])
        least, (third, most) = losses.min(), np.quantile(losses, [0.75, 1 - worst_share], method="lower")
        self.is_log = sign > 0 and least > 1e-100 and most > 30 * least
        if self.is_log:
            worst = min(losses.max(), most * 30)
            margin = (worst / least) ** 0.05
            self._ends = least / margin, worst * margin
        else:
            fence = max(most, third + 2 * (third - least))
            worst = min(losses.max(), fence) if fence > least else losses.max()
            margin = (worst - least) * 0.06 or abs(least) * 0.05 or 0.5
            self._ends = least - margin, worst + margin
        self._edge = worst * margin**0.5 if self.is_log else worst + margin / 2

    def clip(self, values: Any) -> Array:
        """Clip values to the axis. A value that is not finite goes to the bad end."""
        losses = self._sign * np.asarray(values, float)
        return self._sign * np.clip(np.where(np.isfinite(losses), losses, np.inf), self._ends[0], self._edge)

    def apply(self, axis: Any, title: str | None = None) -> None:
        """Set the scale, ticks, limits and title of a matplotlib axis."""
        axes, letter = axis.axes, axis.axis_name
        if self.is_log:
            axes.set(**{f"{letter}scale": "log"})
            is_short = self._ends[1] < 1000 * self._ends[0]
            axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if is_short else (1,), numticks=7))
            axis.set_minor_locator(ticker.NullLocator())
        else:
            axis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda value, _: f"{value:.6g}")
        axes.set(**{f"{letter}lim": sorted(self._sign * end for end in self._ends)})
        if title:
            axis.set_label_text(safe_label(title))


def count_axis(axis: Any, title: str) -> None:
    """Give an axis a title and whole-number ticks."""
    axis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_label_text(title)


def parameter_axis(axis: Any, name: str, kind: Parameter) -> None:
    """Set up an axis that runs from 0 to 1, as the searcher sees a parameter, with its values as ticks."""
    if isinstance(kind, Float) and kind.count > 6:
        values = _round_values(kind)
        units = [kind.nearest_unit(value) for value in values]
    else:
        units = sorted(kind.grid(2))
        units = units[:: math.ceil(len(units) / 12)]
        values = [kind.to_value(unit) for unit in units]
    texts = [safe_label("None" if value is None else number(value), 14) for value in values]
    is_tight = axis.axis_name == "x" and max(map(len, texts)) * len(texts) > 36
    axis.set_ticks(units, texts, **({"rotation": 35, "ha": "right"} if is_tight else {}))
    axis.set_label_text(safe_label(name))
    axis.axes.set(**{f"{axis.axis_name}lim": (-0.03, 1.03)})


def _round_values(kind: Float) -> list[float]:
    if isinstance(kind, MomentumFloat):
        is_wide = 1 - kind.low > 60 * (1 - kind.high)
        values = [0.5, 0.9, 0.99, 0.999, 0.9999] if is_wide else [0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999]
    elif kind.log and kind.high > 5 * kind.low:
        leads = (1,) if kind.high > 300 * kind.low else (1, 3) if kind.high > 40 * kind.low else (1, 2, 5)
        powers = range(math.floor(math.log10(kind.low)), math.ceil(math.log10(kind.high)) + 1)
        values = [float(f"{lead}e{power}") for power in powers for lead in leads]
    else:
        locator = ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=isinstance(kind.low, int))
        values = [float(f"{value:.12g}") for value in locator.tick_values(kind.low, kind.high)]
    values = [value for value in values if kind.low <= value <= kind.high]
    return values[:: math.ceil(len(values) / 6)] if len(values) > 1 else [kind.low, kind.high]


def time_unit(seconds: float) -> tuple[float, str]:
    """Return a suitable unit for a duration, as its length in seconds and its name."""
    return (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 180 else (1, "seconds")
