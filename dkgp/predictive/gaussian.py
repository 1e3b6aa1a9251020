"""The Gaussian predictive distribution."""

import math
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_count
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.base import Predictive


class GaussianPredictive(Predictive[Tensor]):
    """Normal predictions.

    Args:
        mean: `(..., m)`, or `(..., m, c)`.
        variance: Shaped like the mean.
        covariance: The joint covariance, if there is one; see `Predictive.covariance`.
        event_dims: 1 for one output, and 2 if the mean has an axis of outputs.
    """

    def __init__(self, mean: Tensor, variance: Tensor, covariance: Tensor | None = None, event_dims: int = 1) -> None:
        self._mean, self._variance = torch.broadcast_tensors(mean, variance)
        self._covariance, self._event_dims = covariance, event_dims

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self._variance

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
        return torch.erfc((self.mean - self._aligned("y", y)) / (self.std * math.sqrt(2))) / 2

    def quantile(self, q: Any) -> Tensor:
        q = self._aligned("q", q, " For several quantiles of each point, give q an axis of its own: q[:, None].")
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("q must lie between 0 and 1. For the 90th percentile, pass 0.9.")
        return self.mean + self.std * torch.special.ndtri(q)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        shape = (check_count("n", n), *self.mean.shape)
        normal = standard_normal(*shape, like=self.mean, generator=generator_or_fresh(generator))
        if self._covariance is None:
            return self.mean + self.std * normal
        columns = normal.flatten(-self._event_dims).movedim(0, -1)
        return self.mean + (linalg.root(self._covariance) @ columns).movedim(-1, 0).reshape(shape)

    def _aligned(self, name: str, values: Any, remedy: str = " Give one value for each prediction.") -> Tensor:
        tensor = as_float64(name, values, self.mean.device)
        try:
            linalg.broadcast(tensor.shape, self.mean.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but the predictions have {tuple(self.mean.shape)}.{remedy}"
            ) from None
        return tensor


def gaussian_log_density(whitened: Tensor, pivots: Tensor) -> Tensor:
    """log N(r; 0, L Lᵀ), from L⁻¹ r and the diagonal of L, both `(..., n)`."""
    return -whitened.square().sum(-1) / 2 - pivots.log().sum(-1) - whitened.shape[-1] * math.log(2 * math.pi) / 2
