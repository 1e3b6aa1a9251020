"""The Gaussian predictive distribution."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.quadrature import normal_cdf
from dkgp.predictive.tensors import TensorPredictive


class GaussianPredictive(TensorPredictive):
    """A normal distribution over the values at m points.

    Args:
        mean: The means, `(..., m)` or `(..., m, c)`.
        variance: The variances, which broadcast against the means.
        covariance: The joint covariance, if there is one; see `Predictive.covariance`.
        event_dims: 1 for one output, and 2 if the mean has an axis of outputs.
        epistemic_variance: The variances less the noise's. By default there is no noise in them.
    """

    def __init__(
        self,
        mean: Tensor,
        variance: Tensor,
        covariance: Tensor | None = None,
        event_dims: int = 1,
        epistemic_variance: Tensor | None = None,
    ) -> None:
        self._epistemic = variance if epistemic_variance is None else epistemic_variance
        self._mean, self._variance = torch.broadcast_tensors(mean, variance)
        self._covariance, self._event_dims, self.joint = covariance, event_dims, covariance is not None

    @property
    def covariance(self) -> Tensor:
        if self._covariance is None:
            raise ValueError("This prediction treats points one by one. For a covariance, pass joint=True.")
        return self._covariance.expand(*self._mean.shape[: -self._event_dims], -1, -1)

    def log_prob(self, y: Any) -> Tensor:
        residual = self._aligned("y", y) - self.mean
        if self._covariance is None:
            return -(residual.square() / self.variance + (2 * math.pi * self.variance).log()) / 2
        factor = linalg.Factor(linalg.cholesky(self._covariance)[0])
        return gaussian_log_density(
            factor.solve(residual.flatten(-self._event_dims)[..., None])[..., 0], factor.diagonal
        )

    def cdf(self, y: Any) -> Tensor:
        return normal_cdf((self._aligned("y", y) - self.mean) / self.std)

    def quantile(self, q: Any) -> Tensor:
        return self.mean + self.std * torch.special.ndtri(self._levels(q))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        shape = (self._draw_count(n, copies=3), *self.mean.shape)
        return self.from_normal(standard_normal(*shape, like=self.mean, generator=generator_or_fresh(generator)))

    def entry(self, index: int) -> "GaussianPredictive":
        """Return the distribution at position `index` of the last batch dimension."""
        axis, covariance = -1 - self._event_dims, self.covariance.select(-3, index) if self.joint else None
        mean, variance, epistemic = (p.select(axis, index) for p in (self.mean, self.variance, self.epistemic_variance))
        return type(self)(mean, variance, covariance, self._event_dims, epistemic)

    def plus_noise(self, noise: Tensor) -> "GaussianPredictive":
        """Return this distribution plus independent noise, whose variances `noise` broadcast against the mean."""
        variance, covariance = self.variance + noise, self._covariance
        if covariance is not None:
            flat = variance.flatten(-self._event_dims)  # the noise may bring a batch of its own
            covariance = covariance.expand(*flat.shape, -1).diagonal_scatter(flat, 0, -2, -1)
        return GaussianPredictive(self.mean, variance, covariance, self._event_dims, self._epistemic)


class DeferredGaussian(GaussianPredictive):
    """A joint normal distribution that never keeps its covariance, so that a mixture holds one at a time.

    Args:
        marginals: The distribution of each value.
        covariance: Returns their covariance.
    """

    def __init__(self, marginals: GaussianPredictive, covariance: Callable[[], Tensor]) -> None:
        vars(self).update(vars(marginals), joint=True, _make=covariance)

    @property
    def _covariance(self) -> Tensor:  # type: ignore[override]
        return vars(self)["_make"]()


def gaussian_log_density(whitened: Tensor, pivots: Tensor) -> Tensor:
    """Return log N(r; 0, L Lᵀ), `(...)`, from `whitened` = L⁻¹ r and L's diagonal `pivots`, both `(..., n)`."""
    return -whitened.square().sum(-1) / 2 - pivots.log().sum(-1) - whitened.shape[-1] * math.log(2 * math.pi) / 2


def gaussian_crps(y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return the continuous ranked probability score of each value y under a normal distribution."""
    z = (y - mean) / std
    standard = z * (2 * normal_cdf(z) - 1) + math.sqrt(2 / math.pi) * (-z.square() / 2).exp() - 1 / math.sqrt(math.pi)
    return std * standard


def weighting_constant(noise: Tensor, weights: Tensor) -> Tensor:
    """Return Σ log c over rows, where N(y; f, v)^w = c N(y; f, v / w), from `noise` = v / w and `weights` = w."""
    return (torch.xlogy(1 - weights, 2 * math.pi * noise * weights) - weights.log()).sum(-1) / 2
