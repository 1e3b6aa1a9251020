"""An undirected graph with features at its nodes."""

from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_finite
from dkgp.graphs.adjacency import Adjacency
from dkgp.storage import digest

_CPU = torch.device("cpu")


class Graph:
    """An undirected graph with features at its nodes. A model on it takes node numbers as X, of shape `(m, 1)`.

    The graph holds every node, with or without a label, and never changes. It is saved with any model that uses it.

    Args:
        edges: Pairs of node numbers `(e, 2)`. An edge counts once, however often and in whichever direction it is
            listed. Self-loops are ignored, since aggregation gives every node one. A node needs no edge.
        features: Numbers `(n, d)`, dense or sparse, whose row i describes node i.

    Example:
        >>> import dkgp
        >>> graph = dkgp.Graph([[0, 1], [1, 0], [1, 2]], [[0.5], [1.0], [2.0], [0.0]])
        >>> graph.n_nodes, graph.edges.tolist()
        (4, [[0, 1], [1, 2]])
    """

    def __init__(self, edges: Any, features: Any) -> None:
        with torch.inference_mode(False):
            self._features = _read_features(features)
            pairs, count = self._read_edges(edges).sort(1).values, self.n_nodes
            keys = (pairs[:, 0] * count + pairs[:, 1])[pairs[:, 0] != pairs[:, 1]].unique()
            self._edges = torch.stack([keys // count, keys % count], 1)
            self._adjacency = Adjacency.of(self._edges, count)

    @property
    def n_nodes(self) -> int:
        """The number of nodes, n."""
        return len(self._features)

    @property
    def edges(self) -> Tensor:
        """The distinct edges `(e, 2)`, in order, each with its smaller node first."""
        return self._edges

    @property
    def features(self) -> Tensor:
        """The features `(n, d)`: float32 if that holds them exactly, and otherwise float64."""
        return self._features

    def _read_edges(self, edges: Any) -> Tensor:
        if hasattr(edges, "tocoo"):
            raise TypeError("edges must be pairs of nodes, not a matrix. Pass np.column_stack(matrix.nonzero()).")
        pairs = as_float64("edges", edges, _CPU).detach()
        pairs = pairs if pairs.numel() else pairs.reshape(0, 2)
        if pairs.ndim != 2 or pairs.shape[1] != 2:
            remedy = "Pass edges.T." if pairs.ndim == 2 and len(pairs) == 2 else "List each edge's two node numbers."
            raise ValueError(f"edges must have shape (e, 2), not {tuple(pairs.shape)}. {remedy}")
        return self._numbers("edges", pairs, "Number the nodes from 0, and give features a row for each.")

    def _nodes(self, x: Tensor) -> Tensor:
        """Return the node numbers `(...)` that are in rows `(..., 1)`, or refuse the rows."""
        if x.shape[-1] != 1:
            raise ValueError(
                f"A model on a graph reads one column of node numbers, but X has {x.shape[-1]} encoded columns. Pass "
                "nodes[:, None], with none missing; the features belong in the Graph. In a wider table, give a "
                "kernel its column by columns=."
            )
        if x.requires_grad:
            raise ValueError(
                "X holds the numbers of a graph's nodes, which have no gradient. Compare nodes by predict."
            )
        return self._numbers("X", x, "Pass node numbers, and build the Graph with every node.")[..., 0]

    def _numbers(self, name: str, values: Tensor, remedy: str) -> Tensor:
        if (bad := ~((values >= 0) & (values < self.n_nodes) & (values == values.round()))).any():
            raise ValueError(
                f"{name} has {values[bad][0].item():.15g}, which names no node: the graph's are 0 to "
                f"{self.n_nodes - 1}. {remedy}"
            )
        return values.long()

    def _inputs(self, standardize: bool, device: torch.device) -> Tensor:
        """Return a float64 copy of the features, whose mean square is 1 if they are standardised.

        A column that is mostly zeros, such as a word's, keeps its zeros. Its other entries are scaled to its inverse
        document frequency, since its standard deviation would make the rarest words far the loudest. If nothing
        varies, all become 1.
        """
        what, remedy = f"The features of {self!r}", "Use fewer features, such as their principal components."
        linalg.require_memory(24 * self._features.numel(), device, what, remedy)
        x = self._features.to(device, torch.float64, copy=True)
        if not standardize:
            return x
        x /= x.abs().amax(0).clamp_min(1e-300)
        is_dense = 2 * (used := x.count_nonzero(0)) > len(x)
        x -= x.mean(0) * is_dense
        scale = (x.square().sum(0) / used.where(~is_dense, len(x))).sqrt()
        rarity = torch.where(is_dense, 1.0, 1 + (len(x) / used.to(x)).log())
        x *= torch.where(scale > 1e-12, rarity / scale, 0.0)
        return x.div_(size) if (size := x.square().mean().sqrt()) else x.fill_(1.0)

    @cached_property
    def _digest(self) -> str:
        return digest([self._edges, self._features])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self is other or self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        sizes = f"{self.n_nodes:,} nodes, {len(self._edges):,} edges, {self._features.shape[1]:,} features"
        return f"Graph({sizes}, id {self._digest[:8]})"

    def _to_state(self) -> dict[str, Any]:
        return {"edges": self._edges, "features": self._features}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Graph":
        graph = cls(**state)
        return _loaded.setdefault(graph._digest, graph)


# A file names its graph in many places, which get one object.
_loaded: WeakValueDictionary[str, Graph] = WeakValueDictionary()


def _read_features(features: Any) -> Tensor:
    if hasattr(features, "toarray") or getattr(features, "layout", torch.strided) != torch.strided:
        what = f"A dense copy of features, of shape {tuple(features.shape)},"
        linalg.require_memory(24 * int(np.prod(features.shape)), _CPU, what, "Reduce them first, as by TruncatedSVD.")
        features = features.to_dense() if isinstance(features, Tensor) else features.toarray()
    values = as_float64("features", features, _CPU).detach()
    if values.ndim != 2 or not values.numel():
        raise ValueError(
            f"features must have shape (n, d), with a row for each node, not {tuple(values.shape)}. For one feature, "
            "pass features[:, None]; for none, np.eye(n)."
        )
    check_finite("features", values)
    return single if (single := values.float()).double().equal(values) else values.clone()


def check_graph(graph: Any) -> Graph:
    """Require the argument `graph` to be a `Graph`."""
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a dkgp.Graph, not {type(graph).__name__}. Pass dkgp.Graph(edges, features).")
    return graph
