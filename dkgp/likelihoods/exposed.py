"""A known exposure for each row: a multiplier of the mean under a log link, or a binomial's number of trials."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.likelihoods.binomial import Binomial, BinomialPredictive
from dkgp.likelihoods.records import Wrapper, log_exposure_of
from dkgp.predictive import GaussianPredictive, Predictive

# A working response lies no further than this from the log rate at which it was made.
_LONGEST_STEP = 6.0


class Exposed(Wrapper):
    """A likelihood with a log link, whose latent function gets the offset log(exposure); or a `Binomial`."""

    def __init__(self, likelihood: Likelihood) -> None:
        if not isinstance(likelihood, Binomial) and not (likelihood.has_log_link and likelihood.n_latent == 1):
            raise ValueError(
                f"exposure has no meaning under the {type(likelihood).__name__} likelihood. Choose 'binomial', or one "
                "with a log link: 'poisson', 'negative_binomial', 'gamma' or 'tweedie', or your own with "
                "has_log_link = True. Or leave exposure as None."
            )
        super().__init__(likelihood)

    @property
    def counts_trials(self) -> bool:
        """Whether the exposure is a number of trials."""
        return isinstance(self.likelihood, Binomial)

    def check(self, y: Tensor) -> None:
        if isinstance(self.likelihood, Binomial):
            return self.likelihood.check(y, y)  # only `check_rows` knows the trials
        return self.likelihood.check(y)

    def check_rows(self, y: Tensor, records: Tensor) -> None:
        if isinstance(self.likelihood, Binomial):
            return self.likelihood.check(y, _trials(records))
        return self.likelihood.check(y)

    def given(self, f: Tensor, records: Tensor) -> Distribution:
        """Return the distribution of an observation at latent values f, for records that broadcast against them."""
        if isinstance(self.likelihood, Binomial):
            return self.likelihood.distribution(f, _trials(records))
        return self.likelihood.distribution(f + log_exposure_of(records))

    def _stand_in_for(
        self, x: Tensor | None, y: Tensor, weights: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.counts_trials:
            return self.likelihood._stand_in_for(x, y, weights, _trials(noise))
        exposure = log_exposure_of(noise).exp()
        if not self.is_discrete:
            usual = weights @ exposure / weights.sum()  # the likelihood starts its dispersion in the units of y
            targets, known = self.likelihood.stand_in(y * (usual / exposure), weights)
            return targets - usual.log(), known
        # A zero in a short exposure is no sign of a high rate, as log(y + ½) less the offset would make it.
        rate, known = (weights @ y + 0.5) / (weights @ exposure), self.likelihood.stand_in(y, weights)[1]
        if known is None:
            ratios = ((y + 0.5) / (rate * exposure + 0.5)).log()
            return rate.log() + ratios - weights @ ratios / weights.sum(), None
        # A GLM's working response, at means that are shrunk towards the rate of all rows.
        mean = (y + 1) / (1 + 1 / (rate * exposure))
        excess = (known - 1 / (y + 0.5)).clamp_min(0)  # the likelihood's noise beyond a Poisson count's
        return (mean / exposure).log() + (y / mean - 1).clamp_max(_LONGEST_STEP), 1 / mean + excess

    def _inward(self, beliefs: Beliefs) -> Beliefs:
        if self.counts_trials:
            return beliefs._replace(noise=_trials(beliefs.noise))
        mean = beliefs.mean + log_exposure_of(beliefs.noise)[..., None]
        return Beliefs(beliefs.y, *torch.broadcast_tensors(mean, beliefs.variance))

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        return self.likelihood.expected_log_prob(self._inward(beliefs))

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        return self.likelihood.newton(self._inward(beliefs))

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> Predictive[Tensor]:
        """Return the distribution of new observations at unit exposure, given the `latents` at inputs `x`."""
        return self.likelihood.predictive(x, latents)

    def predictive_at(self, x: Tensor, latent: GaussianPredictive, exposure: Tensor) -> Predictive[Tensor]:
        """Return the distribution of new observations, whose `exposure` broadcasts against the latent means."""
        if self.counts_trials:
            return BinomialPredictive(latent, exposure.round())
        covariance = latent.covariance if latent.joint else None
        shifted = GaussianPredictive(latent.mean + exposure.log(), latent.variance, covariance)
        return self.likelihood.predictive(x, [shifted])

    def _predictive_for(self, x: Tensor, latents: list[GaussianPredictive], noise: Tensor | None) -> Predictive[Tensor]:
        return self.predictive_at(x, latents[0], log_exposure_of(noise).exp())


def _trials(records: Tensor | None) -> Tensor:
    return log_exposure_of(records).exp().round()
