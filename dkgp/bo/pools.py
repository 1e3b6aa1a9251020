"""A pool of candidates, and scoring it: all of it, or a shortlist where pool and history are both very large."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.bo.points import as_records, read_points
from dkgp.bo.ranges import SIMPLE, Integer, Real, is_number, plain
from dkgp.bo.space import Point, Space
from dkgp.exceptions import DataWarning
from dkgp.storage import values as storable

# A pool is scored exhaustively while its rows times the number of results are at most this many.
_MOST_PAIRS = 2**28
_RANDOM, _NEAR, _CENTERS, _ROUNDS = 768, 48, 4, 3
# A sum that is out by no more than this share may only have been rounded.
_ROUNDED = 0.002


class Pool:
    """The caller's candidates. Without a column for the task they have the target, and without a fidelity every level.

    Args:
        space: The dimensions.
        candidates: The rows.
        strict: Whether a row outside the space is refused. Otherwise it is kept, but is not a candidate.

    Attributes:
        rows: All rows as dicts, with any columns that are no dimensions.
        points: The distinct candidates.
        numbers: Their numbers.
        codes: Their codes.
    """

    def __init__(self, space: Space, candidates: Any, strict: bool = True) -> None:
        rows, self._space = as_records(candidates, "candidates")[0], space
        if not rows:
            raise ValueError("candidates has no rows. Give at least one, or leave it as None.")
        if not all(isinstance(row, Mapping) for row in rows):
            rows = read_points(space, rows, "candidates")
        self.rows = [dict(row) for row in rows]
        filled = [row | {k: one for k, one in space.targets.items() if row.get(k) is None} for row in self.rows]
        found = read_points(space, filled, "candidates", loose=True, skip_outside=not strict)
        pairs = [(point, row) for point, row in zip(found, self.rows, strict=True) if point is not None]
        if space.fidelity is not None and (name := space.names[space.fidelity]) not in rows[0]:
            pairs = [(p | {name: level}, row) for level in space.as_given[name].levels for p, row in pairs]
        numbers = space.numbers_of([point for point, _ in pairs])
        groups = numbers.nan_to_num(-math.inf).unique(dim=0, return_inverse=True)[1] if pairs else numbers[:, 0].long()
        first = torch.full((len(pairs),), len(pairs)).scatter_reduce(0, groups, torch.arange(len(pairs)), "amin")
        kept = first[first < len(pairs)].sort().values
        self.points, self._sources = ([pairs[i][part] for i in kept.tolist()] for part in (0, 1))
        self.numbers, self.codes = numbers[kept], space.each("codes_of", numbers[kept])
        for i, column in self.numbers.isnan().nonzero().tolist():
            self.points[i][space.names[column]] = None

    def warn_of_near_misses(self) -> None:
        """Warn if candidates miss a linear rule only as rounded numbers do, since they are then never suggested."""
        rules = self._space.rules
        if (rules.bounds[0] == rules.bounds[1]).any() and (
            count := int((rules.obeyed(self.numbers, _ROUNDED) & ~rules.obeyed(self.numbers)).sum())
        ):
            warn(
                f"{count:,} of the {len(self.points):,} candidates miss a linear rule by less than {_ROUNDED:.1%}, and "
                "will not be suggested. If that is only rounding, give the rule a low and a high, or drop it.",
                DataWarning,
            )

    def row(self, point: Point) -> dict[str, Any]:
        """The first of the caller's rows that is this point, or that it stands for."""
        gaps = self._space.distances_to_nearest(self.codes, self._space.codes([point]))
        if not len(gaps) or not self._space.stands_for(point, self.points[index := int(gaps.argmin())]):
            raise ValueError(f"The point {point} is not among the candidates. Pass one that ask has suggested.")
        return self._sources[index] | self.points[index]

    def saved(self) -> dict[str, list[Any]]:
        """The rows by column, with text in place of any cell that a file cannot hold."""

        def kept(cell: Any) -> Any:
            cell = plain(cell)
            holdable = cell is None or type(cell) in SIMPLE or isinstance(cell, list | tuple) or storable.describe(cell)
            return cell if holdable else str(cell)

        names = dict.fromkeys(itertools.chain.from_iterable(self.rows))
        return {name: [kept(row.get(name)) for row in self.rows] for name in names}


def space_around(candidates: Any) -> dict[str, Any]:
    """Infer dimensions that contain a pool of candidates, also once their numbers are rounded."""
    rows = as_records(candidates, "candidates")[0]
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError("With space=None, candidates must be a data frame or a list of dicts, with some rows.")
    space: dict[str, Any] = {}
    for name in rows[0]:
        values = [plain(row.get(name)) for row in rows]
        if any(isinstance(value, list) or getattr(value, "ndim", 0) for value in values):
            raise TypeError(
                f"Column {name!r} of candidates holds vectors, which a search cannot take. Name the candidates, and "
                "pass the space {'name': bo.Categorical(names, descriptors=frame)}, with a vector in each row of frame."
            )
        present = [value for value in values if value is not None and value == value]
        numeric = all(map(is_number, present)) and len(set(present)) > 1
        levels = [] if numeric else list(dict.fromkeys(value if value == value else None for value in values))
        if len(levels) > max(20, len(rows) / 2):
            raise ValueError(f"Column {name!r} of candidates looks like an identifier. Drop it, or pass a space.")
        if numeric and len(present) < len(values):
            raise ValueError(f"Column {name!r} of candidates has empty cells. Fill them, or drop those rows.")
        space[name] = levels or _range_around(present)
    return space


def _range_around(values: list[Any]) -> Real:
    low, high = min(values), max(values)
    if all(isinstance(value, int) for value in values):
        return Integer(low, high)
    step = 10.0 ** math.floor(math.log10(high - low))
    return Real(min(low, math.floor(low / step) * step), max(high, math.ceil(high / step) * step))


def scores(
    score: Callable[[Tensor], Tensor], space: Space, pool: Tensor, untried: Tensor, incumbents: Tensor, results: int
) -> Tensor:
    """A score for each of the pool's codes; −∞ for those that a shortlist leaves out.

    The shortlist starts with evenly spaced untried rows and with those nearest to the best results. Each round then
    adds the rows nearest to the best scores so far.

    Args:
        score: From codes `(n, dimensions)` to scores `(n,)`.
        space: The dimensions.
        pool: The codes of the candidates.
        untried: Which of them may be suggested.
        incumbents: The codes of the best results.
        results: How many results there are.
    """
    if len(pool) * results <= _MOST_PAIRS:
        return score(pool)
    values, left, centers = pool.new_full((len(pool),), -torch.inf), untried.clone(), incumbents[:_CENTERS]

    def add(rows: Tensor) -> None:
        if len(rows):
            values[rows], left[rows] = score(pool[rows]).to(values), False

    rows, stride = left.nonzero()[:, 0], max(1, int(left.sum()) // _RANDOM)
    add(rows[results % stride :: stride])
    for _ in range(_ROUNDS):
        for center in centers:
            distances = space.distances_to_nearest(pool, center[None]).where(left, torch.inf)
            add(distances.topk(min(_NEAR, int(left.sum())), largest=False).indices)
        centers = pool[values.topk(min(_CENTERS, len(pool))).indices]
    return values
