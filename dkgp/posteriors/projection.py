"""A Gaussian whose draws are projected on to positive values (Lin & Dunson 2014; Everink, Dong & Andersen 2023).

A draw d with covariance Σ moves to the nearest positive point in the metric Σ⁻¹. That point is d + Σλ, where λ ≥ 0 solves
a non-negative least-squares problem. Anything whose covariance with the values is c moves with them, by cᵀλ.

Truncating the Gaussian is the usual alternative. But a truncated value is never zero, so hundreds of truncated slopes
cannot add up to a plateau, and a curve that levels off is missed.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal

DRAWS = 64
_ITERATIONS_EACH = 30


def multipliers(covariance: Tensor, draws: Tensor) -> Tensor:
    """Return λ `(..., q, n)` for n draws `(..., q, n)` of values with a covariance `(..., q, q)`. It has no gradient."""
    lower = linalg.cholesky(covariance.detach())[0].expand(*draws.shape[:-1], -1)
    targets = torch.linalg.solve_triangular(lower, -draws.detach(), upper=False).mT
    matrices, targets, is_wrong = (part.cpu().numpy() for part in (lower.mT, targets, (draws < 0).any(-2)))
    found = np.zeros(targets.shape)
    for index in zip(*is_wrong.nonzero(), strict=True):
        found[index] = nnls(matrices[index[:-1]], targets[index], maxiter=_ITERATIONS_EACH * found.shape[-1])[0]
    return torch.from_numpy(found).mT.to(draws)


class Projection(NamedTuple):
    """What the projection does to the moments of anything whose covariance with the q values is c.

    A projected draw is the Gaussian conditioned on some values being zero. The variance is the mean of those conditional
    ones, which is at least that of the draws (Poincaré's inequality), and is exact where no draw moves.

    Attributes:
        weights: The mean moves by cᵀ `weights`, `(..., q)`.
        lowering: The variance falls by cᵀ `lowering` c, `(..., q, q)`.
    """

    weights: Tensor
    lowering: Tensor

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor, count: int = DRAWS) -> Self:
        """Average over a `count` of fixed draws, in opposite pairs. It is differentiable in the values' moments."""
        size, generator = mean.shape[-1], torch.Generator().manual_seed(0)
        normal = standard_normal(size, count // 2, like=mean, generator=generator)
        draws = mean[..., None] + linalg.cholesky(covariance)[0] @ torch.cat([normal, -normal], 1)
        identity, weights, lowering = torch.eye(size).to(mean), 0, 0
        for draw, held in zip(draws.unbind(-1), (multipliers(covariance, draws) > 0).unbind(-1), strict=True):
            both = held[..., None] & held[..., None, :]
            inverse = torch.cholesky_inverse(linalg.cholesky(covariance.where(both, identity))[0]) * both
            weights, lowering = weights - (inverse @ draw[..., None])[..., 0] / count, lowering + inverse / count
        return cls(weights, lowering)  # type: ignore[arg-type]
