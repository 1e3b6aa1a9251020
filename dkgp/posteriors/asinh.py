"""A warp for targets of any sign: the inverse hyperbolic sine (Johnson 1949), continued by straight lines."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.recorded import is_censoring
from dkgp.posteriors.transformed import Adjusted, Observed, numbers
from dkgp.posteriors.warp import BaseWarp, Warped
from dkgp.predictive import Posterior

# The curve goes on for this share of the training targets' range on each side of it.
_MARGIN = 0.25


@dataclass(frozen=True, eq=False)
class Asinh(BaseWarp):
    """z = offset + gain · asinh((y − center) / knee): straight within a knee of the centre, and logarithmic beyond.

    A centre below the targets removes a skew to the right, and one among them tames heavy tails. Well outside the
    range of the training targets it goes on straight, so that its inverse never grows faster than a line.

    Attributes:
        parameters: The centre, the knee, the curve's two ends, the offset and the gain: `(6,)`, or `(6, c)`.
    """

    parameters: Tensor

    @classmethod
    def matching(cls, y: Tensor, weights: Tensor, center: Tensor, knee: Tensor) -> Self:
        """Return the warp of that centre and knee under which targets `(n,)` keep their mean and their spread."""
        (mean, spread, _), (bent_mean, bent_spread, _) = (
            location_and_scale(values, weights) for values in (y, ((y - center) / knee).asinh())
        )
        gain, margin = spread / bent_spread, _MARGIN * (y.max() - y.min())
        return cls(torch.stack([center, knee, y.min() - margin, y.max() + margin, mean - gain * bent_mean, gain]))

    def inward(self, y: Tensor) -> Tensor:
        center, knee, low, high, offset, gain = self.parameters
        inside = y.clamp(low, high)
        return offset + gain * (((inside - center) / knee).asinh() + (y - inside) / torch.hypot(inside - center, knee))

    def outward(self, z: Tensor) -> Tensor:
        center, knee, low, high, offset, gain = self.parameters
        bent = (z - offset) / gain
        inside = bent.clamp(((low - center) / knee).asinh(), ((high - center) / knee).asinh())
        return center + knee * (inside.sinh() + (bent - inside) * inside.cosh())

    def log_slope(self, y: Tensor) -> Tensor:
        center, knee, low, high, _, gain = self.parameters
        return (gain / torch.hypot(y.clamp(low, high) - center, knee)).log()

    def checked(self, y: Tensor, noise: Tensor | None) -> Tensor:
        self._refuse_known(noise)
        return self.inward(y)

    def before(self, inner: Posterior, log_jacobian: float) -> "AsinhWarped":
        return AsinhWarped(inner, self.parameters.view(-1, *inner.output_shape), log_jacobian)


class AsinhWarped(Warped):
    """A posterior over targets behind an `Asinh` warp, seen in the caller's units.

    Args:
        inner: The posterior over the warped values z.
        parameters: Those of the warp.
        log_jacobian: Σ log dz/dy over the training rows.
    """

    def __init__(self, inner: Posterior, parameters: Tensor, log_jacobian: float) -> None:
        Adjusted.__init__(self, inner)
        self.parameters, self.warp, self.log_jacobian = parameters, Asinh(parameters), log_jacobian

    def describe(self) -> str:
        return f"warp: straight within {numbers(self.parameters[1])} of {numbers(self.parameters[0])}, then logarithmic"

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        """Warp new rows. A known noise variance is scaled by the squared slope, which is right to first order."""
        if noise is not None and not is_censoring(noise):
            noise = noise * (2 * self.warp.log_slope(y)).exp()
        return x, self.warp.inward(y), noise, weights
