"""How each row was observed, for likelihoods that take an exposure or censored targets.

A row's *record* is one positive number that holds its exposure and its censoring code. It rides in the fourth field of
`Dataset` and `Beliefs`, where Gaussian rows keep their noise variance, so it follows its row through every sort, split,
batch and shard. Only the wrappers of `Wrapper` read it.
"""

import torch
from torch import Tensor

from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.predictive import Predictive

# The logarithm of any float64 is less than half of this in size. An exposure keeps twelve digits.
_BAND = 2048.0


def pack(exposure: Tensor, sides: Tensor) -> Tensor:
    """Return the records of rows with a positive `exposure`, and `sides` of 0, +1 or −1 as in `censored=`."""
    return exposure.log() + _BAND * (sides.to(exposure) + 2)


def sides_of(records: Tensor | None) -> Tensor:
    """Return 0 where a target is exact, +1 where the truth is above it, and −1 where it is below."""
    return (_given(records) / _BAND).detach().round() - 2


def log_exposure_of(records: Tensor | None) -> Tensor:
    """Return the logarithm of each row's exposure."""
    return _given(records) - _BAND * (sides_of(records) + 2)


def _given(records: Tensor | None) -> Tensor:
    if records is None:
        raise ValueError(
            "The rows have lost their exposure and censoring on the way to the likelihood. A solver must hand the "
            "fourth field of its rows on, as in Beliefs(y, mean, variance, data.noise)."
        )
    return records.nan_to_num(2 * _BAND)  # rows that were kept before any had a record are plain


class Wrapper(Likelihood):
    """A likelihood of one latent function, for rows that come with records.

    Args:
        likelihood: That of an exact observation at unit exposure. It is kept as `likelihood`.
    """

    _reads_records = True

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood, self.damping = likelihood, min(likelihood.damping, self.damping)
        self.is_learned = likelihood.is_learned

    @property
    def is_centered(self) -> bool:
        return self.likelihood.is_centered

    @property
    def is_discrete(self) -> bool:
        return self.likelihood.is_discrete

    @property
    def constant_variance(self) -> Tensor | None:
        return self.likelihood.constant_variance

    @property
    def log_width(self) -> Tensor | None:
        return self.likelihood.log_width

    def check(self, y: Tensor) -> None:
        self.likelihood.check(y)

    def check_rows(self, y: Tensor, records: Tensor) -> None:
        """Raise `ValueError` if a target cannot occur, given its record."""
        self.check(y)

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        raise ValueError("Rows with exposure or censoring need all their fields. Use dkgp.gp.start.stand_in.")

    def start(self, noise_variance: Tensor) -> None:
        self.likelihood.start(noise_variance)

    def point_prediction(self, predictive: Predictive[Tensor]) -> Tensor:
        return self.likelihood.point_prediction(predictive)

    def _misfit_for(self, y: Tensor, mean: Tensor, shares: Tensor, noise: Tensor | None) -> Tensor:
        return -shares @ self.expected_log_prob(Beliefs(y, mean, torch.zeros_like(mean), noise))


def wrappers(likelihood: Likelihood) -> list[Wrapper]:
    """Return the wrappers around the caller's likelihood, outermost first."""
    return [likelihood, *wrappers(likelihood.likelihood)] if isinstance(likelihood, Wrapper) else []


def unwrapped(likelihood: Likelihood) -> Likelihood:
    """Return the caller's own likelihood."""
    return unwrapped(likelihood.likelihood) if isinstance(likelihood, Wrapper) else likelihood
