"""The types that a study file's values have, and how a section of the file is checked."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from schuss.common import did_you_mean

Keys = tuple[Any, ...]  # the path to a value, such as ("space", "lr", "low")

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_DURATION_PART = re.compile(r"([0-9]*\.?[0-9]+) *(second|sec|s|minute|min|m(?!s)|hour|hr|h|day|d)s? *")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _no_boolean(value)
    text = value.strip().lower()
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{value!r} is no duration; write it like 90s, 30m, 2h or 1d 12h")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


Duration = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds, json_schema_input_type=float | str)
]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
Integer = Annotated[int, BeforeValidator(_no_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
Mode = Annotated[
    Literal["min", "max"], BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)
]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class SettingError(ValueError):
    """A value of the study file is wrong. The reader of the file adds its line."""

    def __init__(self, keys: Keys, problem: str) -> None:
        super().__init__(problem)
        self.keys = keys


class Section(BaseModel):
    """A mapping of the study file, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


AnySection = TypeVar("AnySection", bound=Section)


def validate(section: type[AnySection], data: dict[Any, Any], at: Keys = ()) -> AnySection:
    """Build a section from the values at these keys. Raises SettingError for the most telling fault."""
    try:
        return section.model_validate(data)
    except ValidationError as invalid:
        # A mistyped key also causes a missing one, and is the better hint.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    keys, value = [], data
    for key in error["loc"]:  # pydantic also lists the members of unions here
        if (isinstance(value, list) and isinstance(key, int)) or (isinstance(value, dict) and key in value):
            keys.append(key)
            value = value[key]
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] == "extra_forbidden":
        problem = f"unknown key; {did_you_mean(keys[-1], keys_of(_section_at(section, keys[:-1])))}"
    elif error["type"] == "missing":
        problem = f"{error['loc'][-1]} is missing"
        problem += ": min or max" if error["loc"] == ("mode",) else ""
    elif error["type"] == "model_type":
        problem = "must be a mapping"
    elif error["type"] != "value_error" and keys[:1] != ["env"]:
        problem += f", not {error['input']!r:.60}"
    raise SettingError((*at, *keys), problem)


def keys_of(section: type[BaseModel]) -> list[str]:
    """Return the keys of a section, as they are written in a study file."""
    return [field.alias or name for name, field in section.model_fields.items()]


def _section_at(section: type[BaseModel], keys: list[Any]) -> type[BaseModel]:
    for key in keys:
        if key in section.model_fields:  # and not a place in a list
            section = next(_sections_in(section.model_fields[key].annotation), section)
    return section


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for part in get_args(annotation):
        yield from _sections_in(part)
