"""The errors of local predictions, and their covariance under the exact prior."""

from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.evaluation import cross

# Sets of points are handled together while their neighbours have no more pairs than this.
_PAIRS_TOGETHER = 2**17
_TILE_ENTRIES, _MOST_ENTRIES = 2**21, 2**24


class Stencil(NamedTuple):
    """For each point x, the sum `own` · f(x) − Σ weights · y[index] over some observed rows.

    Attributes:
        x: The points, `(sets, m, d)`.
        index: The rows, `(sets, m, k)`.
        weights: Their weights, `(sets, m, k)`.
        own: The weight of the function's value at the point itself.
    """

    x: Tensor
    index: Tensor  # type: ignore[assignment]
    weights: Tensor
    own: float = 1.0

    def halves(self, dim: int) -> list["Stencil"]:
        """Cut the sets (`dim` 0) or the points (`dim` 1) in two."""
        pieces = zip(*(part.chunk(2, dim) for part in self[:3]), strict=True)
        return [Stencil(x, index, weights, self.own) for x, index, weights in pieces]


class _Gathered(NamedTuple):
    """A stencil over its own list of inputs: the distinct rows that it reads, and then its points."""

    rows: Tensor
    inputs: Tensor
    places: Tensor
    weights: Tensor

    @classmethod
    def of(cls, stencil: Stencil, observed: Tensor) -> "_Gathered":
        x, index, weights = (part.flatten(0, 1) for part in stencil[:3])
        rows, places = index.unique(return_inverse=True)
        places = torch.column_stack([places, len(rows) + torch.arange(len(x), device=x.device)])
        weights = torch.column_stack([-weights, weights.new_full((len(x),), stencil.own)])
        return cls(rows, torch.cat([observed[rows], x]), places, weights)

    def __matmul__(self, values: Tensor) -> Tensor:
        """Apply the stencil to each column of values at its inputs."""
        if len(values) <= 16 * self.places.shape[1]:
            return values.new_zeros(len(self.places), len(values)).scatter(1, self.places, self.weights) @ values
        parts = linalg.blocks(len(self.places), _TILE_ENTRIES // (self.places.shape[1] * values.shape[1]))
        return torch.cat([(self.weights[part, None] @ values[self.places[part]])[:, 0] for part in parts])


def covariance(kernel: gpytorch.kernels.Kernel, observed: Tensor, noise: Tensor, a: Stencil, b: Stencil) -> Tensor:
    """Return the covariance `(sets, m, m′)` of two stencils over rows at `observed` `(n, d)` with `noise` `(n,)`.

    It takes a kernel entry for each pair of distinct rows that the two read.
    """
    first, second = _Gathered.of(a, observed), _Gathered.of(b, observed)
    if len(a.x) > 1 and len(first.inputs) * len(second.inputs) > _PAIRS_TOGETHER:
        pairs = zip(a.halves(0), b.halves(0), strict=True)
        return torch.cat([covariance(kernel, observed, noise, *pair) for pair in pairs])
    if b.x.shape[1] > 1 and len(first.places) * len(second.inputs) > _MOST_ENTRIES:
        return torch.cat([covariance(kernel, observed, noise, a, half) for half in b.halves(1)], -1)
    shared = torch.isin(second.rows, first.rows).nonzero()[:, 0]
    where, tiles = torch.searchsorted(first.rows, second.rows[shared]), []
    for part in linalg.blocks(len(second.inputs), max(32, _TILE_ENTRIES // len(first.inputs))):
        inside = (part.start <= shared) & (shared < part.stop)
        same_row = where[inside], shared[inside] - part.start
        tile = cross(kernel, first.inputs, second.inputs[part])
        tiles.append(first @ tile.index_put(same_row, noise[second.rows[shared[inside]]], accumulate=True))
    whole = (second @ torch.cat(tiles, 1).T.contiguous()).view(*b.x.shape[:2], *a.x.shape[:2])
    return whole.diagonal(dim1=0, dim2=2).permute(2, 1, 0)
