"""Matching the points that come back to the suggestions that await them."""

import math
from collections.abc import Sequence

import torch

from dkgp.bo.pools import Pool
from dkgp.bo.region import ENUMERATED
from dkgp.bo.space import Point, Space


def match_pending(
    space: Space, pool: Pool | None, pending: Sequence[Point], points: Sequence[Point]
) -> tuple[list[Point], list[Point]]:
    """Return the pending points that none of these stands for, and the points that stand for none."""
    left, unmatched = list(range(len(pending))), []
    if not pending:
        return [], list(points)
    waiting, codes = space.codes(pending), space.codes(points)
    # A point that is itself a choice stands for no other, however near that is.
    if pool is not None:
        choices = space.has_match(codes, pool.codes).tolist()
    else:
        is_on_grid = torch.isclose(codes, space.each("snap", codes), rtol=0, atol=1e-11, equal_nan=True).all(1)
        choices = (is_on_grid & (math.prod(one.size for one in space.kinds) <= ENUMERATED)).tolist()
    inactive = codes.isnan().tolist()
    for point, code, is_choice, idle in zip(points, codes, choices, inactive, strict=True):
        close = space.matches(code[None], waiting[left])[0]
        if not is_choice and not close.any():
            masked = point | {name: None for name, is_idle in zip(space.names, idle, strict=True) if is_idle}
            close = torch.tensor([space.stands_for(masked, pending[i]) for i in left], dtype=torch.bool)
        if close.any():
            left.pop(int((waiting[left] - code).nan_to_num(0).norm(dim=1).where(close, torch.inf).argmin()))
        else:
            unmatched.append(point)
    return [pending[i] for i in left], unmatched
