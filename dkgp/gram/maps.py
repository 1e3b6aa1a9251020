"""Pointwise Gram maps `(G_aa, G_ab, G_bb) -> K_ab`, for the kernels that depend on distance.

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

Profile = Callable[[Tensor], tuple[Tensor, Tensor]]

_LOG2_E = 1 / math.log(2)
# Every radial profile is zero beyond this distance. Stopping there avoids infinity times zero.
_FAR = 1e3


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root, with value and derivatives of zero at and below zero."""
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
        """The correlation from Gram entries, which broadcast against each other."""
        return self.of_squared_distance(g_aa + g_bb - 2 * g_ab)

    def of_squared_distance(self, squared: Tensor) -> Tensor:
        """The correlation from r². A value that rounding has made negative counts as zero."""
        return _ThroughSlope.apply(squared, lambda s: self.at(safe_sqrt(s)))

    @property
    def has_cusp(self) -> bool:
        """Whether an error in r² near zero is magnified."""
        return self.degrees_of_freedom == 1

    def consume(self, squared: Tensor) -> Tensor:
        """The correlation alone from moderate values of r², which it overwrites. Tiles spend their time here."""
        if math.isinf(self.degrees_of_freedom):
            return squared.mul_(-_LOG2_E / 2).exp2_()
        squared.clamp_min_(1e-30)
        rate = math.sqrt(self.degrees_of_freedom)
        r = squared.rsqrt().mul_(squared)  # torch's sqrt is slower than these two
        polynomial = squared.mul_(5 / 3 if self.degrees_of_freedom == 5 else 0).add_(r, alpha=rate * (rate > 1))
        decay = r.mul_(-rate * _LOG2_E).exp2_()
        return decay.addcmul_(decay, polynomial)

    def symbolic(self, squared: Any) -> tuple[Any, int]:
        """A KeOps formula in r², and what to divide it by, since KeOps rounds fractions to float32."""
        if math.isinf(self.degrees_of_freedom):
            return (squared * -0.5).exp(), 1
        freedom = int(self.degrees_of_freedom)
        r = (squared * freedom).sqrt()
        return {1: 1, 3: 1 + r, 5: 3 + 3 * r + r * r}[freedom] * (-r).exp(), 3 if freedom == 5 else 1

    def at(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """The correlation at distance r, and its slope with respect to r²."""
        return self.profile(r.clamp_max(_FAR))


def _decay(x: Tensor, rate: float) -> Tensor:
    """exp(−rate x). On a CPU, torch's exp2 takes as little as a third of the time of its exp."""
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
MATERN = {0.5: RadialMap(_matern12, 1), 1.5: RadialMap(_matern32, 3), 2.5: RadialMap(_matern52, 5)}
