"""Dotted names for nested configs, and suggestions for mistyped names."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any


def flatten(
    config: Mapping[Any, Any],
    whole: Collection[str] = (),
    prefix: str = "",
    *,
    groups: Collection[str] | None = None,
    keep_empty: bool = True,
    separator: str = ".",
) -> dict[str, Any]:
    """Return the values of a nested config by their dotted names.

    A mapping is always opened. A list or tuple is opened only if a name in `whole` lies inside it.

    Args:
        config: The nested config. Its keys may already be dotted.
        whole: Dotted names that stay one value, even if that value is a mapping.
        prefix: Text to put before every name, such as "model.".
        groups: If given, the containers with these dotted names are opened, and no others.
        keep_empty: Whether a container that is opened but empty stays in the result as a value.
        separator: What joins the parts of a name.

    Example:
        >>> flatten({"model": {"width": 8}, "sizes": [4, 2]})
        {'model.width': 8, 'sizes': [4, 2]}
        >>> flatten({"model": {"width": 8}, "sizes": [4, 2]}, whole=["model", "sizes.0"])
        {'model': {'width': 8}, 'sizes.0': 4, 'sizes.1': 2}
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if not isinstance(value, Mapping | list | tuple) or name in whole or (keep_empty and not value):
            is_group = False
        elif groups is not None:
            is_group = name in groups
        else:
            is_group = isinstance(value, Mapping) or any(
                other.startswith(name + separator) for other in whole
            )
        if is_group:
            items = value if isinstance(value, Mapping) else dict(enumerate(value))
            flat |= flatten(
                items, whole, name + separator, groups=groups, keep_empty=keep_empty, separator=separator
            )
        else:
            flat[name] = value
    return flat


def did_you_mean(word: object, known: Iterable[str], *, sentence: bool = False) -> str:
    """Return the end of an error message that names the nearest known word, or else all of them.

    Args:
        word: The word that was not recognised. Case is ignored when it is compared.
        known: The words that would have been accepted.
        sentence: Whether to return a full sentence, and not a clause to put after a semicolon.

    Example:
        >>> did_you_mean("trails", ["trials", "time"])
        'did you mean trials?'
        >>> did_you_mean("budget", ["trials", "time"], sentence=True)
        'The choices are trials, time.'
    """
    known = list(known)
    by_lower_case = {name.lower(): name for name in known}
    if matches := get_close_matches(str(word).lower(), by_lower_case, n=1):
        nearest = by_lower_case[matches[0]]
        return f"Did you mean {nearest!r}?" if sentence else f"did you mean {nearest}?"
    clause = f"the choices are {', '.join(known)}" if known else "there is nothing to choose from"
    return f"{clause[0].upper()}{clause[1:]}." if sentence else clause
