"""The parent run's description, in the Markdown of MLflow's UI, which at first shows only three lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.review import summary
from schuss.orchestrator.tracking import pages
from schuss.orchestrator.wording import config_line, counted, number, one_line

REPORT = "report.html"
_MOST_LENGTH = 5000  # what older servers keep of a tag
_MOST_ROWS = 10


@dataclass
class Drawing:
    """What the painter made of a study."""

    trials: int = 0  # that had ended
    advice: list[tuple[str, str]] = field(default_factory=list)  # each a headline and the rest
    titles: dict[str, str] = field(default_factory=dict)  # of the pictures, by their paths
    files: dict[str, bytes] = field(default_factory=dict)
    cpu_seconds: float = 0.0


def escape(text: Any, width: int = 400) -> str:
    """As character references, since the UI's Markdown has no backslash form for links and emoji."""
    special = r"[\\`*\[\]<>&|~#!@$]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+]|(?<=\d)\.(?= )"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", one_line(number(text), width), flags=re.I)


def describe(
    history: History, drawing: Drawing, experiment: str, parent: str, run_id: Callable[[Trial], str | None]
) -> str:
    def link(trial: Trial) -> str:
        found = run_id(trial)
        return (
            f"[trial {trial.number}]({pages.run_page(experiment, found)})"
            if found
            else f"trial {trial.number}"
        )

    text = ""
    for block in _blocks(history, drawing, experiment, parent, link):
        if len(text) + len(block) + 2 <= _MOST_LENGTH:  # a block that was cut could leave a link open
            text += block + "\n\n"
    return text.rstrip()


def _blocks(
    history: History, drawing: Drawing, experiment: str, parent: str, link: Callable[[Trial], str]
) -> Iterator[str]:
    links = f"[All trials]({pages.view_page(experiment, history.id)})"
    if drawing.titles:
        links += f" · [Report]({pages.run_page(experiment, parent, f'/artifacts/{REPORT}')})"
    next_step = f" **{escape(drawing.advice[0][0])}**" if drawing.advice else ""
    if best := history.best:
        yield (
            f"**Best: {link(best)}, {escape(summary.results(history, best))}** · {links}\n"
            f"{escape(config_line(best.config, history.settings.parameters))}\n"
            f"{escape(summary.reliability(history))}{next_step}"
        )
    else:
        yield f"**{summary.why_no_best(history)}** · {links}"
    yield escape(summary.status(history))
    is_old = drawing.trials != len(history.trials) - len(history.unfinished)
    if drawing.advice:
        lines = [f"- **{escape(headline)}** {escape(rest)}" for headline, rest in drawing.advice[:6]]
        yield f"After {counted(drawing.trials, 'trial')}:\n\n" * is_old + "\n".join(lines)
    yield "\n".join(f"**{title}:** {escape(line)}" for title, line in summary.facts(history).items())
    if len(history.objectives) > 1 and (front := history.front()):
        shown = front[:: -(-len(front) // _MOST_ROWS)]
        title = "Pareto front" + f" ({len(shown)} of {len(front)})" * (len(shown) < len(front))
        yield _list(title, (f"{link(trial)}: {escape(summary.results(history, trial))}" for trial in shown))
    if confirmations := history.confirmations()[:_MOST_ROWS]:
        yield _list(
            "Confirmed", (f"{link(each.trial)}: {summary.confirmation(each)}" for each in confirmations)
        )
    for path, title in drawing.titles.items():
        # The count keeps a browser from showing an old picture.
        yield f"**{title}**\n![{title}]({pages.artifact(parent, path)}&trials={drawing.trials})"


def _list(title: str, items: Iterable[str]) -> str:
    """The UI shows a table with no room between its columns."""
    return f"**{title}**\n\n" + "\n".join(f"- {item}" for item in items)
