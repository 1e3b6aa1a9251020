"""The negative binomial likelihood, for counts that vary more than Poisson's do."""

import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.dispersed import Dispersed, refuse, safe_step
from dkgp.predictive.quadrature import normal_rule
from dkgp.predictive.special import beta_cdf

_NODES = 20
_LARGEST_COUNT = 1e15
# A fit starts with at least this much variance beyond Poisson's, as a share of it, since less has no gradient.
_LEAST_EXCESS = 0.1


class _Law(distributions.NegativeBinomial):
    """torch's distribution, with a `cdf`, and with draws that cannot overflow."""

    def cdf(self, value: Tensor) -> Tensor:
        below = beta_cdf(self.total_count, value.floor().clamp_min(0) + 1, (-self.logits).sigmoid())
        return below.where(value >= 0, 0.0)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        rates = distributions.Gamma(self.total_count, (-self.logits).exp(), validate_args=False)
        return torch.poisson(rates.sample(sample_shape).clamp_max(_LARGEST_COUNT))


class NegativeBinomial(Dispersed):
    """Overdispersed counts with a log link: the mean is μ = exp(f), and the variance is μ + `dispersion` · μ².

    Args:
        dispersion: The α of the NB2 model, or 1 / θ. Near 0 the counts are Poisson's. A given one stays fixed, and
            `None` learns it.
    """

    is_discrete = True

    def distribution(self, f: Tensor) -> distributions.NegativeBinomial:
        dispersion = self.dispersion
        return _Law(1 / dispersion, logits=f + dispersion.log(), validate_args=False)

    def check(self, y: Tensor) -> None:
        remedy = "For a rate, pass the counts and an exposure; for amounts with zeros, use 'tweedie'."
        refuse(
            ~(y >= 0) | (y != y.round()), y, "negative_binomial", "counts, which are whole numbers from 0 up", remedy
        )

    def _linked(self, y: Tensor, mean: Tensor) -> Tensor:
        return (y + mean.clamp(1 / len(y), 1) / 2).log()  # where counts are rare, a zero stands for less than a half

    def _first_dispersion(self, noise_variance: float) -> float:
        mean, variance, _ = self._seen
        excess = self._unexplained((variance - mean) / mean**2, noise_variance) if mean > 0 else 0.0
        return max(excess, _LEAST_EXCESS / (1 + mean))

    def _logits(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        return beliefs.mean + self.dispersion.log() + beliefs.variance.sqrt() * nodes, weights

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (logits, weights), y, size = self._logits(beliefs), beliefs.y, 1 / self.dispersion
        ways = (y + size).lgamma() - size.lgamma() - (y + 1).lgamma()
        return ways + y * (logsigmoid(logits) @ weights) + size * (logsigmoid(-logits) @ weights)

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        (logits, weights), y, size = self._logits(beliefs), beliefs.y[..., None], 1 / self.dispersion
        more, stop = logits.sigmoid(), (-logits).sigmoid()
        return safe_step((y * stop - size * more) @ weights[:, None], (y + size) * ((more * stop) @ weights[:, None]))
