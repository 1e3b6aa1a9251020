"""The interface of a predictive distribution."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from dkgp._checks import check_level

Array = TypeVar("Array", torch.Tensor, np.ndarray)


class Predictive(ABC, Generic[Array]):
    """The distribution of predictions at m points, in the caller's units.

    A `Posterior` gives one of tensors, and an estimator's `predict_dist` one of NumPy arrays.
    Values have shape `(..., m)`, or `(..., m, c)` for c outputs. Points are treated one by one,
    unless the distribution was made with `joint=True`.
    """

    def __init_subclass__(cls) -> None:
        """A subclass may define `epistemic_variance` under its alias, `ignorance`."""
        super().__init_subclass__()
        if "ignorance" in vars(cls) and "epistemic_variance" not in vars(cls):
            cls.epistemic_variance = cls.mutual_information = cls.ignorance  # type: ignore[method-assign]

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
    def epistemic_variance(self) -> Array:
        """The part of `variance` that more data would remove: the total less the noise's. It is shaped like `mean`.

        Class labels have none. For them, see `mutual_information`.
        """

    @property
    def mutual_information(self) -> Array:
        """A classifier's epistemic uncertainty: the mutual information between each label and the latent function.

        It is the BALD score (Houlsby et al. 2011), in nats, with shape `(..., m)`.
        """
        raise AttributeError("Only a classifier's predictions have mutual_information. Use epistemic_variance.")

    @property
    def ignorance(self) -> Array:
        """An alias of `epistemic_variance` for numbers, and of `mutual_information` for classes."""
        return self.mutual_information if hasattr(self, "probs") else self.epistemic_variance

    @property
    @abstractmethod
    def covariance(self) -> Array:
        """`(..., m, m)`, or `(..., m*c, m*c)` indexed by `point*c + output`. It needs `joint=True`."""

    @property
    def probs(self) -> Array:
        """For a classifier, the class probabilities `(..., m, classes)`."""
        raise AttributeError("Only a classifier's predictions have probs, and only without latent=True.")

    @property
    def components(self) -> "list[Predictive[Array]]":
        """For a mixture, the distributions that are mixed."""
        raise AttributeError("Only a mixture has components. For several outputs, ask each of posterior_.outputs.")

    @property
    def weights(self) -> Array:
        """For a mixture, the components' probabilities `(..., k)`."""
        raise AttributeError("Only a mixture has weights. For several outputs, ask each of posterior_.outputs.")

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
        level = check_level(level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def class_set(self, level: float = 0.95) -> Array:
        """For a classifier, which classes `(..., m, classes)` make the smallest set with probability `level`."""
        raise TypeError("Only a classifier's predictions have class sets. For numbers, use interval.")

    @abstractmethod
    def sample(self, n: int = 1, generator: Any = None) -> Array:
        """n draws, along a new first axis. Without a generator they differ at every call."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.mean.shape)})"
