"""Batches of small covariance matrices among neighbours, and their factors. This is the solver's inner loop."""

import math
from collections.abc import Sequence
from functools import reduce

import gpytorch
import torch
from torch import Tensor

from dkgp import gram, linalg
from dkgp._native import small_factors
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.evaluation import COMBINATIONS, evaluate
from dkgp.kernels.geographic import Geographic
from dkgp.kernels.periodic import Periodic
from dkgp.kernels.stationary import Radial, is_radial

# A batch has about this many entries: enough for both threads and for Python's overhead, and few enough for the cache.
_ENTRIES = {"cpu": 2**18}
_ACCELERATOR_ENTRIES = 2**25
# An empty place holds some row with this multiple of its variance as noise, so it tells nothing.
_SILENT = 1e30
# Correlations stop falling at about e to the minus this.
_DECAY = 60.0
# A pivot below this share of its variance needs jitter.
_ROUNDING = 16 * torch.finfo(torch.float64).eps


def batches(shape: Sequence[int], device: torch.device) -> list[slice]:
    """Cut groups of rows into batches. `shape` is their number and their size."""
    count, size = shape
    return linalg.blocks(count, _ENTRIES.get(device.type, _ACCELERATOR_ENTRIES) // max(1, size) ** 2)


def among(kernel: gpytorch.kernels.Kernel, x: Tensor) -> Tensor:
    """Return the covariances `(b, s, s)` within groups of nearby rows `(b, s, d)`, differentiable once in the kernel.

    A group is small beside the data, so about its own centre the distances can come from a matrix product.
    """
    if is_radial(kernel):
        return kernel.map.scaled(squared_distances(scaled(kernel, x), kernel.map), kernel.variance)
    if type(kernel) in (Geographic, DeepKernel):
        return among(kernel.base, kernel.embed(x))
    if type(kernel) is Periodic:  # an RBF kernel on circles
        own = kernel.select(x)
        phase, radius = (own - own[:, :1]) * (2 * math.pi / kernel.period), kernel.lengthscale.rsqrt()
        circles = torch.cat([radius * (phase.cos() - 1), radius * phase.sin()], -1)
        return gram.RBF.scaled(squared_distances(circles, gram.RBF), kernel.variance)
    if (combine := COMBINATIONS.get(type(kernel))) and kernel.active_dims is None:
        return reduce(combine, (among(part, x) for part in kernel.kernels))
    return evaluate(kernel, x, x)


def scaled(kernel: Radial, x: Tensor) -> Tensor:
    """Return groups of rows `(b, s, d)` about their own centres, in units of the kernel's lengthscales."""
    own = kernel.select(x)
    return (own - own.mean(1, keepdim=True)) / kernel.lengthscale


def squared_distances(z: Tensor, radial: gram.RadialMap) -> Tensor:
    """Return the squared distances `(b, s, s)` within centred groups `(b, s, e)`, up to where a profile is spent."""
    norms, ones = z.square().sum(-1, keepdim=True), torch.ones_like(z[..., :1])
    squared = torch.cat([-2 * z, norms, ones], -1) @ torch.cat([z, ones, norms], -1).mT
    squared.detach().diagonal(dim1=-2, dim2=-1).zero_()
    # Far beyond that, products of correlations would be subnormal, which slows a processor many times over.
    freedom = radial.degrees_of_freedom
    squared.detach().clamp_max_(2 * _DECAY if math.isinf(freedom) else _DECAY**2 / freedom)
    return squared


def factorize(covariance: Tensor, noise: Tensor, present: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """Return the Cholesky factors of `covariance` `(b, s, s)`, which is overwritten, plus `noise` `(b, s)`.

    Places that are not `present` have no effect on the others. `scale` is as for `linalg.cholesky`.
    """
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    scale = (diagonal if scale is None else scale) + noise
    diagonal += noise if present is None else noise.where(present, _SILENT * scale)
    if small_factors.suits(covariance):
        lower = small_factors.lower_factors(covariance)
        if (lower.diagonal(dim1=1, dim2=2).square() > _ROUNDING * scale).all():
            return lower
    return linalg.cholesky(covariance, scale)[0]
