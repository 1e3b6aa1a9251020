"""A Gaussian function plus noise whose variance is itself uncertain."""

import math
from typing import Any

import torch
from torch import Tensor

from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.base import Predictive
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.quadrature import bisect, normal_cdf
from dkgp.predictive.tensors import TensorPredictive


class NoiseMixture(TensorPredictive):
    """A mixture of Gaussians with one mean, which is what Student-t and input-dependent noise give.

    Each point takes its component by itself.

    Args:
        latent: The function.
        noises: The noise variance of each component, `(..., m, k)`.
        weights: The components' probabilities, `(k,)`.
        noise_variance: The mean noise variance `(..., m)`.
    """

    def __init__(self, latent: GaussianPredictive, noises: Tensor, weights: Tensor, noise_variance: Tensor) -> None:
        self.latent, self._weights, self.joint = latent, weights, latent.joint
        self._noises, self._noise_variance = noises.expand(*latent.mean.shape, -1), noise_variance
        self._stds = (latent.variance[..., None] + noises).sqrt()

    @property
    def components(self) -> list[Predictive[Tensor]]:
        """The Gaussians that are mixed."""
        return [GaussianPredictive(self.mean, std.square()) for std in self._stds.unbind(-1)]

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def mean(self) -> Tensor:
        return self.latent.mean

    @property
    def variance(self) -> Tensor:
        return self.latent.variance + self._noise_variance

    @property
    def ignorance(self) -> Tensor:
        return self.latent.variance

    @property
    def covariance(self) -> Tensor:
        return self.latent.covariance + torch.diag_embed(self._noise_variance.expand_as(self.mean))

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        return self._log_density(self._aligned("y", y))

    def _log_density(self, y: Tensor) -> Tensor:
        z = (y - self.mean)[..., None] / self._stds
        return (self.weights.log() - z.square() / 2 - self._stds.log()).logsumexp(-1) - math.log(2 * math.pi) / 2

    def cdf(self, y: Any) -> Tensor:
        return normal_cdf((self._aligned("y", y) - self.mean)[..., None] / self._stds) @ self.weights

    def quantile(self, q: Any) -> Tensor:
        q = self._levels(q)
        inner = q.clamp(1e-15, 1 - 1e-15)
        ends = self.mean[..., None] + self._stds * torch.special.ndtri(inner)[..., None]
        root = bisect(self.cdf, inner, ends.amin(-1), ends.amax(-1))
        # A Newton step of length zero carries the gradient.
        miss = self.cdf(root)
        root = root - (miss - miss.detach()) / self._log_density(root).detach().exp()
        return torch.where(q == 0, -math.inf, torch.where(q == 1, math.inf, root))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        values = self.latent.sample(n, generator)
        choice, normal = standard_normal(2, *values.shape, like=values, generator=generator)
        picks = torch.searchsorted(self.weights.cumsum(0), normal_cdf(choice)).clamp_max(len(self.weights) - 1)
        return values + self._noises.expand(n, *self._noises.shape).gather(-1, picks[..., None])[..., 0].sqrt() * normal
