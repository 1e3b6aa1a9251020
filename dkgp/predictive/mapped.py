"""Predictive distributions seen through an increasing function: the inverse of a warp, or a stretch about the mean."""

import math
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.predictive.base import Predictive
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.limits import require_prediction
from dkgp.predictive.quadrature import mehler_covariance, normal_cdf, normal_rule
from dkgp.predictive.tensors import TensorPredictive

NODES, _ORDERS = 32, 16


class Map(Protocol):
    """A smooth, increasing, elementwise map between the caller's values y and a model's values z."""

    def inward(self, y: Tensor) -> Tensor:
        """Return z, which is −∞ for a y below the range of `outward`."""

    def outward(self, z: Tensor) -> Tensor:
        """Return the y that corresponds to z."""

    def log_slope(self, y: Tensor) -> Tensor:
        """Return log dz/dy at y."""


class Mapped(TensorPredictive):
    """The distribution of `map.outward(z)`. Its moments come from quadrature, and all else is exact.

    Args:
        base: The distribution of z.
        map: The map from z to the caller's values.
    """

    def __init__(self, base: Any, map: Map) -> None:
        self.base, self.map, self.joint = base, map, base.joint

    @cached_property
    def _rule(self) -> tuple[Tensor, Tensor]:
        """Gauss-Hermite weights, and the values at the quantiles of their nodes, along a first axis."""
        base, mean = self.base, self.base.mean
        require_prediction(mean.numel(), 3 * NODES, mean.device)
        nodes, weights = (part.view(-1, *[1] * mean.ndim) for part in normal_rule(NODES, mean))
        if isinstance(base, GaussianPredictive):
            return weights, self.map.outward(mean + base.std * nodes)
        return weights, self.map.outward(base.quantile(normal_cdf(nodes).clamp(1e-15, 1 - 1e-15)))

    @property
    def mean(self) -> Tensor:
        weights, values = self._rule
        return (weights * values).sum(0)

    @property
    def variance(self) -> Tensor:
        weights, values = self._rule
        return (weights * (values - self.mean).square()).sum(0)

    @property
    def epistemic_variance(self) -> Tensor:
        """The variance times the epistemic share of the variance before the map, which is right to first order."""
        return self.variance * self.base.epistemic_variance / self.base.variance

    @property
    def covariance(self) -> Tensor:
        """The covariance, by Mehler's series in the correlation before the map, which holds for a Gaussian base."""
        before = self.base.covariance
        what = f"The covariance of {before.shape[-1]:,} warped values"
        linalg.require_memory(32 * before.numel(), before.device, what, "Ask for fewer points.")
        values = self._rule[1].movedim(0, -1).reshape(*before.shape[:-1], NODES)
        return mehler_covariance(values, before, self.variance.reshape(before.shape[:-1]), _ORDERS)

    @property
    def components(self) -> list[Predictive[Tensor]]:
        return [Mapped(part, self.map) for part in self.base.components]

    @property
    def weights(self) -> Tensor:
        return self.base.weights

    def _like_mean(self) -> Tensor:
        return self.base.mean

    def log_prob(self, y: Any) -> Tensor:
        y = self._aligned("y", y)
        y = y.expand(linalg.broadcast(y.shape, self.base.mean.shape))
        z = self.map.inward(y)
        slope = self.map.log_slope(y).where(z != -math.inf, -math.inf)
        density = self.base.log_prob(z.where(z != -math.inf, 0))
        return density + slope.reshape(*density.shape, -1).sum(-1) if self.joint else density + slope

    def cdf(self, y: Any) -> Tensor:
        z = self.map.inward(self._aligned("y", y))
        return self.base.cdf(z.where(z != -math.inf, 0)) * (z != -math.inf)  # at −∞ the gradient would be NaN

    def quantile(self, q: Any) -> Tensor:
        return self.map.outward(self.base.quantile(q))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        if self.threshold is not None:
            return super().interval(level)
        low, high = self.base.interval(level)
        return self.map.outward(low), self.map.outward(high)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        return self.map.outward(self.base.sample(self._draw_count(n, copies=3), generator))

    def from_normal(self, normal: Tensor) -> Tensor:
        return self.map.outward(self.base.from_normal(normal))


class _Stretch:
    def __init__(self, center: Tensor, factor: Tensor) -> None:
        self.center, self.factor = center, factor

    def inward(self, y: Tensor) -> Tensor:
        return self.center + (y - self.center) / self.factor

    def outward(self, z: Tensor) -> Tensor:
        return self.center + (z - self.center) * self.factor

    def log_slope(self, y: Tensor) -> Tensor:
        return -self.factor.log().expand_as(y)


class Stretched(Mapped):
    """A distribution stretched about its mean.

    Args:
        base: The distribution before.
        factor: The multiplier of its standard deviation: `()`, or `(c,)` for c outputs.
    """

    def __init__(self, base: Any, factor: Tensor) -> None:
        super().__init__(base, _Stretch(base.mean, factor))
        self._factor = factor

    @property
    def mean(self) -> Tensor:
        return self.base.mean

    @property
    def variance(self) -> Tensor:
        return self.base.variance * self._factor.square()

    @property
    def covariance(self) -> Tensor:
        before = self.base.covariance
        each = self._factor.reshape(-1).repeat(before.shape[-1] // self._factor.numel())
        return before * each.outer(each)


def stretched(base: Any, factor: Tensor) -> TensorPredictive:
    """Return `base` with its standard deviations multiplied by `factor`. A plain Gaussian stays one."""
    wide = Stretched(base, factor)
    if not isinstance(base, GaussianPredictive) or type(base).sample is not GaussianPredictive.sample:
        return wide
    covariance, epistemic = wide.covariance if wide.joint else None, base.epistemic_variance * factor.square()
    return GaussianPredictive(wide.mean, wide.variance, covariance, base._event_dims, epistemic)
