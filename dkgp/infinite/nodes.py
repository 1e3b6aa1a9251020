"""A network's NNGP kernel or NTK between all the nodes of a graph: whole, or through inducing nodes.

One tile goes through the layers. Its rows are all the nodes. On a small graph so are its columns. On a large one the
columns are M inducing nodes, which also follow the nodes as M more rows, and each `Aggregate` uses the Nyström
approximation (Niu, Anitescu & Chen 2023). Unlike theirs, it carries on the variance that the approximation misses.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._native import infinite_width
from dkgp.graphs import Graph, LowRank, NodeMatrix, Whole
from dkgp.infinite.aggregate import Aggregate, GraphWalk
from dkgp.infinite.base import Covariance
from dkgp.infinite.evaluation import _COMPILED_WORK
from dkgp.infinite.network import Sequential

# By default a graph of up to this many nodes is exact.
_MOST_EXACT = 5000
# A larger one has as many inducing nodes as keep its tile within so many numbers, and within these limits.
_TILE_NUMBERS, _FEWEST_POINTS, _MOST_POINTS = 52_000_000, 64, 1024
# The tensors of the tile's size that are alive at once: for each kernel, and for an `Aggregate`.
_COPIES = 2
_JITTER = 1e-8

# Equal kernels, such as those of several outputs, share a matrix for as long as any of them holds it.
_in_use: WeakValueDictionary[tuple[object, ...], NodeMatrix] = WeakValueDictionary()


def default_points(nodes: int, tangent: bool) -> int:
    """Return the number of inducing nodes for a graph of that size. If it is all of them, the kernel is exact."""
    affordable = _TILE_NUMBERS // (nodes * (1 + tangent))
    return nodes if nodes <= _MOST_EXACT else min(_MOST_POINTS, max(_FEWEST_POINTS, affordable))


def between_nodes(
    net: Sequential, graph: Graph, tangent: bool, points: int, standardize: bool, device: torch.device
) -> NodeMatrix:
    """Return a kernel between all the nodes, in float64 and with no gradient.

    Args:
        net: A network that takes vectors.
        graph: The graph.
        tangent: Whether to give the NTK, and not the NNGP kernel.
        points: The number of inducing nodes. As many as there are nodes is exact.
        standardize: Whether the network sees standardised features.
        device: Where to compute it.
    """
    key = net, graph, tangent, points, standardize, device
    if (found := _in_use.get(key)) is None:
        what = f"The kernel between {graph.n_nodes:,} nodes and {points:,} inducing nodes"
        size = 8 * _COPIES * (2 + tangent) * graph.n_nodes * points
        linalg.require_memory(size, device, what, "Lower the kernel's n_inducing.")
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            found = _in_use[key] = _computed(net, graph, graph._inputs(standardize, device), tangent, points)
    return found


def _computed(net: Sequential, graph: Graph, x: Tensor, tangent: bool, points: int) -> NodeMatrix:
    first = len(list(itertools.takewhile(lambda layer: isinstance(layer, Aggregate), net.layers)))
    for _ in range(first):  # on the features themselves, which is cheaper and loses nothing
        x = graph._adjacency.times(x)
    chosen = None
    if points < len(x):
        chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")[:points].to(x.device)
        x = torch.cat([x, x[chosen]])
    net, x = Sequential(*net.layers[first:]), x / math.sqrt(x.shape[1])
    walk = _Pairs(net, graph, tangent, x.square().sum(1), chosen)
    tile = _matrices(net.propagate(_state([x @ x[-points:].T]), walk, False))[-1]
    variances = _matrices(walk.alone()[0])[-1][:, 0]
    if chosen is None:
        tile.diagonal().copy_(variances)
        return Whole(tile)
    return LowRank.of(_whitened(tile, points), variances[:-points])


def _state(kernels: Sequence[Tensor]) -> Covariance:
    """Return a matrix for the NNGP kernel, and any for the NTK, as a tile of vectors."""
    nngp, *ntk = (kernel.view(1, 1, 1, 1, 1, *kernel.shape) for kernel in kernels)
    return Covariance(nngp, ntk[0] if ntk else None, False)


def _matrices(state: Covariance) -> list[Tensor]:
    return [kernel.view(kernel.shape[-2:]) for kernel in (state.nngp, state.ntk) if kernel is not None]


def _whitened(tile: Tensor, points: int) -> Tensor:
    """Return the Nyström factor K_ti L⁻ᵀ of the nodes, where L Lᵀ = K_ii is the tile's last rows."""
    inducing = tile[-points:].clone()
    inducing.diagonal().add_(_JITTER * inducing.diagonal().mean() + 1e-290)
    return torch.linalg.solve_triangular(linalg.cholesky(inducing)[0], tile[:-points].T, upper=False).T


class _Alone(GraphWalk):
    """The pass of each row paired with itself. What follows an `Aggregate` must be told, as far as it is `known`.

    Attributes:
        before: The variances that reach each `Aggregate`.
    """

    def __init__(self, scales: Tensor, tangent: bool, known: list[list[Tensor]]) -> None:
        super().__init__(scales, tangent, False, None)
        self._known = iter(known)
        self.before: list[list[Tensor]] = []

    def aggregate(self, state: Covariance) -> Covariance:
        self.before.append([column[:, 0] for column in _matrices(state)])
        after = next(self._known, None)
        return state if after is None else _state([variances[:, None] for variances in after])


class _Pairs(GraphWalk):
    """The pass of the tile. Variances depend on its aggregations, so their cheap pass is repeated as those are made."""

    def __init__(self, net: Sequential, graph: Graph, tangent: bool, squares: Tensor, chosen: Tensor | None) -> None:
        scales = [(layer.weight_std**2, layer.bias_std**2) for layer in net.weighted]
        super().__init__(scales, tangent, True, [])
        self._scales = squares.new_tensor(scales)
        self._net, self._adjacency, self._squares, self._chosen = net, graph._adjacency, squares, chosen
        self._points, self._count = len(squares if chosen is None else chosen), itertools.count()
        self._after: list[list[Tensor]] = []
        if squares.is_cpu and len(squares) * self._points >= _COMPILED_WORK:
            self.loops = infinite_width.loops(squares.dtype)

    def alone(self) -> tuple[Covariance, _Alone]:
        """Return the rows' variances and their pass, which is right as far as the tile has come."""
        walk = _Alone(self._scales, self.tangent, self._after)
        return self._net.propagate(_state([self._squares[:, None]]), walk, False), walk

    def sides(self, state: Covariance, side: Callable[[Tensor], Tensor], cost: float = 1) -> tuple[Tensor, Tensor]:
        rows = self.alone()[1].records[next(self._count)]
        return rows, rows[..., -self._points :, :].mT

    def aggregate(self, state: Covariance) -> Covariance:
        tiles, before = _matrices(state), self.alone()[1].before[len(self._after)]
        self._after.append([self._aggregated(*pair) for pair in zip(tiles, before, strict=True)])
        return state

    def _aggregated(self, tile: Tensor, variances: Tensor) -> Tensor:
        """Overwrite one kernel's tile, and return its rows' new variances."""
        if self._chosen is None:
            return tile.copy_(self._adjacency.times(self._adjacency.times(tile).T)).diagonal().clone()
        points = self._points
        factor, variances = self._adjacency.averaged(_whitened(tile, points), variances[:-points])
        inducing = factor[self._chosen]
        torch.mm(factor, inducing.T, out=tile[:-points])
        torch.mm(inducing, inducing.T, out=tile[-points:])
        return torch.cat([variances, tile[-points:].diagonal()])
