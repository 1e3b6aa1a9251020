"""The scale on which the default surrogate models an outcome, so that a few huge values do no harm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dkgp.bo.beliefs import Outcome
from dkgp.bo.goals import Target

# Losses are huge if they lie this many times further from the best than all of the others, which must be so many.
_GAP, _LEAST_ORDINARY, _ORDINARY_SHARE = 30.0, 3, 0.3
# The others must also span this share of the results' extent, or they are only a search that has closed in.
_LEAST_EXTENT = 0.3
# The amounts of `Bend` that the evidence chooses from, and their negative log priors.
BENDS = torch.arange(-4, 7, dtype=torch.float64)
BEND_COSTS = (BENDS / 2.5).square() / 2
# A source's rows may all lie near its best point, so only the logarithm of a ratio of spreads beyond this is of units.
_SAME_UNITS = 1.5


def capped(losses: Tensor, outcome: Outcome, codes: Tensor, own: Tensor) -> Tensor:
    """The losses, with any huge ones among those that `own` marks brought to a little beyond the others."""
    if own.sum() < 2:
        return losses
    aim = outcome.direction
    is_huge = _huge((losses[own] - aim.value).abs() if isinstance(aim, Target) else losses[own], codes[own])
    low, high = losses[own][~is_huge].aminmax()
    low, high = low - (high - low) / 4, high + (high - low) / 4
    # A constraint that is broken must stay so.
    return losses.clamp(low, high).where(own, losses) if outcome.limit is None or high > outcome.limit else losses


def ranges(losses: Tensor, sources: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An origin and a unit for each of `count` sources, in which the losses run from 0 to at most 1."""
    each = [losses[sources == source] for source in range(count)]
    lows = torch.stack([(own if len(own) else losses).min() for own in each])
    spreads = torch.stack([own.std() if len(own) > 1 else losses.new_zeros(()) for own in each])
    sizes = torch.tensor(list(map(len, each))) * (spreads > 0)
    ratios = (spreads / spreads[sizes.argmax()]).log().where(sizes > 0, 0)
    units = torch.nn.functional.softshrink(ratios, _SAME_UNITS).exp()
    return lows, units * (((losses - lows[sources]) / units[sources]).max() or losses.abs().max() or 1)


def _huge(losses: Tensor, codes: Tensor) -> Tensor:
    """Which of the losses are out of all proportion to the rest, such as penalties."""
    order = losses.argsort()
    behind, places = losses[order] - losses[order[0]], codes[order]
    extents = (places.cummax(0).values - places.cummin(0).values).sum(1)
    enough = torch.arange(1, len(losses)) >= max(_LEAST_ORDINARY, _ORDINARY_SHARE * len(losses))
    breaks = (
        enough & (behind[1:] > _GAP * behind[:-1]) & (behind[:-1] > 0) & (extents[:-1] >= _LEAST_EXTENT * extents[-1])
    )
    return (
        losses > losses[order[breaks.nonzero()[0, 0]]] if breaks.any() else torch.zeros_like(losses, dtype=torch.bool)
    )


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
