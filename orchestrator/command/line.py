"""A command line with places for parameters."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .styles import STYLES

_NAME = r"[^\W\d][\w.-]*"
# `{{name}}` is an escape, and `${name}` belongs to Hydra or to a shell.
_PLACE = re.compile(rf"(?<![$\{{])\{{({_NAME})\}}")
_PLACE_OR_ESCAPE = re.compile(rf"\{{(\{{{_NAME}\}})\}}|{_PLACE.pattern}")
_WHOLE_VALUE = re.compile(rf"([^={{]+=)?{_PLACE.pattern}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")
_SHELL_OPERATOR = re.compile(r"(?<!\S)(?:\d?>+|[<&])|[|;]|&&")


class Command:
    """A program to run for each trial. It gets the config as arguments and prints its metrics."""

    def __init__(
        self,
        line: str | list[str],
        style: str = "argparse",
        folder: Path | None = None,
        config_file: str | None = None,
    ) -> None:
        self.config_file = config_file
        if style not in STYLES:
            raise ValueError(f"Unknown style {style!r}. {_hint(style, STYLES)}")
        self.style = style
        self.words = _split(line) if isinstance(line, str) else list(line)
        for word in self.words:
            if not isinstance(word, str) or "\0" in word:
                raise ValueError(f"Each word of the command must be text, and {word!r} is not.")
        if not self.words or not self.words[0]:
            raise ValueError("The command is empty.")
        if re.match(r"\w+=", self.words[0]):
            raise ValueError(f"The command starts with {self.words[0]}: put variables under `env` instead.")
        self._placed = {name for word in self.words for name in _PLACE.findall(word)}

    def check(self, names: Iterable[str]) -> None:
        """Refuse a `{name}` that is not among the dotted names of the space."""
        known = list(names)
        if missing := sorted(self._placed.difference(known)):
            raise ValueError(
                f"The command has {{{missing[0]}}}, which is not in the space. {_hint(missing[0], known)} "
                "Double the braces to pass them on."
            )

    def arguments(self, config: Mapping[str, Any]) -> list[str]:
        """The whole argument list. Parameters that have no place in the line follow it."""
        values = dict(self._flatten(config))
        self.check(values)
        arguments: list[str] = []
        for previous, word in zip(["", *self.words], self.words, strict=False):
            whole = _WHOLE_VALUE.fullmatch(word)
            value = values[whole[2]] if whole else word
            if whole and value is None:
                if not whole[1] and re.fullmatch(r"--?\w[\w.-]*", previous):
                    arguments.pop()
            elif whole and not whole[1] and isinstance(value, list | tuple):
                arguments += map(STYLES[self.style].text, value)
            elif whole and whole[1]:
                arguments.append(whole[1] + STYLES[self.style].text(value))
            else:
                arguments.append(_fill(word, values))
        for name, value in values.items():
            if name not in self._placed:
                arguments += STYLES[self.style].arguments(name, value)
        return arguments

    def check_values(self, name: str, values: Iterable[Any]) -> None:
        """Raise `ValueError` if the script cannot be given one of a parameter's boolean values."""

    def write_config(self, config: Mapping[str, Any], working_folder: Path) -> None:
        """Merge the trial's values into the copy of `config_file` in its working folder."""

    def _flatten(self, group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in group.items():
            name = f"{prefix}{key}"
            if isinstance(value, Mapping) and name not in self._placed:
                yield from self._flatten(value, f"{name}.")
            else:
                yield name, value


def _fill(word: str, values: Mapping[str, Any]) -> str:
    # Inside a longer word, such as a path, a style's quotes would do harm.
    return _PLACE_OR_ESCAPE.sub(lambda found: found[1] or STYLES["argparse"].text(values[found[2]]), word)


def _split(line: str) -> list[str]:
    line = line.replace("\\\n", " ")
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ValueError(f"Cannot split the command into words: {str(error).lower()}.") from None
    if operator := _SHELL_OPERATOR.search(_QUOTED.sub("_", line)):
        raise ValueError(
            f"The command has {operator[0]!r}, but runs without a shell. "
            "Put it in quotes to pass it on, or move the line into a script."
        )
    return words


def _hint(name: object, known: Collection[str]) -> str:
    nearest = get_close_matches(str(name), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known) or 'none'}."
