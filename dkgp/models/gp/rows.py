"""Training rows, and the merging of rows that share an input."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp._checks import as_float64, check_finite, check_non_negative
from dkgp.linalg import ranks, require_memory

# This many columns of zeros and ones make one number that float32 still holds exactly.
_BITS = 24


class Rows(NamedTuple):
    """Checked float64 copies of the training data. Rows of weight zero are gone.

    Attributes:
        x: `(n, d)`.
        y: `(n,)`.
        weights: `(n,)`.
        noise: The rows' known noise variances `(n,)`, or `None`.
    """

    x: Tensor
    y: Tensor
    weights: Tensor
    noise: Tensor | None

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weights: Tensor | None = None, noise: Tensor | None = None) -> Self:
        """Check tensors as `ExactGP`'s methods take them."""
        x = as_float64("x", x).detach()
        if x.ndim != 2 or x.numel() == 0:
            raise ValueError(f"x must be (rows, columns), with at least one of each, not {tuple(x.shape)}.")
        check_finite("x", x)

        def per_row(name: str, values: Tensor) -> Tensor:
            values = as_float64(name, values, x.device).detach()
            if values.shape != (len(x),):
                raise ValueError(
                    f"{name} has shape {tuple(values.shape)}, but x has {len(x)} rows. Give one value each."
                )
            (check_finite if name == "y" else check_non_negative)(name, values)
            return values

        weights = x.new_ones(len(x)) if weights is None else per_row("weights", weights)
        kept = weights > 0
        if not kept.any():
            raise ValueError("weights are all zero. Give at least one row a positive weight.")
        known = None if noise is None else per_row("noise_variance", noise)[kept]
        return cls(x[kept], per_row("y", y)[kept], weights[kept], known)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The rows as `dkgp.train` takes them."""
        return tuple(part for part in self if part is not None)

    def take(self, index: Tensor | slice) -> Self:
        """Some of the rows."""
        return type(self)(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]

    def sample(self, most: int | None = None) -> Self:
        """Random rows that stand for those of all ranks. One process keeps all of its own."""
        return type(self)(*ranks.sampled(self, most))

    def joined(self) -> Self:
        """The rows of all ranks."""
        return type(self)(*ranks.joined(self))

    def canonical(self) -> Self:
        """The same information in one form: sorted, and with exact copies turned into weight.

        So a fit depends neither on the order of the rows, nor on whether a row is repeated or weighted.
        """
        what = f"Sorting {len(self.x):,} rows of {self.x.shape[1]:,} columns"
        remedy = "Pass fewer rows or columns. Each level of a category is a column, so merge the rarer ones."
        require_memory(3 * self.x.numel() * self.x.element_size(), self.x.device, what, remedy)
        extra = [] if self.noise is None else [self.noise]
        table, copy_of = _unique_rows(torch.column_stack([self.x, self.y, *extra]))
        weights = self.weights.new_zeros(len(table)).index_add_(0, copy_of, self.weights)
        width = self.x.shape[1]
        noise = None if self.noise is None else table[:, -1]
        return type(self)(table[:, :width].contiguous(), table[:, width].contiguous(), weights, noise)


def _unique_rows(table: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique(table, dim=0, return_inverse=True)`, by sorting one column at a time until no ties remain."""
    rank = torch.zeros(len(table), dtype=torch.long, device=table.device)
    for column in _sort_keys(table):
        keys, rank = torch.unique(rank * len(table) + torch.unique(column, return_inverse=True)[1], return_inverse=True)
        if len(keys) == len(table):
            break
    unique = table.new_empty(len(keys), table.shape[1])
    unique[rank] = table
    return unique, rank


def _sort_keys(table: Tensor) -> Iterator[Tensor]:
    """The columns, with each block of indicators packed into one number that sorts as they do."""
    powers = table.new_tensor([2.0**bit for bit in reversed(range(_BITS))])
    for block in table.split(_BITS, dim=1):
        if block.shape[1] == _BITS and ((block == 0) | (block == 1)).all():
            yield (block * powers).sum(1)
        else:
            yield from block.T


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
    def of(cls, rows: Rows, variances: Tensor | None) -> Self:
        """Group canonical rows, given their noise variances, or `None` if the noise is learned."""
        starts = torch.cat([rows.x.new_ones(1, dtype=torch.bool), (rows.x[1:] != rows.x[:-1]).any(1)])
        group, weights = starts.cumsum(0) - 1, rows.weights
        x, first = rows.x[starts], rows.y[starts]

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(len(x)).index_add_(0, group, values)

        if variances is None:
            # Targets that agree to the last digit are copies of one reading, and would drive the noise
            # to zero if they counted as several.
            variances = torch.ones_like(weights)
            weights = torch.where(torch.bincount(group)[group] == 1, weights.clamp_max(1), weights)
        precision = total(weights / variances)
        y = first + total(weights / variances * (rows.y - first[group])) / precision
        scatter = total(weights / variances * (rows.y - y[group]).square())
        constant = (total(weights * variances.log()) + precision.log()) / 2
        return cls(x, y, precision, scatter, total(weights), constant)

    def take(self, index: Tensor) -> Self:
        """Some of the groups."""
        return type(self)(*(values[index] for values in self))

    def scatter_loss(self, level: Tensor) -> Tensor:
        """The negative log likelihood of all rows, less that of the group means, at a noise level."""
        spare = (self.weight - 1) * (2 * torch.pi * level).log()
        return (self.constant + (self.scatter / level + spare) / 2).sum()
