"""The logarithm of a Gaussian's expected excess over a threshold, in closed form (Ament et al. 2023)."""

import math
from typing import Any

import torch
from torch import Tensor

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class _LogExcess(torch.autograd.Function):
    """log E max(y, 0) for a normal y. With its slopes written out, it takes a fraction of the time of BoTorch's."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor) -> Tensor:
        std = variance.sqrt()
        z = mean / std
        low = z.clamp(-1e100, 8)
        mills = torch.special.erfcx(low * -math.sqrt(0.5)).mul_(math.sqrt(math.pi / 2))  # Φ(z) / φ(z)
        squares = low.square()
        # The excess over σ φ(z). Far below 0 it is 1 / z², and beyond 8 it goes on in a straight line.
        ratio = torch.where(z > -1e4, (z * mills).add_(1), squares.reciprocal()).mul_(std)
        ctx.save_for_backward(mills, ratio, std)
        return ratio.log().sub_(squares, alpha=0.5).sub_(_LOG_ROOT_TWO_PI)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        mills, ratio, std = ctx.saved_tensors
        grad = grad / ratio
        return grad * mills, grad / (2 * std)


def log_excess(mean: Tensor, variance: Tensor, threshold: Tensor) -> Tensor:
    """log E max(y − threshold, 0)."""
    return _LogExcess.apply(mean - threshold, variance)


def log_excess_near(mean: Tensor, variance: Tensor, target: float, threshold: Tensor) -> Tensor:
    """log E max(−|y − target| − threshold, 0), which is the second difference of `log_excess`."""
    miss, reach = -(mean - target).abs(), (-threshold).clamp_min(1e-12)
    step = reach.maximum(1e-3 * variance.sqrt())  # a narrower triangle has the density of this one
    first, second, third = _LogExcess.apply(
        torch.stack(torch.broadcast_tensors(miss + step, miss, miss - step)), variance
    )
    share = (1 - 2 * (second - first).exp() + (third - first).exp()).clamp_min(1e-300)
    return first + share.log() + 2 * (reach / step).log()
