"""The config of the built-in trainable: its keys, defaults and ranges."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from schuss.common import did_you_mean

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
TaskName = Literal["classification", "regression"]


def unknown_name_error(what: str, name: object, known: Collection[str]) -> ValueError:
    """Return the error for a name that is not in `known`. It suggests the nearest name that is."""
    return ValueError(f"Unknown {what} {name!r}. {did_you_mean(name, known, sentence=True)}")


class NamedComponent(BaseModel):
    """Names a model or a data set. The other keys of its group are the arguments of its function."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    name: str

    @property
    def options(self) -> dict[str, Any]:
        """Return the keys that are passed on to the function."""
        return self.model_extra or {}


class ModelSettings(NamedComponent):
    """Holds the config's `model` group."""

    name: str = "mlp"


class DataSettings(NamedComponent):
    """Holds the config's `data` group."""

    task: TaskName | None = None
    classes: Annotated[int, Field(ge=2)] | None = None
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    test: Fraction = 0.1
    split_seed: Annotated[int, Field(ge=0)] = 0
    normalize: bool | None = None


_name_or_group = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)


class TrainSettings(BaseModel):
    """Holds a checked config of the built-in trainable. docs/training.md explains the keys."""

    model_config = ConfigDict(allow_inf_nan=False)

    data: Annotated[DataSettings, _name_or_group]
    model: Annotated[ModelSettings, _name_or_group] = ModelSettings()
    epochs: Count = 10
    batch_size: Count | Literal["all"] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None

    optimizer: Literal[
        "sgd", "momentum", "nag", "torch_momentum", "torch_nag", "adagrad", "adadelta", "rmsprop", "adamw"
    ] = "nag"
    lr: NonNegative | None = None
    momentum: Fraction | None = None
    dampening: Fraction | None = None
    weight_decay: NonNegative = 0.0
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    rho: Fraction | None = None
    eps: Positive | None = None
    evaluate_at: Literal["true_weights", "look_ahead"] = "true_weights"
    max_grad_norm: Positive | None = None
    label_smoothing: Fraction = 0.0

    schedule: Literal["constant", "step", "exponential", "cosine"] = "constant"
    warmup_epochs: NonNegative = 0.0
    decay: Annotated[float, Field(gt=0, le=1)] = 0.1
    decay_epochs: Positive | None = None

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool = False
    cuda_graph: bool | None = None
    checkpoint_seconds: NonNegative = 10.0

    @property
    def betas(self) -> tuple[float, float]:
        return self.beta1, self.beta2


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a config to built-in types, so that a file which holds it loads with `weights_only`."""

    def from_numpy(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise ValueError(f"The config holds {value!r}. Give a function by its name, as file.py:function.")
        return value.tolist()

    return to_jsonable_python(dict(config), fallback=from_numpy)


def read_settings(config: Mapping[str, Any]) -> TrainSettings:
    """Check a trial's config and fill in the defaults.

    Args:
        config: The config. A value of None, which an inactive parameter has, means the default.

    Raises:
        ValueError: If a key is unknown or a value is not allowed.

    Example:
        >>> read_settings({"data": "digits", "epochs": None}).epochs
        10
    """
    for key in config:
        if key not in TrainSettings.model_fields:
            error = unknown_name_error("config key", key, TrainSettings.model_fields)
            raise ValueError(f"{error} Arguments of the model or the data go under `model` or `data`.")
    active = _without_none(config)
    for group in ("model", "data"):
        if isinstance(active.get(group), Mapping):
            active[group] = _without_none(active[group])
    try:
        return TrainSettings.model_validate(active)
    except ValidationError as error:
        raise _readable_error(error.errors()[0]) from None


def _without_none(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if value is not None}


def _readable_error(problem: Mapping[str, Any]) -> ValueError:
    path = problem["loc"]
    key = ".".join(path) if path[0] in ("model", "data") else path[0]
    if problem["type"] == "missing":
        return ValueError(f"The config needs `{key}`. Use digits, an .npz file, an IDX folder or my.py:load.")
    if problem["type"] == "literal_error":
        choices = TaskName if key == "data.task" else TrainSettings.model_fields[key].annotation
        return unknown_name_error(key, problem["input"], get_args(choices))
    if key == "batch_size":
        return ValueError(f"batch_size is {problem['input']!r}: it should be a positive integer or 'all'.")
    return ValueError(f"{key} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}.")
