"""The default networks. Their shortcuts keep distant inputs apart, so that a kernel can tell that they are new."""

from typing import Any

import torch
from torch import nn

from dkgp._checks import check_count
from dkgp.models.limits import require_layer
from dkgp.networks import Residual

_FLOAT32: dict[str, Any] = {"dtype": torch.float32}
_STEM_CHANNELS, _MOST_CHANNELS = 16, 128
_LAST_SIDE = 8


def residual_mlp(n_inputs: int, n_features: int = 16, width: int = 128, depth: int = 4) -> nn.Sequential:
    """Build the default network for tables, in float32: a linear layer, residual SiLU blocks, and a linear layer.

    Args:
        n_inputs: The number of input columns.
        n_features: The number of features that it gives.
        width: The width of the blocks.
        depth: The number of blocks, each of two linear layers.

    Returns:
        A module from `(n, n_inputs)` to `(n, n_features)`.
    """
    for name, value in {"n_inputs": n_inputs, "n_features": n_features, "width": width}.items():
        check_count(name, value)
    size = 4 * width * (n_inputs + n_features) + check_count("depth", depth, least=0) * (8 * width**2 + 8000)
    require_layer("residual_mlp", size, width=width, depth=depth, n_features=n_features)
    blocks = (
        Residual(nn.Sequential(nn.Linear(width, width, **_FLOAT32), nn.SiLU(), nn.Linear(width, width, **_FLOAT32)))
        for _ in range(depth)
    )
    return nn.Sequential(nn.Linear(n_inputs, width, **_FLOAT32), *blocks, nn.Linear(width, n_features, **_FLOAT32))


def residual_cnn(input_shape: tuple[int, ...], n_features: int | None = None) -> nn.Sequential:
    """Build the default network for images, in float32 (He, Zhang, Ren & Sun 2016).

    Residual blocks halve the image and double the channels until it is at most 8 pixels wide. One more block
    follows, and then the mean over the pixels.

    Args:
        input_shape: `(channels, height, width)`, or `(height, width)`.
        n_features: If given, a last linear layer maps the channels to this many features.
    """
    layers: list[nn.Module] = [nn.Unflatten(1, (1, input_shape[0]))] if len(input_shape) == 2 else []
    side = max(input_shape[-2:])
    channels = _STEM_CHANNELS if side > 2 * _LAST_SIDE else 2 * _STEM_CHANNELS
    layers += [*_convolution(1 if layers else input_shape[0], channels, 3, 1), nn.ReLU()]
    while side > _LAST_SIDE:
        layers += _block(channels, wider := min(2 * channels, _MOST_CHANNELS), 2)
        side, channels = (side + 1) // 2, wider
    require_layer("residual_cnn", 4 * channels * (n_features or 0), n_features=n_features or 0)
    layers += [*_block(channels, channels, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *([] if n_features is None else [nn.Linear(channels, n_features, **_FLOAT32)]))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, **_FLOAT32)
    return [convolution, nn.BatchNorm2d(outputs, **_FLOAT32)]


def _block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    main = nn.Sequential(*_convolution(inputs, outputs, 3, stride), nn.ReLU(), *_convolution(outputs, outputs, 3, 1))
    shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride)) if stride > 1 else None
    return [Residual(main, shortcut), nn.ReLU()]
