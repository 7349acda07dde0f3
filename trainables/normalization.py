"""Normalization, which is fitted on the training split and stored with the model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Normalizer(NamedTuple):
    """Subtracts a mean and divides by a standard deviation."""

    mean: Tensor
    std: Tensor

    def apply(self, values: Tensor) -> Tensor:
        return (values.float() - self.mean) / self.std


def prepare_inputs(inputs: Tensor, normalizer: Normalizer | None) -> Tensor:
    """Normalize inputs if there is a normalizer, and otherwise convert them to floats."""
    if normalizer:
        return normalizer.apply(inputs)
    # Token numbers must stay integers.
    return inputs if inputs.dtype in (torch.int32, torch.int64) else inputs.float()


class Predictor(nn.Module):
    """Wraps a trained network, so that it takes raw inputs and returns logits or unscaled targets."""

    input_mean: Tensor | None
    input_spread: Tensor
    target_mean: Tensor | None
    target_spread: Tensor

    def __init__(self, network: nn.Module, inputs: Normalizer | None, targets: Normalizer | None) -> None:
        super().__init__()
        self.network = network
        for name, normalizer in (("input", inputs), ("target", targets)):
            self.register_buffer(f"{name}_mean", normalizer.mean if normalizer else None)
            self.register_buffer(f"{name}_spread", normalizer.std if normalizer else None)

    def forward(self, inputs: Tensor) -> Tensor:
        normalizer = None if self.input_mean is None else Normalizer(self.input_mean, self.input_spread)
        outputs = self.network(prepare_inputs(inputs, normalizer))
        if self.target_mean is None:
            return outputs
        return outputs * self.target_spread + self.target_mean.view(outputs.shape[1:])


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of a sample that holds its features or channels, or None if it has none."""
    if len(shape) == 3:
        return 2 if shape[2] <= 4 < shape[0] else 0
    return 0 if len(shape) == 1 else None


def fit_normalizer(batches: Iterable[Tensor], shared_std: bool = False) -> Normalizer:
    """Compute the mean and standard deviation of each feature or channel, in one pass.

    Args:
        batches: The samples, in batches.
        shared_std: Whether all features get one standard deviation.

    Example:
        >>> fit_normalizer([torch.tensor([[1.0], [5.0]])])
        Normalizer(mean=tensor([3.]), std=tensor([2.]))
    """
    counts, means, variances = [], [], []
    for batch in batches:
        kept = channel_axis(batch.shape[1:])
        axes = [axis for axis in range(batch.ndim) if axis - 1 != kept]
        variance, mean = torch.var_mean(batch.double(), axes, correction=0, keepdim=True)
        counts.append(len(batch))
        means.append(mean[0])
        variances.append(variance[0])
    weights = torch.tensor(counts, dtype=torch.float64) / sum(counts)
    mean = torch.stack(means, -1) @ weights
    variance = (torch.stack(variances, -1) + (torch.stack(means, -1) - mean[..., None]) ** 2) @ weights
    std = (variance.mean() if shared_std else variance).sqrt()
    # A constant feature varies only by rounding errors, which must not be magnified.
    constant = std <= 1e-9 * (mean.abs().max() if shared_std else mean.abs())
    return Normalizer(mean.float(), std.masked_fill(constant, 1.0).float())
