"""The errand that brings a study's journal back."""

import gzip
import json
import zlib
from collections.abc import Iterable

from schuss.orchestrator.launching import errand
from schuss.orchestrator.storage import journal
from schuss.orchestrator.storage.journal import Record

_WHAT = "journal"


def encode(records: Iterable[Record]) -> bytes:
    return gzip.compress(json.dumps(list(records)).encode(), compresslevel=6)


def decode(log: str) -> list[Record]:
    try:
        return journal.decode(gzip.decompress(errand.answer_in(_WHAT, log)))
    except (ValueError, OSError, EOFError, zlib.error):
        raise errand.cut_short(_WHAT) from None


if __name__ == "__main__":
    errand.serve(_WHAT, lambda storage: encode(storage.records() if storage.exists() else ()))
