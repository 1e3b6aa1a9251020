"""What the likelihoods of generalised linear models share: a link to the mean, and one dispersion."""

import torch
from torch import Tensor

from dkgp._checks import check_positive
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.likelihoods.base import Likelihood
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.linked import LinkedPredictive

# Keeps an exponential finite while a fit is still far from the data.
LARGEST_EXPONENT = 50.0
# With less dispersion than the first, a density is lost in the rounding of its log-gamma terms.
_LOG_DISPERSIONS = -20.0, 20.0
# The least and the greatest dispersion from which a fit starts.
_FIRST_DISPERSIONS = 1e-7, 100.0
# With this standard deviation of its logarithm, a mean is below its own expectation 95% of the time.
_REMOTE_TAIL = 3.3
# The most that one Newton step may move f. An exponential's curvature vanishes on one side.
_LONGEST_STEP = 4.0


class Dispersed(Likelihood):
    """The base of likelihoods whose latent function is the logarithm or the logit of the mean.

    A subclass defines `distribution`, whose result has a `cdf`; `_linked`; and `_first_dispersion`.

    Args:
        dispersion: A given one stays fixed, and `None` learns it.

    Attributes:
        has_log_link: Whether the mean is exp(f), so that an exposure multiplies it by shifting f.
    """

    is_centered, is_discrete, has_log_link = False, False, True
    _saved_arguments = " "  # none: the tensors say which values are fixed
    # The mean and the variance of the targets that `stand_in` last saw, and the variance of its result, for `start`.
    _seen = 1.0, 1.0, 1.0

    def __init__(self, dispersion: float | None = None) -> None:
        super().__init__()
        first = torch.tensor(
            1.0 if dispersion is None else check_positive("dispersion", dispersion), dtype=torch.float64
        )
        self.raw_dispersion = torch.nn.Parameter(first.log(), requires_grad=dispersion is None)

    @property
    def dispersion(self) -> Tensor:
        """The dispersion. The larger it is, the noisier the observations."""
        return self.raw_dispersion.clamp(*_LOG_DISPERSIONS).exp()

    @property
    def log_width(self) -> Tensor | None:
        return self.raw_dispersion if self.raw_dispersion.requires_grad else None

    def extra_repr(self) -> str:
        return f"dispersion={self.dispersion.item():.4g}"

    def _linked(self, y: Tensor, mean: Tensor) -> Tensor:
        """Return finite values `(n,)` of the link at or near the targets y, which have that `mean`."""
        raise NotImplementedError

    def _first_dispersion(self, noise_variance: float) -> float:
        """Return the dispersion that leaves about that much noise in the values of `_linked`."""
        raise NotImplementedError

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        shares = weights / weights.sum()
        values = self._linked(y, mean := shares @ y)
        variances = ((shares @ (one - shares @ one).square()).item() for one in (y, values))
        self._seen = mean.item(), next(variances), next(variances)
        return values, None

    def start(self, noise_variance: Tensor) -> None:
        if self.raw_dispersion.requires_grad:
            first = self.raw_dispersion.new_tensor(self._first_dispersion(noise_variance.item()))
            self.raw_dispersion.data = first.clamp(*_FIRST_DISPERSIONS).log()

    def _unexplained(self, relative_variance: float, noise_variance: float) -> float:
        """Return the noise's part of a squared coefficient of variation, by its share of the stand-ins' variance."""
        share = min(1.0, noise_variance / self._seen[2]) if self._seen[2] > 0 else 1.0
        return (1 + max(relative_variance, 0.0)) ** share - 1

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> LinkedPredictive:
        return LinkedPredictive(latents[0], self.distribution, shares=not self.has_log_link)

    def point_prediction(self, predictive: Predictive[Tensor]) -> Tensor:
        mean = predictive.mean
        if self.has_log_link:
            log_variance = (predictive.epistemic_variance.sqrt() / mean).square().log1p()
            if count := int((~(log_variance <= _REMOTE_TAIL**2)).sum()):
                warn(
                    f"At {count} point(s) the mean is so uncertain that a remote tail makes its expectation far larger "
                    "than any likely value. Use predict_dist(X).quantile(0.5) and .interval() there.",
                    AccuracyWarning,
                )
        return mean


def refuse(bad: Tensor, y: Tensor, name: str, needs: str, remedy: str) -> None:
    """Raise `ValueError` if any of the targets y is `bad` for the likelihood of that name."""
    if bad.any():
        raise ValueError(
            f"likelihood={name!r} needs {needs}, but y has {y[bad][0].item():g} ({int(bad.sum())} such value(s) in "
            f"all). {remedy}"
        )


def safe_step(slope: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope, and the curvature raised to where a Newton step cannot overshoot by much."""
    return slope, torch.maximum(curvature, slope.abs() / _LONGEST_STEP)


def inverse_shape(log_variance: float) -> float:
    """Return roughly 1 / shape for the Gamma variable whose logarithm has that variance, which is trigamma(shape)."""
    return 2 * log_variance / (1 + (1 + 3.2 * log_variance) ** 0.5)
