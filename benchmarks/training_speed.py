"""Trials an hour of the built-in trainable, beside the usual DataLoader loop.

    python benchmarks/training_speed.py [--idx FOLDER] [--models mlp cnn] [--rounds 9]

Both sides train the same network on the same normalised tensors, with the same batch size, number
of steps, optimizer, schedule and precision, validate after each epoch and save their weights.
Neither is charged for loading the data. They take turns, and on the CPU they have one thread and are
timed in CPU time. It runs on the GPU if there is one, and then also tries `cuda_graph: false`.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from schuss.trainables import train
from schuss.trainables.data import load_data
from schuss.trainables.models import build_network
from schuss.trainables.settings import read_settings

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
COMMON = {"optimizer": "torch_nag", "lr": 0.02, "momentum": 0.9, "weight_decay": 1e-4, "schedule": "cosine"}


def usual_trial(config: dict[str, Any]) -> float:
    settings = read_settings(config)
    data = load_data(settings, config, Path.cwd(), torch.device("cpu"))
    training, validation = (
        TensorDataset(data.splits[name].inputs, data.splits[name].targets) for name in ("train", "validation")
    )
    loader = DataLoader(training, config["batch_size"], shuffle=True, drop_last=True, pin_memory=GPU)
    validation_loader = DataLoader(validation, config["batch_size"], pin_memory=GPU)
    model = build_network(settings.model, config, Path.cwd(), data.example.shape[1:], data.task.outputs)
    model.to(DEVICE)
    optimizer = torch.optim.SGD(
        model.parameters(),
        config["lr"],
        config["momentum"],
        weight_decay=config["weight_decay"],
        nesterov=True,
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["epochs"] * len(loader))
    bf16 = GPU and torch.cuda.is_bf16_supported(including_emulation=False)
    for _ in range(config["epochs"]):
        model.train()
        train_loss = val_loss = correct = 0.0
        for inputs, labels in loader:
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16) if bf16 else nullcontext():
                loss = functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            optimizer.step()
            scheduler.step()
            train_loss += loss.item()
        model.eval()
        with torch.no_grad():
            for inputs, labels in validation_loader:
                logits, labels = model(inputs.to(DEVICE)), labels.to(DEVICE)
                val_loss += functional.cross_entropy(logits, labels, reduction="sum").item()
                correct += (logits.argmax(1) == labels).sum().item()
    torch.save(model.state_dict(), Path(os.environ["SCHUSS_ARTIFACTS"], "usual.pt"))
    return correct / len(validation)


def our_trial(config: dict[str, Any]) -> float:
    return list(train(config))[-1]["val_accuracy"]


def timed(trial: Callable[[], float]) -> tuple[float, float]:
    clock = time.perf_counter if GPU else time.process_time
    start = clock()
    accuracy = trial()
    return clock() - start, accuracy


def compare(label: str, config: dict[str, Any], rounds: int) -> None:
    trials = {"DataLoader": partial(usual_trial, config), "Schuss": partial(our_trial, config)}
    if GPU:
        trials["Schuss, no graph"] = partial(our_trial, config | {"cuda_graph": False})
    # The first round loads the data and warms the caches.
    _, *results = [{name: timed(trial) for name, trial in trials.items()} for _ in range(rounds + 1)]
    for name in trials:
        seconds, accuracy = map(statistics.median, zip(*(result[name] for result in results), strict=True))
        speed = statistics.median(result["DataLoader"][0] / result[name][0] for result in results)
        print(f"| {label} | {name} | {3600 / seconds:,.0f} | {speed:.2f}x | {accuracy:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--idx", help="also train for an epoch on this folder of IDX files")
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn"] if GPU else ["mlp"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 64, 256])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU, one thread'}\n")
    print("| data, model, batch | loop | trials an hour | speed | accuracy |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCHUSS_ARTIFACTS"] = folder
        for data, epochs in [("digits", 15), *([(options.idx, 1)] if options.idx else [])]:
            for model in options.models:
                for size in options.batch_sizes:
                    config = COMMON | {"data": data, "model": model, "epochs": epochs, "batch_size": size}
                    compare(f"{Path(data).name}, {model}, {size}", config, options.rounds)


if __name__ == "__main__":
    main()
