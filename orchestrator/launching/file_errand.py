"""The errand that brings a folder of a study's storage back, or takes a small file there."""

import base64
import io
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from schuss.orchestrator.errors import TooLarge, plain_errors
from schuss.orchestrator.launching import errand
from schuss.orchestrator.storage.files import files_under
from schuss.orchestrator.storage.storage import Storage

_WHAT = "files"
_TOO_LARGE = b"too large: "


class ClusterFiles:
    """The laptop's end. `run` sends the errand with these words, and returns its log."""

    def __init__(self, run: Callable[..., str], most_bytes: int) -> None:
        self._run, self._most_bytes = plain_errors()(run), most_bytes

    def download_folder(self, folder: str, target: Path) -> None:
        try:
            answer = errand.answer_in(_WHAT, self._run("get", folder, str(self._most_bytes)))
            if answer.startswith(_TOO_LARGE):
                raise TooLarge(answer.removeprefix(_TOO_LARGE).decode())
            with zipfile.ZipFile(io.BytesIO(answer)) as packed:
                # A zip's index is at its end, so one without its beginning still opens.
                if packed.testzip():
                    raise errand.cut_short(_WHAT)
                packed.extractall(target)
        except (ValueError, zipfile.BadZipFile):
            raise errand.cut_short(_WHAT) from None

    def upload(self, source: Path, key: str) -> None:
        # Kubernetes would expand a $(NAME) in the text.
        errand.answer_in(_WHAT, self._run("put", key, base64.b64encode(source.read_bytes()).decode()))


def _get(storage: Storage, key: str, most_bytes: str) -> bytes:
    buffer = io.BytesIO()
    with (
        storage.files.on_disk(key) as folder,
        zipfile.ZipFile(buffer, "w", strict_timestamps=False) as packed,
    ):
        names = files_under(folder)
        if (size := sum((folder / name).stat().st_size for name in names)) > int(most_bytes):
            return (
                _TOO_LARGE
                + (
                    f"{storage.address}/{key} holds {size / 1e6:,.0f} MB, and the cluster's log can bring "
                    f"at most {int(most_bytes) / 1e6:g} MB. Copy it from there, or from MLflow."
                ).encode()
            )
        for name in names:
            packed.write(folder / name, os.fsencode(name).decode(errors="replace"))
    return buffer.getvalue()


def _put(storage: Storage, key: str, content: str) -> bytes:
    with TemporaryDirectory(prefix="schuss-") as folder:
        Path(folder, "file").write_bytes(base64.b64decode(content))
        storage.files.upload(Path(folder, "file"), key)
    return b""


def work(storage: Storage, verb: str, key: str, argument: str) -> bytes:
    return {"get": _get, "put": _put}[verb](storage, key, argument)


if __name__ == "__main__":
    errand.serve(_WHAT, work)
