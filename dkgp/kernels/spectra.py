"""Samples from the spectral densities of stationary kernels, for random Fourier features.

Near the data, a posterior's variance lies in frequencies so high that plain sampling would never draw
them. So the tails are drawn more often than their due, with weights that make up for it.
"""

import math
from typing import NamedTuple

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, ProductKernel, RBFKernel, ScaleKernel
from torch import Tensor

from dkgp._state import standard_normal
from dkgp.kernels.base import Kernel
from dkgp.kernels.periodic import Periodic, SpectralMixture
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.stationary import Radial, RationalQuadratic

_COUNT = 2048
_GRID = 2**14


class Spectrum(NamedTuple):
    """k(x, x′) ≈ Σ_i weights_i cos(frequencies_i · (x − x′)), with shapes `(count,)` and `(count, d)`."""

    frequencies: Tensor
    weights: Tensor


def spectrum(kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator) -> Spectrum | None:
    """A random spectrum over the columns of x, or `None` if the kernel's density is not known."""
    if isinstance(kernel, Standardized):
        inner = spectrum(kernel.base_kernel, x, generator)
        return inner and Spectrum(inner.frequencies / kernel.scale, inner.weights * kernel.variance)
    if type(kernel) is ScaleKernel:
        if kernel.active_dims is not None and kernel.base_kernel.active_dims is None:
            return None
        inner = spectrum(kernel.base_kernel, x, generator)
        return inner and Spectrum(inner.frequencies, inner.weights * kernel.outputscale)
    if type(kernel) is ProductKernel:
        return _product([spectrum(part, x, generator) for part in kernel.kernels])
    index = kernel.column_index if isinstance(kernel, Kernel) else kernel.active_dims
    index = slice(None) if index is None else index.flatten()
    own = _own_columns(kernel, x[:1, index], generator)
    if own is None:
        return None
    frequencies = x.new_zeros(_COUNT, x.shape[-1])
    frequencies[:, index] = own.frequencies
    return Spectrum(frequencies, own.weights * (kernel.variance if isinstance(kernel, Kernel) else 1))


def _product(factors: list[Spectrum | None]) -> Spectrum | None:
    """Multiplying kernels adds their frequencies."""
    known = [factor for factor in factors if factor is not None]
    if len(known) < len(factors):
        return None
    weights = torch.stack([factor.weights for factor in known])
    joint = weights.prod(0)
    frequencies = torch.stack([factor.frequencies for factor in known]).sum(0)
    return Spectrum(frequencies, joint / joint.sum() * weights.sum(1).prod())


def _own_columns(kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator) -> Spectrum | None:
    """The spectrum of the kernel's correlation, over the columns that it reads."""
    normal = standard_normal(_COUNT, x.shape[-1], like=x, generator=generator)
    equal = x.new_full((_COUNT,), 1 / _COUNT)
    if isinstance(kernel, Radial) or type(kernel) in (RBFKernel, MaternKernel):
        freedom = kernel.map.degrees_of_freedom if isinstance(kernel, Radial) else 2 * getattr(kernel, "nu", math.inf)
        if math.isinf(freedom):
            squared, weights = _gamma(x.shape[-1] / 2, x, generator)
            unit = normal / normal.norm(dim=1, keepdim=True)
            return Spectrum(unit * (squared * x.shape[-1]).sqrt() / kernel.lengthscale, weights)
        precision, weights = _gamma(freedom / 2, x, generator)
        return Spectrum(normal * precision.rsqrt() / kernel.lengthscale, weights)
    if type(kernel) is RationalQuadratic:
        precision, weights = _gamma(kernel.alpha.item(), x, generator)
        return Spectrum(normal * precision.sqrt() / kernel.lengthscale, weights)
    if type(kernel) is Periodic:
        # The harmonics of exp((cos θ − 1) / λ) are the difference of two Poisson counts of mean 1 / 2λ.
        rate = (0.5 / kernel.lengthscale).expand(2, *normal.shape).to(generator.device)
        up, down = torch.poisson(rate, generator).to(x)
        return Spectrum(2 * math.pi * (up - down) / kernel.period, equal)
    if type(kernel) is SpectralMixture:
        return _mixture(kernel, normal, generator)
    return None


def _mixture(kernel: SpectralMixture, normal: Tensor, generator: torch.Generator) -> Spectrum:
    """Each column draws its own component, and faint components are drawn more often than their due."""
    share = kernel.weights / kernel.weights.sum()
    spread = 0.5 / normal.shape[1]
    proposal = (1 - spread) * share + spread / len(share)
    picks = torch.multinomial(proposal.to(generator.device), normal.numel(), True, generator=generator)
    picks = picks.to(normal.device).view_as(normal)
    means, widths = (v.expand(-1, normal.shape[1]).gather(0, picks) for v in (kernel.frequencies, kernel.bandwidths))
    signs = standard_normal(*normal.shape, like=normal, generator=generator).sign()
    weights = (share / proposal)[picks].prod(1)
    return Spectrum(2 * math.pi * (signs * means + widths * normal), weights / weights.sum())


def _gamma(shape: float, like: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Stratified draws `(count, 1)` from the Gamma law of mean 1, in random order, and their weights."""
    reach = 25 / shape + 8 / math.sqrt(shape)
    logs = torch.linspace(-reach, math.log1p(reach), _GRID, dtype=like.dtype, device=like.device)
    log_density = shape * (logs - logs.exp())
    target = log_density.softmax(0)
    proposal = (target + (log_density / 4).softmax(0)) / 2
    strata = torch.randperm(_COUNT, generator=generator, device=generator.device).to(like)
    picks = torch.searchsorted(proposal.cumsum(0), (strata + 0.5) / _COUNT).clamp_max(_GRID - 1)
    weights = (target / proposal)[picks]
    return logs[picks, None].exp(), weights / weights.sum()
