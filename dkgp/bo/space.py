"""The search space. Points are dicts, and *codes* are their positions: see `ranges` and `levels`. NaN is inactive."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dkgp import linalg
from dkgp.bo.levels import Categorical, Fidelity, Levels, Source, Task
from dkgp.bo.ranges import Ordered, Real, is_number, plain
from dkgp.bo.rulebook import Rulebook
from dkgp.bo.rules import read_rules

Point = dict[str, Any]
Dimension = Real | Levels

# Within this share of each real range, two points are equal.
SAME = 1e-7
_AT_ONCE = 2**20


def _dimension(name: Any, given: Any) -> Dimension:
    if not isinstance(name, str):
        raise TypeError(f"The names in space must be text, not {name!r}.")
    try:
        if isinstance(given, Real | Levels):
            return given
        if isinstance(given, tuple) and len(given) == 2:
            return Real(*given)
        if isinstance(given, list):
            levels = [plain(level) for level in given]
            return Ordered(levels) if _are_ordered(levels) else Categorical(levels)
        raise ValueError(f"It is {given!r}.")
    except ValueError as error:
        kinds = "A dimension is a tuple (low, high), a list of choices, or one of dkgp.bo's, such as Real or Integer."
        raise ValueError(f"space[{name!r}] cannot be searched. {error} {kinds}") from None


def _are_ordered(levels: list[Any]) -> bool:
    return all(map(is_number, levels)) and len(set(map(float, levels))) == len(levels) > 1


def _is_plain(level: Any) -> bool:
    if isinstance(level, list | tuple):
        return all(map(_is_plain, level))
    return level is None or isinstance(level, bool | int | float | str)


class Space:
    """Named dimensions, and the rules among them. Codes are float64 tensors `(n, dimensions)`.

    Args:
        given: The dimensions, as the caller gives them.
        rules: The rules, likewise.
        points: Earlier points. Their levels that the space lacks get codes after its own.

    Attributes:
        known: The dimensions with those earlier levels.
        targets: The target of the task and of the fidelity, by dimension.
    """

    def __init__(self, given: Mapping[str, Any], rules: Any = None, points: Sequence[Point] = ()) -> None:
        if not isinstance(given, Mapping) or not given:
            raise ValueError(f"space must be a dict of dimensions, such as {{'x': (0, 1)}}, not {given!r}.")
        self.dimensions = {name: _dimension(name, one) for name, one in given.items()}
        self.kinds, self.names = list(self.dimensions.values()), list(self.dimensions)
        self.is_real = torch.tensor([math.isinf(one.size) for one in self.kinds])
        self.is_level = torch.tensor([isinstance(one, Levels) for one in self.kinds])
        self.targets = {name: one.target for name, one in self.dimensions.items() if isinstance(one, Source)}
        for kind in Task, Fidelity:
            if len(names := [name for name, one in self.dimensions.items() if isinstance(one, kind)]) > 1:
                raise ValueError(f"space has more than one {kind.__name__}: {names}. Join their levels in one.")
        self.fidelity = next((i for i, one in enumerate(self.kinds) if isinstance(one, Fidelity)), None)
        self.rules = Rulebook(read_rules(rules), self.dimensions)
        self.known = {name: _widened(one, (p.get(name) for p in points)) for name, one in self.dimensions.items()}

    @property
    def as_given(self) -> dict[str, Any]:
        """The dimensions, with a plain list for each that one describes."""

        def shown(one: Dimension) -> Any:
            bare = isinstance(one, Categorical) and one.descriptors is None and not _are_ordered(one.levels)
            return list(one.levels) if bare or isinstance(one, Ordered) else one  # type: ignore[union-attr]

        return {name: shown(one) for name, one in self.dimensions.items()}

    def check_can_be_saved(self) -> None:
        """Raise `TypeError` if a level is not plain data, which is all that a saved file can hold."""
        for name, one in self.known.items():
            if odd := [level for level in getattr(one, "levels", ()) if not _is_plain(level)]:
                raise TypeError(
                    f"The dimension {name!r} has the choice {odd[0]!r}, which a saved file cannot hold. Use text or "
                    "numbers as the choices, or pickle this optimiser."
                )

    def stands_for(self, told: Point, asked: Point) -> bool:
        """Whether the point `told` is the suggestion `asked`, up to rounding or 1% of each range."""
        return all(one.stands_for(told[name], asked[name]) for name, one in self.dimensions.items())

    def numbers_of(self, points: Sequence[Point]) -> Tensor:
        """Map valid points to what the rules read: their numbers and their levels' indices."""
        columns = []
        for name, one in self.known.items():
            values = [point[name] for point in points]
            if isinstance(one, Levels):
                has_none = any(level is None for level in one.levels)
                values = [one.index(value) if has_none or value is not None else None for value in values]
            columns.append(np.array(values, dtype=float))
        return self.rules.masked(torch.from_numpy(np.stack(columns, 1)))

    def codes(self, points: Sequence[Point]) -> Tensor:
        """Map valid points to their codes."""
        return self.each("codes_of", self.numbers_of(points))

    def points(self, codes: Tensor) -> list[Point]:
        """The points with those codes."""
        columns = [one.values(column) for one, column in zip(self.known.values(), codes.T, strict=True)]
        return [dict(zip(self.dimensions, row, strict=True)) for row in zip(*columns, strict=True)]

    def each(self, method: str, rows: Tensor) -> Tensor:
        """Apply each dimension's method of that name to its column."""
        return torch.stack([getattr(one, method)(part) for one, part in zip(self.kinds, rows.T, strict=True)], 1)

    def spread(self, uniform: Tensor) -> Tensor:
        """Map points of the unit cube, such as a Sobol design, to codes that cover the space as evenly."""
        return self.each("spread", uniform)

    def is_target(self, point: Point) -> bool:
        """Whether a point is of the target task, at full fidelity."""
        return all(point[name] == level for name, level in self.targets.items())

    def _tolerances(self, codes: Tensor, tolerance: float) -> Tensor:
        return codes.nan_to_num(-100) / torch.where(self.is_real, tolerance, 1e-11).double()

    def matches(self, codes: Tensor, others: Tensor, tolerance: float = SAME) -> Tensor:
        """Which pairs `(n, m)` have equal discrete values, and real ones within that share of their range."""
        return torch.cdist(self._tolerances(codes, tolerance), self._tolerances(others, tolerance), p=math.inf) <= 1

    def has_match(self, codes: Tensor, others: Tensor, tolerance: float = SAME) -> Tensor:
        """Which rows `(n,)` match any of the others, in memory that is linear in both."""
        if len(codes) * len(others) <= _AT_ONCE:
            return self.matches(codes, others, tolerance).any(1)
        tree, rows = KDTree(self._tolerances(others, tolerance).numpy()), self._tolerances(codes, tolerance).numpy()
        return torch.from_numpy(tree.query(rows, p=math.inf, distance_upper_bound=2)[0] <= 1)

    def filled(self, codes: Tensor) -> Tensor:
        """The codes as a model sees them: an inactive number is in the middle, and an inactive level is the last."""
        if not codes.isnan().any():
            return codes
        fill = [one.size if isinstance(one, Levels) else 0.5 for one in self.known.values()]
        return codes.where(~codes.isnan(), codes.new_tensor(fill))

    def distances_to_nearest(self, codes: Tensor, others: Tensor) -> Tensor:
        """Each row's distance `(n,)` to the nearest of the others, with one-hot levels, in bounded memory."""
        numbers, others = ~self.is_level, self.filled(others)

        def nearest(part: Tensor) -> Tensor:
            squares = torch.cdist(part[:, numbers], others[:, numbers]).square_()
            for i in self.is_level.nonzero()[:, 0].tolist():
                squares.add_(part[:, i, None] != others[:, i], alpha=2)
            return squares.amin(1).sqrt()

        return linalg.pointwise(nearest, self.filled(codes), width=max(len(self.kinds), len(others)), core=1)


def _widened(dimension: Dimension, values: Iterable[Any]) -> Dimension:
    """The dimension with any of these levels that it lacks."""
    if isinstance(dimension, Levels):
        for value in values:
            try:
                dimension.index(value)
            except ValueError:
                dimension = dimension if value is None else Categorical([*dimension.levels, value])
    return dimension
