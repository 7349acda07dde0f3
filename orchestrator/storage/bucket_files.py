"""Files in an S3-compatible or Google bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from schuss.orchestrator.environment import variables
from schuss.orchestrator.storage.files import Files

_RETRIES: Any = {"max_retries": 8, "retry_timeout": timedelta(seconds=60), "backoff": {"base": 2}}


class BucketFiles(Files):
    """Its faults are OSErrors, like a disk's. It carries the driver's credentials to the workers."""

    def __init__(self, location: str, prefix: str) -> None:
        self._location, self._prefix = location, prefix
        self._credentials = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("AWS_", "GOOGLE_")) and not name.startswith("AWS_CONTAINER_")
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"}

    @cached_property
    def _store(self) -> Any:
        with variables(self._credentials):
            endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
            # The default limit of 30 s a request would cut off a large checkpoint.
            options: Any = {"allow_http": endpoint.startswith("http://"), "timeout": timedelta(hours=1)}
            return from_url(self._location, client_options=options, retry_config=_RETRIES)

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            yield self._store
        except AlreadyExistsError:
            raise FileExistsError from None
        except (BaseError, ValueError) as error:
            raise OSError(0, str(error).partition("\n")[0][:400]) from None

    def names(self, folder: str) -> list[str]:
        start = f"{self._prefix}/{folder}".rstrip("/") + "/"
        with self._asking() as store:
            return [found["path"].removeprefix(start) for found in store.list(start).collect()]

    def read(self, key: str) -> bytes:
        with self._asking() as store:
            return bytes(store.get(f"{self._prefix}/{key}").bytes())

    def write(self, key: str, data: bytes, only_new: bool = False) -> None:
        with self._asking() as store:
            store.put(f"{self._prefix}/{key}", data, mode="create" if only_new else "overwrite")

    def download(self, key: str, target: Path) -> None:
        with self._asking() as store:
            chunks = store.get(f"{self._prefix}/{key}").stream()
            with target.open("wb") as file:
                file.writelines(chunks)

    def upload(self, source: Path, key: str) -> None:
        with self._asking() as store, source.open("rb") as file:
            store.put(f"{self._prefix}/{key}", file)

    def copy(self, key: str, new_key: str) -> None:
        with self._asking() as store:
            store.copy(f"{self._prefix}/{key}", f"{self._prefix}/{new_key}")

    def copy_to(self, key: str, prefix: str) -> None:
        with self._asking() as store:
            store.copy(f"{self._prefix}/{key}", f"{prefix}/{key}")

    def delete(self, keys: list[str]) -> None:
        with self._asking() as store:
            store.delete([f"{self._prefix}/{key}" for key in keys])

    def remove(self, folder: str) -> None:
        if names := self.names(folder):
            self.delete([f"{folder}/{name}" for name in names])
