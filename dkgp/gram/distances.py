"""Euclidean distances that are exactly zero, and smooth when squared, where two points coincide."""

from typing import Any

import torch
from torch import Tensor

# Up to this many columns, subtracting the points costs about as much as a matrix product.
_DIRECT_COLUMNS = 20


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Return distances `(..., n, m)` between the rows of `a` `(..., n, d)` and `b` `(..., m, d)`, with no gradient.

    Narrow inputs are subtracted, which loses no digits. Wide ones use ‖a‖² + ‖b‖² − 2a·b, so the caller
    centres them first, and whatever lies within that formula's rounding error of zero is set to zero.
    """
    a, b = a.detach(), b.detach()
    if a.shape[-1] <= _DIRECT_COLUMNS:
        return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    norms = a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :]
    squared = torch.add(norms, a @ b.mT, alpha=-2)
    return squared.masked_fill_(squared < norms.mul_(16 * torch.finfo(a.dtype).eps), 0).sqrt_()


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return squared distances `(..., n, m)`, with right derivatives of every order, at coincident points too."""
    return _SquaredDistance.apply(a, b)


class _SquaredDistance(torch.autograd.Function):
    """Differentiates the polynomial itself, so no square root or clamp hides its curvature at zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return distance(a, b).square()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        wants_a, wants_b = ctx.needs_input_grad
        return (
            2 * (a * grad.sum(-1)[..., None] - grad @ b).sum_to_size(a.shape) if wants_a else None,
            2 * (b * grad.sum(-2)[..., None] - grad.mT @ a).sum_to_size(b.shape) if wants_b else None,
        )

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        own = (a * da).sum(-1)[..., :, None] + (b * db).sum(-1)[..., None, :]
        return 2 * (own - da @ b.mT - a @ db.mT)
