"""Turns the `space` of a study file into the searchers' parameters."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from schuss.common import did_you_mean
from schuss.orchestrator.study.document import Document, Keys
from schuss.orchestrator.study.schema import Integer, Number, Section, validate
from schuss.searchers.space import Choice, Float, Int, Space, SpaceError, guess, momentum, when


class _Parameter(Section):
    type: str
    guess: Any = None
    when: dict[str, Any] = Field(default_factory=dict)

    def build(self) -> Any:
        raise NotImplementedError


class _Float(_Parameter):
    low: Number
    high: Number
    log: bool = False
    step: Number | None = None

    def build(self) -> Any:
        return Float(self.low, self.high, self.log, self.step)


class _Int(_Parameter):
    low: Integer
    high: Integer
    log: bool = False
    step: Integer = 1

    def build(self) -> Any:
        return Int(self.low, self.high, self.log, self.step)


class _Momentum(_Parameter):
    low: Number
    high: Number
    lr: str | None = None

    def build(self) -> Any:
        return momentum(self.low, self.high, self.lr)


class _Choice(_Parameter):
    values: Annotated[list[Any], Field(strict=True)]

    def build(self) -> Any:
        return Choice(self.values)


KINDS: dict[str, type[_Parameter]] = {"float": _Float, "int": _Int, "choice": _Choice, "momentum": _Momentum}


def read_space(document: Document) -> Space:
    nested = {key: _read(node, ("space", key), document) for key, node in document.data["space"].items()}
    try:
        space = Space(nested)
    except SpaceError as error:
        raise document.error(("space", *(error.name or "").split(".")), error.reason) from None
    if not space.parameters:
        example = "lr: {type: float, low: 1e-4, high: 1, log: true}"
        raise document.error(("space",), f"has only constants; a parameter looks like {example}")
    return space


def stored_space(settings: dict[str, Any]) -> Space:
    """The space of the settings in a journal."""
    return read_space(Document(Path(settings["name"]), settings))


def _read(node: Any, keys: Keys, document: Document) -> Any:
    if isinstance(node, list):
        return [_read(item, (*keys, index), document) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("type"), str) and node["type"] in KINDS:
        return _read_parameter(node, keys, document)
    _refuse_mistyped_parameter(node, keys, document)
    return {key: _read(item, (*keys, key), document) for key, item in node.items()}


def _read_parameter(node: dict[Any, Any], keys: Keys, document: Document) -> Any:
    described = validate(KINDS[node["type"]], node, document, keys)
    try:
        parameter = described.build()
        if "guess" in node:
            parameter = guess(described.guess, parameter)
        for parent, values in described.when.items():
            parameter = when(parent, values if isinstance(values, list) else [values], parameter)
    except SpaceError as error:
        raise document.error(keys, error.reason) from None
    return parameter


def _refuse_mistyped_parameter(node: dict[Any, Any], keys: Keys, document: Document) -> None:
    """As a constant, such a mapping would go untuned without a word."""
    plain = {str(key).lower() for key, value in node.items() if not isinstance(value, dict)}
    has_kind = bool(plain & {"type", "distribution"})
    is_range = {"low", "high"} <= plain or (has_kind and bool(plain & {"low", "high", "lower", "upper"}))
    is_range |= has_kind and {"min", "max"} <= plain
    is_choice = bool(plain & {"values", "choices"}) and len(node.keys() - {"when"}) <= 1 + has_kind
    if is_range or is_choice or any(str(key).startswith("type:") for key in node):
        if "type" in plain and "type" in node:
            raise document.error(
                (*keys, "type"), f"{node['type']!r} is unknown; {did_you_mean(node['type'], KINDS)}"
            )
        kind = "choice" if is_choice else "float or type: int"
        raise document.error(keys, f"looks like a parameter, but has no type; add type: {kind}")
    if isinstance(node.get("when"), dict):
        raise document.error((*keys, "when"), "belongs on each parameter, not on a group")
