"""Maximising an acquisition function over a region."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp.bo.acquisition import Acquisition
from dkgp.bo.ascent import ascend
from dkgp.bo.region import Region, distinct

_FAR, _NEAR, _STARTS = 384, 192, 3
# The range of distances, as shares of each dimension, at which points near the incumbents are tried.
_REACHES = 0.003, 0.3
_DISCRETE_ROUNDS = 3


def scores(function: Callable[[Tensor], Tensor], codes: Tensor) -> Tensor:
    """Evaluate the acquisition function at each row. NaN becomes the lowest score."""
    return function(codes).nan_to_num(-1e300) if len(codes) else codes[:, 0]


def maximize(function: Acquisition, region: Region, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Search the region. Return the codes of all points tried, local maxima among them, and their scores."""
    space, codes = region.space, region.sample(_FAR, generator)
    values, n_far = scores(function, codes), len(codes)

    def add(wanted: Tensor) -> None:
        nonlocal codes, values
        more, kept = region.repaired(wanted)
        codes, values = torch.cat([codes, more[kept]]), torch.cat([values, scores(function, more[kept])])

    def best(among: slice = slice(None)) -> Tensor:
        ranked = values[among].where(function.is_safe(codes[among]), -torch.inf)
        return codes[among][ranked.topk(min(_STARTS, len(ranked))).indices]

    add(_near(function.incumbents, region, _NEAR, generator))
    starts, numeric = torch.cat([best(slice(n_far)), best(slice(n_far, None))]), ~space.is_level & ~region.is_fixed
    repair = region.repaired if space.rules else None
    if numeric.any():
        add(ascend(function, starts, numeric, repair))
    if space.rules or len(region.neighbours(starts[:1])):
        for _ in range(_DISCRETE_ROUNDS):
            add(distinct(region.neighbours(leaders := best())))
            if space.rules:  # a change of one number is often repaired back to where it was
                add(_near(leaders, region, _NEAR // 2, generator))
        if (free := space.is_real & ~region.is_fixed).any():
            add(ascend(function, best(), free, repair))
    return codes, values


def _near(centers: Tensor, region: Region, count: int, generator: torch.Generator) -> Tensor:
    """Points at all distances from the centres. In each, about one dimension is drawn afresh."""
    if not len(centers):
        return centers
    width, options = centers.shape[1], dict[str, Any](dtype=torch.float64, generator=generator)
    near = centers[torch.randint(len(centers), (count,), generator=generator)]
    reach = _REACHES[0] * (_REACHES[1] / _REACHES[0]) ** torch.rand(count, 1, **options)
    moved = (near + reach * torch.randn(count, width, **options)).clamp(0, 1).where(~region.space.is_level, near)
    chance = torch.where(region.space.is_level, 1.0, reach / _REACHES[1]) / width
    afresh = (torch.rand(count, width, **options) < chance) | near.isnan()
    return region.space.spread(torch.rand(count, width, **options)).where(afresh, moved)
