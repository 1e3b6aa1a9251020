"""The predictive distribution of several independent outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp.predictive.base import Predictive
from dkgp.predictive.counts import has_atom, is_counts
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.tensors import TensorPredictive


def stack_outputs(predictions: Iterable[Predictive[Tensor]], joint: bool = False) -> GaussianPredictive:
    """Join c independent Gaussian `predictions` `(..., m)` into one `(..., m, c)`, with a covariance if `joint`."""
    parts = list(predictions)
    covariance = None
    if joint:
        blocks = torch.diag_embed(torch.stack([part.covariance for part in parts], -1))  # (..., m, m, c, c)
        covariance = blocks.transpose(-3, -2).flatten(-4, -3).flatten(-2, -1)
    mean, variance = torch.stack([p.mean for p in parts], -1), torch.stack([p.variance for p in parts], -1)
    return GaussianPredictive(mean, variance, covariance, 2, torch.stack([p.epistemic_variance for p in parts], -1))


class Stacked(TensorPredictive):
    """Independent distributions of any kind, along a last axis of outputs.

    Args:
        parts: One distribution `(..., m)` for each output.
        joint: Whether they are joint over the points.
    """

    def __init__(self, parts: Sequence[Predictive[Tensor]], joint: bool) -> None:
        self.parts, self.joint, self.whole = parts, joint, is_counts(parts[0])
        self.has_atom = has_atom(parts[0])

    def _each(self, method: str, values: Tensor) -> Tensor:
        each = zip(self.parts, values.expand(*values.shape[:-1], len(self.parts)).unbind(-1), strict=True)
        return torch.stack([getattr(part, method)(column) for part, column in each], -1)

    @property
    def mean(self) -> Tensor:
        return torch.stack([part.mean for part in self.parts], -1)

    @property
    def variance(self) -> Tensor:
        return torch.stack([part.variance for part in self.parts], -1)

    @property
    def epistemic_variance(self) -> Tensor:
        return torch.stack([part.epistemic_variance for part in self.parts], -1)

    @property
    def covariance(self) -> Tensor:
        return stack_outputs(self.parts, joint=True).covariance

    def log_prob(self, y: Any) -> Tensor:
        densities = self._each("log_prob", self._aligned("y", y))
        return densities.sum(-1) if self.joint else densities

    def cdf(self, y: Any) -> Tensor:
        return self._each("cdf", self._aligned("y", y))

    def quantile(self, q: Any) -> Tensor:
        return self._each("quantile", self._levels(q))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        n = self._draw_count(n, copies=2)
        return torch.stack([part.sample(n, generator) for part in self.parts], -1)

    def from_normal(self, normal: Tensor) -> Tensor:
        parts: Sequence[Any] = self.parts
        return torch.stack([part.from_normal(own) for part, own in zip(parts, normal.unbind(-1), strict=True)], -1)
