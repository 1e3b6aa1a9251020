"""Gaussian observation noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp._checks import as_float64, check_non_negative
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.predictive import GaussianPredictive


class Gaussian(Likelihood):
    """Noise of one variance, with an extra term for rows in which a number was missing.

    A filled-in cell hides part of what set the target, so such a row is noisier. Giving it its own
    variance keeps it from widening the intervals of complete rows.

    Args:
        variance: The noise variance, in the target's units squared. `None` learns it.
        learned: Set this to treat a given variance as where fitting starts.
        floor: The least variance that fitting may reach.
        gaps: The input columns that flag missing cells.
    """

    damping = 1.0
    is_gaussian, is_centered, is_discrete = True, True, False
    floor: Tensor
    gaps: Tensor

    def __init__(
        self, variance: float | None = None, *, learned: bool = False, floor: float = 0.0, gaps: Sequence[int] = ()
    ) -> None:
        super().__init__()
        variance, learned = (1.0, True) if variance is None else (variance, learned)
        check_non_negative("variance", as_float64("variance", variance))
        self.learned = self.is_learned = learned
        # A fixed variance is all floor, so it is kept to the last digit and may be zero.
        self.register_buffer("floor", torch.tensor(floor if learned else variance, dtype=torch.float64))
        self.register_buffer("gaps", torch.tensor(list(gaps), dtype=torch.long))
        logs = torch.full((1 + len(gaps) if learned else 0,), variance, dtype=torch.float64).log()
        self.raw_variances = torch.nn.Parameter(logs, requires_grad=learned)

    @property
    def variance(self) -> Tensor:
        """The noise variance of a complete row."""
        return self.floor + self.raw_variances[:1].exp().sum()

    @property
    def constant_variance(self) -> Tensor:
        return self.variance

    def sensitivities(self, x: Tensor) -> Tensor:
        """Return the noise variance's derivative in each raw variance, `(k, m)`, at inputs `x` `(m, d)`."""
        return self.raw_variances.exp()[:, None] * torch.cat([x.new_ones(1, len(x)), x.T[self.gaps].square()])

    def forward(self, x: Tensor) -> Tensor:
        """Return the noise variance `(..., m)` at inputs `x` `(..., m, d)`."""
        if len(self.raw_variances) < 2:
            return self.variance.expand(x.shape[:-1])
        return self.variance + x[..., self.gaps].square() @ self.raw_variances[1:].exp()

    def noise(self, x: Tensor) -> Tensor:
        return self(x)

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        y, mean, variance, noise = beliefs
        assert noise is not None
        return -(((y - mean[..., 0]).square() + variance[..., 0]) / noise + (2 * torch.pi * noise).log()) / 2

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        assert beliefs.noise is not None
        precision = 1 / beliefs.noise[..., None]
        return (beliefs.y[..., None] - beliefs.mean) * precision, precision

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        """Return the mean absolute error. A squared one would be decided by a few rows, and stop training by chance.

        Args:
            y: The observations, `(n,)`.
            mean: The latent means, `(n, 1)`.
            shares: The rows' weights `(n,)`, which sum to 1.
        """
        return shares @ (y - mean[:, 0]).abs()

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> GaussianPredictive:
        return latents[0].plus_noise(self(x))
