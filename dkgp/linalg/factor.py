"""A Cholesky factor that grows by rows without being recomputed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dkgp.linalg.batches import broadcast, concatenate


def _solve_triangular(matrix: Tensor, rhs: Tensor, upper: bool) -> Tensor:
    """Solve a triangular system. Extra batch dimensions on the right count as columns, so no matrix is copied."""
    rhs, extra = rhs.expand(*broadcast(matrix.shape[:-2], rhs.shape[:-2]), -1, -1), rhs.ndim - matrix.ndim
    if extra <= 0:
        return torch.linalg.solve_triangular(matrix, rhs, upper=upper)
    leading, trailing = tuple(range(extra)), tuple(range(-extra - 1, -1))
    columns = rhs.movedim(leading, trailing)
    flat = columns.reshape(*columns.shape[: -extra - 1], math.prod(columns.shape[-extra - 1 :]))
    return torch.linalg.solve_triangular(matrix, flat, upper=upper).reshape(columns.shape).movedim(trailing, leading)


@dataclass(frozen=True, eq=False)
class Factor:
    """A lower triangular L, held as `[[head, 0], [cross, corner]]`, where `head` is again a `Factor`.

    Rows that are added in batches (the fantasy observations of a look-ahead) get a block of their own,
    so the large head stays shared between them. Other rows are merged into the last block.
    """

    corner: Tensor
    cross: Tensor | None = None
    head: "Factor | None" = None

    @property
    def diagonal(self) -> Tensor:
        """The diagonal of L, `(..., n)`."""
        own = self.corner.diagonal(dim1=-2, dim2=-1)
        return own if self.head is None else concatenate([self.head.diagonal, own], -1, core=1)

    def solve(self, rhs: Tensor) -> Tensor:
        """Return L⁻¹ rhs, for rhs `(..., n, m)`."""
        if self.head is None or self.cross is None:
            return _solve_triangular(self.corner, rhs, upper=False)
        split = self.cross.shape[-1]
        top = self.head.solve(rhs[..., :split, :])
        bottom = _solve_triangular(self.corner, rhs[..., split:, :] - self.cross @ top, upper=False)
        return concatenate([top, bottom], -2, core=2)

    def solve_transposed(self, rhs: Tensor) -> Tensor:
        """Return L⁻ᵀ rhs, for rhs `(..., n, m)`."""
        if self.head is None or self.cross is None:
            return _solve_triangular(self.corner.mT, rhs, upper=True)
        split = self.cross.shape[-1]
        bottom = _solve_triangular(self.corner.mT, rhs[..., split:, :], upper=True)
        top = self.head.solve_transposed(rhs[..., :split, :] - self.cross.mT @ bottom)
        return concatenate([top, bottom], -2, core=2)

    def extend(self, cross: Tensor, corner: Tensor) -> "Factor":
        """Return the factor with k more rows: `cross` `(..., k, n)`, then the triangle `corner` `(..., k, k)`."""
        if corner.shape[:-2] != self.corner.shape[:-2]:
            return Factor(corner, cross, self)
        size, more = self.corner.shape[-1], corner.shape[-1]
        split = cross.shape[-1] - size
        merged = torch.nn.functional.pad(self.corner, (0, more, 0, more))
        merged[..., size:, :size] = cross[..., split:]
        merged[..., size:, size:] = corner
        if self.cross is None:
            return Factor(merged)
        return Factor(merged, concatenate([self.cross, cross[..., :split]], -2, core=2), self.head)
