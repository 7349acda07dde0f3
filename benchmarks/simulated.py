"""Trials that only sleep and report, so that all else that a benchmark times is orchestration."""

import os
import time
from collections.abc import Iterator
from pathlib import Path


def metrics(config: dict, epoch: int) -> dict[str, float]:
    loss = sum((value - 0.3) ** 2 for name, value in config.items() if name.startswith("x")) + 1 / epoch
    return {"loss": loss, "train_loss": 0.9 * loss, "accuracy": 1 / (1 + loss)}


def fit(config: dict) -> Iterator[dict[str, float]]:
    is_chatty = os.environ.get("SCHUSS_TRIAL") == "0" and "first_reports" in config
    for epoch in range(1, config["first_reports" if is_chatty else "reports"] + 1):
        time.sleep(0 if is_chatty else config["sleep"])
        yield metrics(config, epoch)


def fit_with_witness(config: dict) -> Iterator[dict[str, float]]:
    """Keeps a checkpoint, and notes each epoch that it trains where Schuss has no say."""
    state = Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
    for epoch in range(int(state.read_text()) + 1 if state.exists() else 1, config["reports"] + 1):
        time.sleep(config["sleep"])
        with Path(os.environ["SCHUSS_FOLDER"], "witness").open("a") as witness:
            witness.write(
                f"{os.environ['SCHUSS_TRIAL']} {epoch} {metrics(config, epoch)['loss']} {time.time()}\n"
            )
        state.write_text(str(epoch))
        Path(os.environ["SCHUSS_ARTIFACTS"], "weights").write_text(str(epoch))
        yield metrics(config, epoch)
