"""Recognises secrets, so that they stay out of the journal and of messages."""

import re

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|pwd|credentials?|apikey"
    r"|(api|access|secret|private|auth|wandb)_key(_id)?)$"
)
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|per|max)_token$")


def is_secret_name(name: str) -> bool:
    """Return whether a variable or a key is named like a secret, as `HF_TOKEN` is and `max_tokens` is not."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return _SECRET_NAME.search(words) is not None and not _SPECIAL_TOKEN.search(words)


def hide_credentials(text: str) -> str:
    """Replace the user, password and query of every address in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s\"',}\]]+", rf"\1{HIDDEN}", text)
