"""What inference needs to know of a likelihood."""

from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.predictive import GaussianPredictive, Predictive


class Beliefs(NamedTuple):
    """Observations, and independent Gaussian beliefs about the c latent values behind each.

    Attributes:
        y: `(..., n)`.
        mean: `(..., n, c)`.
        variance: `(..., n, c)`.
        noise: The rows' noise variances `(..., n)`, for a Gaussian likelihood.
    """

    y: Tensor
    mean: Tensor
    variance: Tensor
    noise: Tensor | None = None


class Likelihood(torch.nn.Module):
    """The distribution of an observation, given the values of `n_latent` functions at its input."""

    n_latent = 1
    # How many of the functions `latent=True` shows.
    n_shown = 1
    # Whether an observation's mean is the first function's.
    is_centered = True
    # The share of a natural-gradient step that is safe to take.
    damping = 0.6

    def noise(self, x: Tensor) -> Tensor | None:
        """The noise variance at each input, if the noise is Gaussian."""
        return None

    def check(self, y: Tensor) -> None:
        """Refuse observations that this likelihood cannot produce."""

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """Targets for a Gaussian fit that starts the first function, and their noise variances if known."""
        return y, None

    def start(self, noise_variance: Tensor) -> None:
        """Set any parameter that was left open, given that Gaussian fit's noise."""

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        """E log p(y | f), `(..., n)`."""
        raise NotImplementedError

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        """The slope of `expected_log_prob` in the means, and a positive curvature, both `(..., n, c)`."""
        raise NotImplementedError

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> Predictive[Tensor]:
        """The distribution of new observations at x, given each function's."""
        raise NotImplementedError

    def point_prediction(self, predictive: Predictive[Tensor]) -> Tensor:
        """The mean, for a caller who has asked for no error bar."""
        return predictive.mean
