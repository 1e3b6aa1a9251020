"""What the predictive distributions of tensors share."""

from typing import Any

from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64
from dkgp.predictive.base import Predictive


class TensorPredictive(Predictive[Tensor]):
    """Checks of arguments.

    Attributes:
        joint: Whether the points are treated together.
    """

    joint: bool

    def _aligned(self, name: str, values: Any, remedy: str = " Give one value for each prediction.") -> Tensor:
        mean = self.mean
        tensor = as_float64(name, values, mean.device)
        try:
            linalg.broadcast(tensor.shape, mean.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but the predictions have {tuple(mean.shape)}.{remedy}"
            ) from None
        return tensor

    def _levels(self, q: Any) -> Tensor:
        q = self._aligned("q", q, " For several quantiles of each point, give q an axis of its own: q[:, None].")
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("q must lie between 0 and 1. For the 90th percentile, pass 0.9.")
        return q

    def _require_marginal(self) -> None:
        if self.joint:
            raise ValueError("This likelihood has no closed-form joint density. Pass joint=False for each point's own.")
