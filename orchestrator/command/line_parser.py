"""Finds the named numbers in one line of output, and decides which of them is the metric.

Every quantifier in these patterns is possessive or bounded, so a line takes linear time.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

NUMBER = (
    r"[-+]?(?>[1-9]\d{0,2}(?:,\d{3})++(?:\.\d++)?|(?:\d++\.\d*+|\.\d++|\d++(?!,\d))(?:[eE][-+]?\d++)?"
    r"|(?ai:nan|inf(?:inity)?))"
)
_WRAPPER = r"(?:\w{1,12}\.)?(?i:tensor|(?:device)?array|b?float\d*+|u?int\d*+|decimal)\("
_VALUE = (
    rf"{_WRAPPER}(?:(?P<wrapped>{NUMBER})|[\['\"]++(?P<element>{NUMBER})[\]'\"]++)"
    r"(?:,(?:[^()]|\([^()]{0,20}+\)){0,200}+)?\)"
    rf"|<tf\.Tensor: shape=\(\), dtype=\w++, numpy=(?P<tensorflow>{NUMBER})>"
    rf"|[\['\"](?P<enclosed>{NUMBER})%?[\]'\"]"
    # What follows must not make it a word, a version, a file name, a time or the start of a change.
    rf"|(?P<plain>{NUMBER})(?!\w|\.\w|[:,]\d\d:|:\d| ?-{{1,2}}> ?[-\d]| ?→)"
)
_STRING = r"""(?:"(?:[^"\\]|\\.){0,2000}+"|'(?:[^'\\]|\\.){0,2000}+')"""
_NUMBER_GROUPS = ("plain", "enclosed", "wrapped", "element", "tensorflow")
_BARS = "|│┃"
# A word before one of these is the name of a field, as in "saved=True" and "params: 1.2M".
_FIELD = re.compile(r"=[^\s({\[]|: ?(?:\d|(?i:true|false|none|null|yes|no)\b)")
_FIELD_VALUE = re.compile(r"(?<=\w=)|(?<=\w=['\"])")
_UNIT = re.compile(r"(?<=\d )min\b")

# These words make the number after them an earlier value or a limit.
_QUALIFIER = re.compile(
    r"best|lowest|highest|min|max|minimum|maximum|previous|prev|old|target|threshold|baseline|initial"
)
# These words make the rest of the line a message about something else.
_EVENT = re.compile(
    r"sav(?:e|ed|es|ing)|checkpoint(?:ed|ing)?|load(?:ed|ing)|restor(?:ed|ing)|resum(?:e|ed|ing)"
    r"|improv(?:ed|ement|ing|e)|(?:early[-_]?)?stop(?:ped|ping)?|reducing|monitor(?:ing)?|before|sanity"
    r"|\w+warning|\w+error"
)
_SETTINGS = re.compile(
    r"\w*(?:namespace|config|configuration|arguments|args)|cfg|h?params|(?:hyper)?parameters|settings|options"
)
_DEEPEST_NESTING = 20


class DataSplit(IntEnum):
    """The data that a number was measured on. Of several with the metric's name, the highest counts."""

    TRAIN = auto()
    TEST = auto()
    UNNAMED = auto()
    VALIDATION = auto()


_SPLITS = (
    dict.fromkeys(["train", "training"], DataSplit.TRAIN)
    | dict.fromkeys(["test", "testing"], DataSplit.TEST)
    | dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], DataSplit.VALIDATION)
)


class Role(Enum):
    """What the words before a number say about it."""

    RESULT = auto()
    FINAL = auto()
    MENTION = auto()
    SETTING = auto()


class _Pair(NamedTuple):
    name: str
    text: str
    separator: str
    words: tuple[str, ...]  # The words straight before the name.
    path: tuple[str, ...]  # The keys of the dicts around it.
    split: str
    role: Role
    end: int


@dataclass(frozen=True)
class _Context:
    role: Role = Role.RESULT
    split: str = ""
    path: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reading:
    """The metric as one line gives it."""

    numbers: dict[str, float]
    text: str  # The value as it was printed.
    form: tuple[str, ...]  # How the name and the value were written, which tells print statements apart.
    role: Role
    split: DataSplit
    has_remark: bool  # Whether words such as "saving" follow the value.


def to_float(text: str) -> float:
    """Convert text that matches `NUMBER`."""
    return float(text.replace(",", ""))


def name_parts(name: str) -> list[str]:
    """Split a name so that `val_loss`, `val/loss` and `Val Loss` are equal."""
    return re.findall(r"[^\s_/-]+", name.lower())


def has_remark(text: str) -> bool:
    """Return whether text has a word such as "best", "saving" or "config"."""
    return any(_role_of(word) is not Role.RESULT for word in re.findall(r"[a-z]++", text.lower()))


def is_settings_heading(line: str) -> bool:
    """Return whether a line opens a listing of settings, as `Config:` and `TrainingArguments(` do."""
    words = re.findall(r"\w++", line[-80:].lower())
    return bool(words and _SETTINGS.fullmatch(words[-1]))


def _role_of(word: str) -> Role:
    if len(word) > 40:
        return Role.RESULT
    if _QUALIFIER.fullmatch(word) or _EVENT.fullmatch(word):
        return Role.MENTION
    return Role.SETTING if _SETTINGS.fullmatch(word) else Role.RESULT


class LineParser:
    """Reads `name=1`, `name: 1`, `name 1.0`, printed dicts, JSON and the rows of two-column tables.

    Example:
        >>> LineParser("val_loss").read("epoch=5 val_loss=0.40 (best val_loss=0.20)").numbers
        {'epoch': 5.0, 'val_loss': 0.4}
    """

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._parts = name_parts(metric)
        self._metric_has_split = any(part in _SPLITS for part in self._parts)
        self._token = re.compile(
            r"""(?:(?P<key>"[^"]{1,120}+"|'[^']{1,120}+')(?= ?[:=])"""
            rf"|(?<![\w./@-])(?P<word>{re.escape(metric)}(?![\w./@-])|[^\W\d][\w./@-]*+))"
            rf"(?:(?P<separator>\s*+[:=]\s*+|\s*+[{_BARS}]\s*+|\s++)(?:{_VALUE})"
            rf"|(?(key) ?: ?(?P<string>{_STRING})|(?!)))?"
            rf"|(?P<mark>[()\[\]{{}},;{_BARS}])"
        )

    def names(self, line: str) -> list[str]:
        """Return the names of a line's numbers."""
        return ["/".join([*pair.path, pair.name]) for pair in self._pairs(line)]

    def read(self, line: str) -> Reading | None:
        """Return the line's metric, or None if it has none or has several that cannot be told apart."""
        pairs = list(self._pairs(line))
        matches = [(rank, pair) for pair in pairs if (rank := self._rank(pair))]
        if not matches:
            return None
        best_rank = max(rank for rank, _ in matches)
        chosen, *others = (pair for rank, pair in matches if rank == best_rank)
        if any(other.text != chosen.text for other in others):
            return None
        numbers = _numbers([pair for pair in pairs if pair.role in (chosen.role, Role.RESULT)], chosen)
        return Reading(
            numbers | {self._metric: to_float(chosen.text)},
            chosen.text,
            (chosen.name, chosen.separator, str(line[chosen.end - 1] in "'\"")),
            chosen.role,
            best_rank[-1],
            has_remark(line[chosen.end :][:200]),
        )

    def _rank(self, pair: _Pair) -> tuple[int, int, bool, DataSplit] | None:
        """Return how well a pair stands for the metric, or None if it is another number."""
        parts = name_parts(pair.name)
        if parts[-1:] != self._parts[-1:]:
            return None
        role = -pair.role.value
        before = [*pair.path, *pair.words]
        if parts == self._parts:
            is_exact = pair.name == self._metric
            if self._metric_has_split or not pair.split:
                return role, 2 - bool(pair.path), is_exact, DataSplit.UNNAMED
            return role, 0, is_exact, _SPLITS[pair.split]
        prefixes = [" ".join(before[start:]) for start in range(len(before))] + [pair.split]
        if any(name_parts(prefix) + parts == self._parts for prefix in prefixes):
            return role, 1, False, DataSplit.UNNAMED
        return None

    def _pairs(self, line: str) -> Iterator[_Pair]:
        scope = _Scope()
        is_first = True
        for token in self._token.finditer(line):
            if token["mark"]:
                scope.add_mark(token["mark"])
                continue
            name = token["word"] or _unquote(token["key"])
            text = next(filter(None, token.group(*_NUMBER_GROUPS)), "")
            separator = (token["separator"] or "").strip()
            if text and (separator in (":", "=") or _is_value(text, line, token)):
                # The "best" of "best acc" is no qualifier if the metric is best_acc.
                is_spelled_out = name_parts(" ".join([*scope.words[-1:], name])) == self._parts
                own = _after_words(scope.context, scope.words[:-1] if is_spelled_out else scope.words)
                yield _Pair(
                    name, text, separator, (*scope.words,), own.path, own.split, own.role, token.end()
                )
                # In "epoch=5 best acc=0.9 loss=0.4" the word "best" is about the accuracy alone.
                is_local = name.lower() != "epoch" and (not is_first or name_parts(name) == self._parts)
                scope.end_phrase(keeps_best=not is_local)
                is_first = False
            elif token["string"]:
                scope.add_value(token["string"][1:-1])
            elif _FIELD_VALUE.match(line, token.start()) and not text:
                scope.add_value(name)
            elif not _FIELD.match(line, token.end()) and not _UNIT.match(line, token.start()):
                scope.add_word(name, is_key=bool(token["key"]))
                if text:
                    scope.end_phrase()


class _Scope:
    """Tracks what the words and brackets so far say about the next number of a line."""

    def __init__(self) -> None:
        self.context = _Context()
        self.words: list[str] = []  # The words since the last number or mark.
        self._outer: list[_Context] = []
        self._is_key = False

    def add_word(self, word: str, is_key: bool) -> None:
        if len(self.words) > 8:
            self.context = _after_words(self.context, [self.words.pop(0)])
        self.words.append(word)
        self._is_key = is_key

    def add_value(self, word: str) -> None:
        """Take the value of a field. `phase=val` names a split, but `pool=max` is no qualifier."""
        if word.lower() in _SPLITS:
            self.context = replace(self.context, split=word.lower())

    def add_mark(self, mark: str) -> None:
        words, key = self.words, self.words[-1] if self.words and self._is_key else ""
        if mark in "([{":
            inner = _enter(self.context, words, key, mark)
            if key or inner.role is Role.SETTING:
                self.words = []
            self.end_phrase()
            self._outer = [*self._outer[-_DEEPEST_NESTING:], self.context]
            self.context = inner
            return
        if mark in ")]}" and self._outer:
            self.context = self._outer.pop()
            # Only a tag such as "[val]" or "[best]" speaks of what follows its bracket.
            self.words = words if len(words) == 1 and mark == "]" else []
        self.end_phrase()

    def end_phrase(self, keeps_best: bool = True) -> None:
        """Forget the qualifiers. Other words hold for the rest of the line or bracket."""
        words = [word.lower() for word in self.words]
        lasting = [
            word for word in words if not _QUALIFIER.fullmatch(word) or (keeps_best and word == "best")
        ]
        self.context = _after_words(self.context, lasting)
        self.words = []


def _is_value(text: str, line: str, token: re.Match[str]) -> bool:
    """Return whether a number without `=` or `:` is a value, and not a count in a sentence."""
    if len(line) < 500 and line.strip(f" \t{_BARS}") == token[0]:
        return True
    return not text.lstrip("+-").isdigit() and not token["separator"].strip()


def _after_words(context: _Context, words: list[str]) -> _Context:
    for word in words:
        word = word.lower().rstrip(".")
        if word in _SPLITS:
            context = replace(context, split=word)
        elif context.role is Role.SETTING:
            continue
        elif word == "final" and context.role is Role.RESULT:
            context = replace(context, role=Role.FINAL)
        elif _role_of(word) is not Role.RESULT:
            context = replace(context, role=Role.MENTION)
    return context


def _enter(context: _Context, words: list[str], key: str, mark: str) -> _Context:
    """Return the context inside a bracket that follows these words."""
    if words and _role_of(words[-1].lower()) is Role.SETTING:
        return replace(context, role=Role.SETTING)
    path = (*context.path[-_DEEPEST_NESTING:], key) if key and mark != "(" else context.path
    return replace(_after_words(context, words), path=path)


def _unquote(key: str) -> str:
    if "\\" in key:
        with suppress(ValueError):
            return str(json.loads(key))
    return key[1:-1]


def _numbers(pairs: list[_Pair], metric: _Pair) -> dict[str, float]:
    """Name the other numbers. In "train acc=0.9 val acc=0.8" they are `train_acc` and `val_acc`."""
    counts = Counter((pair.path, pair.name) for pair in pairs)
    numbers: dict[str, float] = {}
    for pair in pairs:
        if pair is metric or (pair.name.lower() == "epoch" and pair.name != "epoch"):
            continue
        name, value = "/".join([*pair.path, pair.name]), to_float(pair.text)
        is_shared = counts[pair.path, pair.name] > 1
        if pair.split and not pair.path and (is_shared or pair.split in map(str.lower, pair.words[-1:])):
            numbers.setdefault(f"{pair.split}_{name}", value)
        if not (is_shared and pair.split):
            numbers.setdefault(name, value)
    return numbers
