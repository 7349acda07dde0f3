"""A trial's files on the worker, and their copy in a storage that the worker cannot see."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from schuss.orchestrator.storage.files import ARTIFACTS, CHECKPOINTS, LOG, SPOOL, Files, files_under


class TrialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.artifacts = path / ARTIFACTS
        self.log = path / LOG
        self.checkpoints = path / CHECKPOINTS  # one folder for each, named for its epoch
        self._scratch = path / "scratch"
        self.working_checkpoint = self._scratch / "checkpoint"

    def open(self, recorded_epochs: int, is_new: bool) -> int:
        """Readies the folder for an attempt, and returns the epoch that it goes on from."""
        epoch = 0
        if not is_new:
            epoch = self.newest_checkpoint(recorded_epochs) or 0
            self._drop_checkpoints(later for later in self.checkpoint_epochs() if later > epoch)
            shutil.rmtree(self._scratch, ignore_errors=True)
            if not epoch:
                shutil.rmtree(self.artifacts, ignore_errors=True)
        self.artifacts.mkdir(parents=True, exist_ok=True)
        if epoch:
            shutil.copytree(self.checkpoints / str(epoch), self.working_checkpoint)
        self.working_checkpoint.mkdir(parents=True, exist_ok=True)
        return epoch

    def publish(self) -> None:
        """Makes all that the trial has kept so far reach the storage."""

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def keep_checkpoint(self, source: Path, epoch: int) -> None:
        """A checkpoint is there whole or not at all, also after a power cut."""
        partial, whole = self._scratch / "partial", self.checkpoints / str(epoch)
        shutil.copytree(source, partial, copy_function=_copy_durably)
        self.checkpoints.mkdir(exist_ok=True)
        shutil.rmtree(whole, ignore_errors=True)
        partial.rename(whole)

    def checkpoint_epochs(self) -> list[int]:
        return [int(folder.name) for folder in self.checkpoints.glob("[0-9]*")]

    def newest_checkpoint(self, up_to: int) -> int | None:
        return max((epoch for epoch in self.checkpoint_epochs() if epoch <= up_to), default=None)

    def thin_checkpoints(self, wanted: Iterable[int], up_to: float) -> None:
        """Of those up to an epoch, keeps for each wanted epoch the newest that is no later."""
        epochs = [epoch for epoch in self.checkpoint_epochs() if epoch <= up_to]
        kept = {max((epoch for epoch in epochs if epoch <= limit), default=None) for limit in wanted}
        self._drop_checkpoints(epoch for epoch in epochs if epoch not in kept)

    def _drop_checkpoints(self, epochs: Iterable[int]) -> None:
        for epoch in epochs:
            # Renamed first, so that a kill cannot leave half of one to resume from.
            dropped = self._scratch / f"dropped-{epoch}"
            self._scratch.mkdir(exist_ok=True)
            shutil.rmtree(dropped, ignore_errors=True)
            (self.checkpoints / str(epoch)).rename(dropped)
            shutil.rmtree(dropped)


class MirroredFolder(TrialFolder):
    """Works on the worker's own disk."""

    def __init__(self, path: Path, storage: Files, key: str) -> None:
        super().__init__(path)
        self._storage, self._key = storage, key
        self._sent: dict[str, tuple[int, int]] = {}
        self._stored_checkpoints: set[int] = set()

    def open(self, recorded_epochs: int, is_new: bool) -> int:
        shutil.rmtree(self.path, ignore_errors=True)
        if not is_new:
            self._storage.download_folder(self._key, self.path)
            self._sent, self._stored_checkpoints = self._stamps(), set(self.checkpoint_epochs())
        epoch = super().open(recorded_epochs, is_new)
        if not is_new:
            if not epoch:
                self._storage.remove(f"{self._key}/{ARTIFACTS}")
            self.publish()  # removes a checkpoint that was half sent
        return epoch

    def publish(self) -> None:
        stamps = self._stamps()
        checkpoints = {int(name.split("/")[1]) for name in stamps if name.startswith(f"{CHECKPOINTS}/")}
        for name, stamp in stamps.items():
            if self._sent.get(name) != stamp:
                with suppress(FileNotFoundError):  # the trial goes on meanwhile
                    self._storage.upload(self.path / name, f"{self._key}/{name}")
        for epoch in self._stored_checkpoints - checkpoints:
            self._storage.remove(f"{self._key}/{CHECKPOINTS}/{epoch}")
        self._sent, self._stored_checkpoints = stamps, checkpoints

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _stamps(self) -> dict[str, tuple[int, int]]:
        names = [
            f"{part}/{name}"
            for part in (ARTIFACTS, CHECKPOINTS, SPOOL)
            for name in files_under(self.path / part)
        ]
        stamps = {}
        for name in [*names, LOG]:
            with suppress(FileNotFoundError):
                status = (self.path / name).stat()
                stamps[name] = status.st_size, status.st_mtime_ns
        return stamps


def _copy_durably(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with Path(target).open("rb") as file:
        os.fsync(file.fileno())
