"""Reading the caller's points, and checking them against a space."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp.bo.ranges import Real, is_missing, plain
from dkgp.bo.space import Dimension, Point, Space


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


def read_points(
    space: Space, data: Any, argument: str, known: Sequence[Point] = (), loose: bool = False, skip_outside: bool = False
) -> list[Any]:
    """Check the caller's points against the space, and return copies as dicts.

    Args:
        space: The dimensions.
        data: The points.
        argument: How messages refer to them.
        known: Points that the search already has. One that stands for any of them may lie outside the space.
        loose: Whether a dict may have other keys, as a table may have other columns.
        skip_outside: Give `None` for a point outside the space, and do not refuse it.
    """
    (rows, is_table), names, points = as_records(data, argument), space.names, list[Any]()
    optional = dict.fromkeys([names[column] for column in space.rules.active_if] + unset_in(space, known))
    for i, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            is_sequence = isinstance(row, Sequence | np.ndarray | Tensor) and not isinstance(row, str)
            if not is_sequence or len(row) != len(names):
                raise ValueError(f"{argument}[{i}] is {row!r}, but must give a value for each of {listing(names)}.")
            row = dict(zip(names, row, strict=True))
        if row.keys() != space.dimensions.keys():
            _check_names(names, row := optional | dict(row), f"{argument}[{i}]", loose or is_table)
        point, faults = read_cells(space, row)
        if faults and skip_outside:
            points.append(None)
            continue
        if faults:
            point, others = read_cells(space, row, outside=True)
            if any(point[name] is not None for name in others) or not any(space.stands_for(point, p) for p in known):
                name, error = next(iter(faults.items()))
                raise ValueError(f"{argument}[{i}] {_fault(name, plain(row[name]), space.dimensions[name], error)}")
        points.append(point)
    return points


def unset_in(space: Space, points: Sequence[Point]) -> list[str]:
    """The dimensions that some of these points are without, as those from before it was added are."""
    empty = [point for point in points if any(value is None for value in point.values())]
    if not empty:
        return []
    numbers = space.numbers_of(empty)
    return list(itertools.compress(space.names, (numbers.isnan() & ~space.rules.inactive(numbers)).any(0).tolist()))


def read_cells(space: Space, row: Mapping[str, Any], outside: bool = False) -> tuple[Point, dict[str, ValueError]]:
    """Return a row as a point, and what is wrong with it, by dimension. A bad cell stays as it is, or `None` if empty.

    With `outside`, a number may lie beyond its range, and a level may be one that the space no longer has.
    """
    point, faults = {}, {}
    for name, dimension in (space.known if outside else space.dimensions).items():
        value = plain(row[name])
        try:
            point[name] = dimension.read_any(value) if outside else dimension.read(value)
        except ValueError as error:
            point[name], faults[name] = None if is_missing(value) else value, error
    if faults and space.rules.active_if:
        inactive = space.rules.inactive(space.numbers_of([point | dict.fromkeys(faults)]))[0]
        faults = {n: e for n, e in faults.items() if point[n] is not None or not inactive[space.names.index(n)]}
    return point, faults


def read_fixed(space: Space, fixed: Any) -> Point:
    """Check the argument `fixed`, and return the values that every suggestion is to have."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must be a dict by dimension, such as {{{space.names[0]!r}: ...}}, not {fixed!r}.")
    _check_names(space.names, dict.fromkeys(space.names) | dict(fixed or {}), "fixed", False)
    found = {}
    for name, value in (fixed or {}).items():
        try:
            found[name] = space.dimensions[name].read(plain(value))
        except ValueError as error:
            raise ValueError(f"fixed has {value!r} for {name!r}, which {error}.") from None
    return found


def carried_over(space: Space, point: Point) -> Point:
    """An earlier point in a new space. A new dimension is `None`, or the target; one that was dropped is kept."""
    found = dict.fromkeys(space.names) | space.targets | point
    for name, dimension in space.dimensions.items():
        try:
            found[name] = dimension.read_any(found[name])
        except ValueError as error:
            if isinstance(dimension, Real) and found[name] is not None:
                raise ValueError(
                    f"An earlier point has {found[name]!r} for {name!r}, which in the new space {error}. Give that "
                    "dimension another form, or first change or remove the point with sync."
                ) from None
    return found


def _check_names(names: list[str], row: Mapping[Any, Any], label: str, loose: bool) -> None:
    unknown, absent = [key for key in row if key not in names], [name for name in names if name not in row]
    if unknown and not loose:
        raise ValueError(
            f"{label} has the unknown name {unknown[0]!r}. The space has {listing(names)}."
            + suggestion(unknown[0], names)
        )
    if absent:
        raise ValueError(f"{label} lacks {listing(absent)}. Add it.{suggestion(absent[0], unknown)}")


def _fault(name: str, value: Any, dimension: Dimension, error: ValueError) -> str:
    if is_missing(value):
        return f"has no value for {name!r}, which {error}. Fill it in, or leave that point out."
    if isinstance(value, str) and isinstance(dimension, Real):
        return f"has the text {value!r} for {name!r}, which {error}. In a table, one bad cell makes a column text."
    return (
        f"is outside the space: {name!r} is {value!r}, but {error}. "
        "Correct it, or widen the space with set_space. To keep a result that lies outside the space, use sync."
    )
