"""Writes a trial's values into its own copy of a script's YAML, JSON or TOML file."""

import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
import yaml

_MAPPING, _MERGE, _STRING = (f"tag:yaml.org,2002:{name}" for name in ("map", "merge", "str"))


class ConfigFile:
    """A script's config file, by its path from the study's folder.

    Raises:
        ValueError: If the path or the suffix cannot be used, or the file in `folder` cannot be parsed.
    """

    def __init__(self, name: str, folder: Path | None) -> None:
        self._path = Path(name)
        self._folder = folder
        if self._path.is_absolute() or ".." in self._path.parts:
            raise ValueError(
                f"config_file must be a relative path inside the study's folder, and {name} is not."
            )
        if self._path.suffix.lower() not in _MERGERS:
            raise ValueError(f"config_file must end in one of {', '.join(_MERGERS)}, and {name} does not.")
        if folder:
            self._merged_text(folder, {})

    def write(self, config: Mapping[str, Any], working_folder: Path) -> None:
        """Replace the file in the trial's folder with one that has the trial's values."""
        if self._folder and working_folder.resolve() == self._folder.resolve():
            raise ValueError(
                f"config_file needs a folder for each trial, or it would overwrite {self._path}."
            )
        text = self._merged_text(working_folder, _active(config))
        parent = working_folder
        for part in self._path.parent.parts:
            parent /= part
            _make_own_folder(parent)
        # The copy may be a link to the user's own file.
        (working_folder / self._path).unlink(missing_ok=True)
        (working_folder / self._path).write_text(text, encoding="utf-8")

    def _merged_text(self, folder: Path, values: dict[str, Any]) -> str:
        path = folder / self._path
        try:
            text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
            return _MERGERS[path.suffix.lower()](text, values)
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"Cannot put values into the config_file {self._path}: {reason}") from None


def _make_own_folder(folder: Path) -> None:
    """Create a folder. A link to one becomes a folder of links, so that no write reaches the original."""
    entries = list(folder.resolve().iterdir()) if folder.is_symlink() and folder.is_dir() else []
    if folder.is_symlink():
        folder.unlink()
    folder.mkdir(exist_ok=True)
    for entry in entries:
        (folder / entry.name).symlink_to(entry)


def _active(value: Any) -> Any:
    """Return plain Python values without the inactive parameters, for which the file's values stay."""
    if isinstance(value, Mapping):
        return {key: _active(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_active(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _merge(document: Any, values: dict[str, Any]) -> Any:
    if not isinstance(document, MutableMapping):
        raise ValueError("it must hold a mapping of names to values.")
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(document.get(str(key)), MutableMapping):
            _merge(document[str(key)], value)
        elif value != {} or str(key) not in document:
            document[str(key)] = value
    return document


def _merge_json(text: str, values: dict[str, Any]) -> str:
    return json.dumps(_merge(json.loads(text.strip() or "{}"), values), indent=2) + "\n"


def _merge_toml(text: str, values: dict[str, Any]) -> str:
    return tomlkit.dumps(_merge(tomlkit.parse(text), values))


def _merge_yaml(text: str, values: dict[str, Any]) -> str:
    # Working on nodes keeps tags, aliases and the spelling of values, which each loader reads its own way.
    root = yaml.compose(text, yaml.SafeLoader) or yaml.MappingNode(_MAPPING, [])
    if isinstance(root, yaml.ScalarNode) and not root.value:
        root = yaml.MappingNode(_MAPPING, [])
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must hold a mapping of names to values.")
    anchors: dict[yaml.Node, tuple[yaml.Node, int]] = {}
    _find_anchors(root, anchors)
    _merge_nodes(root, values, anchors)
    return str(yaml.serialize(root, allow_unicode=True))


def _find_anchors(node: yaml.Node, anchors: dict[yaml.Node, tuple[yaml.Node, int]]) -> None:
    """Note where each node is first written. Any other place that holds it is an alias."""
    if isinstance(node, yaml.CollectionNode):
        for index, item in enumerate(node.value):
            child = item[1] if isinstance(item, tuple) else item
            if child not in anchors:
                anchors[child] = node, index
                _find_anchors(child, anchors)


def _merge_nodes(
    mapping: yaml.Node, values: dict[str, Any], anchors: dict[yaml.Node, tuple[yaml.Node, int]]
) -> None:
    """Set values as an edit by hand would: aliases follow their anchor, but not the other way round."""
    for key, value in values.items():
        names = [name.value for name, _ in mapping.value]
        index = names.index(str(key)) if str(key) in names else len(names)
        old = _lookup(mapping, str(key))
        is_anchor = old is not None and anchors.get(old) == (mapping, index)
        new: yaml.Node
        if isinstance(value, dict) and isinstance(old, yaml.MappingNode):
            new = old if is_anchor else yaml.MappingNode(old.tag, list(old.value))
            _merge_nodes(new, value, anchors)
        else:
            new = _node(value)
            if old is not None and is_anchor and type(old) is type(new):
                vars(old).update(vars(new))
                new = old
        name = mapping.value[index][0] if index < len(names) else _node(key)
        mapping.value[index : index + 1] = [(name, new)]


def _lookup(node: yaml.Node, key: str) -> yaml.Node | None:
    """Return a mapping's value for a key, which may come from a `<<` merge."""
    if isinstance(node, yaml.SequenceNode):
        found = [_lookup(item, key) for item in node.value]
    elif isinstance(node, yaml.MappingNode):
        found = [value for name, value in node.value if name.value == key]
        found += [_lookup(value, key) for name, value in node.value if name.tag == _MERGE]
    else:
        return None
    return next(filter(None, found), None)


class _Representer(yaml.representer.SafeRepresenter):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Without quotes, some loaders would read the text "1e3" as a number.
        return super().represent_scalar(tag, value, '"' if tag == _STRING else style)


def _node(value: Any) -> yaml.Node:
    return _Representer(sort_keys=False).represent_data(value)


_MERGERS = {".yaml": _merge_yaml, ".yml": _merge_yaml, ".json": _merge_json, ".toml": _merge_toml}
