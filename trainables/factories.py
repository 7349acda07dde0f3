"""Find the user's model or data function by name, and choose the arguments to call it with."""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from schuss.common import import_file

from .settings import unknown_name_error


def is_function_name(name: str) -> bool:
    """Return whether a name has the form `file.py:function` or `package.module:function`."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def import_function(name: str, root: Path) -> Callable[..., Any]:
    """Import `file.py:function`, with the file relative to `root`, or `package.module:function`."""
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        module = importlib.import_module(source)
    elif (file := (root / source).resolve()).is_file():
        module = import_file(file)
    else:
        raise ValueError(f"There is no file {file}.")
    functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    if not callable(function := getattr(module, attribute, None)):
        raise unknown_name_error(f"function in {source}", attribute, functions)
    return function


def choose_arguments(
    function: Callable[..., Any],
    group: str,
    options: Mapping[str, Any],
    available: Mapping[str, Any],
    own_keys: Collection[str] = ("name",),
) -> dict[str, Any]:
    """Return the keyword arguments for a model or data function.

    Args:
        function: The function to be called.
        group: "model" or "data", for error messages.
        options: The group's keys in the config. All are passed, unless the function takes `config` and
            reads them from there.
        available: Values that are passed only if the function has an argument of that name.
        own_keys: The group's keys that Schuss reads itself, for suggestions in error messages.

    Example:
        >>> choose_arguments(lambda width, outputs: None, "model", {"width": 8}, {"outputs": 3, "config": {}})
        {'outputs': 3, 'width': 8}
    """
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    arguments = {key: value for key, value in available.items() if key in named}
    for key, value in options.items():
        if key in named or takes_any:
            arguments[key] = value
        elif "config" not in arguments:
            known = [*own_keys, *(name for name in named if name not in available)]
            raise unknown_name_error("config key", f"{group}.{key}", [f"{group}.{name}" for name in known])
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ValueError(f"The {group} function needs `{name}`: give `{group}.{name}` in the config.")
    return arguments
