"""The layer that mixes each node of a graph with its neighbours (Kipf & Welling 2017; Niu, Anitescu & Chen 2023)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dkgp.graphs import Graph, check_graph
from dkgp.infinite.base import Covariance, Draw, Layer, Signal, Walk

_NEEDS_GRAPH = "needs a graph. Pass graph= to kernels.NNGP or kernels.NTK, or to the network's finite."


class GraphWalk(Walk):
    """A pass in which the rows are all the nodes of a graph."""

    def aggregate(self, state: Covariance) -> Covariance:
        """Map each kernel K to Â K Â."""
        raise NotImplementedError


@dataclass(frozen=True)
class Aggregate(Layer):
    """Mixes each node's units with its neighbours', by Â = D^-1/2 (A + I) D^-1/2. A `Dense` after it makes a GCN layer.

    A is the adjacency matrix of the `graph` that `kernels.NNGP`, `kernels.NTK` or `finite` is given, and D has the row
    sums of A + I. An isolated node keeps its units.
    """

    def output(self, signal: Signal, place: str) -> Signal:
        if signal.image is not None:
            raise self.refusal(place, "takes a vector at each node, so it cannot share a network with image layers.")
        return signal

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        if not isinstance(walk, GraphWalk):
            raise ValueError(f"Aggregate {_NEEDS_GRAPH}")
        return walk.aggregate(state)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        raise ValueError(f"Aggregate {_NEEDS_GRAPH}")


class FiniteAggregate(nn.Module):
    """`Aggregate` at finite width. Its input has a row for every node of the graph, in order."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, x: Any) -> Tensor:
        x = torch.as_tensor(x)
        if len(x) not in (0, self.graph.n_nodes):
            raise ValueError(
                f"Aggregate needs a row for each of the graph's {self.graph.n_nodes:,} nodes, but got {len(x):,}. "
                "Pass graph.features, and pick nodes from the result."
            )
        return self.graph._adjacency.times(x if x.is_floating_point() else x.double()) if len(x) else x

    def extra_repr(self) -> str:
        return repr(self.graph)


@dataclass(frozen=True)
class _OnGraph(Aggregate):
    graph: Graph

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return FiniteAggregate(self.graph)

    def __repr__(self) -> str:
        return "Aggregate()"


def on_graph(net: Layer, graph: Any) -> Any:
    """Return a copy of a network whose `Aggregate` layers can be built at finite width, on that graph."""
    bound = _OnGraph(check_graph(graph))
    return net.replacing(lambda layer: bound if isinstance(layer, Aggregate) else layer)


def require_no_graph(net: Layer) -> None:
    """Refuse a network that has an `Aggregate`."""
    if any(isinstance(layer, Aggregate) for layer in net.parts()):
        raise ValueError(f"net has an Aggregate, which {_NEEDS_GRAPH}")
