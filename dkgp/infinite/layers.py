"""The layers that are linear in their input, and layer normalisation (Novak et al. 2019, 2020)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dkgp.gram.duals import reciprocal
from dkgp.gram.maps import safe_sqrt
from dkgp.infinite.base import Covariance, Draw, Finite, Layer, Signal, Walk, keep_number
from dkgp.infinite.windows import Sizes, Windowed, require_image


class Weighted(Layer):
    """A layer with weights: `weight_std · W x / √fan_in + bias_std · b`, where W and b are standard normal."""

    weight_std: float
    bias_std: float

    def __post_init__(self) -> None:
        if isinstance(self.weight_std, int) and self.weight_std >= 16:
            raise ValueError(
                f"{type(self).__name__}'s weight_std is {self.weight_std}, which looks like a width, but these layers "
                f"have none. Leave it out, or write {self.weight_std}.0 if it is meant."
            )
        keep_number(self, "weight_std", "positive")
        keep_number(self, "bias_std", "not negative")

    def _mix(self, state: Covariance, walk: Walk, terms: int) -> Covariance:
        """Apply a dense layer's recursion to kernels that are sums over `terms` pixels."""
        (weight, bias), nngp, ntk = next(walk.scales), state.nngp, state.ntk
        if walk.overwrite:
            nngp.mul_(weight / terms).add_(bias)
        else:
            nngp = (nngp * (weight / terms)).add_(bias)
        if ntk is None:
            ntk = nngp.clone() if walk.tangent else None
        elif walk.overwrite:
            torch.add(nngp, ntk, alpha=weight / terms, out=ntk)
        else:
            ntk = torch.addcmul(nngp, ntk, weight / terms)
        return Covariance(nngp, ntk, state.crossed)

    def _module(self, draw: Draw, width: int, *inputs: int) -> Finite:
        return Finite(self, draw(width, *inputs), draw(width) if self.bias_std else None)

    def _linear(self, x: Tensor, weights: tuple[Any, ...], *stride: Any) -> Tensor:
        weight, bias = weights[0], weights[1] if self.bias_std else None
        # Scaling around the map, and not its weights, keeps the structure that `EmpiricalNTK` looks for.
        outer, linear = self.bias_std or 1.0, functional.linear if weight.ndim == 2 else functional.conv2d
        inner = self.weight_std / math.sqrt(weight.shape[1:].numel()) / outer
        return outer * linear(x * inner, weight, bias, *stride)


@dataclass(frozen=True)
class Dense(Weighted):
    """A fully connected layer, `weight_std · W x / √fan_in + bias_std · b`. On images it mixes each pixel's channels.

    Args:
        weight_std: The scale of the weights. √2 keeps the variance steady through a ReLU.
        bias_std: The scale of the biases. With 0 the layer has none.
    """

    weight_std: float = 1.0
    bias_std: float = 0.0

    def output(self, signal: Signal, place: str) -> Signal:
        return Signal(signal.image, True, True, True, True)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        return self._mix(state, walk, 1)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return self._linear(x, weights)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return self._module(draw, width, x.shape[1], *[1] * (x.ndim - 2))


@dataclass(frozen=True)
class Conv(Weighted, Windowed):
    """A two-dimensional convolution. Its fan-in counts padded zeros.

    Args:
        kernel_size: The window's size: one number, or `(height, width)`.
        stride: The window's step: one number, or `(height, width)`.
        padding: `"same"`, which puts an odd extra zero at the end; `"valid"`; or as in torch, the zeros at each end.
        weight_std: The scale of the weights. √2 keeps the variance steady through a ReLU.
        bias_std: The scale of the biases. With 0 the layer has none.
    """

    kernel_size: Sizes = 3
    stride: Sizes = 1
    padding: str | Sizes = "same"
    weight_std: float = 1.0
    bias_std: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_window()

    def output(self, signal: Signal, place: str) -> Signal:
        return Signal(self._image_after(signal, place), True, True, True, True)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        down, across = windows = self.windows
        if walk.loops:
            (weight, bias), sides = next(walk.scales), zip(windows, state.nngp.shape[0:3:2], strict=True)
            axes = [(n, window.count(n), window.size, window.stride, window.margins(n)[0]) for window, n in sides]
            return Covariance(*walk.loops.convolve(state, axes, weight / self.area, bias, walk.tangent), state.crossed)
        first, second = ((0, 1), (2, 3)) if state.crossed else ((0,), (2,))
        return self._mix(state.map(lambda values: across.total(down.total(values, first), second)), walk, self.area)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return self._linear(self._padded(x), weights, self.stride)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return self._module(draw, width, x.shape[1], *(window.size for window in self.windows))


@dataclass(frozen=True)
class AvgPool(Windowed):
    """Average pooling, in which padded zeros count. Layers before it compare every pair of pixels, which is slow.

    Args:
        kernel_size: The window's size: one number, or `(height, width)`.
        stride: The window's step: one number, or `(height, width)`. `None` is the window's size.
        padding: `"valid"`; `"same"`, which puts an odd extra zero at the end; or as in torch, the zeros at each end.
    """

    kernel_size: Sizes = 2
    stride: Sizes | None = None
    padding: str | Sizes = "valid"

    def __post_init__(self) -> None:
        if self.stride is None:
            object.__setattr__(self, "stride", self.kernel_size)
        self._keep_window()

    def output(self, signal: Signal, place: str) -> Signal:
        return signal._replace(image=self._image_after(signal, place))

    def needs_crossed(self, later: bool) -> bool:
        return True

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        def pooled(values: Tensor) -> Tensor:
            for axis in range(4):
                values = self.windows[axis // 2].total(values, (axis,))
            return values / self.area**2

        return state.map(pooled)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return functional.avg_pool2d(self._padded(x), self.kernel_size, self.stride)


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Global average pooling: the mean over all pixels. Layers before it compare every pair of pixels."""

    def output(self, signal: Signal, place: str) -> Signal:
        require_image(self, signal, place)
        return signal._replace(image=None)

    def needs_crossed(self, later: bool) -> bool:
        return True

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        return state.map(_over_pixels)._replace(crossed=False)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.mean((2, 3))


@dataclass(frozen=True)
class Flatten(Layer):
    """Flattens an image to a vector. Layers before it compare only pixels at the same position, which is cheap."""

    def output(self, signal: Signal, place: str) -> Signal:
        # Pixels differ in variance, so together they are a mixture of Gaussians.
        return signal._replace(image=None, gaussian=signal.gaussian and signal.image in (None, (1, 1)))

    def needs_crossed(self, later: bool) -> bool:
        return False

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        return state.map(_over_pixels)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.flatten(1)


def _over_pixels(values: Tensor) -> Tensor:
    return values.mean((0, 1, 2, 3), keepdim=True)


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalisation over the channels, at each pixel, with no learned scale or shift.

    Args:
        eps: Added to the variance.
    """

    eps: float = 1e-5

    def __post_init__(self) -> None:
        keep_number(self, "eps", "not negative")

    def output(self, signal: Signal, place: str) -> Signal:
        if not signal.centered:
            raise self.refusal(
                place, "has a Gaussian limit only if its input has mean zero. Put it after a Dense or Conv."
            )
        return signal

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        left, right = walk.sides(state, lambda variance: reciprocal(safe_sqrt(variance + self.eps))[None], cost=0.3)
        return state.map(lambda values: (values * left[0]).mul_(right[0]))

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return functional.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=self.eps).movedim(-1, 1)
