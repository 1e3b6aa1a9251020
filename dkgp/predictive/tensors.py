"""The base of the predictive distributions that work with tensors."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_count
from dkgp.predictive.base import Predictive
from dkgp.predictive.limits import require_draws


class TensorPredictive(Predictive[Tensor]):
    """A `Predictive` of tensors, with the checks of its arguments, conformal intervals and reparameterised draws.

    Attributes:
        joint: Whether the points are treated together.
        threshold: If the model is conformal, maps a level to the score that sets an interval or a class set.
    """

    joint: bool
    threshold: Callable[[float], Tensor] | None = None
    # How many tensors of its result's size `log_prob`, `cdf` or `quantile` holds at once, at the least.
    _copies = 2
    # The joint covariance, if it is stored. A batch may share one, which then has a single root.
    _covariance: Tensor | None = None
    # A subclass stores each of these moments, or else overrides the property that returns it.
    _mean: Tensor
    _variance: Tensor
    _epistemic: Tensor

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self._variance

    @property
    def epistemic_variance(self) -> Tensor:
        return self._epistemic.expand_as(self._mean)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        if self.threshold is None:
            return super().interval(level)
        reach = self.threshold(level) * self.std
        return self.mean - reach, self.mean + reach

    def _like_mean(self) -> Tensor:
        """Return a tensor with the mean's shape and device, which may be cheaper than the mean."""
        return self.mean

    def from_normal(self, normal: Tensor) -> Tensor:
        """Return differentiable draws `(n, *mean.shape)`, made from standard normal numbers `normal` of that shape.

        Unless a subclass overrides this, they are Gaussian with this distribution's mean and covariance.
        """
        mean = self.mean
        if not self.joint:
            return mean + self.std * normal
        covariance = self.covariance
        root = linalg.root(covariance if self._covariance is None else self._covariance)
        columns = normal.flatten(covariance.ndim - 1).movedim(0, -1)
        return mean + (root @ columns).movedim(-1, 0).reshape(normal.shape)

    def _aligned(self, name: str, values: Any, remedy: str = " Give one value for each prediction.") -> Tensor:
        mean = self._like_mean()
        tensor = as_float64(name, values, mean.device)
        try:
            count = math.prod(linalg.broadcast(tensor.shape, mean.shape))
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but the predictions have {tuple(mean.shape)}.{remedy}"
            ) from None
        what = f"{name} of shape {tuple(tensor.shape)} against predictions of shape {tuple(mean.shape)}"
        linalg.require_memory(8 * self._copies * count, mean.device, what, f"Pass fewer values of {name} at a time.")
        return tensor

    def _draw_count(self, n: int, copies: float) -> int:
        """Return n, after checking that it is a count and that `copies` copies of n draws fit in memory."""
        mean = self._like_mean()
        require_draws(count := check_count("n", n), mean.numel(), copies, mean.device)
        return count

    def _levels(self, q: Any) -> Tensor:
        q = self._aligned("q", q, " For several quantiles of each point, give q an axis of its own: q[:, None].")
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("q must lie between 0 and 1. For the 90th percentile, pass 0.9.")
        return q

    def _require_marginal(self) -> None:
        if self.joint:
            raise ValueError(
                "This likelihood has no closed-form joint density. Pass joint=False for each point's own, or score "
                "with metrics.log_density."
            )
