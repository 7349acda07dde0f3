"""Plots the progress of a study. Each public function returns None if the study has no data for it."""

import heapq
import math
from collections import defaultdict
from itertools import combinations

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D

from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import canvas
from schuss.orchestrator.review.analysis import Analysis
from schuss.orchestrator.review.canvas import (
    COLOURS,
    GOLD,
    LINE_COLOUR,
    TEXT_COLOUR,
    Canvas,
    ValueAxis,
    marker_kind,
    plot_trials,
    safe_label,
)

_CURVE_POINTS = 100_000  # of all curves together
_MAX_LANE_LABELS = 32


def progress(analysis: Analysis) -> Canvas | None:
    """Plot each value and the best so far, against the number of trials and against compute time."""
    history, settings = analysis.history, analysis.history.settings
    ended = sorted(
        (trial for trial in history.trials.values() if trial.end and trial.age == analysis.age),
        key=lambda trial: trial.revision,
    )
    if not any(trial.is_scored for trial in ended):
        return None
    values = np.array([trial.value for trial in ended], float)
    kinds = [marker_kind(trial, analysis) for trial in ended]
    best_so_far = np.where([history.is_contender(trial) for trial in ended], history.sign * values, np.nan)
    best_so_far = history.sign * np.fmin.accumulate(best_so_far)
    has_leader = ~np.isnan(best_so_far)
    finals = [trial.value for trial in ended if trial.state == "completed" or trial is analysis.best]
    target = settings.target
    scale = ValueAxis([*finals, *best_so_far[has_leader][:1], target], history.sign)

    resources = settings.resources
    device, share = ("GPU", resources.gpus) if resources.gpus else ("CPU", resources.cpus)
    spent = np.cumsum([trial.seconds for trial in ended]) * share * resources.workers
    seconds, unit = canvas.time_unit(spent[-1])
    figure = Canvas(3.4)
    by_trials, by_compute = figure.panels(2, sharey=True)
    for axes, x in ((by_trials, np.arange(1, len(ended) + 1)), (by_compute, spent / seconds)):
        plot_trials(axes, x, scale.clip(values), kinds)
        lines = axes.step(
            x[has_leader], best_so_far[has_leader], TEXT_COLOUR, where="post", zorder=3, label="best so far"
        )
        if target is not None:
            lines.append(axes.axhline(target, color=GOLD, linestyle="--", label="target"))
    scale.apply(by_trials.yaxis, settings.metric)
    canvas.count_axis(by_trials.xaxis, "trials ended")
    by_compute.set_xlabel(f"{device} {unit} spent")
    figure.add_legend(kinds, lines)
    return figure


def curves(analysis: Analysis) -> Canvas | None:
    """Plot every trial's learning curve, with a marker for how it ended."""
    history = analysis.history
    trials = [trial for trial in history.trials.values() if trial.curve_values and trial.age == analysis.age]
    if not any(len(trial.curve_values) > 1 for trial in trials):
        return None
    max_points = max(_CURVE_POINTS // len(trials), 8)
    traces = [_downsampled(trial, min(max_points, 400)) for trial in trials]
    scale = ValueAxis(np.concatenate([trace[:, 1] for trace in traces]), history.sign, worst_share=0.03)
    for trace in traces:
        trace[:, 1] = scale.clip(trace[:, 1])
    kinds = [marker_kind(trial, analysis) for trial in trials]
    figure = Canvas(4.0)
    (axes,) = figure.panels(1)
    for kind in ("stopped", *(kind for kind in COLOURS if kind != "stopped")):
        if chosen := [trace for trace, each in zip(traces, kinds, strict=True) if each == kind]:
            is_best = kind == "best"
            lines = LineCollection(
                chosen,
                colors=COLOURS[kind],
                linewidths=2.4 if is_best else 0.9,
                alpha=1 if is_best else min(max(3 / len(chosen) ** 0.5, 0.05), 0.7),
                zorder=4 if is_best else 2,
                rasterized=canvas.is_crowded(len(trials)) and not is_best,
            )
            axes.add_collection(lines, autolim=False)
    ends = np.array([trace[-1] for trace in traces])
    plot_trials(axes, ends[:, 0], ends[:, 1], kinds)
    scale.apply(axes.yaxis, history.settings.metric)
    canvas.count_axis(axes.xaxis, history.progress_name)
    first, last = min(trace[0, 0] for trace in traces), max(trace[-1, 0] for trace in traces)
    axes.set_xlim(first - (last - first) / 50, last + (last - first) / 50)
    figure.add_legend(kinds)
    return figure


def _downsampled(trial: Trial, max_points: int) -> np.ndarray:
    trace = np.column_stack([trial.curve_epochs, trial.curve_values])
    return (
        trace if len(trace) <= max_points else trace[np.linspace(0, len(trace) - 1, max_points).astype(int)]
    )


def front(analysis: Analysis) -> Canvas | None:
    """Plot the Pareto front for each pair of objectives."""
    history = analysis.history
    if len(history.objectives) < 2 or not (leaders := history.front()):
        return None
    trials = [trial for trial in history.trials.values() if trial.is_scored and trial.age == analysis.age]
    on_front = {trial.number for trial in leaders}
    is_leader = np.array([trial.number in on_front for trial in trials])
    kinds = np.array([trial.state if trial.is_feasible else "infeasible" for trial in trials])
    pairs = list(combinations(history.objectives, 2))
    figure = Canvas(4.2 if len(pairs) == 1 else 3.4)
    for axes, pair in zip(figure.panels(len(pairs)), pairs, strict=True):
        clipped = []
        for axis, (metric, mode) in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            values = np.array([trial.metrics.get(metric, math.nan) for trial in trials])
            # The ends of the front count many times, so that they are never cut off.
            ends = np.repeat([values[is_leader].min(), values[is_leader].max()], len(values) // 3 + 1)
            scale = ValueAxis(np.append(values, ends), 1 if mode == "min" else -1)
            scale.apply(axis, f"{metric} ({mode})")
            clipped.append(scale.clip(values))
        x, y = clipped
        plot_trials(axes, x[~is_leader], y[~is_leader], kinds[~is_leader])
        order = np.flatnonzero(is_leader)[np.argsort(x[is_leader])]
        joined = "-" * (len(pairs) == 1)
        line = axes.plot(
            x[order], y[order], f"o{joined}", color=GOLD, mec=TEXT_COLOUR, mew=0.6, label="Pareto front"
        )
        line[0].set(drawstyle="steps-post" if pair[0][1] == "min" else "steps-pre", zorder=3)
        for row in order if len(order) <= 12 else []:
            axes.annotate(
                str(trials[row].number), (x[row], y[row]), (4, 4), textcoords="offset points", size=8
            )
    figure.add_legend(kinds[~is_leader].tolist(), line)
    return figure


def timeline(analysis: Analysis) -> Canvas | None:
    """Plot each attempt at a trial as a bar, by node and GPU."""
    # Trials of newer code than the best one's are shown, since they may be running now.
    trials = [trial for trial in analysis.history.trials.values() if trial.age <= analysis.age]
    attempts = sorted(
        ((attempt, trial) for trial in trials for attempt in trial.attempts), key=lambda pair: pair[0].start
    )
    if not attempts:
        return None
    starts, lengths = np.array([(attempt.start, attempt.seconds) for attempt, _ in attempts]).T
    starts, pauses = _without_pauses(starts - starts[0], lengths)
    seconds, unit = canvas.time_unit((starts + lengths).max())
    lanes: dict[tuple[str, str], list[tuple[float, float, str]]] = defaultdict(list)
    for (attempt, trial), start in zip(attempts, starts.tolist(), strict=True):
        kind = marker_kind(trial, analysis) if attempt is trial.attempts[-1] else "failed"
        for node, gpus in [(attempt.node, attempt.gpus), *attempt.others]:
            for gpu in gpus or [""]:
                lanes[node, gpu].append((start / seconds, (start + attempt.seconds) / seconds, kind))

    bars, kinds, ticks, top = [], [], {}, 0.0
    for node, gpu in sorted(lanes, key=lambda lane: (lane[0], len(lane[1]), lane[1])):
        rows = _assign_rows(lanes[node, gpu], slack=0.02 / seconds)
        for (start, end, kind), row in zip(lanes[node, gpu], rows, strict=True):
            y = top + row
            bars.append([(start, y), (end, y), (end, y + 0.85), (start, y + 0.85)])
            kinds.append(kind)
        ticks[top + (max(rows) + 0.85) / 2] = safe_label(node, 24) + f" GPU {safe_label(gpu, 12)}" * bool(gpu)
        top += max(rows) + 1.3
    figure = Canvas(min(1.2 + 0.22 * top, 7))
    (axes,) = figure.panels(1)
    is_crowded, colours = canvas.is_crowded(len(bars)), [COLOURS[kind] for kind in kinds]
    edge = 0 if is_crowded else 0.4
    axes.add_collection(PolyCollection(bars, fc=colours, ec="white", lw=edge, rasterized=is_crowded))
    for bar, kind in zip(bars, kinds, strict=True):
        if kind == "best":
            x, y = np.mean(bar, axis=0)
            plot_trials(axes, [x], [y], [kind])
    for pause in pauses:
        axes.axvline(pause / seconds, color=LINE_COLOUR, linestyle="--")
    shown = list(ticks)[:: math.ceil(len(ticks) / _MAX_LANE_LABELS)]
    axes.set_yticks(shown, [ticks[y] for y in shown])
    axes.set(ylim=(top - 0.15, -0.3), xlabel=f"{unit} since the first trial", xmargin=0.01)
    axes.autoscale(axis="x")
    axes.grid(False, axis="y")
    figure.add_legend(
        kinds, [Line2D([], [], color=LINE_COLOUR, linestyle="--", label="a pause, cut out")] * bool(pauses)
    )
    return figure


def _without_pauses(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Return the start times with long idle periods removed, and the positions of those periods."""
    ends = np.maximum.accumulate(starts + lengths)
    gaps = np.append(0, np.maximum(starts[1:] - ends[:-1], 0))
    gaps[gaps < max((ends[-1] - gaps.sum()) / 4, 60)] = 0
    moved = starts - gaps.cumsum()
    return moved, moved[gaps > 0].tolist()


def _assign_rows(bars: list[tuple[float, float, str]], slack: float) -> list[int]:
    """Return a row for each bar, using the fewest rows in which no two bars overlap."""
    busy: list[tuple[float, int]] = []
    rows = []
    for start, end, _ in bars:
        rows.append(heapq.heappop(busy)[1] if busy and busy[0][0] <= start + slack else len(busy))
        heapq.heappush(busy, (end, rows[-1]))
    return rows
