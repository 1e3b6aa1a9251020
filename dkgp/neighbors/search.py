"""Nearest-neighbour search in a kernel's metrics, among rows that may be added to."""

import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dkgp import linalg
from dkgp.neighbors.metric import Coordinates

# In more coordinates than this, a k-d tree visits most rows, and matrix products are faster.
MOST_TREE_COORDINATES = 12
# Rows on a grid tie. Each is moved by this share of its coordinates' size, so that rounding never decides between them.
_TIE_BREAK = 1e-10
_FAR = 1e30
# A tree takes in the next one unless it is this many times larger, so a row is indexed some log n times in all.
_MERGE = 8
_THREADED_QUERIES = 256
_PRODUCT_ENTRIES = 2**22


class Tree:
    """Euclidean neighbours among points z `(n, e)`."""

    def __init__(self, z: Tensor) -> None:
        self.z = z
        narrow = z.shape[1] <= MOST_TREE_COORDINATES
        self._tree = KDTree(z.cpu().numpy(), 32, balanced_tree=False, compact_nodes=False) if narrow else None

    def nearest(self, query: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the distances and indices `(m, k)` of up to `count` points for each query, the nearest first."""
        count = min(count, len(self.z))
        if self._tree is not None:
            workers = torch.get_num_threads() if len(query) >= _THREADED_QUERIES else 1
            found = self._tree.query(query.cpu().numpy(), count, workers=workers)
            distance, index = (torch.from_numpy(np.reshape(a, (len(query), count))).to(query.device) for a in found)
            return distance, index
        half, pieces = self.z.square().sum(1) / 2, []
        for part in linalg.blocks(len(query), _PRODUCT_ENTRIES // len(self.z)):
            pieces.append(torch.addmm(half, query[part], self.z.T, alpha=-1).topk(count, largest=False))
        partial, index = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return (2 * partial + query.square().sum(1, keepdim=True)).clamp_min(0).sqrt(), index


class _Space(NamedTuple):
    """One metric, and trees over consecutive runs of the rows."""

    coordinates: Coordinates
    trees: tuple[Tree, ...] = ()

    def extended(self, x: Tensor) -> "_Space":
        trees, z = list(self.trees), self.coordinates(x)
        z = z + _TIE_BREAK * z.abs().amax(1, keepdim=True) * _scatter(sum(len(tree.z) for tree in trees), z)
        while trees and len(trees[-1].z) < _MERGE * len(z):
            z = torch.cat([trees.pop().z, z])
        return self._replace(trees=(*trees, Tree(z)))

    def nearest(self, x: Tensor, count: int) -> Tensor:
        query = self.coordinates(x.flatten(0, -2)).nan_to_num().clamp(-_FAR, _FAR)
        query, start, found = query if x.ndim == 2 else query.unflatten(0, x.shape[:2]).mean(1), 0, []
        for tree in self.trees:
            distance, index = tree.nearest(query, count)
            found.append((distance, index + start))
            start += len(tree.z)
        if len(found) == 1:
            return found[0][1]
        distance, index = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        return index.gather(1, distance.argsort(dim=1, stable=True)[:, :count])


def _scatter(first: int, like: Tensor) -> Tensor:
    """Return fixed numbers in (0, 1) that look random, shaped `like` rows that are numbered from `first`."""
    cells = torch.arange(first * like.shape[1], first * like.shape[1] + like.numel(), device=like.device)
    return ((cells % 2_147_483_647 * 48_271 % 1_000_003) ** 2 % 1_000_003).view(like.shape).to(like) / 1_000_003


class Search:
    """Finds the rows that are nearest to any point, in several metrics by turns.

    Args:
        metrics: Maps to Euclidean coordinates.
        x: The rows, `(n, d)`.
    """

    @torch.no_grad()
    def __init__(self, metrics: list[Coordinates], x: Tensor) -> None:
        self._spaces = [_Space(one).extended(x) for one in metrics]

    @torch.no_grad()
    def extended(self, x: Tensor) -> Self:
        """Return a search over these rows too, which are numbered after the others."""
        other = copy.copy(self)
        other._spaces = [space.extended(x) for space in self._spaces]
        return other

    @torch.no_grad()
    def nearest(self, x: Tensor, count: int) -> Tensor:
        """Return the indices `(m, k)` of up to `count` distinct rows for each point of x `(m, d)`, the best first.

        For groups `(m, g, d)`, they are the nearest to each group's centre.
        """
        each = [space.nearest(x, count) for space in self._spaces]
        return each[0] if len(each) == 1 else first_distinct(torch.stack(each, 2).flatten(1), each[0].shape[1])


def first_distinct(index: Tensor, count: int) -> Tensor:
    """Return each row's first `count` distinct entries that are not negative, in their order, and then -1."""
    values, order = index.sort(dim=1, stable=True)
    repeated = torch.cat([values[:, :1] < 0, (values[:, 1:] == values[:, :-1]) | (values[:, 1:] < 0)], 1)
    dropped = torch.empty_like(repeated).scatter_(1, order, repeated)
    kept = dropped.to(torch.uint8).argsort(dim=1, stable=True)[:, :count]
    return index.masked_fill(dropped, -1).gather(1, kept)
