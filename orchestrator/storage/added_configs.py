"""Queues the configs of `schuss add` as files, because only the running study may write to the journal."""

import json
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from schuss.orchestrator.storage.files import Files

_FOLDER = "added"


def write(upload: Callable[[Path, str], None], config: dict[str, Any]) -> None:
    """Add a config to the queue. `upload` copies a local file to a key in the study's storage."""
    with TemporaryDirectory(prefix="schuss-") as folder:
        Path(folder, "config").write_text(json.dumps(config))
        upload(Path(folder, "config"), f"{_FOLDER}/{time.time_ns()}-{uuid.uuid4().hex[:6]}.json")


def read_new(files: Files, known: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return the queued configs by their ids, oldest first, without those whose ids are in `known`."""
    found = {}
    for name in sorted(files.names(_FOLDER)):
        if name.endswith(".json") and (entry := name.removesuffix(".json")) not in known:
            with TemporaryDirectory(prefix="schuss-") as folder:
                files.download(f"{_FOLDER}/{name}", Path(folder, "config"))
                found[entry] = json.loads(Path(folder, "config").read_text())
    return found
