"""Any predictive distribution, speaking NumPy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import as_float64
from dkgp._state import generator_from
from dkgp.predictive.base import Predictive


def to_array(tensor: Tensor) -> np.ndarray:
    """A NumPy array that shares no memory with the tensor."""
    return tensor.detach().cpu().numpy().copy()


class ArrayPredictive(Predictive[np.ndarray]):
    """A view of a `Predictive` of tensors that takes array-likes and returns NumPy arrays."""

    def __init__(self, tensors: Predictive[Tensor]) -> None:
        self.tensors = tensors

    @property
    def mean(self) -> np.ndarray:
        return to_array(self.tensors.mean)

    @property
    def variance(self) -> np.ndarray:
        return to_array(self.tensors.variance)

    @property
    def covariance(self) -> np.ndarray:
        return to_array(self.tensors.covariance)

    def log_prob(self, y: Any) -> np.ndarray:
        return to_array(self.tensors.log_prob(self._targets(y)))

    def cdf(self, y: Any) -> np.ndarray:
        return to_array(self.tensors.cdf(self._targets(y)))

    def quantile(self, q: Any) -> np.ndarray:
        return to_array(self.tensors.quantile(q))

    def sample(self, n: int = 1, generator: Any = None) -> np.ndarray:
        """n draws, along a new first axis. `generator` may be a seed, or NumPy's or torch's generator."""
        keep = generator is None or isinstance(generator, torch.Generator)
        return to_array(self.tensors.sample(n, generator if keep else generator_from("generator", generator)))

    def _targets(self, y: Any) -> Tensor:
        """A single column of targets is one value for each point, and must not broadcast into a square."""
        values = as_float64("y", y)
        return values[:, 0] if values.shape == (*self.tensors.mean.shape, 1) and values.ndim == 2 else values
