"""Likelihoods for numbers that are not plain Gaussian: outliers, counts, and noise that varies."""

import math

import torch
from torch import Tensor, distributions

from dkgp._checks import check_positive
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.counts import CountPredictive
from dkgp.predictive.limits import require_prediction
from dkgp.predictive.mixture import NoiseMixture
from dkgp.predictive.quadrature import log_gamma_rule, normal_rule

_NODES = 32
# Keeps an exponential finite while a fit is still far from the data.
_LARGEST_EXPONENT = 50.0
# With this standard deviation of its logarithm, a rate is below its own mean 95% of the time.
_REMOTE_TAIL = 3.3
# The typical prior variance of the logarithm of a noise variance.
_LOG_NOISE_VARIANCE = 1.0


def robust_spread(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median, and a standard deviation from the middle 80% of the values, which outliers leave alone."""
    low, middle, high = y.sort().values[[round(share * (len(y) - 1)) for share in (0.1, 0.5, 0.9)]]
    return middle, (high - low) / 2.563


class StudentT(Likelihood):
    """Student-t noise, whose heavy tails let a few bad readings pass without bending the fit.

    Args:
        degrees_of_freedom: Above 2, so that the variance is finite. Smaller values tolerate more.
        scale: The noise's scale, in the target's units. A given one stays fixed, and `None` learns it.
    """

    is_centered, is_discrete = True, False
    _saved_arguments = "degrees_of_freedom"

    def __init__(self, degrees_of_freedom: float = 4.0, scale: float | None = None) -> None:
        super().__init__()
        if check_positive("degrees_of_freedom", degrees_of_freedom) <= 2:
            raise ValueError(f"degrees_of_freedom must be above 2 for a finite variance, not {degrees_of_freedom}.")
        self.degrees_of_freedom = float(degrees_of_freedom)
        first = torch.tensor(1.0 if scale is None else check_positive("scale", scale), dtype=torch.float64)
        self.raw_scale = torch.nn.Parameter(first.log(), requires_grad=scale is None)

    @property
    def scale(self) -> Tensor:
        """The noise's scale."""
        return self.raw_scale.exp()

    @property
    def variance(self) -> Tensor:
        """The noise's variance."""
        return self.scale.square() * self.degrees_of_freedom / (self.degrees_of_freedom - 2)

    @property
    def constant_variance(self) -> Tensor:
        return self.variance

    def distribution(self, f: Tensor) -> distributions.StudentT:
        return distributions.StudentT(f.new_tensor(self.degrees_of_freedom), f, self.scale, validate_args=False)

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        middle, spread = robust_spread(y)
        return (y.clamp(middle - 3 * spread, middle + 3 * spread) if spread > 0 else y), None

    def start(self, noise_variance: Tensor) -> None:
        if self.raw_scale.requires_grad:
            self.raw_scale.data = noise_variance.detach().log() / 2

    @property
    def log_width(self) -> Tensor | None:
        return self.raw_scale if self.raw_scale.requires_grad else None

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        return shares @ (y - mean[:, 0]).abs()

    def _residuals(self, beliefs: Beliefs) -> tuple[Tensor, Tensor, Tensor]:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        residuals = beliefs.y[..., None] - beliefs.mean - beliefs.variance.sqrt() * nodes
        return residuals, weights, self.degrees_of_freedom * self.scale.square()

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (residuals, weights, width), half = self._residuals(beliefs), self.degrees_of_freedom / 2
        constant = math.lgamma(half + 0.5) - math.lgamma(half) - (math.pi * width).log() / 2
        return constant - (half + 0.5) * (residuals.square() / width).log1p() @ weights

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        # The true curvature is negative at an outlier. This one is positive, and has the same mean.
        (residuals, weights, width), freedom = self._residuals(beliefs), self.degrees_of_freedom
        pull = (freedom + 1) / (width + residuals.square())
        return (pull * residuals) @ weights[:, None], pull @ weights[:, None] * (freedom + 1) / (freedom + 3)

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> NoiseMixture:
        logs, weights = log_gamma_rule(x.new_tensor(self.degrees_of_freedom / 2), 64)
        return NoiseMixture(latents[0], self.scale.square() / logs.exp(), weights, self.variance)


class Poisson(Likelihood):
    """Poisson counts, with a log link: the latent function is the logarithm of their rate."""

    is_centered, is_discrete, has_log_link = False, True, True

    def distribution(self, f: Tensor) -> distributions.Poisson:
        return distributions.Poisson(f.clamp(-10 * _LARGEST_EXPONENT, _LARGEST_EXPONENT).exp(), validate_args=False)

    def check(self, y: Tensor) -> None:
        if (bad := (y < 0) | (y != y.round())).any():
            raise ValueError(
                f"likelihood='poisson' needs counts, but y has {y[bad][0].item():g}, which is negative or "
                "fractional. Pass whole numbers from 0 up, or choose another likelihood."
            )

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (y + 0.5).log(), 1 / (y + 0.5)

    def _rate(self, beliefs: Beliefs) -> Tensor:
        return (beliefs.mean + beliefs.variance / 2).clamp_max(_LARGEST_EXPONENT).exp()

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        return beliefs.y * beliefs.mean[..., 0] - self._rate(beliefs)[..., 0] - torch.lgamma(beliefs.y + 1)

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        rate, y = self._rate(beliefs), beliefs.y[..., None]
        # Far below a count, the rate's own curvature would send the step far above it.
        return y - rate, torch.maximum(rate, y / 4)

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> CountPredictive:
        return CountPredictive(latents[0])

    def point_prediction(self, predictive: Predictive[Tensor]) -> Tensor:
        mean = predictive.mean
        log_variance = ((predictive.variance - mean) / mean.square()).log1p()  # that of the rate, if it is log-normal
        if count := int((~(log_variance <= _REMOTE_TAIL**2)).sum()):
            warn(
                f"At {count} point(s) the rate is so uncertain that a remote tail makes the mean count far larger "
                "than any likely one. Use predict_dist(X).quantile(0.5) and .interval() there.",
                AccuracyWarning,
            )
        return mean


class Heteroscedastic(Likelihood):
    """Gaussian noise whose log variance is a second function of x (Lázaro-Gredilla & Titsias 2011)."""

    n_latent, is_centered, is_discrete = 2, True, False
    widening: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("widening", torch.zeros((), dtype=torch.float64))

    @property
    def log_width(self) -> Tensor:
        return self.widening

    def further_latents(self, noise_variance: Tensor) -> list[tuple[Tensor, float]]:
        return [(noise_variance.log(), _LOG_NOISE_VARIANCE)]

    def _parts(self, beliefs: Beliefs) -> tuple[Tensor, Tensor, Tensor]:
        """Return the residual, the expected precision, and the expected squared residual times that precision."""
        (mean, log_noise), (variance, spread) = beliefs.mean.unbind(-1), beliefs.variance.unbind(-1)
        residual, precision = beliefs.y - mean, (spread / 2 - log_noise).exp()
        return residual, precision, (residual.square() + variance) * precision

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        return -(math.log(2 * math.pi) + beliefs.mean[..., 1] + self._parts(beliefs)[2]) / 2

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        # For the noise, halfway between the observed curvature, which can vanish, and its mean.
        residual, precision, surprise = self._parts(beliefs)
        slopes = torch.stack([residual * precision, (surprise - 1) / 2], -1)
        return slopes, torch.stack([precision.expand_as(surprise), (surprise + 1) / 4], -1)

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> NoiseMixture:
        (function, log_noise), (nodes, weights) = latents, normal_rule(_NODES, x)
        center = log_noise.mean + 2 * self.widening
        require_prediction(center.numel(), 2 * _NODES, x.device)
        noises = (center[..., None] + log_noise.std[..., None] * nodes).exp()
        return NoiseMixture(function, noises, weights, (center + log_noise.variance / 2).exp())
