"""Gaussian observation noise."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Gaussian(torch.nn.Module):
    """Noise of one variance, with an extra term for rows in which a number was missing.

    A filled-in cell hides part of what set the target, so such a row is noisier. Giving it its own
    variance keeps it from widening the intervals of complete rows.

    Args:
        variance: The noise variance, in the target's units squared.
        learned: Whether fitting may change it.
        floor: The least variance that fitting may reach.
        gaps: The input columns that flag missing cells.
    """

    floor: Tensor
    gaps: Tensor

    def __init__(self, variance: float, *, learned: bool = True, floor: float = 0.0, gaps: Sequence[int] = ()) -> None:
        super().__init__()
        self.learned = learned
        # A fixed variance is all floor, so it is kept to the last digit and may be zero.
        self.register_buffer("floor", torch.tensor(floor if learned else variance, dtype=torch.float64))
        self.register_buffer("gaps", torch.tensor(list(gaps), dtype=torch.long))
        logs = torch.full((1 + len(gaps) if learned else 0,), variance, dtype=torch.float64).log()
        self.raw_variances = torch.nn.Parameter(logs, requires_grad=learned)

    @property
    def variance(self) -> Tensor:
        """The noise variance of a complete row."""
        return self.floor + self.raw_variances[:1].exp().sum()

    def sensitivities(self, x: Tensor) -> Tensor:
        """The derivative of the noise variance at rows `(m, d)` with respect to each raw variance, `(k, m)`."""
        return self.raw_variances.exp()[:, None] * torch.cat([x.new_ones(1, len(x)), x.T[self.gaps].square()])

    def forward(self, x: Tensor) -> Tensor:
        """The noise variance `(..., m)` at inputs `(..., m, d)`."""
        if len(self.raw_variances) < 2:
            return self.variance.expand(x.shape[:-1])
        return self.variance + x[..., self.gaps].square() @ self.raw_variances[1:].exp()
