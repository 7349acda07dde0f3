"""Defines the forms in which programs expect their parameters."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


def _plain(value: Any) -> str:
    if isinstance(value, bool | list | tuple | Mapping):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return str(value)


def _hydra(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_hydra(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else _plain(value)
    is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    if is_word and value.lower() not in ("true", "false", "null", "inf", "nan"):
        return value
    # In Hydra's quotes a backslash is special only in front of a quote, the closing one too.
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
    return f"'{escaped}'"


class Style(NamedTuple):
    """How a program expects the name and the value of a parameter."""

    option: Callable[[str], str]
    text: Callable[[Any], str]
    bare_flags: bool  # Whether true is the option alone, and false is its absence.


STYLES = {
    "argparse": Style(lambda name: f"--{name}", _plain, bare_flags=True),
    "hyphens": Style(lambda name: f"--{name.replace('_', '-')}", _plain, bare_flags=True),
    "explicit": Style(lambda name: f"--{name}", _plain, bare_flags=False),
    "hydra": Style(lambda name: name, _hydra, bare_flags=False),
}
