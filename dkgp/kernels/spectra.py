"""Samples from the spectral densities of stationary kernels, for random Fourier features.

Near the data, a posterior's variance lies in frequencies so high that plain sampling would never draw them. So the
tails are importance-sampled.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, ProductKernel, RBFKernel, ScaleKernel
from torch import Tensor

from dkgp._state import seed_from, standard_normal
from dkgp.kernels.base import Kernel
from dkgp.kernels.periodic import Periodic, SpectralMixture
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.stationary import Radial, RationalQuadratic

COUNT = 2048
_GRID = 2**15
_TEMPERING = 0.25


class Spectrum(NamedTuple):
    """k(x, x′) ≈ Σ_i weights_i cos(frequencies_i · (x − x′)), with shapes `(count,)` and `(count, d)`."""

    frequencies: Tensor
    weights: Tensor


def spectrum(
    kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator, count: int = COUNT
) -> Spectrum | None:
    """A random spectrum over the columns of x, or `None` if the kernel's density is not known."""
    if isinstance(kernel, Standardized):
        inner = spectrum(kernel.base_kernel, x, generator, count)
        return inner and Spectrum(inner.frequencies / kernel.scale, inner.weights * kernel.variance)
    if type(kernel) is ScaleKernel:
        if kernel.active_dims is not None and kernel.base_kernel.active_dims is None:
            return None
        inner = spectrum(kernel.base_kernel, x, generator, count)
        return inner and Spectrum(inner.frequencies, inner.weights * kernel.outputscale)
    if type(kernel) is ProductKernel:
        return product([spectrum(part, x, generator, count) for part in kernel.kernels])
    index = kernel.column_index if isinstance(kernel, Kernel) else kernel.active_dims
    index = slice(None) if index is None else index.flatten()
    own = _own_columns(kernel, x[:1, index], generator, count)
    if own is None:
        return None
    frequencies = x.new_zeros(count, x.shape[-1])
    frequencies[:, index] = own.frequencies
    return Spectrum(frequencies, own.weights * (kernel.variance if isinstance(kernel, Kernel) else 1))


def product(factors: list[Spectrum | None]) -> Spectrum | None:
    """The spectrum of a product of kernels, whose frequencies are the sums of the factors'."""
    known = [factor for factor in factors if factor is not None]
    if len(known) < len(factors):
        return None
    weights = torch.stack([factor.weights for factor in known])
    joint = weights.prod(0)
    frequencies = torch.stack([factor.frequencies for factor in known]).sum(0)
    return Spectrum(frequencies, joint / joint.sum() * weights.sum(1).prod())


def _own_columns(kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator, count: int) -> Spectrum | None:
    """The spectrum of the kernel's correlation, over the columns that it reads."""
    width = x.shape[-1]
    uniform = _evenly_spread(count, width + 2, generator).to(x)
    normal = torch.special.ndtri(uniform[:, 2:])
    if isinstance(kernel, Radial | RationalQuadratic) or type(kernel) in (RBFKernel, MaternKernel):
        freedom = kernel.map.degrees_of_freedom if isinstance(kernel, Radial) else 2 * getattr(kernel, "nu", math.inf)

        def squared_norm(s: Tensor) -> Tensor:  # of a Gaussian or Student-t vector
            tail = s if math.isinf(freedom) else (freedom + width) * (s / freedom).log1p()
            return (width * s.log() - tail) / 2

        squared, weights = _by_importance(squared_norm, uniform[:, 0], _TEMPERING)
        if isinstance(kernel, RationalQuadratic):  # a Gamma mixture of RBF kernels
            precision, more = _by_importance(lambda t: kernel.alpha * (t.log() - t), uniform[:, 1], 1.0)
            squared, weights = squared * precision, weights * more
        frequencies = normal / normal.norm(dim=1, keepdim=True) * squared.sqrt() / kernel.lengthscale
        return Spectrum(frequencies, weights / weights.sum())
    if type(kernel) is Periodic:
        # The harmonics of exp((cos θ − 1) / λ) are the difference of two Poisson counts of mean 1 / 2λ.
        rate = (0.5 / kernel.lengthscale).expand(2, *normal.shape).to(generator.device)
        up, down = torch.poisson(rate, generator).to(x)
        return Spectrum(2 * math.pi * (up - down) / kernel.period, x.new_full((count,), 1 / count))
    if type(kernel) is SpectralMixture:
        return _mixture(kernel, normal, generator)
    return None


def _mixture(kernel: SpectralMixture, normal: Tensor, generator: torch.Generator) -> Spectrum:
    """A spectral mixture's spectrum. Each column draws its own component, and faint ones are importance-sampled."""
    share = kernel.weights / kernel.weights.sum()
    spread = 0.5 / normal.shape[1]
    proposal = (1 - spread) * share + spread / len(share)
    picks = torch.multinomial(proposal.to(generator.device), normal.numel(), True, generator=generator)
    picks = picks.to(normal.device).view_as(normal)
    means, widths = (v.expand(-1, normal.shape[1]).gather(0, picks) for v in (kernel.frequencies, kernel.bandwidths))
    signs = standard_normal(*normal.shape, like=normal, generator=generator).sign()
    weights = (share / proposal)[picks].prod(1)
    return Spectrum(2 * math.pi * (signs * means + widths * normal), weights / weights.sum())


def _evenly_spread(count: int, width: int, generator: torch.Generator) -> Tensor:
    """Scrambled Sobol points `(count, width)` inside the unit cube, in random order."""
    engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed_from("generator", generator))
    order = torch.randperm(count, generator=generator, device=generator.device).cpu()
    return engine.draw(count, dtype=torch.float64)[order].clamp(1e-9, 1 - 1e-9)


def _by_importance(log_density: Callable[[Tensor], Tensor], uniform: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """Importance-sample positive values `(count, 1)`, with weights, given the log density of their logarithm.

    Half of them follow the density, and half its given power, which has heavier tails if that is below 1.
    """
    grid = torch.linspace(-60, 60, _GRID, dtype=uniform.dtype, device=uniform.device).exp()
    logs = log_density(grid)
    target = logs.softmax(0)
    proposal = (target + (power * logs).softmax(0)) / 2
    picks = torch.searchsorted(proposal.cumsum(0), uniform.contiguous()).clamp_max(_GRID - 1)
    return grid[picks, None], (target / proposal)[picks]
