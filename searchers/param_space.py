"""A Tuner's `param_space`: the objects that Tune hides in it, and a JSON form for restoring.

Before a searcher sees `param_space`, Tune replaces every object that is not a number, a string or None
with a placeholder tuple. It puts the objects back into each suggested config. Start points, conditions
and constraints need the real objects, so the search works on those, and suggestions get their
placeholders back.

This is the only module of the searchers that relies on Ray's internals: see `_hidden_objects` and the
two placeholder tokens.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import sample

from schuss.searchers.domains import Normal, read_domain, read_space
from schuss.searchers.parameters import (
    Choice,
    Conditional,
    Float,
    Guessed,
    Int,
    MomentumFloat,
    SpaceError,
    same,
)
from schuss.searchers.space import Config, Space, holds_parameter

_OBJECT_TOKEN, _FUNCTION_TOKEN = "__ref_ph", "__fn_ph"

# For each kind of node in the JSON form: its class, and the attributes that are its arguments.
_NODES: dict[str, tuple[type, tuple[str, ...]]] = {
    "float": (Float, ("low", "high", "log", "step")),
    "int": (Int, ("low", "high", "log", "step")),
    "momentum": (MomentumFloat, ("low", "high", "lr")),
    "normal": (Normal, ("mean", "sd", "step")),
    "choice": (Choice, ("values",)),
    "when": (Conditional, ("parent", "values", "parameter")),
    "guess": (Guessed, ("value", "parameter")),
}


class ParamSpace:
    """Translates between the `param_space` that Tune hands to a searcher and a Schuss `Space`.

    Args:
        config: The `param_space`, which may hold Tune's placeholders.

    Attributes:
        space: The search space, with the real objects.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._hidden = config
        self._revealed = _reveal(config, _hidden_objects())
        self.space = read_space(self._revealed)

    def with_placeholders(self, config: Config) -> Config:
        """Return a suggested config as Tune expects it, with a placeholder for each hidden object."""
        return _hide(config, self._hidden, self._revealed)

    def to_json(self) -> Any:
        """Return the space as JSON, or None if it holds objects, which only `param_space` can supply."""
        try:
            return _encode(self._hidden)
        except _NotJSON:
            return None

    @classmethod
    def from_json(cls, saved: Any) -> "ParamSpace":
        """Rebuild the space from what `to_json` returned."""
        return cls(_decode(saved))


def _hidden_objects() -> dict[Any, Any]:
    """Return the objects that the running `Tuner.fit()` has hidden, by their placeholders.

    Tune has no public way to ask for them, and keeps them only in a local variable of `tune.run`.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(tune.run).__code__:
        frame = frame.f_back
    try:
        by_path = frame.f_locals["placeholder_resolvers"] if frame else {}
        resolvers = {each.get_placeholder(): each for group in by_path.values() for each in group}
        return {key: each.resolve() for key, each in resolvers.items() if key[0] == _OBJECT_TOKEN}
    except (AttributeError, KeyError, TypeError):  # another version of Ray; `_reveal` warns if it matters
        return {}


def _is_placeholder(node: Any, token: str) -> bool:
    return type(node) is tuple and len(node) == 2 and isinstance(node[0], str) and node[0] == token


def _reveal(node: Any, objects: Mapping[Any, Any]) -> Any:
    """Return a copy of a part of `param_space` with the real object in the place of each placeholder."""
    if _is_placeholder(node, _FUNCTION_TOKEN):
        return tune.sample_from(
            lambda config: None
        )  # so that `read_space` refuses it by the parameter's name
    if _is_placeholder(node, _OBJECT_TOKEN):
        if node not in objects:
            warnings.warn(
                "Ray Tune hides the objects in param_space, so start, when and constraints cannot use them. "
                "Pass the space to the searcher instead.",
                stacklevel=1,
            )
            return node
        if holds_parameter(objects[node], lambda item: item):
            raise SpaceError(
                f"Ray Tune treats {objects[node]!r} in param_space as a constant; "
                "use tune.uniform, tune.randint or tune.choice, or pass the space to the searcher"
            )
        return _plain(objects[node])
    if isinstance(node, sample.Categorical):
        revealed = copy.copy(node)
        revealed.categories = _reveal(node.categories, objects)
        return revealed
    if type(node) is dict:
        return {key: _reveal(item, objects) for key, item in node.items()}
    return type(node)(_reveal(item, objects) for item in node) if type(node) in (list, tuple) else node


def _plain(value: Any) -> Any:
    """Return a NumPy scalar as the Python number or string that it stands for."""
    return value.item() if isinstance(value, np.generic) else value


def _hide(value: Any, hidden: Any, revealed: Any) -> Any:
    """Undo `_reveal` for one part of a config, given that part of the space in both forms."""
    if _is_placeholder(hidden, _OBJECT_TOKEN):
        return hidden
    if isinstance(hidden, sample.Categorical):
        for original, category in zip(hidden.categories, revealed.categories, strict=True):
            if same(value, _plain(category), strict=True):
                return _hide(value, original, category)
    if type(hidden) is dict:
        return {key: _hide(item, hidden[key], revealed[key]) for key, item in value.items()}
    if type(hidden) in (list, tuple):
        return type(hidden)(map(_hide, value, hidden, revealed))
    return value


def match_copies(start: Any, space: Space) -> Any:
    """Return a start point in which each object is replaced by the space's copy of it.

    Tune copies `param_space` and pickles the searcher, so an object without `__eq__`, such as
    `nn.ReLU()`, is no longer equal to the one in a start point.
    """
    if not isinstance(start, Mapping):
        return start  # `Space.complete` refuses it
    matched = space.flatten(start)
    for name, value in matched.items():
        kind = space.parameters.get(name)
        options = kind.values if isinstance(kind, Choice) else [space.constants.get(name, value)]
        if not any(same(value, option) for option in options):
            copies = [option for option in options if _describe(option) == _describe(value)]
            matched[name] = copies[0] if len(copies) == 1 else value
    return matched


def _describe(value: Any) -> str:
    """Return a text that is the same for an object and its copies."""
    attributes = None if isinstance(value, type) else getattr(value, "__dict__", None)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr((type(value), value, attributes)))


class _NotJSON(Exception):
    """Signals an object that has no JSON form."""


def _encode(node: Any) -> Any:
    """Return a node as JSON. Anything but a list or a scalar becomes {kind: arguments}."""
    if _is_placeholder(node, _OBJECT_TOKEN):
        raise _NotJSON  # even a NumPy integer: Tune cannot restore a trial that has a plain value there
    node = _plain(read_domain(node))
    if node is None or type(node) in (str, int, float, bool):
        return node
    if type(node) is list:
        return [_encode(item) for item in node]
    if type(node) is tuple:
        return {"tuple": _encode(list(node))}
    if type(node) is dict:
        return {"dict": [_encode([key, item]) for key, item in node.items()]}
    for name, (kind, attributes) in _NODES.items():
        if type(node) is kind:
            return {name: [_encode(getattr(node, attribute)) for attribute in attributes]}
    raise _NotJSON


def _decode(saved: Any) -> Any:
    if isinstance(saved, list):
        return [_decode(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    ((name, arguments),) = saved.items()
    if name in _NODES:
        return _NODES[name][0](*_decode(arguments))
    return {"tuple": tuple, "dict": dict}[name](_decode(arguments))
