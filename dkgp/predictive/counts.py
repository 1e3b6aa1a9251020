"""The predictive distribution of counts whose log rate is Gaussian."""

import math
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.quadrature import bisect, log_gamma_rule, normal_cdf, normal_rule
from dkgp.predictive.tensors import TensorPredictive

_LARGEST_COUNT = 1e15
_NODES = 48


def is_counts(predictive: Any) -> bool:
    """Return whether the values of a predictive distribution are whole numbers."""
    return getattr(predictive, "whole", False)


def has_atom(predictive: Any) -> bool:
    """Return whether a predictive distribution is continuous but for a probability of exactly zero."""
    return getattr(predictive, "has_atom", False)


def cdf_step(predictive: Any, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of a value below y, and of one at most y. They differ at counts and at an atom."""
    upto = predictive.cdf(y)
    if is_counts(predictive):
        return predictive.cdf(y - 1), upto
    return (upto.where(y != 0, 0.0) if has_atom(predictive) else upto), upto


class CountPredictive(TensorPredictive):
    """The Poisson-lognormal distribution. Its quantiles are whole numbers.

    Args:
        latent: The distribution of the log rate, `(..., m)`.
    """

    whole = True

    def __init__(self, latent: GaussianPredictive) -> None:
        self.latent, self.joint = latent, latent.joint

    @property
    def mean(self) -> Tensor:
        return (self.latent.mean + self.latent.variance / 2).exp()

    @property
    def variance(self) -> Tensor:
        return self.mean + self.epistemic_variance

    @property
    def epistemic_variance(self) -> Tensor:
        return self.mean.square() * self.latent.variance.expm1()

    @property
    def covariance(self) -> Tensor:
        mean = self.mean
        return mean[..., :, None] * mean[..., None, :] * self.latent.covariance.expm1() + torch.diag_embed(mean)

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        moments = self.latent.mean, self.latent.variance
        return linalg.pointwise(self._log_prob, self._aligned("y", y), *moments, width=_NODES)

    @staticmethod
    def _log_prob(y: Tensor, center: Tensor, variance: Tensor) -> Tensor:
        # The rule is centred on the integrand's peak, which for a large count is far narrower than the prior.
        with torch.no_grad():
            peak = torch.maximum(center, (y.clamp_min(0) + 1).log())
            for _ in range(30):
                peak = peak + (y - peak.exp() - (peak - center) / variance) / (peak.exp() + 1 / variance)
            width = (peak.exp() + 1 / variance).rsqrt()[..., None]
        nodes, weights = normal_rule(_NODES, center)
        f = peak[..., None] + width * nodes
        prior = -((f - center[..., None]).square() / variance[..., None] + variance.log()[..., None]) / 2
        terms = y[..., None] * f - f.exp() + prior + nodes.square() / 2 + (weights * width).log()
        return torch.where((y >= 0) & (y == y.round()), terms.logsumexp(-1) - torch.lgamma(y + 1), -math.inf)

    def cdf(self, y: Any) -> Tensor:
        moments = self.latent.mean, self.latent.variance
        return linalg.pointwise(self._cdf, self._aligned("y", y), *moments, width=2 * _NODES)

    @staticmethod
    def _cdf(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return P(count ≤ y), which is the probability that a Gamma(y + 1) variable exceeds the rate.

        The quadrature is over whichever of the two is narrower.
        """
        y, center, std = y.floor(), mean[..., None], variance[..., None] ** 0.5
        shape = y.clamp(0, _LARGEST_COUNT) + 1
        nodes, weights = normal_rule(_NODES, center)
        over_rate = torch.special.gammaincc(shape[..., None], (center + std * nodes).exp()) @ weights
        logs, shares = log_gamma_rule(shape)
        over_gamma = (normal_cdf((logs + shape.log()[..., None] - center) / std) * shares).sum(-1)
        return torch.where(y < 0, 0.0, torch.where(variance * shape < 1, over_rate, over_gamma))

    def quantile(self, q: Any) -> Tensor:
        q = self._levels(q)
        rate = (self.latent.mean + 9 * self.latent.std).exp()
        high = (rate + 9 * rate.sqrt() + 40).clamp_max(_LARGEST_COUNT).ceil() + 0 * q
        return torch.where(q == 1, math.inf, bisect(self.cdf, q, torch.full_like(high, -1), high, whole=True))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        rates = self.latent.sample(n, generator).exp().clamp_max(_LARGEST_COUNT)
        return torch.poisson(rates.to(generator.device), generator).to(rates)
