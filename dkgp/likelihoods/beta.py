"""The beta likelihood, for shares between 0 and 1 (Ferrari & Cribari-Neto 2004)."""

import torch
from torch import Tensor, distributions

from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.dispersed import Dispersed, inverse_shape, refuse, safe_step
from dkgp.predictive.quadrature import normal_rule
from dkgp.predictive.special import beta_cdf

_NODES = 20
# Beyond this logit, the square of a shape would underflow.
_LARGEST_LOGIT = 300.0


class _Law(distributions.Beta):
    """torch's distribution, with a `cdf`, and with no density at the ends of its range."""

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        logs = (a - 1) * value.log() + (b - 1) * (-value).log1p() + (a + b).lgamma() - a.lgamma() - b.lgamma()
        return logs.where((value > 0) & (value < 1), -torch.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return beta_cdf(self.concentration1, self.concentration0, value)


class Beta(Dispersed):
    """Shares with a logit link: the mean is μ = 1 / (1 + exp(−f)), and the shapes are μ and 1 − μ over `dispersion`.

    Args:
        dispersion: 1 / precision. The variance is μ (1 − μ) · dispersion / (1 + dispersion). A given one stays fixed,
            and `None` learns it.
    """

    has_log_link = False

    def _shapes(self, f: Tensor) -> tuple[Tensor, Tensor]:
        f, dispersion = f.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT), self.dispersion
        return f.sigmoid() / dispersion, (-f).sigmoid() / dispersion

    def distribution(self, f: Tensor) -> distributions.Beta:
        return _Law(*self._shapes(f), validate_args=False)

    def check(self, y: Tensor) -> None:
        remedy = (
            "Divide percentages by 100. For successes out of trials use 'binomial'. Otherwise move any 0 and 1 "
            "inwards, as by (y * (n - 1) + 0.5) / n for n rows."
        )
        refuse(~((y > 0) & (y < 1)), y, "beta", "shares strictly between 0 and 1", remedy)

    def _linked(self, y: Tensor, mean: Tensor) -> Tensor:
        # Under a small shape, a logit's lower tail is so long that a few rows would decide the fit.
        return ((y + 1e-4 * mean) / (1 - y + 1e-4 * (1 - mean))).log()

    def _first_dispersion(self, noise_variance: float) -> float:
        return inverse_shape(noise_variance) * self._seen[0] * (1 - self._seen[0])

    def _at_nodes(self, beliefs: Beliefs) -> tuple[Tensor, Tensor, Tensor]:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        return *self._shapes(beliefs.mean + beliefs.variance.sqrt() * nodes), weights

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (a, b, weights), y = self._at_nodes(beliefs), beliefs.y
        powers = (a @ weights - 1) * y.log() + (b @ weights - 1) * (-y).log1p()
        return powers + (1 / self.dispersion).lgamma() - (a.lgamma() + b.lgamma()) @ weights

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        (a, b, weights), dispersion = self._at_nodes(beliefs), self.dispersion
        rise = a * b * dispersion  # of a, as f rises
        slopes = rise * (beliefs.y.logit()[..., None] - a.digamma() + b.digamma())
        fisher = (rise.square() * (a.polygamma(1) + b.polygamma(1))) @ weights[:, None]
        # The true curvature is negative at an outlier.
        curvature = fisher - (slopes * (b - a) * dispersion) @ weights[:, None]
        return safe_step(slopes @ weights[:, None], torch.maximum(curvature, fisher / 8))
