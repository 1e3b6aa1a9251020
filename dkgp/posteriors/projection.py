"""A Gaussian whose draws are projected on to positive values (Lin & Dunson 2014; Everink, Dong & Andersen 2023).

A draw d with covariance Σ moves to the nearest positive point in the metric Σ⁻¹. That point is d + Σλ, where λ ≥ 0
solves a non-negative least-squares problem. Anything whose covariance with the values is c moves with them, by cᵀλ.

Truncating the Gaussian is the usual alternative. But a truncated value is never zero, so hundreds of truncated slopes
cannot add up to a plateau, and a curve that levels off is missed.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal

# The draws that find the mean, and the share of their spread that they keep; and those that find the variance.
_MEAN_DRAWS, _SHRINK, _VARIANCE_DRAWS = 16, 0.3, 32
_ITERATIONS_EACH = 30


def multipliers(covariance: Tensor, draws: Tensor) -> Tensor:
    """Return λ `(..., q, n)` for n draws `(..., q, n)` of values with a covariance `(..., q, q)`, with no gradient."""
    lower = linalg.cholesky(covariance.detach())[0].expand(*draws.shape[:-1], -1)
    targets = torch.linalg.solve_triangular(lower, -draws.detach(), upper=False).mT
    matrices, targets, is_wrong = (part.cpu().numpy() for part in (lower.mT, targets, (draws < 0).any(-2)))
    found = np.zeros(targets.shape)
    for index in zip(*is_wrong.nonzero(), strict=True):
        found[index] = nnls(matrices[index[:-1]], targets[index], maxiter=_ITERATIONS_EACH * found.shape[-1])[0]
    return torch.from_numpy(found).mT.to(draws)


def mean_weights(mean: Tensor, covariance: Tensor) -> Tensor:
    """Return w `(..., q)`, such that the mean of anything whose covariance with the values is c moves by cᵀw.

    Projecting the mean alone leaves many values at exactly zero. The mean of projected draws is too far from zero,
    since only a draw's low values move. So this averages draws that are shrunk towards the mean.
    """
    each = _conditionals(mean, covariance, _MEAN_DRAWS, _SHRINK)
    return -torch.stack([(inverse @ draw[..., None])[..., 0] for draw, inverse in each]).mean(0)


def lowering(mean: Tensor, covariance: Tensor) -> Tensor:
    """Return M `(..., q, q)`, such that the variance of anything whose covariance with the values is c falls by cᵀMc.

    A projected draw is the Gaussian conditioned on some values being zero. The variance is the mean of those
    conditional ones, which is at least that of the draws (Poincaré's inequality), and is exact where no draw moves.
    """
    each = _conditionals(mean, covariance, _VARIANCE_DRAWS, 1.0)
    return sum((inverse for _, inverse in each), torch.zeros_like(covariance)) / _VARIANCE_DRAWS


def _conditionals(mean: Tensor, covariance: Tensor, count: int, spread: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield fixed draws in opposite pairs, each with the inverse covariance of its values that end at zero.

    Both are differentiable in the values' moments.
    """
    size, generator = mean.shape[-1], torch.Generator().manual_seed(0)
    normal, identity = standard_normal(size, count // 2, like=mean, generator=generator), torch.eye(size).to(mean)
    draws = mean[..., None] + spread * linalg.cholesky(covariance)[0] @ torch.cat([normal, -normal], 1)
    for draw, held in zip(draws.unbind(-1), (multipliers(covariance, draws) > 0).unbind(-1), strict=True):
        both = held[..., None] & held[..., None, :]
        yield draw, torch.cholesky_inverse(linalg.cholesky(covariance.where(both, identity))[0]) * both
