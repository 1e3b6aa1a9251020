"""Projected quasi-Newton ascent from a batch of starts.

A call of the acquisition function costs about the same for one point as for fifty. So each step tries several lengths
at once, which takes little more than half the time of L-BFGS-B. The projection may be any repair, so the same ascent
serves under rules.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# It ends after so many steps, or once no start that might win gains more than this.
_MOST_STEPS, _TOLERANCE = 10, 3e-3
# The first step's length in codes, and the multiples of each step that are tried.
_FIRST = 0.03
_STRIDES = torch.tensor([0.02, 0.12, 0.45, 1.0, 2.5, 8.0], dtype=torch.float64)

Repair = Callable[[Tensor], tuple[Tensor, Tensor]]


def ascend(function: Callable[[Tensor], Tensor], starts: Tensor, free: Tensor, repair: Repair | None = None) -> Tensor:
    """Climb from each of the codes `(k, d)` in the `free` dimensions.

    Args:
        function: The scores of codes.
        starts: Where to start.
        free: Which dimensions may move.
        repair: Moves codes to points that obey the rules, and says where it could. By default they are clipped to
            [0, 1], and the ascent then also learns the curvature.
    """
    x, (values, slopes), rows = starts, _slopes(function, starts, free), torch.arange(len(starts))
    identity = torch.eye(x.shape[1], dtype=x.dtype)
    inverse = identity * _FIRST / slopes.norm(dim=1).clamp_min(1e-100)[:, None, None]
    for step in range(_MOST_STEPS):
        moves = ~torch.where(slopes < 0, x <= 0, x >= 1) & free if repair is None else free
        tried = x[:, None] + _STRIDES[:, None] * ((inverse @ (slopes * moves)[:, :, None]).mT * moves[..., None, :])
        tried = tried.clamp(0, 1).where(free, tried).flatten(0, 1)
        tried, kept = (tried, None) if repair is None else repair(tried)
        found, new = _slopes(function, tried, free)
        best, stride = (found if kept is None else found.where(kept, -torch.inf)).view(len(x), -1).max(1)
        gains, index = (best - values).clamp_min(0), rows * len(_STRIDES) + stride
        better = (gains > 0)[:, None]
        moved, new = tried[index].where(better, x), new[index].where(better, slopes)
        if repair is not None or not step:
            inverse = inverse * _STRIDES[stride][:, None, None]
        if repair is None:
            inverse = _updated(inverse.where(better[:, :, None], inverse / 30), moved - x, (slopes - new) * moves)
        x, values, slopes = moved, values + gains, new
        if step and ((gains < _TOLERANCE) | (values + 10 * gains < values.max())).all():
            break
    return x


def _slopes(function: Callable[[Tensor], Tensor], codes: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and their gradients in the `free` dimensions. A wild one must not cost the caller a suggestion."""
    with torch.enable_grad():
        values = function(codes := codes.detach().requires_grad_())
        slopes = torch.autograd.grad(values, codes, torch.ones_like(values))[0]
    return values.detach().nan_to_num(-1e300), (slopes * free).nan_to_num_(0, 0, 0)


def _updated(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The BFGS update of inverse Hessians `(k, d, d)`, where the curvature along the step is positive."""
    step, change = step[:, :, None], change[:, :, None]
    curvature, pushed = step.mT @ change, inverse @ change
    scaled = step * torch.where(curvature > 1e-12, 1 / curvature, 0)
    half = scaled @ (scaled * (curvature + change.mT @ pushed) / 2 - pushed).mT
    return inverse + half + half.mT
