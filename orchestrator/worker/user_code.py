"""Loads the user's trainable and calls it in the way that its kind needs."""

import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from functools import reduce
from pathlib import Path
from typing import Any

from schuss.common import import_file
from schuss.orchestrator.hooks.client import Client, StopTrial, stack_of
from schuss.orchestrator.hooks.ray_tune import is_tune_class, run_tune_class

Trainable = Callable[[dict[str, Any]], Any]


def load(reference: str, preloaded: Collection[str] = ()) -> Trainable:
    """Import `file.py:function` or `package.module:function`, as if Python had started in this folder."""
    location, _, name = reference.rpartition(":")
    is_file = location.endswith(".py")
    sys.argv = [location]  # for a module that parses its arguments as it loads
    sys.path.insert(0, str(Path.cwd()))
    _forget_shadowed(preloaded, {Path(), Path(location).parent if is_file else Path()})
    module = (
        import_file(location, first_on_path=True, fresh=True)
        if is_file
        else importlib.import_module(location)
    )
    trainable: Any = reduce(getattr, name.split("."), module)
    if not callable(trainable):
        raise TypeError(f"{name} is no function, but {type(trainable).__name__}")
    return trainable


def _forget_shadowed(preloaded: Collection[str], folders: set[Path]) -> None:
    """Let the user's `datasets.py` win over a module of that name which a library has brought in."""
    if not preloaded:
        return
    own = {
        path.stem
        for folder in folders
        for path in folder.iterdir()
        if path.stem in preloaded and (path.suffix == ".py" or (path / "__init__.py").exists())
    }
    for name in preloaded if own else ():
        if name.partition(".")[0] in own:
            del sys.modules[name]


def call(trainable: Trainable, trial: Client) -> Any:
    """Run the trial to its end, and return what it returned. Raises StopTrial if it is stopped."""
    if is_tune_class(trainable):
        return run_tune_class(trainable)
    result = trainable(trial.info.config)
    if not inspect.isgenerator(result):
        return result
    with closing(result):
        return _drain(result, trial)


def _drain(epochs: Generator[Any, Any, Any], trial: Client) -> Any:
    while True:
        try:
            values = next(epochs)
        except StopIteration as end:
            return end.value
        paused = []
        inner: Any = epochs
        while inspect.isgenerator(inner) and inner.gi_frame:
            paused.append(inner.gi_frame)
            inner = inner.gi_yieldfrom
        if not trial.report(values, "code", stack=stack_of(inspect.currentframe(), *paused)).goes_on:
            raise StopTrial
