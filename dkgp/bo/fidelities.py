"""Choosing a suggestion's fidelity, by its expected improvement for its cost (Huang et al. 2006)."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp.bo.beliefs import LEAST_VARIANCE, Belief
from dkgp.bo.space import Point, Space

# The cheaper levels of this many of the best points are compared.
_COMPARED = 64


def choose(
    space: Space,
    codes: Tensor,
    scores: Tensor,
    beliefs: Sequence[Belief],
    taken: Tensor,
    allowed: Callable[[Tensor], Tensor],
) -> tuple[int, Point]:
    """Return the row with the highest score for its cost, and its level by name unless that is the target.

    Args:
        space: The dimensions.
        codes: Points at the target level.
        scores: Their log expected improvements.
        beliefs: The outcomes' surrogates. With none, the best row gets its cheapest level.
        taken: The codes of all earlier points, in order.
        allowed: Which codes may be suggested.
    """
    column: Any = space.fidelity
    fidelity: Any = space.kinds[column]
    rows, full = scores.topk(min(_COMPARED if beliefs else 1, len(scores))).indices, fidelity.costs[fidelity.target]
    gaps, best, found = scores[rows] - scores[rows[0]], 0.0, (int(rows[0]), dict[str, Any]())
    latest = itertools.takewhile(
        lambda level: level != fidelity.target, fidelity.values(taken[taken[:, column] < fidelity.size, column].flip(0))
    )
    if beliefs and sum(map(fidelity.costs.get, latest)) >= full:  # only the target can show that a level misleads
        return found
    for index, (level, cost) in enumerate(fidelity.costs.items()):
        if cost < full:
            cheaper = codes[rows].index_fill(1, torch.tensor(column), index)
            merits = gaps + math.log(full / cost) + (_log_shares(beliefs, codes[rows], cheaper) if beliefs else 0)
            merit, row = merits.where(allowed(cheaper), -torch.inf).max(0)
            if merit > best:
                best, found = merit.item(), (int(rows[row]), {space.names[column]: level})
    return found


def _log_shares(beliefs: Sequence[Belief], codes: Tensor, cheaper: Tensor) -> Tensor:
    """What measuring each of the `cheaper` points teaches about its twin in `codes`, beside measuring that itself.

    It is the logarithm of the ratio of the variances that the two would remove, on average over the outcomes.
    """
    shares = []
    for belief in beliefs:
        covariance, noise = belief.joint(torch.cat([codes, cheaper]))
        variances = covariance.diagonal(dim1=1, dim2=2).clamp_min(LEAST_VARIANCE)
        shared = torch.cat([variances[:, : len(codes)], covariance.diagonal(len(codes), 1, 2)], 1)
        direct, indirect = (shared.square() / (variances + noise)).mean(0).chunk(2)
        shares.append((indirect / direct).clamp(1e-12, 1))
    return torch.stack(shares).mean(0).log()
