"""A Gaussian that is truncated to positive values, by expectation propagation (EP; Cunningham et al. 2011).

Each constraint is replaced by a Gaussian *site*, chosen so that the mean and the variance of its value are those that
the constraint itself would give beside the other sites.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.predictive.quadrature import normal_cdf

_MOST_SWEEPS, _DAMPING, _TOLERANCE = 200, 0.5, 1e-3
# This many standard deviations below zero, a truncated normal is all but exponential.
_FAR = 30.0
# How much a draw's correction is held back, where the values are all but dependent.
_RIDGE = 1e-3


class Truncation(NamedTuple):
    """q Gaussian values, and sites that stand for their being positive.

    With T the sites' precisions and Σ the values' covariance, anything whose covariance with the values is c has its
    mean moved by cᵀ `weights`, and its variance lowered by the squared length of `reduction` c.

    Attributes:
        prior_mean: The values' means `(..., q)` before the truncation.
        prior: Their covariance Σ `(..., q, q)`.
        sites: The precision of each site, and that times its mean, `(..., q, 2)`.
        weights: `(..., q)`.
        reduction: L⁻¹ √T `(..., q, q)`, where L Lᵀ = I + √T Σ √T.
        cavity_mean: The mean `(..., q)` of each value under all sites but its own.
        cavity_variance: Its variance.
    """

    prior_mean: Tensor
    prior: Tensor
    sites: Tensor
    weights: Tensor
    reduction: Tensor
    cavity_mean: Tensor
    cavity_variance: Tensor

    @classmethod
    def given(cls, mean: Tensor, covariance: Tensor, sites: Tensor) -> Self:
        """Return the truncation with these sites."""
        (precision, shift), identity = sites.unbind(-1), torch.eye(mean.shape[-1]).to(mean)
        root = precision.clamp_min(1e-30).sqrt()
        lower = linalg.cholesky(identity + root[..., None] * covariance * root[..., None, :])[0]
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        reduction, kept = inverse * root[..., None, :], inverse.square().sum(-2)
        weights = (reduction.mT @ (inverse @ (shift / root - root * mean)[..., None]))[..., 0]
        # A strong site's cavity comes from the first form, and a weak one's from the second, without cancellation.
        variance = covariance.diagonal(dim1=-2, dim2=-1) - (reduction @ covariance).square().sum(-2)
        variance = torch.where(kept < 0.5, (1 - kept) / root.square(), variance).clamp_min(1e-14) / kept
        moved = mean + (covariance @ weights[..., None])[..., 0]
        return cls(mean, covariance, sites, weights, reduction, moved - variance * weights, variance)

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor, start: Tensor | None = None) -> Self:
        """Find the sites of values that have variances near 1, by damped parallel updates from any earlier ones."""
        found = cls.given(mean, covariance, mean.new_zeros(*mean.shape, 2) if start is None else start)
        for _ in range(_MOST_SWEEPS):
            (tilted, spread), (now, variance) = found._tilted(), found.moments()
            if not (((tilted - now).abs() / spread.sqrt()).maximum((variance / spread).log().abs()) > _TOLERANCE).any():
                break
            precision = (1 / spread - 1 / found.cavity_variance).clamp_min(0)
            wanted = torch.stack([precision, tilted / spread - found.cavity_mean / found.cavity_variance], -1)
            found = cls.given(mean, covariance, torch.lerp(found.sites.expand_as(wanted), wanted, _DAMPING))
        return found

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the values' means and variances `(..., q)` under all the sites."""
        variance = 1 / (1 / self.cavity_variance + self.sites[..., 0])
        return self.cavity_mean + self.cavity_variance * self.weights, variance

    def _tilted(self) -> tuple[Tensor, Tensor]:
        """Return the moments of each cavity, truncated at zero."""
        z = self.cavity_mean / (std := self.cavity_variance.sqrt())
        near, far = z.clamp(-_FAR, 20), z.clamp_max(-_FAR)
        ratio = math.sqrt(2 / math.pi) / torch.special.erfcx(-near / math.sqrt(2))
        mean = torch.where(z < -_FAR, -1 / (far + 2 / far), z + ratio)
        variance = torch.where(z < -_FAR, 1 / (far.square() + 6), 1 - ratio * (ratio + near))
        return std * mean, self.cavity_variance * variance

    @property
    def covariance(self) -> Tensor:
        """The values' covariance `(..., q, q)` under the sites."""
        lowered = self.reduction @ self.prior
        return self.prior - lowered.mT @ lowered

    def made_positive(self, values: Tensor) -> Tensor:
        """Return the weights `(..., q, n)` on covariances with the values that turn n Gaussian draws into positive ones.

        The draws are those under the sites. Each value moves to the same quantile of its truncated cavity, which has
        the same mean and variance (a Gaussian copula).
        """
        mean, variance, center, std = (
            part[..., None] for part in (*self.moments(), self.cavity_mean, self.cavity_variance.sqrt())
        )
        z, above = center / std, normal_cdf((mean - values) / variance.sqrt()).clamp(1e-15, 1 - 1e-15)
        near = z - torch.special.ndtri(above * normal_cdf(z.clamp_min(-_FAR)))
        positive = std * torch.where(z < -_FAR, above.log() / z.clamp_max(-_FAR), near).clamp_min(0)
        change = (positive - values).where(z < 8, 0.0)
        lower = linalg.cholesky(self.covariance + (_RIDGE * variance[..., 0]).diag_embed())[0]
        return torch.cholesky_solve(change, lower)
