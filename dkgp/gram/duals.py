"""Dual activations: what an activation f does to the covariance G of a zero-mean Gaussian pair (u, v).

The NNGP kernel becomes E[f(u) f(v)], and the tangent kernel is multiplied by E[f′(u) f′(v)] (Jacot, Gabriel &
Hongler 2018). Whatever depends on one point alone is its *side*, which is computed once and serves all its pairs.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from dkgp.gram.maps import safe_sqrt

Pair = tuple[Tensor, Tensor | None]


class Dual(ABC):
    """The Gram map of one activation.

    Attributes:
        cost: The work of one entry, where a ReLU's is 1.
    """

    cost: ClassVar[float] = 1

    @abstractmethod
    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        """Return the terms that `pair` needs of each point, given its variance, stacked along a new first dimension."""

    @abstractmethod
    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        """Return the new covariance and tangent kernel, from two sides that broadcast against the covariance g.

        With `overwrite`, no gradient is wanted, and g and `ntk` may be used as scratch space.
        """

    def __call__(self, g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
        """Return E[f(u) f(v)], from the two variances and the covariance."""
        return self.pair(self.side(g_aa, False), g_ab, self.side(g_bb, False), None)[0]


def reciprocal(x: Tensor) -> Tensor:
    """Return 1/x, with value and derivatives of zero at zero."""
    zero = x == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x).reciprocal())


def _rectified(cosine: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    """Return sin θ + (π − θ) cos θ, and its slope π − θ."""
    cosine = torch.clamp(cosine, -1, 1, out=cosine if overwrite else None)
    slope = cosine.asin().add_(math.pi / 2)
    sine = torch.addcmul(cosine.new_ones(()), cosine, cosine, value=-1).sqrt_()
    return torch.addcmul(sine, slope, cosine, out=cosine if overwrite else None), slope


class _Rectified(torch.autograd.Function):
    """Differentiates the value by the slope. The slope has a cusp at θ = 0 and π, where its own slope counts as 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(cosine: Tensor) -> tuple[Tensor, Tensor]:
        return _rectified(cosine, False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, output[1])
        ctx.save_for_forward(*inputs, output[1])

    @staticmethod
    def backward(ctx: Any, of_value: Tensor | None, of_slope: Tensor | None) -> Tensor | None:
        cosine, slope = ctx.saved_tensors
        first = None if of_value is None else of_value * slope
        if of_slope is None:
            return first
        return of_slope * _bend(cosine) if first is None else torch.addcmul(first, of_slope, _bend(cosine))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor]:
        cosine, slope = ctx.saved_tensors
        return tangent * slope, tangent * _bend(cosine)


def _bend(cosine: Tensor) -> Tensor:
    gap = 1 - cosine * cosine
    return torch.where(gap > 0, gap, math.inf).rsqrt()


@dataclass(frozen=True)
class Rectifier(Dual):
    """The leaky ReLU, of slope `leak` below zero (Cho & Saul 2009). A point of variance zero is orthogonal to all."""

    leak: float = 0.0

    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        std = safe_sqrt(variance)
        # Lifts the cosine of equal points clear of its rounding error, which the angle would magnify to its root.
        lift = 1 + 4 * torch.finfo(std.dtype).eps
        return torch.stack([lift * reciprocal(std), std * ((1 - self.leak) / math.sqrt(2 * math.pi))])

    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        cosine = torch.mul(g, a[0], out=g if overwrite and not self.leak else None).mul_(b[0])
        value, slope = _rectified(cosine, True) if overwrite else _Rectified.apply(cosine)
        value = torch.mul(value, a[1], out=value if overwrite else None).mul_(b[1])
        if ntk is not None:
            linear, share = ntk * self.leak if self.leak else ntk.new_zeros(()), (1 - self.leak) ** 2 / (2 * math.pi)
            ntk = torch.addcmul(linear, ntk, slope, value=share, out=ntk if overwrite else None)
        return value.add_(g, alpha=self.leak) if self.leak else value, ntk


def arc_cosine(g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
    """Return the arc-cosine kernel √(G_aa G_bb) (sin θ + (π − θ) cos θ) / π, for points at an angle θ."""
    return 2 * Rectifier()(g_aa, g_ab, g_bb)


def _inside(cosine: Tensor) -> Tensor:
    """Clamp a cosine to inside (−1, 1). Only a variance too large for its precision takes it as far as 1."""
    most = 1 - torch.finfo(cosine.dtype).eps
    return cosine.clamp(-most, most)


@dataclass(frozen=True)
class Erf(Dual):
    """The error function (Williams 1997)."""

    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        return (variance + 0.5).rsqrt()[None]

    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        scale = a[0] * b[0]
        cosine = _inside(g * scale)
        if ntk is not None:
            ntk = (ntk * scale).mul_((1 - cosine * cosine).rsqrt()).mul_(2 / math.pi)
        return cosine.asin().mul_(2 / math.pi), ntk


@dataclass(frozen=True)
class GELU(Dual):
    """The activation x Φ(x) (Tsuchida, Pearce, van der Heide, Roosta & Gallagher 2021)."""

    cost = 2

    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        shrink = (variance + 1).rsqrt()
        return torch.stack([shrink, shrink * variance, shrink.square()])

    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        scale = a[0] * b[0]
        cosine = _inside(g * scale)
        sine = (1 - cosine * cosine).sqrt()
        angle, cotangent = cosine.asin().add_(math.pi / 2), cosine / sine
        value = (g * angle + scale * cosine * cotangent + sine * a[1] * b[1]).div_(2 * math.pi)
        if ntk is not None:
            ntk = (angle + cotangent * ((scale / sine).square() + a[2] + b[2])).div_(2 * math.pi).mul_(ntk)
        return value, ntk


@dataclass(frozen=True)
class Sinusoid(Dual):
    """The activation `amplitude · sin(frequency · x + phase)`."""

    amplitude: float
    frequency: float
    phase: float

    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        return variance[None] * (-(self.frequency**2) / 2)

    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        own, rate, size = a[0] + b[0], self.frequency**2, self.amplitude**2 / 2
        near, far = own.add(g, alpha=rate).exp(), own.sub(g, alpha=rate).exp()
        turn = math.cos(2 * self.phase)
        if ntk is not None:
            ntk = near.add(far, alpha=turn).mul_(size * rate).mul_(ntk)
        return near.sub(far, alpha=turn).mul_(size), ntk
