"""Warped GPs: skewed positive targets, modelled on another scale (Snelson, Rasmussen & Ghahramani 2004)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp.posteriors.recorded import is_censoring
from dkgp.posteriors.transformed import Adjusted, Observed, numbers
from dkgp.predictive import Posterior, Predictive
from dkgp.predictive.mapped import Mapped

# Behind a logarithm, values stop at about 1e150, so that a variance stays finite however far a trend is followed.
_LARGEST_LOG = 345.0


class BaseWarp(ABC):
    """An increasing map from targets y to the values z that a model fits.

    A subclass is a dataclass with one tensor, whose last axis is that of the outputs if there are several.
    """

    @abstractmethod
    def inward(self, y: Tensor) -> Tensor:
        """Return the warped values z of targets y."""

    @abstractmethod
    def outward(self, z: Tensor) -> Tensor:
        """Return the targets y of warped values z."""

    @abstractmethod
    def log_slope(self, y: Tensor) -> Tensor:
        """Return log dz/dy at y."""

    @abstractmethod
    def checked(self, y: Tensor, noise: Tensor | None) -> Tensor:
        """Return the warped values of y, or raise `ValueError` if it cannot take y or `noise` variances are given."""

    @abstractmethod
    def before(self, inner: Posterior, log_jacobian: float) -> "Warped":
        """Return a posterior over the warped values as one over the targets."""

    def of_outputs(self, index: int | slice, device: torch.device | str | None = None) -> Self:
        """Return the warp of some of several outputs, on a `device` if one is given."""
        return replace(self, **{name: value[..., index].to(device) for name, value in vars(self).items()})  # type: ignore[type-var]

    def log_jacobian(self, y: Tensor, weights: Tensor, sides: Tensor | None) -> float:
        """Return Σ log dz/dy over the exact targets. A censored one has a probability, which no warp changes."""
        slopes = self.log_slope(y).nan_to_num()
        return (weights @ (slopes * (sides == 0) if is_censoring(sides) else slopes)).sum().item()

    @staticmethod
    def _refuse_known(noise: Tensor | None) -> None:
        if noise is not None and not is_censoring(noise):
            raise ValueError(
                "noise_variance cannot be combined with warp, which makes the noise depend on y. Drop one."
            )


@dataclass(frozen=True, eq=False)
class Warp(BaseWarp):
    """z = log(exp(y / knee) − 1) + log(knee): a logarithm well below the knee, and a straight line well above it.

    Unlike a power, it maps every z to a positive y, so predictions need no cutting off.

    Attributes:
        knee: `()`, or `(c,)` for c outputs. Infinity gives the plain logarithm.
    """

    knee: Tensor

    @property
    def _knee(self) -> Tensor:
        return self.knee.where(self.knee.isfinite(), 1.0)

    def inward(self, y: Tensor) -> Tensor:
        """Return the warped values z of targets y, which are −∞ for y at or below 0."""
        positive = y.where(~(y <= 0), 1.0)
        ratio = positive / self._knee
        bent = ratio + (-(-ratio).expm1()).log() + self._knee.log()
        return torch.where(self.knee.isfinite(), bent, positive.log()).where(~(y <= 0), -math.inf)

    def outward(self, z: Tensor) -> Tensor:
        """Return the targets y of warped values z."""
        bent = self._knee * torch.logaddexp(z - self._knee.log(), z.new_zeros(()))
        return torch.where(self.knee.isfinite(), bent, z.where(self.knee.isinf(), 0.0).clamp_max(_LARGEST_LOG).exp())

    def log_slope(self, y: Tensor) -> Tensor:
        """Return log dz/dy at positive y."""
        return -torch.where(self.knee.isfinite(), -self._knee * (-y / self._knee).expm1(), y).log()

    def before(self, inner: Posterior, log_jacobian: float) -> "Warped":
        return Warped(inner, self.knee.view(inner.output_shape), log_jacobian)

    def checked(self, y: Tensor, noise: Tensor | None) -> Tensor:
        self._refuse_known(noise)
        if (y <= 0).any():
            raise ValueError(
                f"warp needs targets above 0, but y has {y[y <= 0].min():g}. Add a small offset to y, use "
                "warp='asinh', or leave warp as None; for counts, pass likelihood='negative_binomial'."
            )
        return self.inward(y)


class Warped(Adjusted):
    """A posterior over warped targets, seen in the caller's units.

    Args:
        inner: The posterior over the warped values z.
        knee: The knee of the `Warp`, `()` or `(c,)`.
        log_jacobian: Σ log dz/dy over the training rows, which turns the log evidence of z into that of y.
    """

    warp: BaseWarp

    def __init__(self, inner: Posterior, knee: Tensor, log_jacobian: float) -> None:
        super().__init__(inner)
        self.knee, self.warp, self.log_jacobian = knee, Warp(knee), log_jacobian

    def describe(self) -> str:
        if self.knee.isinf().all():
            return "warp: logarithm"
        return f"warp: logarithmic below about {numbers(self.knee)}, then linear"

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        return Mapped(base, self.warp)

    def _mean(self, x: Tensor) -> Tensor:
        return self._predict(x, False, False).mean

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        return x, self.warp.checked(y, noise), noise, weights

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        updated = super()._condition_on(x, y, noise, weights)
        if y.ndim == 1 + len(self.output_shape):
            updated.log_jacobian += self.warp.log_jacobian(y.detach(), weights, noise)
        return updated

    def _values(self, values: Tensor) -> Tensor:
        return self.warp.outward(values)
