"""The built-in trainable, which runs the epochs, reports metrics, and saves checkpoints and weights."""

import math
import os
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .scoring import Scoring
from .settings import plain_config, read_settings
from .trained import save_atomically, save_weights
from .trainer import Trainer
from .workers import WorkerGroup

CHECKPOINT_FILE = "checkpoint.pt"


@dataclass
class _Progress:
    """Holds the number of finished epochs, and the epoch that gives the trial its value."""

    epochs: int = 0
    scored: dict[str, Any] | None = None


def train(config: Mapping[str, Any]) -> Generator[dict[str, float], None, None]:
    """Train the model that `config` describes, and yield its metrics after each epoch.

    A run that diverges yields NaN for every metric and ends. The `SCHUSS_*` environment variables are all
    optional. They give the seed, the scored metric, and the folders for weights and checkpoints.

    Args:
        config: The settings. Only `data` is required. Common keys are `model`, `epochs`, `batch_size`,
            `optimizer`, `lr`, `momentum`, `weight_decay` and `schedule`; `TrainSettings` lists all of them.

    Yields:
        `train_loss`, `val_loss`, and either `val_accuracy` or `val_mae`.

    Example:
        >>> for metrics in train({"data": "digits", "epochs": 2, "lr": 0.05}):
        ...     print(metrics["val_accuracy"] > 0.8)
        True
        True
    """
    config = plain_config(config)
    settings = read_settings(config)
    workers = WorkerGroup.current()
    seed = int(os.environ.get("SCHUSS_SEED") or 0) % 2**64 if settings.seed is None else settings.seed
    artifacts, checkpoints = (
        _folder(name) if workers.is_rank_zero else None for name in ("ARTIFACTS", "CHECKPOINT")
    )
    fingerprint = settings.model_dump(mode="json", exclude={"epochs", "checkpoint_seconds", "cuda_graph"})

    progress = _Progress()
    checkpoint = workers.broadcast(_read_checkpoint(checkpoints))
    trainer = Trainer(
        settings, config, checkpoint["seed"] if checkpoint else workers.broadcast(seed), workers
    )
    if checkpoint:
        if changed := [key for key, value in fingerprint.items() if checkpoint["settings"].get(key) != value]:
            raise ValueError(f"The checkpoint was saved with another config: {', '.join(changed)} changed.")
        trainer.load_state_dict(checkpoint["trainer"])
        progress = _Progress(**checkpoint["progress"])
    del checkpoint

    last_checkpoint = time.monotonic()
    try:
        while progress.epochs < settings.epochs:
            metrics = {"train_loss": trainer.train_epoch(progress.epochs)}
            progress.epochs += 1
            with trainer.scored_weights():
                metrics |= trainer.validate()
                diverged = not all(map(math.isfinite, metrics.values()))
                if artifacts and not diverged and _is_new_score(metrics, progress.scored):
                    weights = _copy_to_cpu(trainer.network.state_dict())
                    progress.scored = {"epoch": progress.epochs, "metrics": dict(metrics), "network": weights}
            if diverged:
                if _scoring().score == "last":
                    progress.scored = None
                yield dict.fromkeys(metrics, math.nan)
                return
            if checkpoints and time.monotonic() - last_checkpoint >= settings.checkpoint_seconds:
                state = {"seed": trainer.seed, "trainer": trainer.state_dict(), "progress": vars(progress)}
                save_atomically({"settings": fingerprint, **state}, checkpoints / CHECKPOINT_FILE)
                last_checkpoint = time.monotonic()
            yield metrics
    finally:
        if artifacts and progress.scored:
            save_weights(artifacts, config, trainer.data, progress.scored)


def _folder(name: str) -> Path | None:
    value = os.environ.get(f"SCHUSS_{name}")
    return Path(value).absolute() if value else None


def _read_checkpoint(folder: Path | None) -> dict[str, Any] | None:
    if folder and (folder / CHECKPOINT_FILE).exists():
        return torch.load(folder / CHECKPOINT_FILE, map_location="cpu", weights_only=True)
    return None


def _is_new_score(metrics: dict[str, float], scored: dict[str, Any] | None) -> bool:
    name = os.environ.get("SCHUSS_METRIC", "val_loss")
    return (
        scored is None or name not in metrics or _scoring().replaces(metrics[name], scored["metrics"][name])
    )


def _scoring() -> Scoring:
    return Scoring(os.environ.get("SCHUSS_SCORE", "last"), os.environ.get("SCHUSS_MODE", "min"))


def _copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            state[key] = value.to("cpu", copy=True)
    return state
