"""The NNGP kernel and the NTK of an infinitely wide network, with weight and bias scales that can be fitted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dkgp.infinite import Activation, Sequential
from dkgp.infinite.evaluation import Limit
from dkgp.infinite.layers import Weighted
from dkgp.infinite.network import as_network
from dkgp.kernels.base import LENGTHSCALE_WIDTH, VARIANCE_WIDTH, Columns, Hyperparameter, Kernel, Typical, Values
from dkgp.kernels.network import NetworkKernel
from dkgp.kernels.summary import DataSummary, by_channel

# Widths of the weak priors around the network's own scales, in natural-log units.
_WEIGHT_WIDTH, _BIAS_WIDTH = 1.0, 2.0
# Standardised inputs are clamped to this size, which keeps their variances finite.
_INPUT_LIMIT = 1e50


class _PerLayer(Hyperparameter):
    def shaped(self, values: Tensor, kernel: Kernel, label: str) -> Tensor:
        count = len(_scales(kernel.architecture)[self.name])
        if values.ndim > 1 or values.numel() not in (1, count):
            raise ValueError(f"{label} must be one number, or one for each of {count} layers, not {values.tolist()}.")
        return values.expand(count)


def _scales(net: Sequential) -> dict[str, list[float]]:
    biases = [layer.bias_std for layer in net.weighted if layer.bias_std]
    return {"weight_std": [layer.weight_std for layer in net.weighted], "bias_std": biases}


class _Infinite(NetworkKernel):
    weight_std = _PerLayer()
    bias_std = _PerLayer()
    column_scales = Hyperparameter(per_column=True)
    center: Tensor | None
    scale: Tensor | None
    _tangent: ClassVar[bool]

    def __init__(
        self,
        net: Sequential,
        input_shape: Sequence[int] | None = None,
        *,
        variance: Values = None,
        column_scales: bool | Values = False,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        self.architecture = as_network(net)
        scales = {name: values for name, values in _scales(self.architecture).items() if values}
        if "bias_std" not in scales:
            others = {name: one for name, one in self.declared.items() if name != "bias_std"}
            self.declared = others  # type: ignore[misc]
        given = {True: None, False: 1.0}[column_scales] if isinstance(column_scales, bool) else column_scales
        super().__init__(input_shape, columns, variance=variance, column_scales=given, **(scales | options))
        if column_scales is False:
            self.raw_column_scales.requires_grad_(False)
        self.register_buffer("center", None)
        self.register_buffer("scale", None)
        self._limits: dict[tuple[int, ...], Limit] = {}
        if self.input_shape is not None:
            self._limit(self.input_shape)

    @property
    def net(self) -> Sequential:
        """The network with its present scales, which are the fitted ones in a model's `kernel_`."""
        scales = iter(self._variances().sqrt().tolist())

        def rescaled(layer: Any) -> Any:
            if isinstance(layer, Weighted):
                weight_std, bias_std = next(scales)
                return replace(layer, weight_std=weight_std, bias_std=bias_std)  # type: ignore[type-var]
            return layer

        return self.architecture.replacing(rescaled)

    def place(self, data: DataSummary) -> None:
        self.input_shape = self.input_shape or data.image
        shape = self.shape_of(data.x.shape[1])
        if self.architecture.takes_sequences(shape):
            shape = shape[0], 1, shape[1]
        if self.center is None and data.standardize:
            pooled = len(shape) > 1 and shape != data.image
            center, scale = by_channel(data.x, data.weights, shape) if pooled else (data.center, data.scale)
            self.center, self.scale = center.clone(), scale.clone()

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        own, widths = _scales(self.architecture), {"weight_std": _WEIGHT_WIDTH, "bias_std": _BIAS_WIDTH}
        return {name: Typical(variance.new_tensor(own[name]), widths[name]) for name in own if own[name]} | {
            "column_scales": Typical(torch.ones_like(data.scale), LENGTHSCALE_WIDTH),
            "variance": Typical(variance if data.standardize else torch.ones_like(variance), VARIANCE_WIDTH),
        }

    def cost(self, shape: tuple[int, ...]) -> float:
        return self._limit(shape).needs.work

    def identity(self) -> Iterator[str | Tensor]:
        yield from (*super().identity(), repr(self.architecture))
        probe = torch.linspace(-4, 5, 16, dtype=torch.float64, device="cpu")
        yield from (part.function(probe.clone()) for part in self.architecture.parts() if isinstance(part, Activation))

    def entries(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        limit = self._limit(self.shape_of(x1.shape[-1]))
        return limit(self._inputs(x1), None if x2 is None else self._inputs(x2), self._variances())[-1]

    def extra_repr(self) -> str:
        layers = " ".join(type(layer).__name__ for layer in self.architecture.parts())
        return f"<{layers}>, {super().extra_repr()}"

    def _limit(self, shape: tuple[int, ...]) -> Limit:
        if shape not in self._limits:
            seen = shape if self.architecture.takes_images else (math.prod(shape),)
            self._limits[shape] = self.architecture.limit(seen, self._tangent)
        return self._limits[shape]

    def _inputs(self, x: Tensor) -> Tensor:
        if self.center is not None and self.scale is not None:
            x = ((x - self.center) / self.scale).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
        return x * self.column_scales

    def _variances(self) -> Tensor:
        """The weight and bias variances of each weighted layer, `(layers, 2)`."""
        weights = self.weight_std
        biased = [i for i, layer in enumerate(self.architecture.weighted) if layer.bias_std]
        biases = torch.zeros_like(weights)
        if biased:
            biases = biases.index_copy(0, torch.tensor(biased, device=weights.device), self.bias_std)
        return torch.stack([weights, biases], 1).square()


class NNGP(_Infinite):
    """The NNGP kernel: the covariance of an infinitely wide network with random weights (Neal 1996; Lee et al. 2018).

    Used alone, it equals the first of `net.kernels`. In a model it sees inputs standardised by column, or by channel
    for images and sequences, unless `standardize=False`. Fitting changes `weight_std`, with a value for each layer with
    weights, and `bias_std`, with one for each that has a bias. The attribute `net` is the network with those values.

    Args:
        net: An `infinite.Sequential`. Its scales are where fitting starts.
        input_shape: Each flat row's `(channels, height, width)` or `(channels, length)`. An estimator fills it in.
        variance: The output scale. `None` is 1 alone or with `standardize=False`, and otherwise the target's variance.
        column_scales: `True` also fits a factor for each input column (ARD). Numbers are where those factors start;
            outside dkgp's models, give one for each column.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    _tangent = False


class NTK(_Infinite):
    """The neural tangent kernel of an infinitely wide network (Jacot, Gabriel & Hongler 2018).

    Used alone, it equals the second of `net.kernels`. In a model it sees standardised inputs, unless
    `standardize=False`, and fitting changes each layer's `weight_std` and `bias_std`. With a ReLU it has a cusp where
    two points coincide, and there the singular factor of its derivative counts as zero.

    Args:
        net: An `infinite.Sequential`. Its scales are where fitting starts.
        input_shape: Each flat row's `(channels, height, width)` or `(channels, length)`. An estimator fills it in.
        variance: The output scale. `None` is 1 alone or with `standardize=False`, and otherwise the target's variance.
        column_scales: `True` also fits a factor for each input column (ARD). Numbers are where those factors start;
            outside dkgp's models, give one for each column.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    _tangent = True
