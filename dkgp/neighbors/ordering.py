"""The order of Vecchia's conditionals, from coarse to fine and in blocks (Guinness 2018; Schäfer et al. 2021).

Rows are shuffled and cut into levels, each as large as all before it, so early rows are spread over all the data and
late ones fill in the detail. A level is cut into compact blocks. The rows of a block share one set of earlier
neighbours, and so one factorisation, which makes a conditional ten times cheaper than it would be by itself.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dkgp.neighbors.metric import Coordinates
from dkgp.neighbors.search import MOST_TREE_COORDINATES, Search, first_distinct

# A block's neighbours start with those among each of its rows' own nearest, since in many columns a block's centre is
# near none of its rows.
_OWN = 4
_MANY_QUERIES, _MANY_PAIRS = 120_000, 2e9
_ENTRIES = 2**22


class Blocks(NamedTuple):
    """Groups of rows, each with the rows that it is conditioned on.

    Attributes:
        index: For each block its neighbours and then its own rows, `(blocks, size)`. An empty place is -1.
        own: How many of a block's places are for its own rows.
        weight: How many blocks each stands for, `(blocks,)`, if only some of a level's were taken.
    """

    index: Tensor  # type: ignore[assignment]
    own: int
    weight: Tensor

    def take(self, which: Tensor | slice) -> "Blocks":
        """Return some of the blocks."""
        return Blocks(self.index[which], self.own, self.weight[which])

    @property
    def filled(self) -> Tensor:
        """The index, with one of a block's own rows in each empty place."""
        return self.index.where(self.index >= 0, self.index[:, -self.own :].amax(1, keepdim=True).clamp_min(0))


def partition(z: Tensor, rows: Tensor, depth: int) -> Tensor:
    """Halve some `rows` of z `(n, e)` along their widest coordinate, `depth` times. Return `(2**depth, size)`.

    The places that are left over are -1.
    """
    size = math.ceil(len(rows) / 2**depth)
    spare = size * 2**depth - len(rows)
    points = z[torch.cat([rows, rows[torch.arange(spare, device=rows.device) % len(rows)]])][None]
    index = torch.cat([rows, rows.new_full((spare,), -1)])[None]
    for _ in range(depth):
        widest = points[:, :: max(1, points.shape[1] // 256)].var(1, correction=0).argmax(1)
        order = points.take_along_dim(widest[:, None, None], 2)[..., 0].argsort(dim=1, stable=True)
        points = points.take_along_dim(order[..., None], 1).view(2 * len(index), -1, z.shape[1])
        index = index.gather(1, order).view(2 * len(index), -1)
    return index


def _candidates(search: Search, x: Tensor, own: Tensor, count: int, each: int) -> Tensor:
    """Return rows near blocks `own` `(blocks, size)` of x, with repeats: `each` for every row, then the centre's."""
    points = x[own.where(own >= 0, own.amax(1, keepdim=True).clamp_min(0))]
    central = search.nearest(points, count)
    if not each:
        return central
    return torch.cat([search.nearest(points.flatten(0, 1), each).view(*own.shape, -1).mT.flatten(1), central], 1)


def _joined(near: Tensor, own: Tensor, neighbors: int) -> Tensor:
    near = first_distinct(near, neighbors)
    return torch.cat([pad(near, (neighbors - near.shape[1], 0), value=-1), own], 1)


def _shape(total: int, neighbors: int) -> tuple[int, int]:
    """Return how often to halve so many rows for blocks of about half their neighbours, and the blocks' size."""
    depth = max(0, round(math.log2(total / max(1, neighbors / 2))))
    return depth, math.ceil(total / 2**depth)


def _own_count(queries: float, z: Tensor) -> int:
    """Return how many of their own nearest so many rows of z seek: none, if that would outlast the factorisations."""
    slow = queries * len(z) > _MANY_PAIRS if z.shape[1] > MOST_TREE_COORDINATES else queries > _MANY_QUERIES
    return 0 if slow and z.shape[1] > 3 else _OWN


def _at_once(own: int, x: Tensor) -> int:
    """Return how many blocks to find neighbours for at a time."""
    return max(1, _ENTRIES // (own * max(_OWN * 8, x.shape[1])))


@torch.no_grad()
def ordered_blocks(
    metrics: list[Coordinates], x: Tensor, neighbors: int, seed: int = 0, most: int | None = None, known: int = 0
) -> Blocks:
    """Order rows, and give each block its earlier neighbours.

    Args:
        metrics: The kernel's.
        x: Distinct inputs `(n, d)`.
        neighbors: The most for a block.
        seed: Shuffles the rows.
        most: Take only about this many blocks, from all the levels.
        known: The number of rows at the start of x that come before all others, and belong to no block.
    """
    total, device = len(x), x.device
    if total <= 1.5 * neighbors + 1:
        return Blocks(torch.arange(total, device=device)[None], total - known, x.new_ones(1))
    shuffled = torch.randperm(total - known, generator=torch.Generator().manual_seed(seed)) + known
    shuffled = torch.cat([torch.arange(known), shuffled]).to(device)
    x, (depth, own) = x[shuffled], _shape(total - known, neighbors)
    z, levels = metrics[0](x), [(known, 0), *((known + own * 2**level, level) for level in range(depth))]
    quotas, index, weights = _quotas([2**level for _, level in levels], most), [], []
    each = _own_count(own * sum(quotas), z)
    for (start, level), quota in zip(levels, quotas, strict=True):
        if (stop := min(total, start + own * 2**level)) <= start:
            break
        members = partition(z, torch.arange(start, stop, device=device), level)
        members = pad(members, (own - members.shape[1], 0), value=-1)
        # A row is earlier than a block if its own block comes first. The last entry serves the empty places.
        place = torch.full((stop + 1,), -1, device=device)
        place[members] = torch.arange(len(members), device=device)[:, None]
        step = max(1.0, len(members) / quota)
        taken = ((torch.arange(min(quota, len(members)), device=device) + 0.5) * step).long()
        search = Search(metrics, x[:stop])
        for part in taken.split(_at_once(own, x)):
            near = _candidates(search, x, members[part], 2 * (neighbors + own), each)
            index.append(_joined(near.where(place[near] < part[:, None], -1), members[part], neighbors))
        weights.append(x.new_full((len(taken),), step))
    found = torch.cat(index)
    return Blocks(shuffled[found].where(found >= 0, -1), own, torch.cat(weights))


@torch.no_grad()
def surrounded_blocks(metrics: list[Coordinates], x: Tensor, neighbors: int) -> Blocks:
    """Cut the rows of x into blocks with no order, so that each has its neighbours on all sides."""
    rows = torch.arange(len(x), device=x.device)
    if len(x) <= 1.5 * neighbors + 1:
        return Blocks(rows[None], len(x), x.new_ones(1))
    z, (depth, own), search, index = metrics[0](x), _shape(len(x), neighbors), Search(metrics, x), []
    for members in partition(z, rows, depth).split(_at_once(own, x)):
        near = _candidates(search, x, members, neighbors + own, _own_count(len(x), z))
        # Its own rows go first, so that their repeats are dropped. Empty places are told apart, so that they stay.
        marked = members.where(members >= 0, len(x) + torch.arange(own, device=x.device))
        index.append(
            _joined(first_distinct(torch.cat([marked, near], 1), own + neighbors)[:, own:], members, neighbors)
        )
    return Blocks(found := torch.cat(index), own, x.new_ones(len(found)))


def _quotas(counts: list[int], most: int | None) -> list[int]:
    """Share out about `most` blocks among levels that have so many.

    The fine levels have most of the weight, but only the coarse ones tell the range, so a share grows slowly with size.
    """
    scale = float(max(counts))
    while True:
        quotas = [min(count, math.ceil(scale * count ** (1 / 3))) for count in counts]
        if most is None or sum(quotas) <= max(most, len(counts)):
            return quotas
        scale *= 0.95
