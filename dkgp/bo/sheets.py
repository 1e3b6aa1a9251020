"""A campaign as a table that people edit: writing it, and reading it back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dkgp._checks import listing, suggestion
from dkgp._warnings import warn
from dkgp.bo.evaluations import Evaluation
from dkgp.bo.levels import Levels
from dkgp.bo.points import as_records, read_cells, unset_in
from dkgp.bo.ranges import is_missing, plain
from dkgp.bo.space import Point, Space
from dkgp.exceptions import DataWarning
from dkgp.tables import text

_TRUE, _FALSE = {"true", "yes", "y", "x", "1", "1.0", "failed"}, {"false", "no", "n", "0", "0.0"}
# A number is far outside its range at this many ranges from the middle.
_FAR = 10


class Contents(NamedTuple):
    """What a sheet says. `has_pending` is false for a table of the history alone, which says nothing of those."""

    history: list[Evaluation]
    pending: list[Point]
    has_pending: bool


@dataclass(frozen=True)
class Sheet:
    """The columns of a search's table.

    Attributes:
        space: The dimensions.
        names: The objectives' names, or `None` if they have none.
        n_objectives: How many objectives there are.
        n_constraints: How many outcome constraints there are.
    """

    space: Space
    names: list[str] | None
    n_objectives: int
    n_constraints: int

    @property
    def outcomes(self) -> list[str]:
        """The names of the objectives, and then of the constraints."""
        count = self.n_objectives
        values = self.names or (["value"] if count == 1 else [f"value_{i}" for i in range(count)])
        return values + [f"constraint_{i}" for i in range(self.n_constraints)]

    @property
    def _noises(self) -> list[str]:
        own = self.outcomes[: self.n_objectives]
        return [f"noise_variance_{name}" if self.names else name.replace("value", "noise_variance") for name in own]

    def _column(self, name: str, is_flag: bool = False) -> str:
        return name + "_" * (name in self.space.dimensions or (is_flag and name in self.outcomes))

    def columns(self, history: Sequence[Evaluation], pending: Sequence[Point] | None) -> dict[str, list[Any]]:
        """The table by column. If `pending` is `None`, it is of the history alone, and has no column `failed`."""
        waiting = list(pending or ())
        found = {name: [p[name] for p in [one.point for one in history] + waiting] for name in self.space.names}
        results = {name: [one.outcomes[i] for one in history] for i, name in enumerate(self.outcomes)}
        for i, name in enumerate(self._noises if any(one.noise_variance for one in history) else ()):
            results[name] = [one.noise_variance[i] if one.noise_variance else math.nan for one in history]
        found |= {self._column(name): cells + [math.nan] * len(waiting) for name, cells in results.items()}
        if pending is None:
            return found | {self._column("feasible", True): [one.feasible for one in history]}
        return found | {self._column("failed", True): [one.failed for one in history] + [False] * len(waiting)}

    def read(self, frame: Any, known: Sequence[Point]) -> Contents:
        """Read a table. An empty setting is refused, unless it is inactive or is also unset in a `known` point."""
        rows = [_trimmed(row, i) for i, row in enumerate(as_records(frame, "frame")[0])]
        header = [str(name).strip() for name in getattr(frame, "columns", ())] or [name for row in rows for name in row]
        wanted = [*self.space.names, *map(self._column, self.outcomes)]
        if (rows or header) and (absent := [name for name in wanted if name not in header]):
            raise ValueError(
                f"The sheet has no column {listing(absent)}. It needs one for each of {listing(wanted, 30)}."
                + suggestion(absent[0], set(header) - set(wanted))
            )
        others, unset = {name.lower(): name for name in header if name not in wanted}, unset_in(self.space, known)
        failed, feasible = (others.get(name := self._column(flag, True), name) for flag in ("failed", "feasible"))
        found, faults = Contents([], [], failed in header or feasible not in header), list[tuple[bool, int, str]]()
        for i, row in enumerate(rows):
            if all(_is_empty(row.get(name)) for name in wanted):
                continue
            cells = _Row(row, i, faults)
            point = self._point(cells, unset)
            values = [cells.number(self._column(name)) for name in self.outcomes]
            noise = tuple(cells.number(self._column(name), least=0) for name in self._noises)
            marked, blank = cells.flag(failed), all(map(math.isnan, values[: self.n_objectives]))
            if blank and not (marked or (not found.has_pending and cells.flag(feasible) is False)):
                found.pending.append(point)
                continue
            result = self._evaluation(point, values, noise)
            blanks = [math.nan] * len(values)
            found.history.append(self._evaluation(point, blanks, noise) if marked and not result.failed else result)
        if faults:  # one bad cell leaves a column as text, so a cell that is a number in some notation is named last
            more = f" {len(faults) - 1} other cell(s) cannot be read either." if len(faults) > 1 else ""
            raise ValueError(f"{min(faults)[2]} Nothing was changed.{more}")
        return found

    def _evaluation(self, point: Point, values: list[float], noise: tuple[float, ...]) -> Evaluation:
        own, known = values[: self.n_objectives], None if all(map(math.isnan, noise)) else noise
        return Evaluation(point, tuple(own) if len(own) > 1 else own[0], tuple(values[len(own) :]), known)

    def _point(self, cells: "_Row", unset: list[str]) -> Point:
        row = {name: _setting(cells.row.get(name), one) for name, one in self.space.known.items()}
        point, faults = read_cells(self.space, row, outside=True)
        for name, error in faults.items():
            if point[name] is None and name in unset:
                continue
            remedy = "Correct it."
            if isinstance(one := self.space.dimensions[name], Levels) and point[name] is not None:
                remedy = f"Correct it, or add the level with set_space.{suggestion(point[name], one.levels)}"
            cells.refuse(name, str(error), remedy)
        return point


class _Row(NamedTuple):
    row: dict[str, Any]
    position: int
    faults: list[tuple[bool, int, str]]

    def refuse(self, column: str, problem: str, remedy: str) -> None:
        cell = self.row.get(column)
        is_number = isinstance(cell, str) and text.is_number(cell)
        if is_number and problem == "must be a number":
            problem, remedy = "its decimal mark is in doubt", "Read the file with dkgp.read_csv(path, decimal=...)."
        where = f"Row {self.position} of the sheet (line {self.position + 2} with its header and without empty rows)"
        found = "is empty" if _is_empty(cell) else f"has {cell!r}"
        self.faults.append((is_number, self.position, f"{where}, column {column!r}, {found}, but {problem}. {remedy}"))

    def number(self, column: str, least: float = -math.inf) -> float:
        cell = self.row.get(column)
        try:
            number = math.nan if _is_empty(cell) else float(cell)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            self.refuse(
                column, "must be a number", "Leave it empty until it is measured, or mark the row in a column 'failed'."
            )
            return math.nan
        if number < least:
            self.refuse(column, f"must be at least {least}", "Correct it.")
        return number

    def flag(self, column: str) -> bool | None:
        if _is_empty(cell := self.row.get(column)):
            return None
        if (word := str(cell).lower()) not in _TRUE | _FALSE:
            self.refuse(column, "must be true, false or empty", "Correct it.")
        return word in _TRUE


def _trimmed(row: Any, position: int) -> dict[str, Any]:
    if not hasattr(row, "items"):
        raise TypeError(f"frame must be a data frame or a list of dicts, but its row {position} is {row!r}.")
    return {str(name).strip(): plain(cell) for name, cell in row.items()}


def _is_empty(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and (not cell.strip() or text.is_blank(cell.strip())))


def _setting(cell: Any, dimension: Any) -> Any:
    """A dimension's cell, as a number if it is the text of one."""
    if not isinstance(cell, str) or isinstance(dimension, Levels):
        return None if isinstance(cell, str) and not cell.strip() and cell not in dimension.levels else cell
    try:
        return None if _is_empty(cell) else float(cell)
    except ValueError:
        return cell


def same_results(first: Sequence[Evaluation], second: Sequence[Evaluation]) -> bool:
    """Whether two histories are equal, but for the digits that a file may lose."""

    def cells(one: Evaluation) -> list[Any]:
        noise = one.noise_variance or ()
        return [*one.point.values(), *one.outcomes, *(() if all(map(math.isnan, noise)) else noise)]

    return len(first) == len(second) and all(_same(cells(a), cells(b)) for a, b in zip(first, second, strict=True))


def same_points(first: Sequence[Point], second: Sequence[Point]) -> bool:
    """The same for two lists of points."""
    return same_results(*([Evaluation(point, 0.0) for point in points] for points in (first, second)))


def _same(first: list[Any], second: list[Any]) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=1e-12) or (math.isnan(a) and math.isnan(b))
        return bool(a == b)

    return len(first) == len(second) and all(map(equal, first, second))


def warn_of_far_numbers(space: Space, points: Sequence[Point]) -> None:
    """Warn of a number so far outside its range that it is more likely a slip, or a misread decimal mark."""
    for row, column in (((space.codes(points) - 0.5).abs() > _FAR) & ~space.is_level).nonzero()[:1].tolist():
        name = space.names[column]
        warn(
            f"The sheet has {points[row][name]!r} for {name!r}, which is far outside its range. It was kept. If it is "
            "a slip, or its decimal mark was misread, correct it and sync again.",
            DataWarning,
        )
