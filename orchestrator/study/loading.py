"""A study file as a whole: checked settings, a search space and the place of its code."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from schuss.orchestrator.command import Command
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.model.history import History
from schuss.orchestrator.storage.storage import NoSuchStudy, Storage, open_storage
from schuss.orchestrator.study.definition import config_restorer
from schuss.orchestrator.study.document import Document
from schuss.orchestrator.study.schema import Settings, keys_of, validate
from schuss.orchestrator.study.sources import Sources, check_trainable, find_sources
from schuss.orchestrator.study.space import read_space
from schuss.searchers.constraints import Constraint, Region, split_constraints
from schuss.searchers.space import Space, SpaceError


@dataclass(frozen=True)
class StudyFile:
    document: Document
    settings: Settings
    space: Space
    overrides: tuple[str, ...]

    @classmethod
    def load(cls, path: Path, overrides: Iterable[str] = ()) -> "StudyFile":
        overrides = tuple(overrides)
        document = Document.read(path, overrides)
        settings = validate(Settings, _as_meant(document), document)
        study = cls(document, settings, read_space(document), overrides)
        study._check_settings_against_space()
        return study

    @cached_property
    def folder(self) -> Path:
        return self.document.path.absolute().parent.resolve()

    @cached_property
    def storage(self) -> Storage:
        return open_storage(self.settings.storage, self.settings.name, self.folder)

    @cached_property
    def command(self) -> Command | None:
        line = self.settings.command
        return None if line is None else Command(line, self.settings.command_style)

    @cached_property
    def sources(self) -> Sources:
        entry = self.command.words if self.command else [self.settings.trainable or ""]
        # Such as `model: my.py:build`.
        functions = [text for text in self.space.constants.values() if isinstance(text, str) and ":" in text]
        return find_sources([*entry, *functions], self.folder)

    def history(self, keep_reports: bool = False) -> History:
        self.storage.require()
        history = self.storage.read(keep_reports)
        if not history.run:
            raise NoSuchStudy(f"{self.settings.name} has not run yet")
        return history

    def trial_config(self, suggested: dict[str, Any]) -> dict[str, Any]:
        epochs = self.settings.epochs
        return suggested if epochs is None else {**suggested, "epochs": epochs}

    @cached_property
    def restore(self) -> Callable[[Any], Any]:
        """Gives a config from the journal the keys that it had before."""
        return config_restorer(self.settings.space)

    @cached_property
    def constraints(self) -> tuple[list[Constraint], list[Constraint]]:
        """Those on parameters, and those on results."""
        return split_constraints(self.space, self.settings.constraints)

    def complete(self, values: Mapping[str, Any], fill: Any = None) -> dict[str, Any]:
        """A whole config with these values. Raises ValueError if the space or a constraint forbids them."""
        fill = np.full(len(self.space.parameters), 0.5) if fill is None else fill
        point, config = self.space.complete(values, fill)
        if broken := Region(self.space, self.constraints[0]).broken_by(point, config):
            raise SpaceError(f"this config breaks the constraint {broken[0].text}")
        return config

    def check_code(self) -> None:
        try:
            if self.settings.trainable:
                check_trainable(self.settings.trainable, self.folder)
        except InputError as error:
            raise self.document.error(("trainable",), str(error)) from None

    def _check_settings_against_space(self) -> None:
        settings, error = self.settings, self.document.error
        if settings.epochs is not None and "epochs" in settings.space:
            raise error(("space", "epochs"), "is also set at the top of the file; keep one of the two")
        if settings.gamma is not None and settings.searcher != "tpe":
            raise error(("gamma",), "is a setting of searcher: tpe")
        if "CUDA_VISIBLE_DEVICES" in settings.env:
            raise error(("env", "CUDA_VISIBLE_DEVICES"), "Ray hands out the GPUs; set resources.gpus instead")
        try:
            on_parameters, _ = self.constraints
        except ValueError as fault:
            raise error(("constraints",), str(fault)) from None
        for index, point in enumerate(settings.start):
            try:
                self.space.check_start(point)
                named = {*self.space.flatten(point), *self.space.constants}
                if on_parameters and all(rule.names <= named for rule in on_parameters):
                    self.complete(point)
            except SpaceError as fault:
                raise error(("start", index, *([fault.name] if fault.name else [])), fault.reason) from None
        try:
            if self.command:
                self.command.check(self.trial_config(self.space.constants | self.space.parameters))
        except ValueError as fault:
            raise error(("command",), str(fault)) from None


def _as_meant(document: Document) -> dict[Any, Any]:
    """Drops keys that were left empty, and takes names as they were typed: `1.10` is not `1.1`."""

    def typed(value: Any, *keys: Any) -> Any:
        return document.texts.get(keys, value)

    data = {
        key: value
        for key, value in document.data.items()
        if value is not None or key not in keys_of(Settings)
    }
    data = {"name": document.path.stem} | data
    for key in data.keys() & {"name", "metric", "storage"}:
        data[key] = typed(data[key], key)
    for key in data.keys() & {"env", "mlflow"}:
        if isinstance(data[key], dict):
            data[key] = {name: typed(value, key, name) for name, value in data[key].items()}
    if isinstance(data.get("mlflow"), dict):
        data["mlflow"] = {key: text or None for key, text in data["mlflow"].items()}
    if isinstance(data.get("command"), list):
        data["command"] = [typed(word, "command", index) for index, word in enumerate(data["command"])]
    return data
