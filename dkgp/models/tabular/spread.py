"""Noise, and a kernel's amplitude, that grow or shrink with the columns."""

import math
from collections.abc import Sequence

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels import Kernel
from dkgp.kernels.adaptation import WeakPrior
from dkgp.kernels.basis import Basis
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.features import Features, features
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian

# The prior's standard deviation of the log variance over the rows, and the most that it can depart from its middle.
_WIDTH, _FARTHEST = 0.7, 4.0
_N_PIECES = 12
# The function's variance follows this power of the noise's, give or take so much.
_POWER, _POWER_WIDTH = 0.5, 0.7


class Spread(gpytorch.Module):
    """The logarithm of a factor on the noise variance. It is linear in the columns' ranks, within bounds."""

    def __init__(self) -> None:
        super().__init__()
        self.basis = Basis()
        self.slopes = torch.nn.Parameter(torch.zeros(0, dtype=torch.float64))
        self.power = torch.nn.Parameter(torch.tensor(_POWER, dtype=torch.float64))

    def place(self, data: DataSummary) -> list[WeakPrior]:
        """Suit it to training rows, and return the priors on its parameters."""
        self.basis.place(data, _N_PIECES, log_skewed=True)
        self.slopes.data, self.power.data = data.x.new_zeros(len(self.basis.groups)), self.power.data.to(data.x)
        of_slopes = WeakPrior(self.slopes, torch.zeros_like(self.slopes), _WIDTH / math.sqrt(self.basis.dimension))
        return [of_slopes, WeakPrior(self.power, self.power.detach().clone(), _POWER_WIDTH)]

    def forward(self, x: Tensor) -> Tensor:
        """Return the logarithm `(..., m)` at rows `(..., m, d)`."""
        straight = self.basis.straight(x)
        return _FARTHEST * (self.basis.warped(straight, self.basis.ramps(straight)) @ self.slopes / _FARTHEST).tanh()

    def amplitude(self, logarithm: Tensor) -> Tensor:
        """Return the factor on the function's standard deviation that goes with that logarithm."""
        return (logarithm * (self.power / 2)).exp()


class VaryingNoise(Gaussian):
    """Gaussian noise whose variance is multiplied by the exponential of a `Spread`."""

    def __init__(self, spread: Spread, variance: float = 1.0, floor: float = 0.0, gaps: Sequence[int] = ()) -> None:
        super().__init__(variance, learned=True, floor=floor, gaps=gaps)
        self.spread = spread

    @property
    def constant_variance(self) -> None:  # type: ignore[override]
        return None

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.spread(x).exp()


class Modulated(Kernel):
    """`a(x) · base(x, x′) · a(x′)`, with a `Spread`'s amplitude a: the function varies most where the noise does."""

    _has_column_terms = False

    def __init__(self, base: gpytorch.kernels.Kernel, spread: Spread) -> None:
        super().__init__()
        self.base, self.spread = base, spread

    def _amplitude(self, x: Tensor) -> Tensor:
        return self.spread.amplitude(self.spread(x))

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        left, right = self._amplitude(x1), self._amplitude(x2)
        return evaluate(self.base, x1, x2, diag) * (left * right if diag else left[..., :, None] * right[..., None, :])

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return the base's features for sample paths, given training inputs x, times the amplitude."""
        base = features(self.base, x, generator)
        return Features(lambda query: base.map(query) * self._amplitude(query)[..., None], base.local)

    def extra_repr(self) -> str:
        return repr(self.base)
