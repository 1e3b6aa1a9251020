"""The interface of a predictive distribution."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np
import torch

Array = TypeVar("Array", torch.Tensor, np.ndarray)


class Predictive(ABC, Generic[Array]):
    """The distribution of predictions at m points, in the caller's units.

    A `Posterior` gives one of tensors, and an estimator's `predict_dist` one of NumPy arrays.
    Values have shape `(..., m)`, or `(..., m, c)` for c outputs. Points are treated one by one,
    unless the distribution was made with `joint=True`.
    """

    @property
    @abstractmethod
    def mean(self) -> Array:
        """The expected values."""

    @property
    @abstractmethod
    def variance(self) -> Array:
        """The variance of each value. It is never negative."""

    @property
    def std(self) -> Array:
        """The standard deviation of each value."""
        return self.variance**0.5

    @property
    @abstractmethod
    def covariance(self) -> Array:
        """`(..., m, m)`, or `(..., m*c, m*c)` indexed by `point*c + output`. It needs `joint=True`."""

    @property
    def probs(self) -> Array:
        """For a classifier, the class probabilities `(..., m, classes)`."""
        raise AttributeError("Only a classifier's predictions have probs, and only without latent=True.")

    @abstractmethod
    def log_prob(self, y: Any) -> Array:
        """The log density of each value of y, or with `joint=True` of all of them together, `(...)`."""

    @abstractmethod
    def cdf(self, y: Any) -> Array:
        """The probability that each value is at most y."""

    @abstractmethod
    def quantile(self, q: Any) -> Array:
        """The inverse of `cdf`. q broadcasts against the mean, so `[[0.1], [0.9]]` gives two for each point."""

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The low and high ends of the central interval that holds each value with probability `level`."""
        if not isinstance(level, Real) or not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}. For a 95% interval, pass 0.95.")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    @abstractmethod
    def sample(self, n: int = 1, generator: Any = None) -> Array:
        """n draws, along a new first axis. Without a generator they differ at every call."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.mean.shape)})"
