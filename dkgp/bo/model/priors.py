"""The priors on the default surrogate's hyperparameters, for codes in [0, 1] and outcomes with a spread of 1.

Each is on a logarithm, but for that of a correlation. A *weight* is an inverse squared lengthscale.
"""

import math
from typing import NamedTuple


class Prior(NamedTuple):
    """A prior that is normal near its centre, and has exponential tails beyond `tails` of its widths."""

    center: float
    width: float
    tails: float = 10.0


class Priors(NamedTuple):
    """The priors for a space with so many numbers and categories.

    Lengthscales grow with the root of the dimension (Hvarfner et al. 2024). Categories have long ones under a large
    variance, which makes their effects nearly additive, so that a level is judged by all the results that have it.
    """

    n_numbers: int
    n_categories: int

    @property
    def _crowding(self) -> float:
        return math.log(max(sum(self), 1))

    @property
    def _share(self) -> float:
        return self.n_categories / max(sum(self), 1)

    def number(self, extent: float) -> Prior:
        """The weight of a number whose codes span `extent`. Its heavy tails let a few of many dimensions matter."""
        return Prior(2.1 - self._crowding - 2.5 * self._share - 2 * math.log(extent), 1.4, 1.0)

    def category(self, is_described: bool) -> Prior:
        """The weight of two levels' being different; or with descriptors, each of that and of their distance."""
        return Prior((-1.4 if is_described else -0.9) - self._crowding, 1.0)

    @property
    def variance(self) -> Prior:
        """The function's variance."""
        return Prior(0.5 + 1.5 * self._share, 1.0)


# A noise variance. Its tails reach both a function with no noise and one that is mostly noise.
NOISE = Prior(-6.0, 2.5, 1.0)
# A task's or a fidelity's scale beside the others'; and the weights of its discrepancy beside the shared function's.
SOURCE_SCALE, DISCREPANCY_RATE = Prior(0.0, 0.7, 1.5), Prior(-0.3, 1.0)


def correlation(is_target: bool, has_fidelity: bool) -> Prior:
    """The inverse hyperbolic tangent of a source's correlation with the shared function."""
    return Prior(2.5 + 0.5 * is_target, 1.2) if has_fidelity else Prior(1.5, 0.6) if is_target else Prior(1.0, 1.0)
