"""What one of the caller's columns is, and how it becomes numbers."""

import math
import re
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from dkgp._checks import listing
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables import text
from dkgp.tables.cells import Cells

# Text with more different values than this, or with over half as many where most rows differ, is no category.
_MOST_LEVELS = 100
# Text such as "1", "2", "3+" is a category if it has at most this many values, and they repeat.
_FEW_LEVELS = 12
_DECLARE = 'If these really are labels, say so with .astype("category"), or .cast(pl.Categorical) in polars.'
_NOTATIONS = {"number": text.NUMBERS, "date": text.DATES, "duration": {}}


@dataclass(frozen=True)
class Quantity:
    """A column of numbers, dates or durations.

    Attributes:
        kind: Which of these. Dates and durations are read as days.
        notations: The ways of writing it as text that the training rows leave open.
        zoned: Whether its dates state a time zone.
        fill: What replaces a missing cell: the mean of the training rows.
        has_gaps: Whether training rows had missing cells, so that an indicator column marks them.
    """

    kind: Literal["number", "date", "duration"]
    notations: list[str]
    zoned: bool = False
    fill: float = 0.0
    has_gaps: bool = False

    def read(self, cells: Cells) -> np.ndarray:
        """The column as float64, with NaN where missing."""
        values, zoned = cells.values, cells.zoned
        if values.dtype == object and self.notations:
            notations = {name: _NOTATIONS[self.kind][name] for name in self.notations}
            if (reading := text.read(cells, notations)) is None:
                raise ValueError(
                    f"{cells.label} must hold {self.kind}s, written in one way, but has "
                    f"{text.first_unreadable(cells, notations)!r}. Correct that cell, or convert the column."
                )
            values, zoned = reading.values, self.kind == "date" and text.has_zone(cells)
        elif cells.missing.all():
            return np.full(len(values), math.nan)
        elif cells.kind != self.kind:
            raise TypeError(f"{cells.label} must hold {self.kind}s, not {cells.kind}s. Convert the column.")
        if zoned != self.zoned and not np.isnan(values).all():
            raise ValueError(
                f"{cells.label} has {'a' if zoned else 'no'} time zone, unlike in training, so its times "
                "cannot be compared. Give both a time zone, or neither."
            )
        if np.isinf(values).any():
            raise ValueError(
                f"{cells.label} contains infinity, first in row {np.isinf(values).argmax()}. "
                "Correct those cells, or drop their rows."
            )
        return values


@dataclass(frozen=True)
class Category:
    """A column of labels. Each level has an indicator column, and `None` is the level of a missing cell."""

    levels: list[str | None] = field(default_factory=list)

    def read(self, cells: Cells) -> np.ndarray:
        """The indicators `(n, levels)`.

        An unseen level goes to a point equally far from every level, so it is predicted from all of them. That
        distance is 2, against √2 between known levels, because a few levels understate how much levels can differ.
        """
        count, place = len(self.levels), {level: i for i, level in enumerate(self.levels)}
        points = np.vstack([np.eye(count), np.full(count, (1 - math.sqrt(1 + 3 * count)) / count)])
        loose = [_loosely(level) for level in self.levels]
        labels = [_level(cell) for cell in cells.values]
        for label in set(labels) - place.keys():
            if loose.count(_loosely(label)) == 1:
                place[label] = loose.index(_loosely(label))
            elif label is None or (cells.kind == "number" and not any(isinstance(key, float) for key in loose)):
                problem = "a missing label" if label is None else f"numbers such as {label} in place of labels"
                message = f"{cells.label} has {problem}, unlike in training. They count as an unseen level."
                warn(message, DataWarning)
        return points[[place.get(label, count) for label in labels]]


@dataclass(frozen=True)
class Empty:
    """A column that had no values in training, and so is ignored."""


Field = Quantity | Category | Empty


def _level(cell: Any) -> str | None:
    """A label as text, such that 1, 1.0 and "1" are one level."""
    if cell is None or cell != cell:
        return None
    if isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer():
        return str(int(cell))  # type: ignore[call-overload]
    return str(cell).strip() or None


def _loosely(label: str | None) -> str | float | None:
    """A label without its case or its way of writing a number, which differ from one file reader to another."""
    if label is None:
        return None
    return float(label) if re.fullmatch(r"[-+]?\d+\.?\d*", label) else label.casefold()


def infer(cells: Cells) -> Field:
    """Decide what a training column is, or refuse it by name."""
    if cells.missing.all():
        warn(f"{cells.label} has no values, so it is ignored.", DataWarning)
        return Empty()
    if cells.kind == "category":
        return _category(cells, declared=True)
    if cells.kind != "mixed":
        _check_precision(cells)
        return Quantity(cells.kind, list(_NOTATIONS[cells.kind]), cells.zoned)
    different = text.distinct(cells)
    if different and (dates := text.read(cells, text.DATES)) and not _are_decimals(different):
        return Quantity("date", dates.notations, text.has_zone(cells))
    if different and not _are_codes(different) and (numbers := text.read(cells, text.NUMBERS)):
        return Quantity("number", numbers.notations)
    measured = [cell for cell in different if text.looks_measured(cell)]
    repeated = len(different) <= min(_FEW_LEVELS, len(cells.values) / 3)
    if 2 * len(measured) > len(different) and not repeated and not _are_codes(different):
        culprit = text.first_unreadable(cells, text.NUMBERS | text.DATES)
        raise ValueError(
            f"{cells.label} looks like numbers or dates, but {culprit!r} "
            f"cannot be read as one. Remove units and notes, and write every cell in one way. {_DECLARE}"
        )
    return _category(cells, declared=False)


def _are_decimals(cells: list[Any]) -> bool:
    """Decimal years, such as "2021.5", would also pass for a year and a month."""
    return all(re.fullmatch(r"\d+[.,]\d+", str(cell)) for cell in cells)


def _are_codes(cells: list[Any]) -> bool:
    """Digits with leading zeros, such as postal codes, are labels."""
    return all(str(cell).isdigit() for cell in cells) and any(re.match(r"0\d", str(cell)) for cell in cells)


def _category(cells: Cells, declared: bool) -> Category:
    levels = sorted({_level(cell) for cell in cells.values}, key=lambda level: (level is None, level))
    identifies = len(levels) > _MOST_LEVELS / 2 and 2 * len(levels) > len(cells.values)
    problem = f"{cells.label} has {len(levels)} different labels in {len(cells.values)} rows ({listing(levels, 3)})"
    if not declared and (identifies or len(levels) > _MOST_LEVELS):
        raise ValueError(
            f"{problem}. Drop it if it is an identifier or free text, or convert it to numbers. {_DECLARE}"
        )
    if identifies:
        warn(f"{problem}, too many to learn from. Drop it, or merge levels.", DataWarning)
    spellings: dict[str, str] = {}
    for level in () if declared else filter(None, levels):
        if (other := spellings.setdefault(level.casefold(), level)) != level:
            message = f"{cells.label} has both {other!r} and {level!r}, which count as two levels. "
            warn(f"{message}If they are one, use .str.lower(). {_DECLARE}", DataWarning)
            break
    return Category(levels)


def _check_precision(cells: Cells) -> None:
    """Warn if a narrow float type has already rounded away the differences between the values."""
    values = cells.values[np.isfinite(cells.values)]
    if not cells.spacing or len(values) < 2:
        return
    size, different = np.abs(values).max(), np.unique(values)
    step = cells.spacing * 2.0 ** np.floor(np.log2(size or 1.0))
    coarse = len(different) > 1 and step > 0.02 * values.std()
    touching = len(different) == 1 or np.diff(different).min() <= step
    collided = step > 1 and touching and len(different) < len(values)
    if coarse or collided:
        warn(
            f"{cells.label} arrived as float32 or narrower, which at {size:.3g} rounds to steps of {step:.3g}: "
            f"only {len(different)} distinct values survive in {len(values)} rows. Load it as float64, or "
            "subtract an offset before converting it.",
            DataWarning,
        )
