"""The interface of a predictive distribution."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from dkgp._checks import check_level

Array = TypeVar("Array", torch.Tensor, np.ndarray)


class Predictive(ABC, Generic[Array]):
    """The predictive distribution at m points, in the caller's units.

    Calling a `Posterior` returns one that works with tensors, and an estimator's `predict_dist` one that works with
    NumPy arrays. Values have shape `(..., m)`, or `(..., m, c)` for c outputs. The distribution is marginal, so that
    points are treated one by one, unless it was made with `joint=True`.
    """

    def __init_subclass__(cls) -> None:
        """A subclass may define `epistemic_variance` under its alias, `ignorance`."""
        super().__init_subclass__()
        if "ignorance" in vars(cls) and "epistemic_variance" not in vars(cls):
            cls.epistemic_variance = cls.mutual_information = cls.ignorance  # type: ignore[method-assign]

    @property
    @abstractmethod
    def mean(self) -> Array:
        """The expected values, `(..., m)` or `(..., m, c)`. For a classifier they are the class probabilities."""

    @property
    @abstractmethod
    def variance(self) -> Array:
        """The variance of each value, shaped like `mean`. It is never negative."""

    @property
    def std(self) -> Array:
        """The standard deviation of each value, shaped like `mean`."""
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
        """The covariance between the values, which needs `joint=True`.

        Its shape is `(..., m, m)`; or for c outputs `(..., m*c, m*c)`, indexed by `point*c + output`.
        """

    @property
    def probs(self) -> Array:
        """A classifier's class probabilities, `(..., m, classes)`."""
        raise AttributeError("Only a classifier's predictions have probs, and only without latent=True.")

    @property
    def components(self) -> "list[Predictive[Array]]":
        """A mixture's k component distributions."""
        raise AttributeError("Only a mixture has components. For several outputs, ask each of posterior_.outputs.")

    @property
    def weights(self) -> Array:
        """The probabilities `(..., k)` of a mixture's components."""
        raise AttributeError("Only a mixture has weights. For several outputs, ask each of posterior_.outputs.")

    @abstractmethod
    def log_prob(self, y: Any) -> Array:
        """Return the log density of targets, or for counts and classes their log probability.

        Args:
            y: Targets that broadcast against `mean`. For a classifier they are labels `(..., m)`: the caller's own if
                this came from `predict_dist`, and class indices if it came from a `Posterior`.

        Returns:
            A number for each value of y; or with `joint=True` one for all m points together, `(...)`.
        """

    @abstractmethod
    def cdf(self, y: Any) -> Array:
        """Evaluate the cumulative distribution function of each value.

        Args:
            y: Thresholds that broadcast against `mean`.

        Returns:
            The probability that each value is at most y, in the broadcast shape.
        """

    @abstractmethod
    def quantile(self, q: Any) -> Array:
        """Return quantiles of each value: the inverse of `cdf`.

        Args:
            q: Probabilities from 0 to 1 that broadcast against `mean`. `[[0.1], [0.9]]` gives two for each point.

        Returns:
            The quantiles, in the broadcast shape.
        """

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the central prediction interval of each value, or the conformal one if the model was conformalized.

        Args:
            level: The probability that the interval holds the value.

        Returns:
            The lower and the upper ends, each shaped like `mean`.
        """
        level = check_level(level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def class_set(self, level: float = 0.95) -> Array:
        """Return a classifier's prediction sets. Each holds at least the likeliest class.

        Args:
            level: The probability that a set holds the label. The set is the smallest that reaches it, or the
                conformal one if the model was conformalized.

        Returns:
            A boolean mask `(..., m, classes)` of the classes in each point's set.
        """
        raise TypeError("Only a classifier's predictions have class sets. For numbers, use interval.")

    @abstractmethod
    def sample(self, n: int = 1, generator: Any = None) -> Array:
        """Draw from the distribution. The points of a draw are independent, unless it was made with `joint=True`.

        Args:
            n: The number of draws.
            generator: A `torch.Generator`; for a result of `predict_dist`, also a seed or NumPy's generator. Without
                one, the draws differ at every call.

        Returns:
            Values `(n, ..., m)` or `(n, ..., m, c)`, or for a classifier labels `(n, ..., m)`.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.mean.shape)})"
