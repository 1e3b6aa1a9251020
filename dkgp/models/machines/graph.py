"""The layers of a graph deep kernel machine (Anson, Milsom & Aitchison 2024).

Every node of the graph is a data point, so the blocks are `(n, M)` and `(n,)`. Inducing points have no neighbours, and
covariances between nodes are never held.
"""

import math

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_count
from dkgp.gram import Blocks
from dkgp.graphs import Graph
from dkgp.models.limits import require_layer
from dkgp.models.machines.layers import MachineLayer, check_points
from dkgp.models.processes.layers import identity, jittered

# The mixes start this far from the identity.
_SHAKE = 0.3


class NodeLayer(nn.Module):
    """The input layer for a graph: the mean products between its nodes' features and learned inducing features.

    Args:
        graph: The graph.
        points: Where those start, `(M, d)`, on the scale on which the layer sees the features.
        standardize: Whether it sees them standardised.
    """

    # An entry for the one column of node numbers, by which a batch is checked.
    center: Tensor
    _features: Tensor | None = None

    def __init__(self, graph: Graph, points: Tensor, standardize: bool) -> None:
        super().__init__()
        self.graph, self.standardize, self.raw_points = graph, standardize, nn.Parameter(points)
        self.register_buffer("center", points.new_zeros(1))

    def forward(self, dtype: torch.dtype) -> Blocks:
        """Return the first Gram blocks of all the nodes, with the data's in the precision `dtype`."""
        points, x = self.raw_points, self._features
        if x is None or (x.dtype, x.device) != (dtype, points.device):
            with torch.inference_mode(False):
                x = self._features = self.graph._inputs(self.standardize, points.device).to(dtype)
        width = x.shape[1]
        t = torch.linalg.vector_norm(x, dim=1).square() / width
        return Blocks(points @ points.T / width, linalg.times(x, (points.T / width).to(x)), t)

    def pick(self, blocks: Blocks, x: Tensor) -> Blocks:
        """Return the `blocks` of the nodes that `x` `(m, 1)` names, from those of all."""
        nodes = self.graph._nodes(x)
        return Blocks(blocks.ii, blocks.ti.index_select(0, nodes), blocks.t.index_select(0, nodes))


class GraphConvLayer(MachineLayer):
    """A graph convolution with a skip connection: K becomes (K + Â K Â) / 2.

    Each new inducing point has a part that meets a node's own features and a part that meets its neighbourhood's. Both
    are learned mixes of the old inducing points, so a Gram layer can set a node against neighbours that differ from it.

    Args:
        graph: The graph.
        n_inducing: The number of inducing points, M.
    """

    def __init__(self, graph: Graph, n_inducing: int) -> None:
        super().__init__()
        self.graph, self.n_inducing = graph, check_count("n_inducing", n_inducing)
        require_layer("GraphConvLayer", 32 * self.n_inducing**2, n_inducing=n_inducing)
        noise = torch.randn(n_inducing, 2 * n_inducing, dtype=torch.float64)
        self.mixing = nn.Parameter(identity(noise).repeat(1, 2) + noise * (_SHAKE / math.sqrt(n_inducing)))

    def forward(self, blocks: Blocks) -> tuple[Blocks, float]:
        check_points(self, self.n_inducing, blocks)
        (own, near), (ii, ti, t) = self.mixing.chunk(2, 1), blocks
        lower, inverse, _ = linalg.cholesky_and_inverse(jittered(blocks))
        w, variances = self.graph._adjacency.averaged(linalg.times(ti, inverse.T.to(ti)), t)
        ti = linalg.times(ti, (own.T / 2).to(ti)) + linalg.times(w, ((near @ lower).T / 2).to(w))
        return Blocks((own @ ii @ own.T + near @ ii @ near.T) / 2, ti, (t + variances) / 2), 0.0


class NodeFeatures(nn.Module):
    """A trained graph machine as a network, which looks up each node's `InducingFeatures`.

    Args:
        graph: The graph.
        table: Those of all its nodes, `(n, M + 1)`.
        factor: L `(M, M)`, where L Lᵀ is the output kernel's inducing block.
    """

    table: Tensor
    factor: Tensor

    def __init__(self, graph: Graph, table: Tensor, factor: Tensor) -> None:
        super().__init__()
        self.graph = graph
        self.register_buffer("table", table)
        self.register_buffer("factor", factor)

    def lower(self, x: Tensor) -> Tensor:
        """Return L, which is the same whatever the inputs `x`."""
        return self.factor

    def forward(self, x: Tensor) -> Tensor:
        return self.table[self.graph._nodes(x)]
