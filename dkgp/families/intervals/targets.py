"""What the targets themselves say of the likelihoods that could serve them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

# A pile holds this share of the targets and this many, and this many times what any other value holds.
_PILE_SHARE, _PILE_ROWS, _PILE_RATIO = 0.08, 6, 3
# With fewer distinct values, the targets are levels, and have no pile.
_FEWEST_VALUES = 5
# Shares pile at the ends if this many of them lie within a tenth of 0 or of 1.
_AT_ENDS = 0.25
# The standard deviations within which the largest of some log-normal targets has its logarithm.
_LOG_REACH = 4.0


@dataclass(frozen=True)
class Targets:
    """A description of one output's targets, in the caller's units.

    Attributes:
        least: The smallest.
        most: The largest.
        whole: Whether all are whole numbers.
        levels: The number of distinct values.
        zeros: The share that is 0.
        piles: The shares that pile up at the smallest and at the largest value, or 0 where there is no pile.
        shares: Whether they lie from 0 to 1, with many near an end.
        lognormal: Whether they are skewed, and their logarithms have no outlier.
        discrete: Whether the likelihood in use gives whole numbers.
        censored: Whether some truths are known to lie below their targets, and whether some lie above.
        shown: Maps values on the scale of the fit to the caller's units.
    """

    least: float
    most: float
    whole: bool
    levels: int
    zeros: float
    piles: tuple[float, float]
    shares: bool
    lognormal: bool
    discrete: bool
    censored: tuple[bool, bool]
    shown: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, y: np.ndarray, sides: np.ndarray, discrete: bool, shown: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Describe targets on the scale of the fit. NaN ones were not observed, and censored ones are no pile."""
        y, sides = shown(y[~np.isnan(y)]), sides[~np.isnan(y)]
        exact = sides == 0
        values, kinds = np.unique(y, return_inverse=True)
        counts = np.bincount(kinds, exact)
        least = max(_PILE_SHARE * len(y), _PILE_ROWS, _PILE_RATIO * counts[1:-1].max(initial=0))
        low, high = (count / len(y) * (count >= least and len(values) >= _FEWEST_VALUES) for count in counts[[0, -1]])
        whole, ends = bool((values == values.round()).all()), np.mean(np.abs(y - 0.5) > 0.4)
        shares = not whole and values[0] >= 0 and 0.75 < values[-1] <= 1 and ends >= _AT_ENDS
        zeros = float(np.mean((y == 0) & exact))
        kind = bool(shares), _is_lognormal(y), discrete, (bool(sides.min() < 0), bool(sides.max() > 0))
        return cls(values[0].item(), values[-1].item(), whole, len(values), zeros, (low, high), *kind, shown)

    @property
    def low(self) -> float:
        """The limit that no target seems able to fall below: a pile, or zero."""
        natural = self.least >= 0 and self.levels >= _FEWEST_VALUES and not self.censored[0]
        return self.least if self.piles[0] else 0.0 if natural else -math.inf

    @property
    def high(self) -> float:
        """The limit that no target seems able to exceed: a pile, or 1 for shares."""
        return self.most if self.piles[1] else 1.0 if self.shares and not self.censored[1] else math.inf


def _is_lognormal(y: np.ndarray) -> bool:
    low, middle, high = np.quantile(y, [0.1, 0.5, 0.9])
    if not (y.min() > 0 and high - middle > 2 * (middle - low) > 0):
        return False
    return bool(np.log(y.max() / middle) < _LOG_REACH * np.log(high / low) / 2.563)
