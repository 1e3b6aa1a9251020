"""The search space. Each value has a *code*: its position in [0, 1] for a number, and its index for a level."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_choice, listing, suggestion
from dkgp.tables import Table
from dkgp.tables.cells import Cells

Point = dict[str, Any]

# A told number matches a pending one within the first share of its range, or the second if it is that one rounded.
_SET_WITHIN, _ROUNDED_WITHIN = 0.01, 0.1
_SIMPLE = (str, int, float, bool)
_AT_ONCE = 2**20
# Beyond this many features, comparing levels is quicker than multiplying their indicators.
_MOST_FEATURES = 256


def _plain(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return value
    return value.item() if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim else value


def _is_number(value: Any) -> bool:
    real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    return real and math.isfinite(value)


@dataclass(frozen=True)
class Real:
    """A continuous dimension of a search space.

    Args:
        low: The smallest value.
        high: The largest value.
        log: Whether it is searched and modelled on the log scale. Then `low` must be above 0.
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        check_choice("log", self.log, [False, True])
        low, high, whole = _plain(self.low), _plain(self.high), isinstance(self, Integer)
        if not (_is_number(low) and _is_number(high)) or (whole and (low % 1 or high % 1)):
            raise ValueError(f"The bounds must be {'whole' if whole else 'finite'} numbers, not {low!r} and {high!r}.")
        if low > high:
            raise ValueError(f"The bounds ({low}, {high}) are reversed. Give the lower one first.")
        if low == high and not whole:
            raise ValueError(f"The bounds ({low}, {high}) are empty. Widen them, or fix the value with [{low}].")
        if self.log and low <= 0:
            raise ValueError(f"log=True needs bounds above 0, not ({low}, {high}). Raise low, or drop log.")
        for name, value in ("low", low), ("high", high):
            object.__setattr__(self, name, int(value) if whole else float(value))

    @property
    def size(self) -> float:
        """The number of distinct values, which is infinite for a continuous dimension."""
        return math.inf

    @property
    def span(self) -> tuple[float, float]:
        """The interval that maps to codes in [0, 1], on the log scale if `log` is set."""
        return self._warp(self.low), self._warp(self.high)

    def _warp(self, value: float) -> float:
        return math.log(value) if self.log else value

    def _unwarp(self, codes: Tensor) -> Tensor:
        first, last = self.span
        line = first * (1 - codes) + last * codes
        return (line.exp() if self.log else line).clamp(self.low, self.high)

    def read(self, value: Any) -> Any:
        """Return `value` as a plain Python number, or raise `ValueError` if it is not in this dimension."""
        below, above = (self.low, self.high) if self.log else (self.high - self.low,) * 2
        if not _is_number(value) or not self.low - 1e-7 * below <= value <= self.high + 1e-7 * above:
            raise ValueError(f"must be a number from {self.low:g} to {self.high:g}")
        return float(value)

    def code(self, value: Any) -> float:
        """Map a valid `value` to its code, its position in [0, 1]."""
        first, last = self.span
        return min(1.0, max(0.0, (self._warp(value) - first) / (last - first)))

    def codes(self, values: list[Any]) -> Tensor:
        """Map a list of n valid `values` to their codes `(n,)` in [0, 1]."""
        (first, last), line = self.span, np.array(list(map(math.log, values)) if self.log else values, dtype=float)
        return torch.from_numpy((line - first) / (last - first)).clamp(0, 1)

    def stands_for(self, told: Any, asked: Any) -> bool:
        """Whether the number `told` is the suggestion `asked`, up to rounding or 1% of the range."""
        gap = abs(self.code(told) - self.code(asked))
        rounded = gap <= _ROUNDED_WITHIN and any(round(asked, digits) == told for digits in range(-15, 16))
        return gap <= _SET_WITHIN or (rounded and math.isinf(self.size))

    def values(self, codes: Tensor) -> list[Any]:
        """Map `codes` `(n,)` in [0, 1] back to a list of values."""
        return self._unwarp(codes).where(codes > 0, self.low).where(codes < 1, self.high).tolist()

    def snap(self, codes: Tensor) -> Tensor:
        """Round `codes` to the nearest that stand for values. For a continuous dimension, all do."""
        return codes


class Integer(Real):
    """An integer dimension of a search space.

    Args:
        low: The smallest value, which is included.
        high: The largest value, which is included.
        log: Whether it is searched and modelled on the log scale. Then `low` must be above 0.
    """

    @property
    def size(self) -> float:
        return self.high - self.low + 1

    @property
    def span(self) -> tuple[float, float]:
        return self._warp(self.low - 0.5), self._warp(self.high + 0.5)  # so the ends get their share

    def read(self, value: Any) -> Any:
        if not _is_number(value) or value % 1 or not self.low <= value <= self.high:
            raise ValueError(f"must be a whole number from {self.low} to {self.high}")
        return int(value)

    def values(self, codes: Tensor) -> list[Any]:
        return self._unwarp(codes).round().long().tolist()

    def snap(self, codes: Tensor, step: int = 0) -> Tensor:
        """Round `codes` to those of the nearest whole numbers, moved on by `step` within the bounds."""
        (first, last), whole = self.span, (self._unwarp(codes).round() + step).clamp(self.low, self.high)
        return ((whole.log() if self.log else whole) - first) / (last - first)


@dataclass(frozen=True)
class Categorical:
    """A categorical dimension: a choice among unordered levels."""

    levels: list[Any]

    def __post_init__(self) -> None:
        if not self.levels:
            raise ValueError("The list is empty. Give it at least one choice.")
        if len({(type(level), repr(level)) for level in self.levels}) < len(self.levels):
            raise ValueError(f"The list {listing(self.levels)} repeats a choice. Give each once.")

    @property
    def size(self) -> float:
        """The number of levels."""
        return len(self.levels)

    @cached_property
    def _places(self) -> dict[tuple[type, Any], int]:
        places = reversed(list(enumerate(self.levels)))  # of equal levels, such as 0.0 and -0.0, the first counts
        return {(type(level), level): i for i, level in places if type(level) in _SIMPLE and level == level}

    def _index(self, value: Any) -> int:
        """Find a level's index. One that went through a file may be text, in another case, or another number type."""
        if type(value) in _SIMPLE and (known := self._places.get((type(value), value))) is not None:
            return known
        value = None if isinstance(value, float) and math.isnan(value) else value
        tests = (
            lambda level: level is value or (type(level) is type(value) and level == value),
            lambda level: level == value,
            lambda level: str(level) == str(value).strip(),
            lambda level: [level] == [one for one in self.levels if str(one).lower() == str(value).strip().lower()],
        )
        for test, (index, level) in itertools.product(tests, enumerate(self.levels)):
            if test(level) is True:
                return index
        raise ValueError(f"must be one of {listing(self.levels)}")

    def read(self, value: Any) -> Any:
        """Return the level that a value stands for, or raise `ValueError`."""
        return self.levels[self._index(value)]

    def code(self, value: Any) -> float:
        """A level's index, as a float."""
        return float(self._index(value))

    def codes(self, values: list[Any]) -> Tensor:
        """The indices of many levels."""
        return torch.tensor(list(map(self._index, values)), dtype=torch.float64)

    def stands_for(self, told: Any, asked: Any) -> bool:
        """Whether two values stand for the same level."""
        return self._index(told) == self._index(asked)

    def values(self, codes: Tensor) -> list[Any]:
        """The levels with those indices."""
        return [self.levels[index] for index in codes.round().long().tolist()]

    def snap(self, codes: Tensor) -> Tensor:
        """The nearest indices."""
        return codes.round()


Dimension = Real | Categorical


def _dimension(name: Any, given: Any) -> Dimension:
    if not isinstance(name, str):
        raise TypeError(f"The names in space must be text, not {name!r}.")
    try:
        if isinstance(given, Real | Categorical):
            return given
        if isinstance(given, tuple) and len(given) == 2:
            return Real(*given)
        if isinstance(given, list):
            return Categorical([_plain(level) for level in given])
        raise ValueError(f"It is {given!r}.")
    except ValueError as error:
        kinds = "A dimension is a tuple (low, high), a list of choices, a dkgp.bo.Real or a dkgp.bo.Integer."
        raise ValueError(f"space[{name!r}] cannot be searched. {error} {kinds}") from None


def _fault(name: str, value: Any, dimension: Dimension, error: ValueError) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return f"has no value for {name!r}, which {error}. Fill it in, or leave that point out."
    if isinstance(value, str) and isinstance(dimension, Real):
        return f"has the text {value!r} for {name!r}, which {error}. In a table, one bad cell makes a column text."
    return (
        f"is outside the space: {name!r} is {value!r}, but {error}. "
        "Correct it, leave that point out, or start an optimiser with a wider space."
    )


def _range_around(values: list[Any]) -> Real:
    low, high = min(values), max(values)
    if all(isinstance(value, int) for value in values):
        return Integer(low, high)
    step = 10.0 ** math.floor(math.log10(high - low))
    return Real(min(low, math.floor(low / step) * step), max(high, math.ceil(high / step) * step))


def _is_plain(level: Any) -> bool:
    if isinstance(level, list | tuple):
        return all(map(_is_plain, level))
    return level is None or isinstance(level, bool | int | float | str)


def as_records(data: Any, argument: str) -> tuple[list[Any], bool]:
    """Points as a list of dicts or of sequences, and whether they came from a table, which may have other columns."""
    if isinstance(frame := nw.from_native(data, pass_through=True), nw.DataFrame):
        names = list(map(str, frame.columns))
        return [dict(zip(names, row, strict=True)) for row in frame.rows()], True
    if isinstance(data, Mapping):
        return [data], False
    if hasattr(data, "to_dict") and getattr(data, "ndim", 0) == 1:  # a frame's row
        return [data.to_dict()], True
    rows = data.tolist() if isinstance(data, np.ndarray | Tensor) else data
    if not isinstance(rows, list | tuple):
        raise TypeError(f"{argument} must be a dict, a list of dicts or a data frame, not a {type(data).__name__}.")
    return list(rows), False


class Space:
    """A search space of named dimensions. Codes are float64 tensors `(..., dimensions)`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping) or not given:
            raise ValueError(f"space must be a dict of dimensions, such as {{'x': (0, 1)}}, not {given!r}.")
        self.dimensions = {name: _dimension(name, one) for name, one in given.items()}
        self.kinds, self.size = list(self.dimensions.values()), math.prod(d.size for d in self.dimensions.values())
        self.is_real = torch.tensor([math.isinf(one.size) for one in self.kinds])
        self.is_level = torch.tensor([isinstance(one, Categorical) for one in self.kinds])
        tops = [one.size - 1 if isinstance(one, Categorical) else 1 for one in self.kinds]
        self.top = torch.tensor(tops, dtype=torch.float64)

    @classmethod
    def around(cls, candidates: Any) -> Self:
        """Infer a space that contains a pool of candidates, also once their numbers are rounded."""
        rows = as_records(candidates, "candidates")[0]
        if not rows or not all(isinstance(row, Mapping) for row in rows):
            raise ValueError("With space=None, candidates must be a data frame or a list of dicts, with some rows.")
        space: dict[str, Any] = {}
        for name in rows[0]:
            values = [_plain(row.get(name)) for row in rows]
            present = [value for value in values if value is not None and value == value]
            numeric = all(map(_is_number, present)) and len(set(present)) > 1
            levels = [] if numeric else list(dict.fromkeys(value if value == value else None for value in values))
            if len(levels) > max(20, len(rows) / 2):
                raise ValueError(f"Column {name!r} of candidates looks like an identifier. Drop it, or pass a space.")
            if numeric and len(present) < len(values):
                raise ValueError(f"Column {name!r} of candidates has empty cells. Fill them, or drop those rows.")
            space[name] = levels or _range_around(present)
        return cls(space)

    def read(self, data: Any, argument: str) -> list[Point]:
        """Check the caller's points against the space, and return copies as dicts."""
        (rows, loose), names, points = as_records(data, argument), list(self.dimensions), []
        for i, row in enumerate(rows):
            if type(row) is not dict and not isinstance(row, Mapping):
                is_sequence = isinstance(row, Sequence | np.ndarray | Tensor) and not isinstance(row, str)
                if not is_sequence or len(row) != len(names):
                    raise ValueError(f"{argument}[{i}] is {row!r}, but must give a value for each of {listing(names)}.")
                row = dict(zip(names, row, strict=True))
            if row.keys() != self.dimensions.keys():
                self._check_names(row, f"{argument}[{i}]", loose)
            point = {}
            for name, dimension in self.dimensions.items():
                try:
                    point[name] = dimension.read(_plain(row[name]))
                except ValueError as error:
                    raise ValueError(f"{argument}[{i}] {_fault(name, _plain(row[name]), dimension, error)}") from None
            points.append(point)
        return points

    def _check_names(self, row: Mapping[Any, Any], label: str, loose: bool) -> None:
        names = list(self.dimensions)
        unknown = [key for key in row if key not in self.dimensions]
        absent = [name for name in names if name not in row]
        if unknown and not loose:
            raise ValueError(
                f"{label} has the unknown name {unknown[0]!r}. The space has {listing(names)}."
                + suggestion(unknown[0], names)
            )
        if absent:
            raise ValueError(f"{label} lacks {listing(absent)}. Add it.{suggestion(absent[0], unknown)}")

    def check_can_be_saved(self) -> None:
        """Raise `TypeError` if a level is not plain data, which is all that a saved file can hold."""
        for name, one in self.dimensions.items():
            if odd := [level for level in getattr(one, "levels", ()) if not _is_plain(level)]:
                raise TypeError(
                    f"The dimension {name!r} has the choice {odd[0]!r}, which a saved file cannot hold. Use text or "
                    "numbers as the choices, or pickle this optimiser."
                )

    def stands_for(self, told: Point, asked: Point) -> bool:
        """Whether the point `told` is the suggestion `asked`, up to rounding or 1% of each range."""
        return all(one.stands_for(told[name], asked[name]) for name, one in self.dimensions.items())

    def codes(self, points: Sequence[Point]) -> Tensor:
        """Map valid points to their codes `(n, dimensions)`."""
        return torch.stack([one.codes([point[name] for point in points]) for name, one in self.dimensions.items()], 1)

    def points(self, codes: Tensor) -> list[Point]:
        """The points with codes `(n, dimensions)`."""
        columns = [one.values(column) for one, column in zip(self.kinds, codes.T, strict=True)]
        return [dict(zip(self.dimensions, row, strict=True)) for row in zip(*columns, strict=True)]

    def snap(self, codes: Tensor) -> Tensor:
        """The nearest codes that stand for points."""
        return torch.stack([one.snap(column) for one, column in zip(self.kinds, codes.unbind(-1), strict=True)], -1)

    def spread(self, uniform: Tensor) -> Tensor:
        """Map points of the unit cube, such as a Sobol design, to codes that cover the space as evenly."""
        levels = (uniform * (self.top + 1)).floor().minimum(self.top)
        return self.snap(torch.where(self.is_level, levels, uniform))

    def everything(self) -> Tensor:
        """The codes of every point of a finite space."""
        axes = [
            one.levels if isinstance(one, Categorical) else range(int(one.low), int(one.high) + 1) for one in self.kinds
        ]
        return self.codes([dict(zip(self.dimensions, row, strict=True)) for row in itertools.product(*axes)])

    def neighbours(self, codes: Tensor) -> Tensor:
        """All neighbours of the rows `(n, dimensions)`: with one level changed, or one integer moved by one."""
        found, count = [codes[:0]], len(codes) * int(self.top[self.is_level].sum())
        what = f"Trying {count:,} changes of a level in {len(self.kinds):,} dimensions"
        linalg.require_memory(16 * count * len(self.kinds), codes.device, what, "Give space fewer choices.")
        for i, one in enumerate(self.kinds):
            if isinstance(one, Integer):
                found += [codes.select_scatter(one.snap(codes[:, i], step), 1, i) for step in (-1, 1)]
            elif isinstance(one, Categorical):
                moved = (codes[:, i] + torch.arange(1, one.size)[:, None]) % one.size
                found.append(codes.repeat(len(moved), 1).select_scatter(moved.flatten(), 1, i))
        return torch.cat(found)

    def matches(self, codes: Tensor, others: Tensor, tolerance: float) -> Tensor:
        """Which pairs `(n, m)` have equal discrete values, and real ones within that share of their range."""
        scale = torch.where(self.is_real, tolerance, 1e-11).double()
        return torch.cdist(codes / scale, others / scale, p=math.inf) <= 1

    def has_match(self, codes: Tensor, others: Tensor, tolerance: float) -> Tensor:
        """Which rows `(n,)` match any of the others, in memory that is linear in both."""
        if len(codes) * len(others) <= _AT_ONCE:
            return self.matches(codes, others, tolerance).any(1)
        scale = torch.where(self.is_real, tolerance, 1e-11).double()
        gaps = KDTree((others / scale).numpy()).query((codes / scale).numpy(), p=math.inf, distance_upper_bound=2)[0]
        return torch.from_numpy(gaps <= 1)

    def distances_to_nearest(self, codes: Tensor, others: Tensor) -> Tensor:
        """Each row's distance `(n,)` to the nearest of the others, between their `features`, in bounded memory."""
        width, numbers = int(self.top.sum() + self.is_level.sum()), ~self.is_level
        if width <= _MOST_FEATURES and (width <= len(others) or width * len(codes) <= _AT_ONCE):
            known = self.features(others)

            def nearest(part: Tensor) -> Tensor:
                return torch.cdist(self.features(part), known).amin(1)

            return linalg.pointwise(nearest, codes, width=max(width, len(others)), core=1)

        def nearest_by_levels(part: Tensor) -> Tensor:
            squares = torch.cdist(part[:, numbers], others[:, numbers]).square_()
            for i in self.is_level.nonzero()[:, 0].tolist():
                squares.add_(part[:, i, None] != others[:, i], alpha=2)
            return squares.amin(1).sqrt()

        return linalg.pointwise(nearest_by_levels, codes, width=max(len(self.kinds), len(others)), core=1)

    def features(self, codes: Tensor) -> Tensor:
        """One-hot encode: the numbers' codes, and then an indicator for each level."""
        if not self.is_level.any():
            return codes
        levels = zip(codes.unbind(-1), self.kinds, strict=True)
        flags = [c.round()[..., None] == torch.arange(d.size).to(c) for c, d in levels if isinstance(d, Categorical)]
        return torch.cat([codes[..., ~self.is_level], *flags], -1)

    def times(self, codes: Tensor, matrix: Tensor) -> Tensor:
        """`features(codes) @ matrix`, without the indicators: each level looks up its row."""
        codes, numbers = codes.to(matrix), (~self.is_level).nonzero()[:, 0].tolist()
        total, done = codes[..., numbers] @ matrix[: len(numbers)], len(numbers)
        for i in self.is_level.nonzero()[:, 0].tolist():
            total, done = total + matrix[done + codes[..., i].round().long()], done + int(self.kinds[i].size)
        return total

    def table(self, codes: Tensor) -> Table:
        """The rows as a surrogate sees them: by name and in raw units, but with logarithms where `log` is set."""
        columns = []
        for (name, one), column in zip(self.dimensions.items(), codes.T.numpy(), strict=True):
            if isinstance(one, Categorical):
                columns.append(Cells(name, "category", np.array([f"#{index:.0f}" for index in column], dtype=object)))
            else:
                columns.append(Cells(name, "number", one.span[0] + (one.span[1] - one.span[0]) * column))
        return Table(columns, len(codes), list(self.dimensions))
