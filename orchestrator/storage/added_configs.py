"""Configs that wait for a study to try them. They lie beside the journal, which has only one writer."""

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
    with TemporaryDirectory(prefix="schuss-") as folder:
        Path(folder, "config").write_text(json.dumps(config))
        upload(Path(folder, "config"), f"{_FOLDER}/{time.time_ns()}-{uuid.uuid4().hex[:6]}.json")


def read_new(files: Files, known: Collection[str]) -> dict[str, dict[str, Any]]:
    """The configs by their ids, oldest first, but for the known ones."""
    found = {}
    for name in sorted(files.names(_FOLDER)):
        if name.endswith(".json") and (entry := name.removesuffix(".json")) not in known:
            with TemporaryDirectory(prefix="schuss-") as folder:
                files.download(f"{_FOLDER}/{name}", Path(folder, "config"))
                found[entry] = json.loads(Path(folder, "config").read_text())
    return found
