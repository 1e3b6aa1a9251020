"""Rows that share an input, merged exactly."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp.data.dataset import Dataset
from dkgp.data.holdout import fingerprints
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.records import sides_of


class Replicates(NamedTuple):
    """Rows grouped by input. Together they act as one more precise row, and their scatter measures the noise.

    A row's noise variance is its own known value times a shared `level`, which is 1 when the noise is known
    and is otherwise the learned variance. All attributes have an entry for each group.

    Attributes:
        x: The distinct inputs.
        y: The precision-weighted mean target.
        precision: The total precision, at level 1.
        scatter: The precision-weighted sum of squares about that mean.
        weight: The total weight.
        constant: What the group's normalising constants add to the negative log likelihood at level 1.
    """

    x: Tensor
    y: Tensor
    precision: Tensor
    scatter: Tensor
    weight: Tensor
    constant: Tensor

    @classmethod
    def of(cls, rows: Dataset, variances: Tensor | None) -> Self:
        """Group canonical rows, given their noise variances, or `None` if the noise is learned."""
        (x, group), weights = rows.distinct(), rows.weights
        first = rows.y[torch.searchsorted(group, torch.arange(len(x), device=x.device))]

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(len(x)).index_add_(0, group, values)

        if variances is None:
            variances, weights = torch.ones_like(weights), _counted_once(weights, group)
        precision = total(weights / variances)
        y = first + total(weights / variances * (rows.y - first[group])) / precision
        scatter = total(weights / variances * (rows.y - y[group]).square())
        constant = (total(weights * variances.log()) + precision.log()) / 2
        return cls(x, y, precision, scatter, total(weights), constant)

    def take(self, index: Tensor) -> Self:
        """Return the groups that an index chooses."""
        return type(self)(*(values[index] for values in self))

    def scatter_loss(self, level: Tensor) -> Tensor:
        """Return the negative log likelihood of all rows, less that of the group means, at a noise level."""
        return self.scatter_losses(level).sum()

    def scatter_losses(self, level: Tensor) -> Tensor:
        """Return each group's part of `scatter_loss`."""
        spare = (self.weight - 1) * (2 * torch.pi * level).log()
        return self.constant + (self.scatter / level + spare) / 2


class PureError(NamedTuple):
    """The variance of targets that share an input, and its degrees of freedom. Without any repeats, both are 0."""

    variance: float
    degrees: int

    @classmethod
    def of(cls, rows: Dataset) -> Self:
        """Pool it over the rows' inputs, which may have any shape."""
        _, group, counts = fingerprints(rows.x).unique(return_inverse=True, return_counts=True)
        means = rows.y.new_zeros(len(counts)).index_add_(0, group, rows.y) / counts
        degrees = len(group) - len(counts)
        return cls((rows.weights.clamp_max(1) @ (rows.y - means[group]).square()).item() / max(degrees, 1), degrees)

    def penalty(self, noise: Tensor) -> Tensor:
        """Return the log likelihood that the repeats lose under noise variances that are below their own.

        More noise costs nothing, since it also stands for what a model misses, and repeats may be mere copies.
        """
        ratio = (self.variance / noise).clamp_min(1)
        return self.degrees / 2 * (ratio - 1 - ratio.log())


def for_learning(rows: Dataset, likelihood: Likelihood) -> Dataset:
    """Return canonical rows with the weights under which hyperparameters are learned, as `Replicates` gives them.

    Counts, labels, zeros and censored bounds agree by chance, and a known noise cannot vanish, so those rows keep
    their weights.
    """
    known = not likelihood.is_learned or (likelihood.is_gaussian and rows.noise is not None)
    if known or likelihood.is_discrete or likelihood.is_classifier:
        return rows
    weights = _counted_once(rows.weights, rows.distinct()[1])
    if not likelihood.is_gaussian:
        is_bound = sides_of(rows.noise) != 0 if likelihood._reads_records else False
        weights = rows.weights.where((rows.y == 0) | is_bound, weights)
    return rows._replace(weights=weights)


def _counted_once(weights: Tensor, group: Tensor) -> Tensor:
    """Targets that agree to the last digit are copies of one reading. As several, they would drive the noise to 0."""
    return torch.where(torch.bincount(group)[group] == 1, weights.clamp_max(1), weights)
