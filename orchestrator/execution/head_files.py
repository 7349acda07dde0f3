"""Serves the driver's files to workers that share no disk with it, through a Ray actor on its node."""

from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from schuss.cluster.file_selection import select_files
from schuss.orchestrator.storage.files import Files, LocalFiles

_CHUNK_BYTES = 16 * 2**20
_TRANSFERS_AT_ONCE = 16


class _FileServer:
    """The actor that reads and writes the driver's disk, one chunk of a file at a time."""

    def names(self, root: Path, folder: str) -> list[str]:
        return LocalFiles(root).names(folder)

    def shippable(self, root: Path, storage: Path, added: list[str]) -> list[str]:
        return list(select_files(root, skip=[storage], add=added).files)

    def read(self, path: Path, offset: int) -> tuple[bytes, int]:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES), path.stat().st_mode

    def write(self, path: Path, offset: int, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not offset:
            path.unlink(missing_ok=True)  # it may be one of several names of a file
        with path.open("ab" if offset else "wb") as file:
            file.write(data)

    def change(self, root: Path, method: str, *arguments: Any) -> None:
        getattr(LocalFiles(root), method)(*arguments)


def on_this_node() -> NodeAffinitySchedulingStrategy:
    """Return the scheduling strategy that puts an actor on the caller's node."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def start_file_server() -> Any:
    """Start the actor that serves this node's files, and return its handle."""
    server = ray.remote(_FileServer).options(
        num_cpus=0, scheduling_strategy=on_this_node(), max_concurrency=_TRANSFERS_AT_ONCE, max_restarts=-1
    )
    return server.remote()


class HeadFiles(Files):
    """The files under `root` on the driver's machine, reached through its file server."""

    def __init__(self, server: Any, root: Path) -> None:
        self._server, self.root = server, root

    def names(self, folder: str) -> list[str]:
        return ray.get(self._server.names.remote(self.root, folder))

    def shippable(self, folder: Path, storage: Path, added: list[str]) -> list[str]:
        """Return the files of the driver's folder that `schuss submit` would send to a cluster."""
        return ray.get(self._server.shippable.remote(folder, storage, added))

    def has_same(self, key: str, local: Path) -> bool:
        """Return whether a local file starts with the same chunk, which is all of any source file."""
        theirs, _ = ray.get(self._server.read.remote(self.root / key, 0))
        return local.is_file() and local.read_bytes()[:_CHUNK_BYTES] == theirs

    def download(self, key: str, target: Path) -> None:
        with target.open("wb") as file:
            is_complete = False
            while not is_complete:
                data, mode = ray.get(self._server.read.remote(self.root / key, file.tell()))
                is_complete = file.write(data) < _CHUNK_BYTES
        target.chmod(mode)

    def upload(self, source: Path, key: str) -> None:
        with source.open("rb") as file:
            is_complete = False
            while not is_complete:
                offset, data = file.tell(), file.read(_CHUNK_BYTES)
                ray.get(self._server.write.remote(self.root / key, offset, data))
                is_complete = len(data) < _CHUNK_BYTES

    def copy(self, key: str, new_key: str) -> None:
        ray.get(self._server.change.remote(self.root, "copy", key, new_key))

    def delete(self, keys: list[str]) -> None:
        ray.get(self._server.change.remote(self.root, "delete", keys))

    def remove(self, folder: str) -> None:
        ray.get(self._server.change.remote(self.root, "remove", folder))
