"""The built-in networks: an MLP, a CNN and a small ResNet."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .factories import choose_arguments, import_function, is_function_name
from .normalization import channel_axis
from .settings import ModelSettings, unknown_name_error

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


def mlp(
    input_shape: tuple[int, ...],
    outputs: int,
    width: int = 128,
    depth: int = 2,
    dropout: float = 0.0,
    activation: str = "relu",
) -> nn.Module:
    """Build a multilayer perceptron.

    Args:
        input_shape: The shape of one sample.
        outputs: The number of classes or targets.
        width: The number of units in a hidden layer.
        depth: The number of hidden layers. With 0 the model is linear.
        dropout: The dropout probability after each hidden layer.
        activation: "relu", "gelu", "silu" or "tanh".

    Example:
        >>> network = mlp((64,), 10, depth=3)
    """
    _check(width, depth, dropout, activation, least_depth=0)
    layers: list[nn.Module] = [nn.Flatten()]
    features = math.prod(input_shape)
    for _ in range(depth):
        layers += [nn.Linear(features, width), _ACTIVATIONS[activation](), *_dropout(dropout)]
        features = width
    return nn.Sequential(*layers, nn.Linear(features, outputs))


def cnn(
    input_shape: tuple[int, ...],
    outputs: int,
    width: int = 16,
    depth: int = 2,
    dropout: float = 0.0,
    activation: str = "relu",
) -> nn.Module:
    """Build a convolutional network, in which each stage doubles the channels and halves the image.

    Args:
        input_shape: The shape of one image: (H, W), (C, H, W) or (H, W, C).
        outputs: The number of classes or targets.
        width: The number of channels in the first stage.
        depth: The number of stages of convolution and pooling.
        dropout: The dropout probability before the last layer.
        activation: "relu", "gelu", "silu" or "tanh".

    Example:
        >>> network = cnn((28, 28), 10, depth=3)
    """
    _check(width, depth, dropout, activation)
    image = _ChannelsFirst(input_shape)
    channels, rows, columns = image.shape
    layers: list[nn.Module] = [image]
    for stage in range(depth):
        layers += [
            nn.Conv2d(channels, width << stage, 3, padding=1),
            nn.MaxPool2d(2, ceil_mode=True),
            _ACTIVATIONS[activation](),
        ]
        channels, rows, columns = width << stage, math.ceil(rows / 2), math.ceil(columns / 2)
    return nn.Sequential(*layers, *_head(channels * rows * columns, outputs, dropout))


def resnet(
    input_shape: tuple[int, ...],
    outputs: int,
    width: int = 16,
    depth: int = 1,
    dropout: float = 0.0,
    activation: str = "relu",
) -> nn.Module:
    """Build a residual network of three stages, with 6·depth + 2 layers in all.

    Args:
        input_shape: The shape of one image: (H, W), (C, H, W) or (H, W, C).
        outputs: The number of classes or targets.
        width: The number of channels in the first stage.
        depth: The number of residual blocks in a stage. 3 gives ResNet-20.
        dropout: The dropout probability before the last layer.
        activation: "relu", "gelu", "silu" or "tanh".

    Example:
        >>> network = resnet((3, 32, 32), 10, depth=3)
    """
    _check(width, depth, dropout, activation)
    image = _ChannelsFirst(input_shape)
    layers = [image, _convolution(image.shape[0], width, 3, 1), _ACTIVATIONS[activation]()]
    channels = width
    for stage in range(3):
        for _ in range(depth):
            layers.append(_ResidualBlock(channels, width << stage, _ACTIVATIONS[activation]()))
            channels = width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_head(channels, outputs, dropout))


_BUILT_IN = {"mlp": mlp, "cnn": cnn, "resnet": resnet}


def build_network(
    settings: ModelSettings, config: dict[str, Any], root: Path, input_shape: Sequence[int], outputs: int
) -> nn.Module:
    """Build the built-in model or the user's model that the settings name.

    Args:
        settings: The config's `model` group.
        config: The raw config, for a model function that asks for it.
        root: The folder in which the user's file is looked for.
        input_shape: The shape of one sample.
        outputs: The number of classes or targets.

    Example:
        >>> network = build_network(ModelSettings(name="cnn", width=8), {}, Path.cwd(), (8, 8), 10)
    """
    build = _find_builder(settings.name, root)
    available = {"config": config, "input_shape": tuple(input_shape), "outputs": outputs}
    network = build(**choose_arguments(build, "model", settings.options, available))
    if not isinstance(network, nn.Module):
        raise ValueError(f"{settings.name} must return a torch.nn.Module, not {type(network).__name__}.")
    return network


def _find_builder(name: str, root: Path) -> Callable[..., Any]:
    if is_function_name(name):
        return import_function(name, root)
    if name not in _BUILT_IN:
        raise unknown_name_error("model", name, [*_BUILT_IN, "file.py:function"])
    return _BUILT_IN[name]


class _ChannelsFirst(nn.Module):
    """Brings images of shape (H, W), (C, H, W) or (H, W, C) to the (C, H, W) of convolutions."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        if len(input_shape) not in (2, 3):
            raise ValueError(f"This model needs images, but a sample has shape {input_shape}. Use the mlp.")
        self.channels_last = len(input_shape) == 3 and channel_axis(input_shape) == 2
        shape = (input_shape[2], *input_shape[:2]) if self.channels_last else input_shape
        self.shape = (1, *shape)[-3:]

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2) if self.channels_last else images.reshape(-1, *self.shape)


class _ResidualBlock(nn.Module):
    """Adds a shortcut to two convolutions. A block that adds channels also halves the image."""

    def __init__(self, inputs: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        widens = outputs != inputs
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, 3, 2 if widens else 1),
            activation,
            _convolution(outputs, outputs, 3, 1),
        )
        # The pool is the stride: oneDNN's strided 1×1 convolution corrupts memory on AVX2 below 8 channels.
        shortcut = [nn.AvgPool2d(1, 2), _convolution(inputs, outputs, 1, 1)] if widens else []
        self.shortcut = nn.Sequential(*shortcut)
        self.activation = activation

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.shortcut(images) + self.residual(images))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def _head(features: int, outputs: int, dropout: float) -> list[nn.Module]:
    return [nn.Flatten(), *_dropout(dropout), nn.Linear(features, outputs)]


def _dropout(probability: float) -> list[nn.Module]:
    return [nn.Dropout(probability)] if probability else []


def _check(width: object, depth: object, dropout: object, activation: object, least_depth: int = 1) -> None:
    for name, value, least in (("width", width, 1), ("depth", depth, least_depth)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"model.{name} is {value!r}: it should be an integer of at least {least}.")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ValueError(f"model.dropout is {dropout!r}: it should be at least 0 and below 1.")
    if activation not in list(_ACTIVATIONS):
        raise unknown_name_error("model.activation", activation, _ACTIVATIONS)
