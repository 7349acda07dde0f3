"""A short job that opens a study's storage on the cluster. It answers through its log, the one way back
that every cluster offers.
"""

import base64
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from schuss.cluster.bootstrap import read_orders
from schuss.cluster.project_id import ProjectId
from schuss.orchestrator.errors import InputError, SchussError
from schuss.orchestrator.storage.stored_study import open_storage

_LINE_BYTES = 3 * 1024  # a container's log adds a time to each line


def as_lines(what: str, data: bytes) -> Iterator[str]:
    for start in range(0, len(data) or 1, _LINE_BYTES):
        yield f"[{what}] {base64.b64encode(data[start : start + _LINE_BYTES]).decode()}\n"


def answer_in(what: str, log: str) -> bytes:
    # A line at a time, since the log may be hundreds of megabytes.
    parts = [base64.b64decode(line[1]) for line in re.finditer(rf"^\[{what}\] ?(.*)", log, re.MULTILINE)]
    if not parts:
        raise InputError(
            f"the cluster could not get at the study's {what}:\n" + "\n".join(log.splitlines()[-5:])
        )
    return b"".join(parts)


def cut_short(what: str) -> InputError:
    return InputError(f"the cluster cut the {what} short in its log; read the storage itself")


def serve(what: str, work: Callable[..., bytes]) -> None:
    """Calls `work` with the storage and the words that follow the orders' folder on the command line."""
    folder, *words = sys.argv[1:]
    orders = read_orders(Path(folder))
    os.environ.update(orders["variables"])
    try:
        storage = open_storage(
            orders["storage"], orders["name"], Path.cwd(), orders["project"] and ProjectId(*orders["project"])
        )
        sys.stdout.writelines(as_lines(what, work(storage, *words)))
    except (SchussError, ImportError, OSError) as error:
        sys.exit(str(error))
