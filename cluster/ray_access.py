"""Finds the user's Ray token, and remembers which address the user has given it for.

An address that is noted beside a study file may have come with a copied folder, or be that of an earlier
cluster. What the user has given is therefore kept in their own home, as digests.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from schuss.cluster.errors import ClusterError

ADDRESS_HINT = "Give the address of the head's dashboard, such as http://HEAD:8265."


def remember(address: str, token: str | None) -> None:
    """Note that the user has named an address, and that it took this token."""
    with suppress(OSError):  # with a read-only home, the user must name the address each time
        for marker in (_marker(address, None), _marker(address, token)):
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.touch()


def was_given(address: str, token: str | None = None) -> bool:
    """Return whether this user has named an address before, and with this token if there is one."""
    return os.access(_marker(address, token), os.F_OK)


def _marker(address: str, token: str | None) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = hashlib.sha256(f"{normalize_address(address)}\n{token or ''}".encode(errors="replace")).hexdigest()
    return state / "schuss" / "addresses" / name


def normalize_address(address: str) -> str:
    """Return the address as a URL without a trailing slash. Raises ClusterError if it cannot be one."""
    if "@" in address:
        raise ClusterError("the address must contain no user or password; put a token in RAY_AUTH_TOKEN")
    url = (address if "://" in address else f"http://{address}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or address == "auto":
        raise ClusterError(f"wrong address: {address}. {ADDRESS_HINT}")
    return url


def find_token() -> tuple[str | None, str | None]:
    """Return the token and where it came from. The places are tried in the same order as by Ray."""
    token, source = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
    if not token:
        path = os.environ.get("RAY_AUTH_TOKEN_PATH")
        source = path or "~/.ray/auth_token"
        try:
            token = Path(source).expanduser().read_text(errors="replace").strip()
        except OSError as error:
            if path:
                raise ClusterError(f"the token in {path} cannot be read: {error.strerror}") from None
    if not (token.isascii() and token.isprintable()):
        raise ClusterError(f"wrong token: the token in {source} contains line breaks or invalid characters")
    return (token, source) if token else (None, None)
