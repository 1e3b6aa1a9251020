"""A kernel's own metric: coordinates in which the nearest rows are the most correlated (Katzfuss et al. 2022)."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import AdditiveKernel, ProductKernel, ScaleKernel
from torch import Tensor

from dkgp.kernels.base import Kernel
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.dot_product import Linear
from dkgp.kernels.evaluation import diagonal, evaluate
from dkgp.kernels.standardized import Standardized

Coordinates = Callable[[Tensor], Tensor]

_PROBES = 16
# A kernel of unknown form is probed at steps of these shares of each column's range.
_STEPS = [4.0**-power for power in range(11)]
_MOST_PROBED_COLUMNS = 64
# Among rows at the same phase of a cycle, this much weight on the columns themselves prefers those in nearby cycles.
_DRIFT = 1e-3


class _Metric(NamedTuple):
    """Squared distance as Σ weight · difference² over the columns, plus that between some further coordinates."""

    weights: Tensor
    maps: tuple[Coordinates, ...] = ()
    is_periodic: bool = False

    @property
    def is_flat(self) -> bool:
        return not (self.maps or self.weights.any())

    def plus(self, other: "_Metric") -> "_Metric":
        return _Metric(self.weights + other.weights, self.maps + other.maps, self.is_periodic or other.is_periodic)

    def times(self, factor: float) -> "_Metric":
        maps = tuple(_after(lambda z: math.sqrt(factor) * z, one) for one in self.maps)
        return _Metric(factor * self.weights, maps, self.is_periodic)

    def coordinates(self, origin: Tensor) -> Coordinates:
        read = self.weights.new_zeros(1).long() if self.is_flat else self.weights.nonzero()[:, 0]
        scales = self.weights[read].sqrt()
        return lambda x: torch.cat([(x - origin)[:, read] * scales, *(one(x) for one in self.maps)], 1)


def _after(second: Coordinates, first: Coordinates) -> Coordinates:
    return lambda x: second(first(x))


@torch.no_grad()
def metrics(kernel: gpytorch.kernels.Kernel, x: Tensor) -> list[Coordinates]:
    """Return maps from inputs `(n, d)` to Euclidean coordinates, for a kernel on rows like x.

    One serves all the terms that decay with distance. Each periodic term has its own, since the rows that tell most
    about it lie whole cycles away.
    """
    each = _of(kernel, x[:: math.ceil(len(x) / _PROBES)], _span(x))
    return [one.coordinates(x[0].clone()) for one in each]


def _span(x: Tensor) -> Tensor:
    span = x.amax(0) - x.amin(0)
    return span.where(span > 0, 1.0)


def _of(kernel: Any, x: Tensor, span: Tensor) -> list[_Metric]:
    """Return a kernel's metrics, given a few rows x and the columns' ranges."""
    if isinstance(kernel, Standardized):
        return [
            _Metric(weights / kernel.scale**2, tuple(_after(one, kernel.embed) for one in maps), is_periodic)
            for weights, maps, is_periodic in _of(kernel.base_kernel, kernel.embed(x), span / kernel.scale)
        ]
    if type(kernel) is ScaleKernel:
        return _of(kernel.base_kernel, x, span)
    if isinstance(kernel, AdditiveKernel) and kernel.active_dims is None:
        return _of_sum(list(kernel.kernels), x, span)
    if isinstance(kernel, ProductKernel) and kernel.active_dims is None:
        first, *others = sorted((_of(part, x, span) for part in kernel.kernels), key=len, reverse=True)
        return [reduce(_Metric.plus, (other[0] for other in others), one) for one in first]
    if isinstance(kernel, Coregional):  # a row is near those of every output, so that they inform each other
        inputs = slice(-kernel.n_outputs)
        inner = metrics(kernel.base, x[:, inputs])
        return [_Metric(0 * span, (_after(one, lambda q: q[:, inputs]),)) for one in inner]
    if hasattr(kernel, "embed") and hasattr(kernel, "base"):  # a deep kernel, or one on the sphere
        inner = metrics(kernel.base, kernel.embed(x))
        return [_Metric(0 * span, (_after(one, kernel.embed),)) for one in inner]
    index = kernel.column_index if isinstance(kernel, Kernel) else kernel.active_dims
    index = torch.arange(len(span), device=x.device) if index is None else index.flatten()
    if hasattr(kernel, "period_length"):
        return [_periodic(kernel, index, x[0], span)]
    if isinstance(kernel, Linear | gpytorch.kernels.LinearKernel | gpytorch.kernels.ConstantKernel):
        return [_Metric(0 * span)]  # any rows tell as much about it as the nearest do
    if kernel.has_lengthscale and kernel.lengthscale.numel() in (1, len(index)):
        return [_Metric((0 * span).index_put((index,), kernel.lengthscale.flatten().to(span) ** -2))]
    return [_probed(kernel, x, span)]


def _of_sum(parts: list[gpytorch.kernels.Kernel], x: Tensor, span: Tensor) -> list[_Metric]:
    """Weight each term by its share of the variance, as the sum's correlation does at short distances."""
    sizes = [diagonal(part, x).mean().item() for part in parts]
    shares = [size / (sum(sizes) or 1) for size in sizes]
    every = [one.times(share) for part, share in zip(parts, shares, strict=True) for one in _of(part, x, span)]
    decaying = reduce(_Metric.plus, (one for one in every if not one.is_periodic), _Metric(0 * span))
    periodic = [one for one in every if one.is_periodic]
    return periodic if periodic and decaying.is_flat else [decaying, *periodic]


def _periodic(kernel: Any, index: Tensor, origin: Tensor, span: Tensor) -> _Metric:
    """Put each column on a circle, on which the periodic kernel is an RBF kernel."""
    rate, radius = 2 * math.pi / kernel.period_length.flatten(), kernel.lengthscale.flatten().rsqrt()

    def circle(x: Tensor) -> Tensor:
        phase = (x - origin)[:, index] * rate
        return torch.cat([radius * phase.cos(), radius * phase.sin()], 1)

    return _Metric((0 * span).index_put((index,), (_DRIFT * radius * rate) ** 2), (circle,), is_periodic=True)


def _probed(kernel: gpytorch.kernels.Kernel, x: Tensor, span: Tensor) -> _Metric:
    """Measure how far along each column any kernel's correlation takes to fall."""
    if len(span) > _MOST_PROBED_COLUMNS:
        return _Metric(span**-2)
    steps = x.new_tensor(_STEPS)[:, None] * span
    moved = (x[:, None, None] + torch.diag_embed(steps)).flatten(0, 2)
    still = x.repeat_interleave(steps.numel(), 0)
    pairs = zip(still.split(256), moved.split(256), strict=True)
    between = torch.cat([evaluate(kernel, a, b, diag=True) for a, b in pairs])
    correlation = between / (diagonal(kernel, still) * diagonal(kernel, moved)).sqrt()
    fall = (1 - correlation.nan_to_num(1.0)).view(len(x), *steps.shape).mean(0).clamp_min(0)
    # The shortest step that loses a fifth of the correlation, or else the longest.
    chosen = ((fall > 0.2) * torch.arange(len(steps), device=x.device)[:, None]).amax(0, keepdim=True)
    return _Metric((2 * fall / steps**2).gather(0, chosen)[0])
