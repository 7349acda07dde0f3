"""The built-in PyTorch trainable, the models that it trains, and the `Momentum` and `NAG` optimizers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loop import train
    from .optimizers import NAG, Momentum
    from .trained import evaluate, export_model, load_model

__all__ = ["NAG", "Momentum", "evaluate", "export_model", "load_model", "train"]

# Importing torch takes seconds, so it waits until one of the names is used.
_MODULES = {
    "NAG": "optimizers",
    "Momentum": "optimizers",
    "evaluate": "trained",
    "export_model": "trained",
    "load_model": "trained",
    "train": "loop",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
