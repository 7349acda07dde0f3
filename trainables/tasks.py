"""The two tasks, classification and regression, each with its loss and its metrics."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .splits import Batch
from .workers import SINGLE_PROCESS, WorkerGroup


@dataclass(frozen=True)
class Classification:
    """Trains on the cross-entropy of `outputs` classes, and also reports the accuracy."""

    outputs: int
    loss_scale = 1.0

    def loss(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)

    def metrics(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        correct = logits.argmax(1) == labels
        return {"loss": self.loss(logits, labels), "accuracy": correct.double().mean()}


@dataclass(frozen=True)
class Regression:
    """Trains on the squared error of targets divided by `std`, and reports in the targets' own units."""

    outputs: int
    std: float = 1.0

    @property
    def loss_scale(self) -> float:
        """Return the factor that turns the training loss into the targets' own units."""
        return self.std**2

    def loss(self, predictions: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return functional.mse_loss(predictions.reshape(targets.shape), targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = (predictions.reshape(targets.shape) - targets).double() * self.std
        return {"loss": errors.square().mean(), "mae": errors.abs().mean()}


Task = Classification | Regression


def check_outputs(task: Task, outputs: object, samples: int) -> None:
    """Raise if a network's outputs do not fit the task, since torch's own error would be obscure."""
    if not isinstance(outputs, Tensor):
        raise ValueError(f"The model must return a tensor, not {type(outputs).__name__}.")
    if isinstance(task, Classification):
        fits = outputs.ndim == 2 and len(outputs) == samples and outputs.shape[1] >= task.outputs
    else:
        fits = outputs.numel() == samples * task.outputs
    if not fits:
        raise ValueError(
            f"For {samples} samples the model returns shape {tuple(outputs.shape)}, but this "
            f"{type(task).__name__.lower()} needs {(samples, task.outputs)}."
        )


@torch.no_grad()
def compute_metrics(
    network: nn.Module,
    task: Task,
    batches: Iterable[Batch],
    device: torch.device,
    workers: WorkerGroup = SINGLE_PROCESS,
) -> dict[str, float]:
    """Return the task's metrics over the batches of all workers, computed in full precision."""
    network.eval()
    names = ["loss", "accuracy" if isinstance(task, Classification) else "mae"]
    totals = torch.zeros(len(names) + 1, dtype=torch.float64, device=device)
    for inputs, targets in batches:
        metrics = task.metrics(network(inputs.to(device)), targets.to(device))
        totals[:-1] += torch.stack([metrics[name].double() for name in names]) * len(inputs)
        totals[-1] += len(inputs)
    *sums, samples = workers.all_reduce_sum(totals).tolist()
    return {name: total / samples for name, total in zip(names, sums, strict=True)}
