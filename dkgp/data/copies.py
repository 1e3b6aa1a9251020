"""Rows that are copies of one another up to rounding, made into exact copies.

Two exports of one table, of which one went through float32 or text, look like pairs of readings that agree to six
digits, and so would drive a learned noise to zero. Closeness alone does not make a copy, since the rows of a dense
series are as close. So rows are hashed into cells, from coarse to fine, and those of a cell are copies only if each
value is a rounding of the other's, if no other row is there, and if most shared cells are like that.
"""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from dkgp import linalg
from dkgp.data.dataset import Dataset
from dkgp.data.holdout import fingerprints

# The cells' widths, relative to the values. Each grid is shifted, so rows that one parts share a cell of the next.
_WIDTHS = 1e-3, 1e-3, 2e-4, 2e-4, 4e-5, 4e-5, 8e-6, 8e-6, 1.6e-6, 1.6e-6
# A wider table's columns are averaged into this many, for the cells alone.
_AXES = 6
# The significant digits of text, counted from a column's usual size where a value is smaller than that.
_FEWEST_DIGITS, _MOST_DIGITS = 5, 15
# Differences below these shares of a column's range, or of its usual size, need not look like rounding.
_OF_RANGE, _OF_SIZE = 3e-8, 1e-14
# No rounding moves a value by more than this share of itself.
_OF_VALUE = 0.05
# The share of the shared cells that must hold copies. If they are few, no value may move far towards the next row's.
_MAJORITY, _FEW, _OF_SPACING = 0.75, 10, 0.02
_BLOCK_ENTRIES = 2**18


def snapped(data: Dataset) -> Dataset:
    """Return the rows, with each that is a rounded copy replaced by its most precise version. Weights stay.

    The time is n log n, and the result does not depend on the order of the rows.
    """
    if data.x.ndim != 2 or len(data.x) < 2:
        return data
    table = _Table([part.reshape(len(part), -1) for part in (data.x, data.y, data.noise) if part is not None])
    links = _links(table)
    if not links.size:
        return data
    index = torch.from_numpy(_originals(table, links)).to(data.x.device)
    return data.take(index)._replace(weights=data.weights)


class _Table:
    """Tensors side by side, which are read a block of rows at a time.

    Attributes:
        size: A power of two near each column's mean magnitude.
        span: Each column's range.
        places: Coordinates `(n, k)` in which a relative change of the values is a distance.
    """

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts, self.count, self.width = parts, len(parts[0]), sum(part.shape[1] for part in parts)
        blocks = self.blocks(self.count)
        each = [(one.abs().sum(0), one.amin(0), one.amax(0)) for one in map(self._finite, blocks)]
        total, low, high = (torch.stack(column) for column in zip(*each, strict=True))
        size = (total.sum(0) / self.count).clamp(1e-290, 1e290).log2().round().exp2()
        self.size, self.span = size.numpy(), (high.amax(0) - low.amin(0)).numpy()
        axes = min(self.width, _AXES)
        shares = 1 + torch.rand(self.width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        mixing = torch.eye(axes, dtype=torch.float64)[torch.arange(self.width) % axes] * shares[:, None]
        mixing /= mixing.sum(0)
        places = (((one := self._finite(rows)).abs() / size).log1p().copysign(one) @ mixing for rows in blocks)
        self.places = linalg.in_rows(places, self.count).numpy()

    def blocks(self, count: int) -> list[slice]:
        return list(linalg.blocks(count, max(1, _BLOCK_ENTRIES // self.width)))

    def _read(self, rows: slice | np.ndarray) -> Tensor:
        return torch.cat([part[rows].detach().cpu().double() for part in self._parts], 1)

    def _finite(self, rows: slice | np.ndarray) -> Tensor:
        return self._read(rows).nan_to_num(0, 0, 0)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._read(rows).numpy()

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Return a hash of each of some rows."""
        return np.concatenate([fingerprints(self._finite(rows[part])).numpy() for part in self.blocks(len(rows))])


def _links(table: _Table) -> np.ndarray:
    """Return pairs `(2, k)` of rows that are copies, but not exact ones."""
    rng, rows, found = np.random.default_rng(0), np.arange(table.count), [np.empty((2, 0), np.int64)]
    undecided = np.zeros(table.count, bool)
    for step, width in enumerate(_WIDTHS):
        members, cells = _shared_cells(table.places[rows], width, rng)
        if len(members):
            links, crowded = _copies_in_cells(table, rows[members], cells, width)
            found.append(links)
            undecided[crowded] = True
        if step % 2:
            rows, undecided = np.flatnonzero(undecided), np.zeros_like(undecided)
            if not len(rows):
                break
    return np.concatenate(found, 1)


def _shared_cells(places: np.ndarray, width: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that share a cell of a randomly shifted grid, cell by cell, and the number of each one's cell."""
    axes = places.shape[1]
    hashes = np.floor(places / width + rng.random(axes)).astype(np.int64) @ rng.integers(2**62, size=axes)
    order = np.argsort(hashes)
    same = np.diff(hashes[order]) == 0
    shared = np.r_[same, False] | np.r_[False, same]
    return order[shared], np.cumsum(np.r_[True, ~same][shared]) - 1


def _copies_in_cells(table: _Table, rows: np.ndarray, cells: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of copies among rows that share cells, and the rows of the other cells that differ at all."""
    starts, keys = np.flatnonzero(np.diff(cells, prepend=-1)), table.keys(rows)
    first = np.empty(len(starts), np.int64)
    is_least = keys == np.minimum.reduceat(keys, starts)[cells]
    first[cells[is_least]] = rows[is_least]
    others = first[cells]

    def anywhere(marks: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(marks, starts)

    apart = ~is_least & (np.abs(table.places[rows] - table.places[others]).max(1) > width / 4)
    varied, moves = anywhere(~is_least), np.zeros(len(rows))
    if (varied & ~anywhere(apart)).sum() < _MAJORITY * varied.sum():
        return np.empty((2, 0), np.int64), rows[varied[cells]]
    # Two roundings of one row need not be roundings of each other, so all are compared with the most precise.
    doubtful = np.flatnonzero((varied & ~anywhere(apart))[cells])
    others[doubtful] = _most_precise(table, rows[doubtful], cells[doubtful])
    for part in table.blocks(len(doubtful)):
        some = doubtful[part]
        moves[some] = _moves(table, table[rows[some]], table[others[some]])
    copies = varied & ~anywhere(apart | np.isinf(moves))
    if copies.sum() < _FEW:
        copies &= ~anywhere(moves > _OF_SPACING / table.count)
    copies &= copies.sum() >= _MAJORITY * varied.sum()
    linked = copies[cells] & (rows != others)
    return np.stack([rows[linked], others[linked]]), rows[(varied & ~copies)[cells]]


def _moves(table: _Table, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the largest difference within each pair of rows over its column's range, or ∞ if it is no rounding."""
    row, column = np.nonzero((a != b) & ~(np.isnan(a) & np.isnan(b)))
    moves, size, span = np.zeros(len(a)), table.size[column], table.span[column]
    a, b = a[row, column], b[row, column]
    with np.errstate(all="ignore"):
        gap = np.abs(a - b)
        fits = gap <= _OF_RANGE * span
        for one, other in (a, b), (b, a):
            left = np.flatnonzero(~fits)
            fits[left] = _is_rounding(one[left], other[left], size[left])
        fits = (fits & (gap <= _OF_VALUE * np.abs(a))) | (gap <= _OF_SIZE * size)
        # A column may be constant but for the rounding.
        np.maximum.at(moves, row, np.where(fits & np.isfinite(gap), np.where(gap < span, gap / span, 0), np.inf))
    return moves


def _is_rounding(rounded: np.ndarray, value: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return where a value has been rounded to float32, to some decimal digits, or to one and then the other."""
    single, own = value.astype(np.float32).astype(float), rounded.astype(np.float32).astype(float)
    found = rounded == single
    left = np.flatnonzero(~found)
    rounded, value, single, own = rounded[left], value[left], single[left], own[left]
    half, ulp = 0.5001 * _last_place(rounded, size[left]), np.spacing(np.abs(value).astype(np.float32))
    from_single = (np.abs(rounded - single) <= half) & ((own == single) | (ulp < half))
    found[left] = from_single | (np.abs(rounded - value) <= half + np.where((value == single) & (ulp < half), ulp, 0))
    return found


def _last_place(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the unit of each value's last decimal digit, or 0 if it has as many as float64 holds."""
    unit = 10.0 ** (np.floor(np.log10(np.maximum(np.abs(values), size))) + 1 - _FEWEST_DIGITS)
    found, left = np.zeros_like(values), np.arange(len(values))
    for _ in range(_FEWEST_DIGITS, _MOST_DIGITS):
        steps = values[left] / unit
        ends = np.abs(steps - np.rint(steps)) <= 1e-15 * np.abs(steps)
        found[left[ends]] = unit[ends]
        left, unit = left[~ends], unit[~ends] / 10
    return found


def _originals(table: _Table, links: np.ndarray) -> np.ndarray:
    """Return for each row the index of the most precise of its copies, which may be itself."""
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(table.count, table.count))
    groups = connected_components(graph, directed=False)[1]
    rows, index = np.flatnonzero(np.bincount(groups)[groups] > 1), np.arange(table.count)
    index[rows] = _most_precise(table, rows, groups[rows])
    return index


def _most_precise(table: _Table, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each of some rows the one in its group that has the most digits."""
    if not len(rows):
        return rows

    def coarseness(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            size = np.broadcast_to(table.size, values.shape)
            text = _last_place(values.ravel(), size.ravel()).reshape(values.shape)
            single = np.where(values == values.astype(np.float32), 2.0**-24 * np.abs(values), 0)
            return np.log(np.nan_to_num(np.maximum(text, single) / size, posinf=0) + 1e-16).sum(1)

    coarse = np.concatenate([coarseness(table[rows[part]]) for part in table.blocks(len(rows))])
    order, best = np.lexsort((table.keys(rows), coarse, groups)), np.empty_like(rows)
    is_best = np.diff(groups[order], prepend=-1) != 0
    best[order] = rows[order][is_best][np.cumsum(is_best) - 1]
    return best
