"""The layers that are linear in their input, and layer normalisation (Novak et al. 2019, 2020)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from dkgp.gram.duals import reciprocal
from dkgp.gram.maps import safe_sqrt
from dkgp.infinite.base import Covariance, Draw, Finite, Layer, Signal, Walk, finite_type, keep_number
from dkgp.infinite.windows import Sizes, Window, Windowed, describe, require_image

_LINEAR_MAPS: dict[int, Any] = {2: functional.linear, 3: functional.conv1d, 4: functional.conv2d}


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

    def _build_last(self, x: Tensor, width: int, outputs: int, draw: Draw) -> nn.Module:
        return self.build(x, outputs, draw)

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
            ntk = torch.addcmul(nngp, ntk, torch.as_tensor(weight / terms, dtype=ntk.dtype, device=ntk.device))
        return Covariance(nngp, ntk, state.crossed)

    def _module(self, x: Tensor, width: int, draw: Draw, window: list[int]) -> Finite:
        return finite_type(x)(self, draw(width, x.shape[1], *window), draw(width) if self.bias_std else None)

    def _linear(self, x: Tensor, weights: tuple[Any, ...], *stride: Any) -> Tensor:
        weight, bias = weights[0], weights[1] if self.bias_std else None
        # Scaling around the map, and not its weights, keeps the structure that `EmpiricalNTK` looks for.
        outer, linear = self.bias_std or 1.0, _LINEAR_MAPS[weight.ndim]
        inner = self.weight_std / math.sqrt(weight.shape[1:].numel()) / outer
        return outer * linear(x * inner, weight, bias, *stride)


@dataclass(frozen=True)
class Dense(Weighted):
    """A fully connected layer, `weight_std · W x / √fan_in + bias_std · b`. It mixes the channels at each position.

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
        return self._module(x, width, draw, [1] * (x.ndim - 2))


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
        if signal.image and len(signal.image) != self._axes:
            raise self.refusal(
                place,
                f"cannot take {describe(signal.image)}. Use Conv for images (n, channels, height, width), and Conv1d "
                "for sequences (n, channels, length), but not both.",
            )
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
        return self._module(x, width, draw, [window.size for window in self._along(self._axes)])


@dataclass(frozen=True)
class Conv1d(Conv):
    """A one-dimensional convolution, on sequences `(n, channels, length)`. Its fan-in counts padded zeros.

    Args:
        kernel_size: The window's length.
        stride: The window's step.
        padding: `"same"`, which puts an odd extra zero at the end; `"valid"`; or as in torch, the zeros at each end.
        weight_std: The scale of the weights. √2 keeps the variance steady through a ReLU.
        bias_std: The scale of the biases. With 0 the layer has none.
    """

    kernel_size: int = 3
    stride: int = 1
    padding: str | int = "same"
    _axes: ClassVar[int] = 1

    @property
    def windows(self) -> list[Window]:
        return [Window(1, 1, 0), super().windows[1]]


@dataclass(frozen=True)
class AvgPool(Windowed):
    """Average pooling, in which padded zeros count. Layers before it compare every pair of pixels, which is slow.

    In a network on sequences it pools along their length, and each argument is one number.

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
        if len(signal.image or ()) == 1 and self.windows[0] != self.windows[1]:
            raise self.refusal(place, "has a height and a width, but gets sequences. Give one number for each size.")
        return signal._replace(image=self._image_after(signal, place))

    def _on_one_row(self) -> "AvgPool":
        """Return the layer that pools an image of height 1 as this one pools a sequence."""
        size, stride, padding = self.windows[1]
        return AvgPool((1, size), (1, stride), padding if padding == "same" else (0, padding))

    def needs_crossed(self, later: bool) -> bool:
        return True

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        def pooled(values: Tensor) -> Tensor:
            for axis in range(4):
                values = self.windows[axis // 2].total(values, (axis,))
            return values / self.area**2

        return state.map(pooled)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        pool: Any = functional.avg_pool1d if x.ndim == 3 else functional.avg_pool2d
        return pool(self._padded(x), self.kernel_size, self.stride)


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Global average pooling: the mean over all pixels or positions. Layers before it compare every pair of them."""

    def output(self, signal: Signal, place: str) -> Signal:
        require_image(self, signal, place)
        return signal._replace(image=None)

    def needs_crossed(self, later: bool) -> bool:
        return True

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        return state.map(_over_pixels)._replace(crossed=False)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.flatten(2).mean(2)


@dataclass(frozen=True)
class Flatten(Layer):
    """Flattens an image or a sequence. Layers before it compare only like positions, which is cheap."""

    def output(self, signal: Signal, place: str) -> Signal:
        # Pixels differ in variance, so together they are a mixture of Gaussians.
        return signal._replace(image=None, gaussian=signal.gaussian and signal.image in (None, (1,), (1, 1)))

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
