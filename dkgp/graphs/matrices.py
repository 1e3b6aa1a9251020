"""A kernel's values between all the nodes of a graph, held whole or as a low-rank term plus a diagonal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg


class NodeMatrix(ABC):
    """A positive semidefinite matrix that never changes, and so is shared by the copies of a kernel."""

    @abstractmethod
    def between(self, first: Tensor, second: Tensor, diag: bool) -> Tensor:
        """Return the entries `(..., n, m)` of nodes `(..., n)` and `(..., m)`, or with `diag` those of their pairs."""

    @abstractmethod
    def low_rank(self) -> "LowRank":
        """Return the same matrix by a factor."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as `None`: the matrix is far larger than the graph that it comes from."""
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Whole(NodeMatrix):
    """All the `values`, `(n, n)`."""

    values: Tensor

    def between(self, first: Tensor, second: Tensor, diag: bool) -> Tensor:
        return self.values[first, second] if diag else self.values[first[..., :, None], second[..., None, :]]

    def low_rank(self) -> "LowRank":
        return LowRank.of(linalg.root(self.values), self.values.diagonal())


@dataclass(frozen=True, eq=False)
class LowRank(NodeMatrix):
    """F Fᵀ + diag(s), where F is the `factor` `(n, M)` and s is the variance `(n,)` that it has `missed`."""

    factor: Tensor
    missed: Tensor

    @classmethod
    def of(cls, factor: Tensor, variances: Tensor) -> Self:
        """Return the matrix with that low-rank `factor`, and those `variances` on its diagonal."""
        return cls(factor, (variances - squared_lengths(factor)).clamp_min(0))

    @property
    def unexplained(self) -> float:
        """The share of the nodes' total variance that the factor misses."""
        missed = self.missed.sum()
        return (missed / (missed + squared_lengths(self.factor).sum())).nan_to_num().item()

    def between(self, first: Tensor, second: Tensor, diag: bool) -> Tensor:
        a, b, missed = self.factor[first], self.factor[second], self.missed[first]
        if diag:
            return (a * b).sum(-1) + missed * (first == second)
        return (a @ b.mT).addcmul_(missed[..., None], first[..., :, None] == second[..., None, :])

    def low_rank(self) -> "LowRank":
        return self


def squared_lengths(rows: Tensor) -> Tensor:
    """Return each row's squared length. With no gradient, it needs no copy of the rows."""
    return (rows * rows).sum(1) if rows.requires_grad else torch.linalg.vector_norm(rows, dim=1).square()
