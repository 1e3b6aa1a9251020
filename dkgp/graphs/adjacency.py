"""Products with Â = D^-1/2 (A + I) D^-1/2 (Kipf & Welling 2017), in time linear in the edges."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from dkgp.graphs.matrices import LowRank, squared_lengths


class Adjacency(NamedTuple):
    """A symmetric matrix in compressed sparse rows.

    Attributes:
        starts: Where each node's entries start, `(n,)`.
        neighbors: The column of each entry.
        weights: Its value.
    """

    starts: Tensor
    neighbors: Tensor
    weights: Tensor

    @classmethod
    def of(cls, edges: Tensor, count: int) -> Self:
        """Return Â for `count` nodes, given `edges` `(e, 2)` that list each pair of different nodes at most once."""
        loops = torch.arange(count, device=edges.device)[:, None].expand(-1, 2)
        pairs = torch.cat([edges, edges.flip(1), loops])
        rows, columns = pairs[(pairs[:, 0] * count + pairs[:, 1]).argsort()].T.contiguous()
        degrees = rows.bincount(minlength=count)
        return cls(degrees.cumsum(0) - degrees, columns, (degrees[rows] * degrees[columns]).double().rsqrt())

    def times(self, values: Tensor) -> Tensor:
        """Return the product with `values` `(n, k)`, on their device and in their precision."""
        return _Product.apply(values, self)

    def averaged(self, features: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Aggregate a Gram matrix of which only a low-rank part and the diagonal are known.

        What the low-rank part misses is taken as independent between nodes.

        Args:
            features: The factor `(n, M)` of that part.
            variances: The diagonal `(n,)`.

        Returns:
            The same two for Â G Â.
        """
        missed = LowRank.of(features, variances).missed
        features, squares = self.times(features), self._replace(weights=self.weights.square())
        return features, squared_lengths(features) + squares.times(missed[:, None])[:, 0]


class _Product(torch.autograd.Function):
    """A weighted bag of embeddings is a sparse product. Torch's own compressed tensors are in beta, and warn of it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: Adjacency) -> Tensor:
        ctx.matrix = matrix
        starts, neighbors = matrix.starts.to(values.device), matrix.neighbors.to(values.device)
        table, weights = values.detach().contiguous(), matrix.weights.to(values)
        return embedding_bag(neighbors, table, starts, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.times(grad), None
