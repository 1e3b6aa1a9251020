"""Gross readings: targets that lie far from all the others, and that the other rows do not predict."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dkgp.likelihoods.regression import robust_spread

# A reading looks bad if it misses its prediction by this many of the other targets' standard deviations.
_GROSS = 4.0
# One value that holds this share of the targets says nothing of the others' spread.
_PILE = 0.25


@dataclass(frozen=True, eq=False)
class Far:
    """The rows whose targets lie far from the others.

    Attributes:
        index: Their places, the farthest first.
        distance: How far each is from the middle.
        spread: A robust standard deviation of the targets.
        total: The number of targets.
    """

    index: Tensor
    distance: Tensor
    spread: float
    total: int

    @classmethod
    def of(cls, y: Tensor, most: int) -> Self:
        """Find up to `most` among the targets `(n,)`."""
        middle, spread = robust_spread(y)
        if (piled := y == middle).sum() > _PILE * len(y) and not piled.all():
            spread = robust_spread(y[~piled] - middle)[1].maximum((y[~piled] - middle).abs().median())
        distance = (y - middle).abs()
        distance, index = distance.topk(min(most, int((distance > _GROSS * spread).sum()) if spread > 0 else 0))
        return cls(index, distance, spread.item(), len(y))

    def judged(self, errors: Tensor) -> tuple[int, str]:
        """Given these rows' errors, return how many are outliers, and a description if they spoil the fit."""
        errors = errors.abs()
        count = int(((errors > _GROSS * self.spread) & (errors > 0.7 * self.distance)).sum())
        if not count or torch.linalg.vector_norm(errors / self.spread) ** 2 <= self.total / 2:
            return count, ""
        return count, (
            f"The fit looks poor: {count} target(s) miss their predictions by up to {errors.max():.3g}, while the "
            f"others spread over about {self.spread:.3g}"
        )
