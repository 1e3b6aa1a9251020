"""Targets beside their leave-one-out predictions, reduced to what the tests need of any distribution."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from dkgp.predictive import Predictive

TAIL = 0.025


def measured(predictive: Predictive[Tensor], y: Tensor, limits: Tensor) -> Tensor:
    """Return `(6, ...)`: the last six fields of `Readings`, for targets `(...)` and `limits` `(2, ...)` on them."""
    y = y.where(~y.isnan(), predictive.mean)
    low, high = (limit.where(limit.isfinite(), y) for limit in limits)
    below, upto, under, within = predictive.cdf(torch.stack([_just_below(y), y, _just_below(low), high]))
    share = predictive.epistemic_variance / predictive.variance
    beyond = torch.stack([under, 1 - within]) * limits.isfinite()
    return torch.stack([predictive.mean, share.nan_to_num(1), below, upto, *beyond])


def _just_below(y: Tensor) -> Tensor:
    return y.nextafter(y.new_tensor(-torch.inf)) - 1e-300


@dataclass(frozen=True, eq=False)
class Readings:
    """Rows of one output. Each field has an entry for each row.

    Attributes:
        x: The inputs `(n, d)`. Images have no columns.
        y: The targets, on the scale of the fit.
        weights: How much the rows count.
        sides: 0 for a reading, +1 where the truth is above y, and −1 where it is below.
        offsets: The logarithms of the exposures.
        mean: The predictive means.
        unknown: The epistemic share of the predictive variances.
        below: The probability of a value below y.
        upto: That of a value up to y, which is greater for a whole number or an atom.
        under: That of a value below the lower limit of the targets.
        over: That of one above the upper limit.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    sides: np.ndarray
    offsets: np.ndarray
    mean: np.ndarray
    unknown: np.ndarray
    below: np.ndarray
    upto: np.ndarray
    under: np.ndarray
    over: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: np.ndarray) -> Self:
        """Return the rows that an index chooses."""
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def share(self, values: np.ndarray) -> float:
        """Return the weighted mean of a value for each row."""
        return float(self.weights @ values / self.weights.sum())

    @cached_property
    def count(self) -> float:
        """Kish's effective number of rows."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    @cached_property
    def spread(self) -> float:
        """The targets' standard deviation, or 1 if they are all equal."""
        return float(np.ptp(self.y) and np.ptp(self.y) * np.std(self.y / np.ptp(self.y))) or 1.0

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The range of the distribution function that the truth is known to lie in."""
        low = np.select([self.sides < 0, self.sides > 0], [0.0, self.upto], self.below)
        return low, np.select([self.sides < 0, self.sides > 0], [self.below, 1.0], self.upto)

    @cached_property
    def scores(self) -> np.ndarray:
        """Randomised quantile residuals (Dunn & Smyth 1996), which are standard normal if the model is right."""
        low, high = self._ends
        return ndtri((low + np.random.default_rng(0).random(len(self)) * (high - low)).clip(1e-12, 1 - 1e-12))

    @cached_property
    def misses(self) -> np.ndarray:
        """Whether each lies below and above its 95% interval, `(2, n)`. For a censored row it is a probability."""
        low, high = self._ends
        chances = np.stack([TAIL - low, high - 1 + TAIL]) / np.maximum(high - low, 1e-15)
        return np.where(self.sides == 0, np.stack([high < TAIL, low >= 1 - TAIL]), chances.clip(0, 1))

    @property
    def coverage(self) -> float:
        """The share of the targets that their 95% intervals hold."""
        return 1 - self.share(self.misses.sum(0))
