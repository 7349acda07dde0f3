"""Recognises secrets by their name or their form.

Every Python process of a trial imports this module as it starts, so it must stay light.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

from schuss.common.keys import key_spans

HIDDEN = "***"

_SECRET_NAME = (
    r"(^|_)(token|secret|pg_?password|password|passwd|passphrase|pwd|credentials?|apikey|authorization"
    r"|(access|api|auth)token|(db|smtp|ftp|mysql|postgres|redis|proxy|admin)_pass"
    r"|(api|access|secret|private|auth|account|license|encryption|signing|openai|wandb)_key(_id)?)$"
)
_SPECIAL_TOKEN = r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|per|max|next|last|first)_token$"
_PASSWORD_NAME = r"(?i)pass|pwd|secret"  # a number is a secret only under such a name
_AMBIGUOUS_NAME = r"(^|_)(key|pass|pw|auth|pat|cookie)$"  # a secret only if the value looks random
_RANDOM = r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}"
_PLAIN_WORD = r"(?i)|true|false|yes|no|on|off|none|null|\*\*\*"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# A tokenizer's `<image>` or `[CLS]`, a command's `{name}`, and a shell's `$NAME`.
_PLACEHOLDER = r"<[^<>]*>|\[[A-Z_/]+\]|\$?\{[\w.:,-]+\}|\$[A-Z_]+"

# A password may hold `/`, `?`, `#` and `@`. After a host's name, `:8443/lib@main` is a port and a path.
_LOGIN = (
    r"://(?P<login>(?!(?:[\w-]*\.[\w.-]+|localhost|\[[\w:]+\]):\d+/)"
    r"""[^/\s:"']{0,256}:(?:(?!://)[^\s"']){0,2048}|[^/\s"]{1,2048})@"""
)
_QUERY = r"""(?<=[?&;])(?P<name>[\w.-]{1,64})=(?P<value>[^\s&;#"',}\]]+)"""
# The parts of a signed address, which all change when it is signed again.
_SIGNATURE = r"(?i)key|auth|sig|signature|expires|policy|key-pair-id|x-(amz|goog)-.*|s[et]|sk(oid|tid|t|e)"
_BEARER = r"(?:\bBearer|(?i:authorization)[\"']?: [\"']?(?:Basic|Bearer|[Tt]oken)) (?P<value>[\w.~+/=-]{6,})"
_LONGEST_JUDGED_TWICE = 256
_NAME_HINTS = ("token", "secret", "pass", "pwd", "credential", "key", "auth")
# `--name value`, `name=value` or `name: value`. The value is looked at ahead, since it may hold a pair too.
_NAMED_VALUE = (
    r"(?<![\w.-])(?:(?P<option>--?[A-Za-z][\w.-]{0,63})[ \t]+(?!-)"
    r"""|(?P<name>[\w.-]{1,64})\\?["']?(?:[ \t]*=[ \t]*|:[ \t]+|(?<=["']):))"""
    r"""(?=(?P<value>"[^"\n]{0,4096}"|'[^'\n]{0,4096}'|[^\s"'\[{|>&]\S{0,4096}))"""
)
_VARIABLE = (
    r"""(?<![\w.-])(?P<name>[A-Z][A-Z0-9_]*)["']?(?:: +|=)(?P<value>"[^"]*"|'[^']*'|\S+?(?=[,}]| +#|\s*$))"""
)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a variable or a key is named like a secret, as `HF_TOKEN` is and `max_tokens` is not."""
    words = _words(name)
    return re.search(_SECRET_NAME, words) is not None and not re.search(_SPECIAL_TOKEN, words)


def is_secret(name: str, value: object) -> bool:
    """Return whether a value is a secret as a whole, going by the name that it has."""
    text = str(value)
    if not isinstance(value, str | int) or re.fullmatch(_PLAIN_WORD, text):
        return False
    if not is_secret_name(name):
        return _is_ambiguous_name(name) and looks_random(text)
    if re.fullmatch(_NUMBER, text):
        return len(text) > 9 or (len(text) > 3 and bool(re.search(_PASSWORD_NAME, name)))
    return not re.fullmatch(_PLACEHOLDER, text)


def is_readable(name: str, value: str) -> bool:
    """Return whether a variable's value may be stored: a short number, or a word such as `true`."""
    is_plain = re.fullmatch(_PLAIN_WORD, value) or (len(value) <= 5 and re.fullmatch(_NUMBER, value))
    return bool(is_plain) and not is_secret_name(name)


def looks_random(value: str) -> bool:
    """Return whether a value is one word with a long run of both letters and digits, and is no path."""
    return bool(re.fullmatch(r"\w[\w+=.-]*", value) and re.search(_RANDOM, value))


def hide_credentials(text: str) -> str:
    """Replace the user, the password and the whole query of every address in a text."""
    text = re.sub(r"(?<=://)(?:[^/\s]*:(?:(?!://)\S)*|[^/\s]*)@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s\"',}\]]+", rf"\1{HIDDEN}", text)


def hide_secrets(text: str, is_output: bool = False) -> str:
    """Replace each part of a text that has the form of a secret, or follows the name of one.

    Args:
        text: A setting, or a program's output.
        is_output: Whether a value after a name must also look like a key. Output has lines such as
            `token: the`, and the source code of tracebacks.
    """
    parts, position = [], 0
    for start, end in sorted(_spans(text, is_output)):
        if start >= position:
            parts += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def hide_commented_variables(text: str) -> str:
    """Replace the value in each line of `env` that has been commented out, whatever the variable's name."""

    def hide(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        is_kept = is_readable(name, value.strip("\"'")) or name in ("NOTE", "TODO", "FIXME")
        return match[0] if is_kept else match[0].removesuffix(value) + HIDDEN

    def hide_in_comment(comment: re.Match[str]) -> str:
        masked = re.sub(_VARIABLE, hide, comment[0])
        named = (pair for pair in re.finditer(r"([\w.-]+): +(?=[^\s{\[])", masked) if is_secret_name(pair[1]))
        # A password in YAML needs no quotes around its spaces.
        return masked[: pair.end()] + HIDDEN if (pair := next(named, None)) else masked

    return re.sub(r"(?<!\S)#[^\r\n]*", hide_in_comment, text)


def find_secrets(text: str) -> Iterator[str]:
    """Yield the secrets in a setting, as a program might print them on their own."""
    for start, end in _spans(text, is_output=False):
        if text[:start].endswith("://"):
            yield from passwords_of(f"://{text[start:end]}@")
        else:
            yield from (text[start:end], unquote(text[start:end]))


def passwords_of(address: str) -> Iterator[str]:
    """Yield the password of an address, and the pieces into which a parser of addresses may cut it."""
    user, colon, password = address.partition("://")[2].rpartition("@")[0].partition(":")
    if colon:
        yield from (password, unquote(password), *re.split(r"[/?#@]", password))
    if len(user) >= 16:  # a token in the place of the user
        yield user


@lru_cache(maxsize=4096)
def _is_ambiguous_name(name: str) -> bool:
    return re.search(_AMBIGUOUS_NAME, _words(name)) is not None


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _spans(text: str, is_output: bool) -> Iterator[tuple[int, int]]:
    yield from key_spans(text)
    if "://" in text:
        yield from _address_spans(text)
    lowered = text.lower()
    if "bearer" in lowered or "authorization" in lowered:
        yield from (match.span("value") for match in re.finditer(_BEARER, text))
    if any(hint in lowered for hint in _NAME_HINTS):
        yield from _named_spans(text, is_output)


def _address_spans(text: str) -> Iterator[tuple[int, int]]:
    for match in re.finditer(_LOGIN, text):
        # Without a password, `ssh://git@host` and `abfs://container@account` name no secret.
        if ":" in match["login"] or text.endswith(("http", "https"), 0, match.start()):
            yield match.span("login")
    for address in re.finditer(r"://\S+", text):
        for match in re.compile(_QUERY).finditer(text, *address.span()):
            if is_secret_name(match["name"]) or re.fullmatch(_SIGNATURE, match["name"]):
                yield match.span("value")


def _named_spans(text: str, is_output: bool) -> Iterator[tuple[int, int]]:
    judged = 0
    for match in re.finditer(_NAMED_VALUE, text):
        name, value, start = match["option"] or match["name"], match["value"], match.start("value")
        if start < judged:  # or a long line without spaces would be judged again for each name in it
            continue
        if not (is_secret_name(name) or _is_ambiguous_name(name)):
            continue
        if match["option"] and _words(name).startswith(("use_", "no_", "with_", "ask_")):
            continue  # a flag, which takes no value
        if value[0] in "\"'":
            value, start = value[1:-1], start + 1
        elif text.endswith(("?", "&", ";"), 0, match.start()):
            value = re.split(r"[&;#\"']", value)[0]
        else:
            value = value.rstrip("\"',;)]}")
        judged = start + len(value) if len(value) > _LONGEST_JUDGED_TWICE else judged
        is_key_like = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s()\[\]{}]{8,}", value)
        if is_secret(name, value) and value not in ("Bearer", "Basic") and (is_key_like or not is_output):
            yield start, start + len(value)
