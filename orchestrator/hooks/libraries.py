"""Seeds the random generators of a trial, and notes which large libraries it imports.

A trial must draw the same numbers whether a library was loaded before its process was forked or in it.
Some libraries draw numbers as they load, so the generators are put back after each such import.
"""

import random
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

# Slow to import, and the same after an import whatever the trial and its folder.
LIBRARIES = frozenset(
    [
        "accelerate",
        "datasets",
        "lightning",
        "matplotlib",
        "mlflow",
        "numpy",
        "pandas",
        "peft",
        "pytorch_lightning",
        "ray",
        "rich",
        "scipy",
        "sklearn",
        "timm",
        "torch",
        "torchaudio",
        "torchmetrics",
        "torchvision",
        "transformers",
    ]
)


class _Generator(NamedTuple):
    seed: str
    get_state: str
    set_state: str


_GENERATORS = {
    random.__name__: _Generator("seed", "getstate", "setstate"),
    "numpy.random": _Generator("seed", "get_state", "set_state"),
    "torch": _Generator("manual_seed", "get_rng_state", "set_rng_state"),
}


class LibraryWatcher:
    """An import finder that wraps the outermost import of each module of the `LIBRARIES`."""

    def __init__(self) -> None:
        self.imported: list[str] = []
        self.is_importing = False
        self._seed = 0
        self._thread = threading.get_ident()
        sys.meta_path.insert(0, self)

    def seed(self, seed: int) -> None:
        """Seed the generators that are loaded, and each other one as soon as it loads."""
        self._seed = seed
        for name in _loaded_generators():
            _call(name, "seed", seed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (
            self.is_importing
            or name.partition(".")[0] not in LIBRARIES
            or threading.get_ident() != self._thread
        ):
            return None
        self.is_importing = True  # other finders may search again from the start
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.is_importing = False
        if spec and spec.loader and "-packages" in (spec.origin or ""):  # and not the user's own checkout
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        if self.is_importing:
            loader.exec_module(module)
            return
        name, states = module.__name__, {name: _call(name, "get_state") for name in _loaded_generators()}
        self.is_importing = True
        try:
            loader.exec_module(module)
            for generator in _loaded_generators():
                if generator in states:
                    _call(generator, "set_state", states[generator])
                else:
                    _call(generator, "seed", self._seed)
            self.imported.append(name)
        finally:
            self.is_importing = False


class _Loader:
    """Stands in for a module's loader until the module is executed."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._execute(self._loader, module)


def _loaded_generators() -> list[str]:
    """Return the generators that are loaded. A module that is still loading may lack its functions."""
    return [
        name
        for name, functions in _GENERATORS.items()
        if name in sys.modules and all(function in vars(sys.modules[name]) for function in functions)
    ]


def _call(generator: str, action: str, *arguments: Any) -> Any:
    return getattr(sys.modules[generator], getattr(_GENERATORS[generator], action))(*arguments)
