"""The gamma likelihood, for positive amounts whose scatter is proportional to their size."""

import torch
from torch import Tensor, distributions

from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.dispersed import LARGEST_EXPONENT, Dispersed, inverse_shape, refuse, safe_step
from dkgp.predictive.special import gamma_cdf


class _Law(distributions.Gamma):
    """torch's distribution, with a `cdf` that is differentiable in the shape."""

    support = distributions.constraints.positive  # type: ignore[assignment]

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def cdf(self, value: Tensor) -> Tensor:
        return gamma_cdf(self.concentration, self.rate * value)


class Gamma(Dispersed):
    """Positive amounts with a log link: the mean is μ = exp(f), and the variance is `dispersion` · μ².

    Args:
        dispersion: The squared coefficient of variation, or 1 / shape. A given one stays fixed, and `None` learns it.
    """

    def distribution(self, f: Tensor) -> distributions.Gamma:
        shape = 1 / self.dispersion
        return _Law(shape, shape * (-f).exp(), validate_args=False)

    def check(self, y: Tensor) -> None:
        remedy = "For amounts with zeros use 'tweedie'; for values of either sign, 'gaussian' or 'student_t'."
        refuse(~(y > 0), y, "gamma", "amounts above 0", remedy)

    def _linked(self, y: Tensor, mean: Tensor) -> Tensor:
        return y.log()

    def _first_dispersion(self, noise_variance: float) -> float:
        return inverse_shape(noise_variance)

    def _ratios(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        """Return the expectations of log(y / μ) and of y / μ, both `(..., n, 1)`."""
        logs = beliefs.y.log()[..., None] - beliefs.mean
        return logs, (logs + beliefs.variance / 2).clamp_max(LARGEST_EXPONENT).exp()

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (logs, ratio), shape = self._ratios(beliefs), 1 / self.dispersion
        return shape * (logs - ratio)[..., 0] + (shape * shape.log() - torch.lgamma(shape)) - beliefs.y.log()

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        ratio = self._ratios(beliefs)[1]
        return safe_step((ratio - 1) / self.dispersion, ratio / self.dispersion)
