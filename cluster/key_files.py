"""Recognises files that hold keys or passwords, by their name and by their content."""

import fnmatch
import re
from pathlib import Path

from schuss.common.keys import key_spans

_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".ssh", ".aws"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.pem", "*.key", "*.ppk", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.keytab", "*.kdbx"),
    *("kubeconfig", "*.kubeconfig", "*.tfstate", "credentials", "credentials.json"),
    *(f"secrets.{suffix}" for suffix in ("json", "toml", "yaml", "yml")),
)
_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES)), re.IGNORECASE)
_SUGGESTIVE_NAME = re.compile(r"token|key|secret|passw", re.IGNORECASE)
_ONE_WORD = re.compile(r"\s*[!-~]{8,4096}\s*")
# Each form has a text that it must contain, since looking for that is far faster than the pattern.
_CONTENTS = (
    ("PRIVATE KEY", r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\[rn])+[\w+/=-]{4}"),
    ("PuTTY", r"\APuTTY-User-Key-File"),
    ("AGE-SECRET", r"AGE-SECRET-KEY-1[A-Z0-9]{20}"),
    ("_", r'"type":\s*"(?:service_account|authorized_user)"'),  # Google
    ("", r'"(?:client_secret|clientSecret|refresh_token|SecretAccessKey)":\s*"[^"\s]{8,}"'),
    ("users:", r"(?ms)\A(?=.*^kind: *Config\b).*^ +(?:token|client-key-data|password): *\S"),  # a kubeconfig
    ('"auths"', r'"(?:auth|identitytoken)":\s*"[^"]'),  # Docker
    ('"username"', r'"key":\s*"[0-9a-f]{32}"'),  # Kaggle
    ("", r"""(?i)aws_secret_access_key["']?[ \t]*[=:][ \t]*["']?[\w/+]{40}\b"""),
    ("AccountKey=", r"AccountKey=[\w/+]{40}"),  # Azure
    ("machine", r"(?m)^machine\s+\S+\s+login\s+\S+\s+password\s+\S"),  # netrc
    ("://", r"(?m)^\w+://[^\s/:@]+:[^\s/@]+@\S+\s*$"),  # git's stored logins
)
# The start of an RSA or PKCS #8 key in DER: a sequence whose first item is the version 0.
_BINARY_KEY = re.compile(rb"\x30\x82..\x02\x01\x00(?:\x02\x82|\x30\x0d\x06\x09)", re.DOTALL)
_WHOLE_BYTES, _START_BYTES = 10**6, 2**13


def is_secret_name(name: str) -> bool:
    """Return whether a file or a folder of this name is meant for secrets."""
    return _NAME.match(name) is not None


def holds_key(path: Path) -> bool:
    """Return whether a file holds a key. Only the start of a large or a binary file is looked at."""
    with path.open("rb") as file:
        data = file.read(_START_BYTES)
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell writes text
        if b"\0" in data and not is_wide:
            return _BINARY_KEY.match(data) is not None
        if len(data) == _START_BYTES and path.stat().st_size <= _WHOLE_BYTES:
            data += file.read()
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    if _SUGGESTIVE_NAME.search(path.name) and path.suffix in ("", ".txt") and _ONE_WORD.fullmatch(text):
        return True
    return any(key_spans(text)) or any(hint in text and re.search(form, text) for hint, form in _CONTENTS)
