"""What inference needs to know of a likelihood."""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp.predictive import GaussianPredictive, Predictive

# The logarithms of the factors by which held-out rows may widen the noise.
_WIDENINGS = [step / 8 for step in range(-3, 17)]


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
    # Whether it is conjugate, so that the closed-form solvers serve it.
    is_gaussian = False
    # Whether observations are class labels.
    is_classifier = False
    # Whether observations are whole numbers: counts or classes.
    is_discrete = False

    @property
    def constant_variance(self) -> Tensor | None:
        """The noise variance, where it is one number. Estimators report it as `noise_variance_`."""
        return None

    @property
    def is_learned(self) -> bool:
        """Whether the noise is left to the fit. Only a Gaussian of given variance says no."""
        return True

    def require_memory(self, rows: int, device: torch.device, draws: int | None = None) -> None:
        """Raise `TooLargeError` if expectations over `rows` rows at once, with `draws` draws each, cannot fit."""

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

    def copy(self) -> Self:
        """One that shares nothing with this."""
        return copy.deepcopy(self)

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        """How badly latent means `(n, c)` predict rows with these shares of the weight, whatever their confidence."""
        return -shares @ self.expected_log_prob(Beliefs(y, mean, torch.zeros_like(mean)))

    def log_densities(self, beliefs: Beliefs) -> Tensor:
        """log E p(y | f), `(n,)`."""
        latents = [GaussianPredictive(*pair) for pair in zip(beliefs.mean.T, beliefs.variance.T, strict=True)]
        return self.predictive(beliefs.mean, latents).log_prob(beliefs.y)

    @property
    def log_width(self) -> Tensor | None:
        """The tensor to which `recalibrate` adds, if the noise has a width that is ours to choose."""
        return None

    @torch.no_grad()
    def recalibrate(self, beliefs: Beliefs, weights: Tensor) -> None:
        """Suit the confidence of predictions to held-out rows."""
        if (width := self.log_width) is not None:
            start, totals = width.clone(), []
            for step in _WIDENINGS:
                width.copy_(start + step)
                totals.append(weights @ self.log_densities(beliefs))
            width.copy_(start + _WIDENINGS[int(torch.stack(totals).argmax())])
