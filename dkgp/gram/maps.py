"""Pointwise Gram maps `(G_aa, G_ab, G_bb) -> K_ab`, for the kernels that depend on distance, or on direction.

Each formula is written once, as a *profile* that returns a value and its slope. Autograd uses that slope
and not the chain rule through a square root, which is 0 times infinity at coincident
points. So first and second derivatives there are right wherever they exist. At a cusp, where they do not
(Matérn 1/2 at distance zero), the singular factor counts as zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp._native import gaussian_map

Profile = Callable[[Tensor], tuple[Tensor, Tensor]]

_LOG2_E = 1 / math.log(2)
# Every radial profile is zero beyond this distance. Stopping there avoids infinity times zero.
_FAR = 1e3
_TINY = 1e-12


def safe_sqrt(x: Tensor) -> Tensor:
    """Return the square root, with value and derivatives of zero at and below zero."""
    zero = x <= 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x).sqrt())


class _ThroughSlope(torch.autograd.Function):
    """Evaluates a profile, and differentiates it by its own slope."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, profile: Profile) -> Tensor:
        return profile(x)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Profile], output: Tensor) -> None:
        x, ctx.profile = inputs
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.profile(*ctx.saved_tensors)[1], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent * ctx.profile(*ctx.saved_tensors)[1]


class _KeepingSlope(torch.autograd.Function):
    """Keeps the slope for the backward pass, and works it out again only for higher derivatives."""

    @staticmethod
    def forward(ctx: Any, squared: Tensor, variance: Tensor, radial: "RadialMap") -> Tensor:
        value, slope = radial.consume_with_slope(squared.clone())
        ctx.radial = radial
        ctx.save_for_backward(squared, variance, value.mul_(variance), slope.mul_(variance))
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        squared, variance, value, slope = ctx.saved_tensors
        if torch.is_grad_enabled():
            slope = variance * ctx.radial.at(safe_sqrt(squared))[1]
        return grad * slope, grad.flatten() @ value.flatten() / variance, None


@dataclass(frozen=True)
class RadialMap:
    """A correlation that depends on the distance r between two points alone.

    Attributes:
        profile: Takes r, and gives the correlation and its slope with respect to r².
        degrees_of_freedom: Those of the Student-t law that is its spectral density. Infinite if Gaussian.
    """

    profile: Profile
    degrees_of_freedom: float

    def __call__(self, g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
        """Return the correlation from Gram entries, which broadcast against each other."""
        return self.of_squared_distance(g_aa + g_bb - 2 * g_ab)

    def of_squared_distance(self, squared: Tensor) -> Tensor:
        """Return the correlation from r². A value that rounding has made negative counts as zero."""
        return _ThroughSlope.apply(squared, lambda s: self.at(safe_sqrt(s)))

    def scaled(self, squared: Tensor, variance: Tensor) -> Tensor:
        """Return variance times the correlation in few passes, for a map with no cusp. It may overwrite r²."""
        if not (torch.is_grad_enabled() and (squared.requires_grad or variance.requires_grad)):
            return self.consume(squared.clamp_(0, _FAR**2)).mul_(variance)
        return _KeepingSlope.apply(squared, variance, self)

    @property
    def has_cusp(self) -> bool:
        """Whether the slope in r² is infinite at zero, as for Matérn 1/2, so that errors in r² are magnified."""
        return self.degrees_of_freedom == 1

    def consume(self, squared: Tensor) -> Tensor:
        """Return the correlation from moderate values of r², which it overwrites. It is the inner loop of products."""
        if math.isinf(self.degrees_of_freedom):
            return squared.mul_(-_LOG2_E / 2).exp2_()
        squared.clamp_min_(1e-30)
        rate = math.sqrt(self.degrees_of_freedom)
        r = squared.rsqrt().mul_(squared)  # torch's sqrt is slower than these two
        polynomial = squared.mul_(5 / 3 if self.degrees_of_freedom == 5 else 0).add_(r, alpha=rate * (rate > 1))
        decay = r.mul_(-rate * _LOG2_E).exp2_()
        return decay.addcmul_(decay, polynomial)

    def consume_with_slope(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """Return the correlation and its slope from r², which it overwrites."""
        if math.isinf(self.degrees_of_freedom):
            return (value := self.consume(squared.clamp_min_(0))), value * -0.5
        return self.profile(squared.clamp_(0, _FAR**2).sqrt_())

    def consume_with_capped_slope(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """Return the same three times as fast at a cusp, for a caller that multiplies the slope by differences."""
        if not self.has_cusp:
            return self.consume_with_slope(squared)
        inverse = squared.clamp_(0, _FAR**2).clamp_min(1e-14).rsqrt_()
        return (value := _decay(squared.mul_(inverse), 1.0)), inverse.mul_(value).mul_(-0.5)

    def symbolic(self, squared: Any) -> tuple[Any, int]:
        """Return a KeOps formula in r², and its whole divisor, since KeOps rounds fractions to float32."""
        if math.isinf(self.degrees_of_freedom):
            return (squared * -0.5).exp(), 1
        freedom = int(self.degrees_of_freedom)
        r = (squared * freedom).sqrt()
        return {1: 1, 3: 1 + r, 5: 3 + 3 * r + r * r}[freedom] * (-r).exp(), 3 if freedom == 5 else 1

    def with_curvature(self, squared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the correlation from r², and its first two derivatives in r². An infinite one counts as zero."""
        value = self.of_squared_distance(squared)
        if math.isinf(self.degrees_of_freedom):
            return value, value / -2, value / 4
        return value, _ThroughSlope.apply(squared, self._slopes), self._slopes(squared)[1]

    def _slopes(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """Return a Matérn correlation's first two derivatives in r²."""
        slope = self.at(r := safe_sqrt(squared))[1]
        if self.degrees_of_freedom == 5:
            return slope, slope * -2.5 / (1 + math.sqrt(5) * r)
        inverse = (r > 0) / r.where(r > 0, 1.0)
        return slope, slope * inverse * (math.sqrt(3) if self.degrees_of_freedom == 3 else 1 + inverse) / -2

    def at(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """Return the correlation at distance r, and its slope with respect to r²."""
        return self.profile(r.clamp_max(_FAR))


def _decay(x: Tensor, rate: float) -> Tensor:
    """Return exp(−rate x). On a CPU, torch's exp2 takes as little as a third of the time of its exp."""
    return torch.exp2(x * (-rate * _LOG2_E))


def _rbf(r: Tensor) -> tuple[Tensor, Tensor]:
    value = _decay(r * r, 0.5)
    return value, value * -0.5


def _matern12(r: Tensor) -> tuple[Tensor, Tensor]:
    value = _decay(r, 1.0)
    return value, value / torch.where(r == 0, math.inf, r * -2)


def _matern32(r: Tensor) -> tuple[Tensor, Tensor]:
    decay = _decay(r, math.sqrt(3))
    return torch.addcmul(decay, r, decay, value=math.sqrt(3)), decay * -1.5


def _matern52(r: Tensor) -> tuple[Tensor, Tensor]:
    decay = _decay(r, math.sqrt(5))
    r_decay = r * decay
    linear = torch.add(decay, r_decay, alpha=math.sqrt(5))
    return torch.addcmul(linear, r, r_decay, value=5 / 3), linear * (-5 / 6)


RBF = RadialMap(_rbf, math.inf)
MATERN = {0.5: RadialMap(_matern12, 1), 1.5: RadialMap(_matern32, 3), 2.5: RadialMap(_matern52, 5), math.inf: RBF}


def normalized_gaussian(g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
    """Return the normalised Gaussian kernel n exp(G_ab / n − 1), with n = √(G_aa G_bb) (Shankar et al. 2020)."""
    a, b = (g_aa + _TINY).sqrt(), (g_bb + _TINY).sqrt()
    return _Fused.apply(a, g_ab, b) if gaussian_map.suits(a, g_ab, b) else (g_ab / a / b - 1).exp() * a * b


class _Fused(torch.autograd.Function):
    """Computes `normalized_gaussian` in C, from the two lengths and the inner product."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, g: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, g, b)
        return gaussian_map.values(a, g, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, g, b = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return gaussian_map.gradients(a, g, b, grad)
        against = (gap := 1 - g / a / b) * (of_g := grad * (-gap).exp())
        return (against * b).sum_to_size(a.shape), of_g, (against * a).sum_to_size(b.shape)
