"""Successes in a known number of trials, with a logit link."""

import math
from typing import Any

import torch
from scipy.special import betainc
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from dkgp import linalg
from dkgp._state import generator_or_fresh
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.quadrature import bisect, mehler_covariance, normal_cdf, normal_rule
from dkgp.predictive.tensors import TensorPredictive

_NODES, _GRID, _HERMITE_TERMS = 32, 129, 20
# No Newton step moves a logit by more than this.
_LONGEST_STEP = 4.0


class Binomial(Likelihood):
    """Counts of successes, with a logit link: the latent function is the log odds of a success.

    The estimator's `exposure` names the column of X that holds each row's number of trials. Without it, each row is one
    trial. In `Beliefs`, the trials are the fourth field.
    """

    is_centered, is_discrete = False, True

    def distribution(self, f: Tensor, trials: Tensor | int = 1) -> distributions.Binomial:
        """Return the distribution of the successes at each log odds `f`, in so many `trials`."""
        return distributions.Binomial(trials, logits=f, validate_args=False)

    def check(self, y: Tensor, trials: Tensor | None = None) -> None:
        """Raise `ValueError` unless the targets `y` are whole numbers from 0 to their `trials`, by default 1."""
        if (bad := (y < 0) | (y != y.round())).any():
            raise ValueError(
                f"likelihood='binomial' needs counts of successes, but y has {y[bad][0].item():g}, which is negative "
                "or fractional. Multiply shares by their trials; or, if those are unknown, pass likelihood='beta'."
            )
        if trials is None and (y > 1).any():
            raise ValueError(
                f"y has {y.max().item():g} successes, but without exposure each row is one trial. Pass exposure=, the "
                "name or position of the column of X that holds the trials."
            )
        if trials is not None and (bad := y > trials).any():
            successes, most = (part[bad][0].item() for part in torch.broadcast_tensors(y, trials))
            raise ValueError(
                f"y has more successes than trials: {successes:g} where the exposure is {most:g}. Correct that row, "
                "and check that exposure names the column of all trials, not of failures."
            )

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._stand_in_for(None, y, weights, None)

    def _stand_in_for(
        self, x: Tensor | None, y: Tensor, weights: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return a GLM's working response, at shares that are shrunk towards that of all rows."""
        trials = torch.ones_like(y) if noise is None else noise
        pooled = (weights @ y + 0.5) / (weights @ trials + 1)
        prior = 1 / torch.minimum(pooled, 1 - pooled)
        share = (y + prior * pooled) / (trials + prior)
        information = trials * share * (1 - share)
        return share.logit() + ((y - trials * share) / information).clamp(-6, 6), 1 / information

    def _at_nodes(self, beliefs: Beliefs) -> tuple[Tensor, Tensor, Tensor]:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        trials = torch.ones_like(beliefs.y) if beliefs.noise is None else beliefs.noise
        return beliefs.mean + beliefs.variance.sqrt() * nodes, weights, trials

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (f, weights, trials), y = self._at_nodes(beliefs), beliefs.y
        return _log_choose(trials, y) + y * beliefs.mean[..., 0] + trials * (logsigmoid(-f) @ weights)

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        f, weights, trials = self._at_nodes(beliefs)
        slope = beliefs.y - trials * (f.sigmoid() @ weights)
        curvature = trials * ((f.sigmoid() * (-f).sigmoid()) @ weights)
        return slope[..., None], torch.maximum(curvature, slope.abs() / _LONGEST_STEP).clamp_min(1e-12)[..., None]

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> "BinomialPredictive":
        return BinomialPredictive(latents[0], latents[0].mean.new_ones(()))


class BinomialPredictive(TensorPredictive):
    """The binomial distribution whose log odds are Gaussian. Its quantiles are whole numbers.

    Args:
        latent: The distribution of the log odds, `(..., m)`.
        trials: The numbers of trials, which broadcast to that shape.
    """

    whole = True

    def __init__(self, latent: GaussianPredictive, trials: Tensor) -> None:
        self.latent, self.joint, self.trials = latent, latent.joint, trials.expand_as(latent.mean)
        share, spread, noise = linalg.pointwise(_share_moments, latent.mean, latent.std, width=_GRID).unbind(-1)
        self._mean, self._epistemic = trials * share, trials.square() * spread
        self._variance = self._epistemic + trials * noise

    @property
    def covariance(self) -> Tensor:
        f = self.latent.mean[..., None] + self.latent.std[..., None] * normal_rule(_NODES, self._mean)[0]
        means = self.trials[..., None] * f.sigmoid() - self._mean[..., None]
        return mehler_covariance(means, self.latent.covariance, self.variance, _HERMITE_TERMS)

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        y = self._aligned("y", y)
        possible = (y >= 0) & (y <= self.trials) & (y == y.round())
        values = y.where(possible, 0), self.trials, self.latent.mean, self.latent.variance
        logs = linalg.pointwise(_log_prob, *values, width=_GRID)
        return torch.where(possible, logs, torch.where(y.isnan(), y, -math.inf))

    def cdf(self, y: Any) -> Tensor:
        y = self._aligned("y", y).floor()
        values = y.nan_to_num().clamp_min(0).minimum(self.trials - 1), self.trials, self.latent.mean, self.latent.std
        inside = linalg.pointwise(_cdf, *values, width=_GRID).where(~y.isnan(), y)
        return torch.where(y < 0, 0.0, torch.where(y >= self.trials, 1.0, inside))

    def quantile(self, q: Any) -> Tensor:
        q = self._levels(q)
        high = self.trials.detach() + 0 * q
        return torch.where(q == 1, high, bisect(self.cdf, q, torch.full_like(high, -1), high, whole=True).clamp_min(0))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        shares = self.latent.sample(n, generator).detach().sigmoid()
        trials = self.trials.detach().expand_as(shares).to(generator.device)
        return torch.binomial(trials, shares.to(generator.device), generator).to(shares)


def _log_choose(trials: Tensor, y: Tensor) -> Tensor:
    return torch.lgamma(trials + 1) - torch.lgamma(y + 1) - torch.lgamma(trials - y + 1)


def _grid(like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, _GRID, dtype=like.dtype, device=like.device)


def _share_moments(mean: Tensor, std: Tensor) -> Tensor:
    """Return E p, Var p and E p(1 − p). The trapezoid rule stays accurate where the log odds are very uncertain."""
    z = 8 * _grid(mean)
    f, weights = mean[..., None] + std[..., None] * z, (-z.square() / 2).softmax(0)
    share = (p := f.sigmoid()) @ weights
    return torch.stack([share, (p - share[..., None]).square() @ weights, (p * (-f).sigmoid()) @ weights], -1)


def _log_prob(y: Tensor, trials: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Integrate over the log odds, on nodes that crowd around the integrand's peak, which many trials make narrow."""
    y, n, mean, variance = (part[..., None] for part in torch.broadcast_tensors(y, trials, mean, variance))
    with torch.no_grad():
        ends = mean + variance * (y - n), mean + variance * y
        peak = bisect(lambda f: n * f.sigmoid() + (f - mean) / variance, y, *ends)
        width = (n * peak.sigmoid() * (-peak).sigmoid() + 1 / variance).rsqrt().clamp_max(1)
        reach = (9 * variance.sqrt() / width).asinh()
        steps = reach * _grid(mean)
        f, weights = peak + width * steps.sinh(), width * steps.cosh() * (2 * reach / (_GRID - 1))
    prior = -((f - mean).square() / variance + (2 * math.pi * variance).log()) / 2
    return (_log_choose(n, y) + y * f + n * logsigmoid(-f) + prior + weights.log()).logsumexp(-1)


def _cdf(y: Tensor, trials: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return P(successes ≤ y), which is the probability that a Beta(y + 1, trials − y) variable exceeds the share.

    The quadrature is over whichever of the two is narrower on the logit scale.
    """
    y, n, mean, std = (part[..., None] for part in torch.broadcast_tensors(y.detach(), trials.detach(), mean, std))
    a, b = y + 1, n - y
    width = (1 / a + 1 / b).sqrt()

    def log_density(t: Tensor) -> Tensor:
        return a * logsigmoid(t) + b * logsigmoid(-t) + torch.lgamma(a + b) - torch.lgamma(a) - torch.lgamma(b)

    left, right = 20 / a + 7 * width, 20 / b + 7 * width
    t = (a / b).log() + (right - left) / 2 + (right + left) / 2 * _grid(mean)
    over_beta = (normal_cdf((t - mean) / std) * log_density(t).softmax(-1)).sum(-1)

    nodes, weights = normal_rule(_NODES, mean)
    fixed = (f := mean + std * nodes).detach()
    # Torch has no incomplete beta function. A step of length zero along the density carries the gradient.
    above = torch.from_numpy(betainc(*(part.cpu().numpy() for part in (b, a, (-fixed).sigmoid())))).to(f)
    over_share = (above - (f - fixed) * log_density(fixed).exp()) @ weights
    return torch.where((2 * std < width)[..., 0], over_share, over_beta)
