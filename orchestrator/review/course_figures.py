"""Pictures of how a study went. Each function returns None if the study has nothing for it to show."""

import heapq
import math
from collections import defaultdict
from itertools import combinations

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D

from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import canvas
from schuss.orchestrator.review.canvas import COLOURS, FAINT, GOLD, INK, Canvas, ValueAxis, label, mark
from schuss.orchestrator.review.findings import Findings

_CURVE_POINTS = 100_000  # of all curves together
_MOST_LANE_LABELS = 32


def kind_of(trial: Trial, findings: Findings) -> str:
    if trial is findings.best:
        return "best"
    if trial.is_scored and not trial.is_candidate:
        return "infeasible" if trial.confirms is None else "rerun"
    return trial.state


def progress(findings: Findings) -> Canvas | None:
    history, settings = findings.history, findings.history.settings
    ended = sorted(
        (trial for trial in history.trials.values() if trial.end and trial.age == findings.age),
        key=lambda trial: trial.revision,
    )
    if not any(trial.is_scored for trial in ended):
        return None
    values = np.array([trial.value for trial in ended], float)
    kinds = [kind_of(trial, findings) for trial in ended]
    leading = np.where([history.is_contender(trial) for trial in ended], history.sign * values, np.nan)
    leading = history.sign * np.fmin.accumulate(leading)
    has_leader = ~np.isnan(leading)
    finals = [trial.value for trial in ended if trial.state == "completed" or trial is findings.best]
    target = settings.target
    scale = ValueAxis([*finals, *leading[has_leader][:1], target], history.sign)

    resources = settings.resources
    device, share = ("GPU", resources.gpus) if resources.gpus else ("CPU", resources.cpus)
    spent = np.cumsum([trial.seconds for trial in ended]) * share * resources.workers
    seconds, unit = canvas.time_unit(spent[-1])
    figure = Canvas(3.4)
    by_trials, by_compute = figure.panels(2, sharey=True)
    for axes, x in ((by_trials, np.arange(1, len(ended) + 1)), (by_compute, spent / seconds)):
        mark(axes, x, scale.hold(values), kinds)
        lines = axes.step(
            x[has_leader], leading[has_leader], INK, where="post", zorder=3, label="best so far"
        )
        if target is not None:
            lines.append(axes.axhline(target, color=GOLD, linestyle="--", label="target"))
    scale.apply(by_trials.yaxis, settings.metric)
    canvas.count_axis(by_trials.xaxis, "trials ended")
    by_compute.set_xlabel(f"{device} {unit} spent")
    figure.key(kinds, lines)
    return figure


def curves(findings: Findings) -> Canvas | None:
    history = findings.history
    trials = [trial for trial in history.trials.values() if trial.curve_values and trial.age == findings.age]
    if not any(len(trial.curve_values) > 1 for trial in trials):
        return None
    most = max(_CURVE_POINTS // len(trials), 8)
    traces = [_thinned(trial, min(most, 400)) for trial in trials]
    scale = ValueAxis(np.concatenate([trace[:, 1] for trace in traces]), history.sign, worst_share=0.03)
    for trace in traces:
        trace[:, 1] = scale.hold(trace[:, 1])
    kinds = [kind_of(trial, findings) for trial in trials]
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
                rasterized=canvas.is_crowd(len(trials)) and not is_best,
            )
            axes.add_collection(lines, autolim=False)
    ends = np.array([trace[-1] for trace in traces])
    mark(axes, ends[:, 0], ends[:, 1], kinds)
    scale.apply(axes.yaxis, history.settings.metric)
    canvas.count_axis(axes.xaxis, history.progress_name)
    first, last = min(trace[0, 0] for trace in traces), max(trace[-1, 0] for trace in traces)
    axes.set_xlim(first - (last - first) / 50, last + (last - first) / 50)
    figure.key(kinds)
    return figure


def _thinned(trial: Trial, most: int) -> np.ndarray:
    trace = np.column_stack([trial.curve_epochs, trial.curve_values])
    return trace if len(trace) <= most else trace[np.linspace(0, len(trace) - 1, most).astype(int)]


def front(findings: Findings) -> Canvas | None:
    history = findings.history
    if len(history.objectives) < 2 or not (leaders := history.front()):
        return None
    trials = [trial for trial in history.trials.values() if trial.is_scored and trial.age == findings.age]
    on_front = {trial.number for trial in leaders}
    is_leader = np.array([trial.number in on_front for trial in trials])
    kinds = np.array([trial.state if trial.is_feasible else "infeasible" for trial in trials])
    pairs = list(combinations(history.objectives, 2))
    figure = Canvas(4.2 if len(pairs) == 1 else 3.4)
    for axes, pair in zip(figure.panels(len(pairs)), pairs, strict=True):
        held = []
        for axis, (metric, mode) in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            values = np.array([trial.metrics.get(metric, math.nan) for trial in trials])
            # The ends of the front count many times, so that they are never cut off.
            ends = np.repeat([values[is_leader].min(), values[is_leader].max()], len(values) // 3 + 1)
            scale = ValueAxis(np.append(values, ends), 1 if mode == "min" else -1)
            scale.apply(axis, f"{metric} ({mode})")
            held.append(scale.hold(values))
        x, y = held
        mark(axes, x[~is_leader], y[~is_leader], kinds[~is_leader])
        order = np.flatnonzero(is_leader)[np.argsort(x[is_leader])]
        joined = "-" * (len(pairs) == 1)
        line = axes.plot(x[order], y[order], f"o{joined}", color=GOLD, mec=INK, mew=0.6, label="Pareto front")
        line[0].set(drawstyle="steps-post" if pair[0][1] == "min" else "steps-pre", zorder=3)
        for row in order if len(order) <= 12 else []:
            axes.annotate(
                str(trials[row].number), (x[row], y[row]), (4, 4), textcoords="offset points", size=8
            )
    figure.key(kinds[~is_leader].tolist(), line)
    return figure


def timeline(findings: Findings) -> Canvas | None:
    trials = findings.history.trials.values()
    stays = sorted(
        ((stay, trial) for trial in trials for stay in trial.attempts), key=lambda pair: pair[0].start
    )
    if not stays:
        return None
    starts, lengths = np.array([(stay.start, stay.seconds) for stay, _ in stays]).T
    starts, pauses = _without_pauses(starts - starts[0], lengths)
    seconds, unit = canvas.time_unit((starts + lengths).max())
    places: dict[tuple[str, str], list[tuple[float, float, str]]] = defaultdict(list)
    for (stay, trial), start in zip(stays, starts.tolist(), strict=True):
        kind = kind_of(trial, findings) if stay is trial.attempts[-1] else "failed"
        for node, gpus in [(stay.node, stay.gpus), *stay.others]:
            for gpu in gpus or [""]:
                places[node, gpu].append((start / seconds, (start + stay.seconds) / seconds, kind))

    bars, kinds, ticks, top = [], [], {}, 0.0
    for node, gpu in sorted(places, key=lambda place: (place[0], len(place[1]), place[1])):
        rows = _rows(places[node, gpu], slack=0.02 / seconds)
        for (start, end, kind), row in zip(places[node, gpu], rows, strict=True):
            y = top + row
            bars.append([(start, y), (end, y), (end, y + 0.85), (start, y + 0.85)])
            kinds.append(kind)
        ticks[top + (max(rows) + 0.85) / 2] = label(node, 24) + f" GPU {label(gpu, 12)}" * bool(gpu)
        top += max(rows) + 1.3
    figure = Canvas(min(1.2 + 0.22 * top, 7))
    (axes,) = figure.panels(1)
    is_crowd, colours = canvas.is_crowd(len(bars)), [COLOURS[kind] for kind in kinds]
    edge = 0 if is_crowd else 0.4
    axes.add_collection(PolyCollection(bars, fc=colours, ec="white", lw=edge, rasterized=is_crowd))
    for bar, kind in zip(bars, kinds, strict=True):
        if kind == "best":
            x, y = np.mean(bar, axis=0)
            mark(axes, [x], [y], [kind])
    for pause in pauses:
        axes.axvline(pause / seconds, color=FAINT, linestyle="--")
    shown = list(ticks)[:: math.ceil(len(ticks) / _MOST_LANE_LABELS)]
    axes.set_yticks(shown, [ticks[y] for y in shown])
    axes.set(ylim=(top - 0.15, -0.3), xlabel=f"{unit} since the first trial", xmargin=0.01)
    axes.autoscale(axis="x")
    axes.grid(False, axis="y")
    figure.key(kinds, [Line2D([], [], color=FAINT, linestyle="--", label="a pause, cut out")] * bool(pauses))
    return figure


def _without_pauses(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """The starts without the long times in which nothing ran, as before a resume, and where those were."""
    ends = np.maximum.accumulate(starts + lengths)
    gaps = np.append(0, np.maximum(starts[1:] - ends[:-1], 0))
    gaps[gaps < max((ends[-1] - gaps.sum()) / 4, 60)] = 0
    moved = starts - gaps.cumsum()
    return moved, moved[gaps > 0].tolist()


def _rows(bars: list[tuple[float, float, str]], slack: float) -> list[int]:
    """A row for each bar, as few as keep apart the trials that shared a node or a GPU."""
    busy: list[tuple[float, int]] = []
    rows = []
    for start, end, _ in bars:
        rows.append(heapq.heappop(busy)[1] if busy and busy[0][0] <= start + slack else len(busy))
        heapq.heappush(busy, (end, rows[-1]))
    return rows
