"""Training rows as tensors."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp._checks import as_float64, check_finite, check_non_negative
from dkgp.data.sharded import Sharded
from dkgp.kernels.summary import location_and_scale
from dkgp.linalg import require_memory
from dkgp.runtime import ranks
from dkgp.storage import digest

# This many columns of zeros and ones make one number that float32 still holds exactly.
_BITS = 24


class _Tensors(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor
    noise: Tensor | None


class Dataset(_Tensors, Sharded):
    """Rows in the caller's units: a named tuple of four tensors.

    In a distributed fit each process holds one shard. `size`, `sample`, `gather` and `reduce` then speak of all
    the shards, and all processes must call them together.

    Attributes:
        x: Inputs `(n, d)`, or images `(n, ...)`.
        y: Targets `(n,)`; or `(n, c)`, before the outputs are taken apart.
        weights: Positive multipliers `(n,)` of the rows' log likelihoods.
        noise: What is known of how each row was observed, shaped like y, or `None`. For Gaussian noise it is the
            variance. For another likelihood it holds any exposure and censoring, to be handed on in `Beliefs`.
    """

    __slots__ = ()

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weights: Tensor | None = None, noise: Tensor | None = None) -> Self:
        """Check some rows, and return float64 copies of those whose weight is not zero.

        Args:
            x: Inputs `(n, d)`.
            y: Targets `(n,)`.
            weights: Row weights `(n,)`; 1 by default.
            noise: Known noise variances `(n,)`, if any.
        """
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

    def size(self) -> int:
        """Return the number of rows in all shards."""
        return ranks.count(len(self.x))

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over all shards of `values` `(n, ...)`, which have an entry for each row."""
        return ranks.mean_row(values)

    def take(self, index: Tensor | slice) -> Self:
        """Return the rows of this shard that an `index` chooses."""
        return type(self)(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]

    def output(self, i: int | slice) -> Self:
        """Return the rows with output `i` alone, so that y is `(n,)`; or with a slice of the outputs."""
        return self._replace(y=self.y[:, i].double(), noise=None if self.noise is None else self.noise[:, i])

    def sample(self, most: int | None = None) -> Self:
        """Return rows that stand for all shards: about `most` random ones, the same in each.

        A fit that is not distributed gets all its rows back. To draw a subset, use `take`.
        """
        return type(self)(*ranks.sampled(self, most))

    def gather(self) -> Self:
        """Return the rows of all shards."""
        return type(self)(*ranks.joined(self))

    def orientation(self) -> Tensor:
        """Return the sign `(d,)` of each column's skew. A fit that uses it does not notice a negated column."""
        center, scale, _ = location_and_scale(self.x, self.weights)
        skew = self.weights @ ((self.x - center) / scale) ** 3
        return torch.where(skew < -1e-6 * self.weights.sum(), -1.0, 1.0).to(scale)

    def oriented(self) -> Self:
        """Return `canonical` rows in an order that does not depend on the signs of the columns either."""
        sign = self.orientation()
        turned = self._replace(x=self.x * sign).canonical()
        return turned._replace(x=turned.x * sign)

    def digest(self) -> str:
        """Return a label of the rows of all shards, by which a warm start knows that nothing has changed."""
        return "".join(self.collect(digest(self.tensors)))

    def distinct(self) -> tuple[Tensor, Tensor]:
        """Return the distinct inputs of `canonical` rows, and each row's position among them."""
        starts = torch.cat([self.x.new_ones(1, dtype=torch.bool), (self.x[1:] != self.x[:-1]).any(1)])
        return self.x[starts], starts.cumsum(0) - 1

    def canonical(self) -> Self:
        """Return the rows sorted, and with exact copies turned into weight.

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
    """Return `torch.unique(table, dim=0, return_inverse=True)`, sorting by one column at a time while ties last."""
    rank = torch.zeros(len(table), dtype=torch.long, device=table.device)
    for column in _sort_keys(table):
        keys, rank = torch.unique(rank * len(table) + torch.unique(column, return_inverse=True)[1], return_inverse=True)
        if len(keys) == len(table):
            break
    unique = table.new_empty(len(keys), table.shape[1])
    unique[rank] = table
    return unique, rank


def _sort_keys(table: Tensor) -> Iterator[Tensor]:
    """Yield the columns, with each block of indicators packed into one number that sorts as they do."""
    powers = table.new_tensor([2.0**bit for bit in reversed(range(_BITS))])
    for block in table.split(_BITS, dim=1):
        if block.shape[1] == _BITS and ((block == 0) | (block == 1)).all():
            yield (block * powers).sum(1)
        else:
            yield from block.T
