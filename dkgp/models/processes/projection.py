"""The projection of data rows onto a layer's inducing points: the only work that grows with the rows."""

import math
from typing import Any

import gpytorch
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dkgp import gram, linalg
from dkgp.kernels.gram_form import between, distance_factors, is_smooth_radial

# How many entries of k(rows, points) are worked on at once. On a CPU they stay in cache.
_ENTRIES = {"cpu": 2**16}
_ACCELERATOR_ENTRIES = 2**26
# Every kernel is zero beyond this r².
_FAR = 1e6


def project(
    kernel: gpytorch.kernels.Kernel, rows: Tensor, points: Tensor, whiten: Tensor, weights: Tensor, twice: bool = False
) -> tuple[Tensor, Tensor]:
    """Return wᵀ `weights` `(..., N, c)` and ‖w‖² `(..., N)`, where w = `whiten` k(points, x) for each row x.

    Unless `twice` is set, the result may have no second derivative.
    """
    whiten, weights = whiten.to(rows), weights.to(rows)
    if twice or rows.ndim != 3 or whiten.ndim != 3 or not is_smooth_radial(kernel):
        w = between(kernel, rows, points) @ whiten.mT
        return w @ weights, (w * w).sum(-1)
    left, right = distance_factors(kernel, rows, points)
    return _Projection.apply(left, right, whiten * kernel.variance.to(rows), weights, kernel.map)


def _pieces(left: Tensor, right: Tensor) -> list[slice]:
    most = _ENTRIES.get(left.device.type, _ACCELERATOR_ENTRIES)
    return linalg.blocks(len(left), math.ceil(most / max(1, left.shape[1] * right.shape[1])))


class _Projection(torch.autograd.Function):
    """`project`, a few draws at a time. It keeps w alone, and works the kernel out again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, whiten: Tensor, weights: Tensor, radial: gram.RadialMap
    ) -> tuple[Tensor, Tensor]:
        parts, (count, rows, _), ctx.radial = _pieces(left, right), left.shape, radial
        scratch = _scratch(left, right, parts)
        means, norms, ctx.kept = left.new_empty(count, rows, weights.shape[-1]), left.new_empty(count, rows), []
        for part in parts:
            squared = torch.bmm(left[part], right[part].mT, out=scratch[: part.stop - part.start])
            w = torch.bmm(radial.consume(squared.clamp_max_(_FAR)), whiten[part].mT)
            torch.bmm(w, weights[part], out=means[part])
            torch.linalg.vector_norm(w, dim=-1, out=norms[part])
            ctx.kept.append(w if any(ctx.needs_input_grad) else None)
        ctx.save_for_backward(left, right, whiten, weights)
        return means, norms.square_()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_mean: Tensor, of_norm: Tensor) -> tuple[Tensor | None, ...]:
        left, right, whiten, weights = ctx.saved_tensors
        parts, of_norm, of_mean = _pieces(left, right), 2 * of_norm[..., None], of_mean.contiguous()
        scratch, gaussian = [_scratch(left, right, parts) for _ in range(3)], math.isinf(ctx.radial.degrees_of_freedom)
        of_left, of_whiten = left.new_empty(left.shape), left.new_empty(whiten.shape)
        of_right, of_weights = left.new_empty(right.mT.shape), left.new_empty(weights.mT.shape)
        for part, w in zip(parts, ctx.kept, strict=True):
            squared, of_w, of_value = (space[: len(w)] for space in scratch)
            torch.bmm(left[part], right[part].mT, out=squared).clamp_max_(_FAR)
            # The RBF's slope is its value times −1/2, which is left for the end.
            value, slope = (ctx.radial.consume(squared),) * 2 if gaussian else ctx.radial.consume_with_slope(squared)
            torch.mul(w, of_norm[part], out=of_w).baddbmm_(of_mean[part], weights[part].mT)
            of_squared = torch.bmm(of_w, whiten[part], out=of_value).mul_(slope)
            torch.bmm(of_squared, right[part], out=of_left[part])
            torch.bmm(left[part].mT, of_squared, out=of_right[part])
            torch.bmm(of_w.mT, value, out=of_whiten[part])
            torch.bmm(of_mean[part].mT, w, out=of_weights[part])
        factor = -0.5 if gaussian else 1.0
        return of_left.mul_(factor), of_right.mul_(factor).mT, of_whiten, of_weights.mT, None


def _scratch(left: Tensor, right: Tensor, parts: list[slice]) -> Tensor:
    return left.new_empty(max(part.stop - part.start for part in parts), left.shape[1], right.shape[1])
