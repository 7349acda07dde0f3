"""Loads the user's trainable and calls it in the way that its kind needs."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from schuss.orchestrator.hooks.ray_tune import is_tune_class, run_tune_class
from schuss.orchestrator.model.messages import Task
from schuss.orchestrator.worker.reporter import Reporter

Trainable = Callable[[dict[str, Any]], Any]


def load(task: Task) -> Trainable:
    if task.command is not None:
        from schuss.orchestrator.command import Command

        return partial(Command(task.command, task.command_style).run, metric=task.metric)
    assert task.trainable
    location, _, name = task.trainable.rpartition(":")
    sys.argv = [location]  # for a module that parses its arguments as it loads
    sys.path.insert(0, str(Path.cwd()))
    module = (
        _import_file(Path(location).absolute())
        if location.endswith(".py")
        else importlib.import_module(location)
    )
    trainable: Any = reduce(getattr, name.split("."), module)
    if not callable(trainable):
        raise TypeError(f"{name} is no function, but {type(trainable).__name__}")
    return trainable


def _import_file(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    if root != file.parent:  # in a package, whose relative imports must work
        sys.path.append(str(root))
    if name in sys.modules:
        name = f"{name}_trainable"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(trainable: Trainable, reporter: Reporter) -> Any:
    """Runs the trial to its end, and returns what it returned."""
    if is_tune_class(trainable):
        return run_tune_class(trainable, reporter)
    result = trainable(reporter.call.config)
    if not inspect.isgenerator(result):
        return result
    with closing(result):
        return _drain(result, reporter)


def _drain(epochs: Generator[Any, Any, Any], reporter: Reporter) -> Any:
    while True:
        try:
            values = next(epochs)
        except StopIteration as end:
            return end.value
        reporter.report(values)
