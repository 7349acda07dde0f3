"""What the journal keeps of a study file, and which changes to it spoil a stored history."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from schuss.orchestrator.study.loading import StudyFile

_FIXED = ("metric", "mode", "score", "trainable", "command", "command_style", "epochs")
HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|pwd|credentials?|apikey|(api|access|secret|private|auth|wandb)_key(_id)?)$"
)
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|per|max)_token$")


def is_secret_name(name: str) -> bool:
    """Return whether a variable or a key is named like a secret, as `HF_TOKEN` is and `max_tokens` is not."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return _SECRET_NAME.search(words) is not None and not _SPECIAL_TOKEN.search(words)


def hide_credentials(text: str) -> str:
    """Blanks the user, password and query of every address in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s\"',}\]]+", rf"\1{HIDDEN}", text)


def shareable_text(study: "StudyFile") -> str:
    """The study file as it was typed, but for the values of `env` and the credentials in addresses."""
    text = study.document.source
    spans = {span for keys, span in study.document.spans.items() if _is_variable(keys)}
    for start, end in sorted(spans, reverse=True):
        text = f'{text[:start]}"{HIDDEN}"{text[len(text[:end].rstrip()) :]}' if end > start else text
    return hide_credentials(text)


def _is_variable(keys: tuple[Any, ...]) -> bool:
    return keys[:1] == ("env",) or (keys[:1] == ("kubernetes",) and "env" in keys and keys[-1] == "value")


def describe(study: "StudyFile") -> dict[str, Any]:
    """The settings without their secrets, in the form that they have after a trip through JSON."""
    settings = study.settings.model_dump(exclude={"kubernetes"})
    settings["env"] = dict.fromkeys(settings["env"], HIDDEN)
    settings["requirements"] = [hide_credentials(line) for line in settings["requirements"]]
    settings["mlflow"]["uri"] = settings["mlflow"]["uri"] and hide_credentials(settings["mlflow"]["uri"])
    for source in settings["warm_start"]:
        if isinstance(source, dict):
            source["uri"] = source["uri"] and hide_credentials(source["uri"])
    settings["objectives"] = list(zip(settings.pop("metrics"), settings.pop("modes"), strict=True))
    settings["metric"], settings["mode"] = settings["objectives"][0]
    settings["parameters"] = list(study.space.parameters)
    settings["constants"] = study.space.constants
    return json.loads(json.dumps(settings))


def breaking_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Each reason why the values of the old study's trials do not hold for the new one."""
    for key in _FIXED:
        if old[key] != new[key]:
            yield f"{key} was {old[key]!r} and is now {new[key]!r}"
    if old["objectives"][1:] != new["objectives"][1:]:
        yield f"the objectives were {old['objectives']} and are now {new['objectives']}"
    for name, value in new["constants"].items():
        if name in old["parameters"]:
            yield f"{name} was tuned and is now a constant"
        elif name in old["constants"] and old["constants"][name] != value and value == value:
            yield f"the constant {name} was {old['constants'][name]!r:.80} and is now {value!r:.80}"
    before, now = ({*study["parameters"], *study["constants"]} for study in (old, new))
    yield from (f"{name} is no longer in the space" for name in sorted(before - now))
    yield from (f"{name} is new, so the stored trials have no value for it" for name in sorted(now - before))


def config_restorer(nested_space: dict[str, Any]) -> Callable[[Any], Any]:
    """A function that undoes what JSON did to a config: it turned keys such as 0 into text."""
    keys = set(_keys(nested_space))
    others = {
        json.dumps(key): key for key in keys if not isinstance(key, str) and json.dumps(key) not in keys
    }

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return {others.get(key, key): restore(item) for key, item in value.items()}
        return [restore(item) for item in value] if isinstance(value, list) else value

    return restore if others else lambda config: config


def _keys(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
