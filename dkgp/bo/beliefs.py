"""The seam between a search and its surrogates."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from dkgp import linalg
from dkgp.bo.goals import Direction

# On the modelled scale: the noise variance of a believed value, and the floor under predicted variances.
BELIEVED_NOISE, LEAST_VARIANCE = 1e-6, 1e-13


class Outcome(NamedTuple):
    """The measurements of one objective or constraint.

    Attributes:
        codes: Where they were made.
        values: Their values, in the caller's units.
        noise: Their noise variances, if those are known.
        direction: Which values are better.
        may_bend: Whether only their order matters, so that they may be modelled on any scale.
        limit: For a constraint, the value up to which it is met.
    """

    codes: Tensor
    values: Tensor
    noise: Tensor | None = None
    direction: Direction = "minimize"
    may_bend: bool = False
    limit: float | None = None


class Belief(ABC):
    """A posterior over one outcome, as an equal mixture of s Gaussian processes on codes. It never changes.

    Its values are on a *modelled* scale, where they have a spread of about 1. Larger is better there, or for a `Target`
    stands for a smaller value.

    Attributes:
        noise: The variance of a new measurement's noise.
    """

    noise: float

    @property
    @abstractmethod
    def width(self) -> int:
        """About how many numbers the prediction of one point needs in memory."""

    @abstractmethod
    def moments(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The function's means and variances `(s, n)`, which are differentiable in the codes."""

    @abstractmethod
    def joint(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The function's covariances `(s, n, n)`, and the noise variances `(s, n)` of measurements there."""

    @abstractmethod
    def believing(self, codes: Tensor, values: Tensor) -> Self:
        """The belief once the function is known to have these values `(n,)`."""

    @abstractmethod
    def modelled(self, value: float, code: Tensor) -> float:
        """A value in the caller's units on the modelled scale, for the task and the fidelity of one row of codes."""

    @abstractmethod
    def predict(self, codes: Tensor) -> np.ndarray:
        """The function's mean and standard deviation `(2, n)`, in the caller's units."""

    def mean(self, codes: Tensor) -> Tensor:
        """The mixture's means `(n,)`."""
        return linalg.pointwise(lambda part: self.moments(part)[0].mean(0), codes, width=self.width, core=1)
