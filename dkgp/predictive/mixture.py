"""The predictive distribution of a Gaussian function plus noise whose variance is itself uncertain."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.base import Predictive
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.quadrature import bisect, normal_cdf
from dkgp.predictive.tensors import TensorPredictive


class NoiseMixture(TensorPredictive):
    """A scale mixture of Gaussians, which is what Student-t and heteroscedastic noise give.

    Each point takes its component independently.

    Args:
        latent: The distribution of the function, `(..., m)`.
        noises: The noise variance of each component, `(..., m, k)`.
        weights: The components' probabilities, `(k,)`.
        noise_variance: The mean noise variance `(..., m)`.
    """

    def __init__(self, latent: GaussianPredictive, noises: Tensor, weights: Tensor, noise_variance: Tensor) -> None:
        self.latent, self._weights, self.joint = latent, weights, latent.joint
        self._mean, self._epistemic = latent.mean, latent.variance
        self._noises, self._noise_variance = noises.expand(*latent.mean.shape, -1), noise_variance

    def _pointwise(self, function: Callable[[Tensor, Tensor, Tensor], Tensor], values: Tensor) -> Tensor:
        """Apply a function of values and means `(..., 1)` and of the components' standard deviations `(..., k)`."""

        def piece(value: Tensor, mean: Tensor, variance: Tensor, noises: Tensor) -> Tensor:
            return function(value, mean, (variance + noises).sqrt())

        columns = (part[..., None] for part in (values, self.mean, self.latent.variance))
        return linalg.pointwise(piece, *columns, self._noises, width=len(self.weights), core=1)

    @property
    def components(self) -> list[Predictive[Tensor]]:
        """The Gaussians that are mixed."""
        return [GaussianPredictive(self.mean, self.latent.variance + noise) for noise in self._noises.unbind(-1)]

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def variance(self) -> Tensor:
        return self.latent.variance + self._noise_variance

    @property
    def covariance(self) -> Tensor:
        return self.latent.covariance + torch.diag_embed(self._noise_variance.expand_as(self.mean))

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        return self._pointwise(self._log_density, self._aligned("y", y))

    def _log_density(self, y: Tensor, mean: Tensor, stds: Tensor) -> Tensor:
        z = (y - mean) / stds
        return (self.weights.log() - z.square() / 2 - stds.log()).logsumexp(-1) - math.log(2 * math.pi) / 2

    def cdf(self, y: Any) -> Tensor:
        return self._pointwise(self._cdf, self._aligned("y", y))

    def _cdf(self, y: Tensor, mean: Tensor, stds: Tensor) -> Tensor:
        return normal_cdf((y - mean) / stds) @ self.weights

    def quantile(self, q: Any) -> Tensor:
        return self._pointwise(self._quantile, self._levels(q))

    def _quantile(self, levels: Tensor, mean: Tensor, stds: Tensor) -> Tensor:
        q = levels[..., 0]
        inner = q.clamp(1e-15, 1 - 1e-15)
        ends = mean + stds * torch.special.ndtri(inner)[..., None]
        root = bisect(lambda y: self._cdf(y[..., None], mean, stds), inner, ends.amin(-1), ends.amax(-1))
        # A Newton step of length zero carries the gradient.
        miss = self._cdf(root[..., None], mean, stds)
        root = root - (miss - miss.detach()) / self._log_density(root[..., None], mean, stds).detach().exp()
        return torch.where(q == 0, -math.inf, torch.where(q == 1, math.inf, root))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        values = self.latent.sample(self._draw_count(n, copies=6), generator)
        choice, normal = standard_normal(2, *values.shape, like=values, generator=generator)
        picks = torch.searchsorted(self.weights.cumsum(0), normal_cdf(choice)).clamp_max(len(self.weights) - 1)
        return values + self._noises.expand(n, *self._noises.shape).gather(-1, picks[..., None])[..., 0].sqrt() * normal
