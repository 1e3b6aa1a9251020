"""The scale on which the default surrogate models an outcome, so that a few huge values do no harm."""

from dataclasses import dataclass

import torch
from torch import Tensor

W = dict(bad=6.0, good=3.0, bw=2.5, gw=1.5, gap=30.0, doubt=0.25)
# Values are huge if they lie this many times further from the best than all of the others, which must be so many.
_LEAST_ORDINARY, _ORDINARY_SHARE = 3, 0.3
# The others must also span this share of the results' extent, or they are only a search that has closed in.
_LEAST_EXTENT = 0.3


def huge(losses: Tensor, codes: Tensor) -> Tensor:
    """Which of the losses are out of all proportion to the rest, such as penalties."""
    order = losses.argsort()
    behind, places = losses[order] - losses[order[0]], codes[order]
    extents = (places.cummax(0).values - places.cummin(0).values).sum(1)
    enough = torch.arange(1, len(losses)) >= max(_LEAST_ORDINARY, _ORDINARY_SHARE * len(losses))
    breaks = enough & (behind[1:] > W["gap"] * behind[:-1]) & (behind[:-1] > 0) & (extents[:-1] >= _LEAST_EXTENT * extents[-1])
    return losses > losses[order[breaks.nonzero()[0, 0]]] if breaks.any() else torch.zeros_like(losses, dtype=torch.bool)


def bends(count: int) -> tuple[Tensor, Tensor]:
    """The bends to choose from, and their negative log priors."""
    grid = torch.arange(-W["good"], W["bad"] + 0.1, 1.0, dtype=torch.float64)
    return grid, (grid / torch.where(grid > 0, W["bw"], W["gw"])).square() / 2


@dataclass(frozen=True)
class Bend:
    """A map of losses from [0, 1] onto itself, which goes on in straight lines beyond.

    An `amount` above 0 makes it a shifted logarithm, which shrinks differences among the worst values, and one below 0
    shrinks those among the best. The slopes at its ends differ by a factor of e to that power.
    """

    amount: Tensor

    def __call__(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The bent values, and the slopes there."""
        amount, inside = self.amount.where(self.amount != 0, 1e-12), shares.clamp(0, 1)
        rate = amount.expm1()
        slopes = rate / (amount * (1 + rate * inside))
        return (rate * inside).log1p() / amount + slopes * (shares - inside), slopes

    def inverse(self, bent: Tensor) -> Tensor:
        """The values that are bent to these."""
        amount, inside = self.amount.where(self.amount != 0, 1e-12), bent.clamp(0, 1)
        shares = (amount * inside).expm1() / amount.expm1()
        return shares + (bent - inside) / self(shares)[1]
