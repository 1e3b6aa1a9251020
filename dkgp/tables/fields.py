"""Inferring a column's type (quantity, category, vector or empty), and encoding it as numbers."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np

from dkgp._checks import listing
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.kernels.tanimoto import NOT_NEGATIVE
from dkgp.tables import text
from dkgp.tables.cells import Cells, composed

# Text with more different values than this, or with over half as many where most rows differ, is no category.
_MOST_LEVELS = 100
# Text such as "1", "2", "3+" is a category if it has at most this many values, and they repeat.
_FEW_LEVELS = 12
# Each level costs a column of float64, so declaring more than this many is no remedy to suggest.
_MOST_TO_DECLARE = 500
# Labels with this many words on average are sentences, if most of them differ.
_SENTENCE_WORDS = 4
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
class Counts(Quantity):
    """A column of numbers that a Tanimoto kernel reads."""

    def read(self, cells: Cells) -> np.ndarray:
        return _not_negative(super().read(cells), cells.label)


@dataclass(frozen=True)
class Nodes(Quantity):
    """A column of a graph's node numbers. No other node can stand in for a missing one."""

    def read(self, cells: Cells) -> np.ndarray:
        if cells.were_booleans:
            raise TypeError(f"{cells.label} holds booleans, and not node numbers. Pass np.flatnonzero(mask)[:, None].")
        if (gaps := np.isnan(values := super().read(cells))).any():
            raise ValueError(
                f"{cells.label} has a missing cell in row {gaps.argmax()}, which names no node. Give every row a "
                "node's number, or drop it."
            )
        return values


def _not_negative(values: np.ndarray, label: str) -> np.ndarray:
    if (values < 0).any():
        first = tuple(np.argwhere(values < 0)[0])
        raise ValueError(f"{label} has {values[first]:.3g} in row {first[0]}, but {NOT_NEGATIVE}")
    return values


@dataclass(frozen=True)
class Vector:
    """A column of vectors. Each entry has a column of its own, and together they share one scale.

    Attributes:
        fill: What replaces a missing vector: the mean of the training rows.
        has_gaps: Whether training rows had missing vectors, so that an indicator column marks them.
        is_counts: Whether a Tanimoto kernel reads it.
    """

    fill: list[float]
    has_gaps: bool = False
    is_counts: bool = False

    @property
    def kind(self) -> str:
        """What a summary calls the column."""
        return f"vectors of {len(self.fill):,}"

    def read(self, cells: Cells) -> np.ndarray:
        """The column as float64 `(n, length)`, with a row of NaN where it is missing."""
        values, missing = cells.values, cells.missing
        if missing.all():
            return np.full((len(values), len(self.fill)), math.nan)
        if cells.kind != "vector":
            raise TypeError(f"{cells.label} must hold {self.kind} numbers, as in training, not single values.")
        if values.shape[1] != len(self.fill):
            raise ValueError(
                f"{cells.label} holds vectors of {values.shape[1]:,} entries, but of {len(self.fill):,} in training. "
                "Compute them in the same way."
            )
        if (bad := ~np.isfinite(values).all(1) & ~missing).any():
            raise ValueError(
                f"{cells.label} has a vector with NaN or infinity among its entries, first in row {bad.argmax()}. "
                "Correct those entries, or give None for the whole vector."
            )
        return _not_negative(values, cells.label) if self.is_counts else values


@dataclass(frozen=True)
class Category:
    """A column of labels. Each level has an indicator column, and `None` is the level of a missing cell."""

    levels: list[str | None] = field(default_factory=list)

    def positions(self, cells: Cells) -> np.ndarray:
        """The position of each row's label among the levels, or the number of levels if it is unseen."""
        if cells.kind == "vector":
            raise TypeError(f"{cells.label} must hold labels, as in training, not vectors. Convert the column.")
        place = {level: i for i, level in enumerate(self.levels)}
        place = {composed(level): i for level, i in place.items()} | place
        loose = [_loosely(level) for level in self.levels]
        counts, numeric = Counter(loose), any(isinstance(key, Decimal) for key in loose)
        near = {key: i for i, key in enumerate(loose) if counts[key] == 1}
        labels = [level_of(cell) for cell in cells.values]
        for label in set(labels) - place.keys():
            place[label] = place.get(composed(label), near.get(_loosely(label), len(loose)))
            if place[label] == len(loose) and (label is None or (cells.kind == "number" and not numeric)):
                problem = "a missing label" if label is None else f"numbers such as {label} in place of labels"
                message = f"{cells.label} has {problem}, unlike in training. They count as an unseen level."
                warn(message, DataWarning)
        return np.array([place[label] for label in labels], dtype=np.int64)

    def write(self, cells: Cells, zeros: np.ndarray) -> None:
        """Set the indicators in an array of zeros `(n, levels)`.

        An unseen level goes to a point equally far from every level, so it is predicted from all of them. That
        distance is 2, against √2 between known levels, because a few levels understate how much levels can differ.
        """
        count, positions = len(self.levels), self.positions(cells)
        seen = positions < count
        zeros[seen, positions[seen]] = 1
        zeros[~seen] = (1 - math.sqrt(1 + 3 * count)) / count


@dataclass(frozen=True)
class Empty:
    """A column that had no values in training, and so is ignored."""


Field = Quantity | Vector | Category | Empty


def level_of(cell: Any) -> str | None:
    """A label as text, such that 1, 1.0 and "1" are one level."""
    if cell is None or cell != cell:
        return None
    if isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer():
        return str(int(cell))  # type: ignore[call-overload]
    return str(cell).strip() or None


def _loosely(label: str | None) -> str | Decimal | None:
    """A key for matching labels whatever their case or number format, which differ between file readers."""
    if label is None:
        return None
    return Decimal(label) if re.fullmatch(r"[-+]?\d++\.?\d*", label) else composed(label).casefold()


def infer(cells: Cells, is_counts: bool = False) -> Field:
    """Decide what a training column is, or refuse it by name. `is_counts` says that a Tanimoto kernel reads it."""
    if cells.missing.all():
        warn(f"{cells.label} has no values, so it is ignored.", DataWarning)
        return Empty()
    if cells.kind == "category":
        return _category(cells, declared=True)
    if cells.kind == "vector":
        return Vector([0.0] * cells.values.shape[1], is_counts=is_counts)
    if cells.kind != "mixed":
        check_precision(cells)
        return (Counts if is_counts else Quantity)(cells.kind, list(_NOTATIONS[cells.kind]), cells.zoned)
    if reading := text.interpret(cells):
        return Quantity(reading.kind, reading.notations, reading.kind == "date" and text.has_zone(cells))
    different = text.distinct(cells)
    measured = [cell for cell in different if text.looks_measured(cell)]
    repeated = len(different) <= min(_FEW_LEVELS, len(cells.values) / 3)
    if 2 * len(measured) > len(different) and not repeated and not text.are_codes(different):
        culprit = text.first_unreadable(cells, text.NUMBERS | text.DATES)
        raise ValueError(
            f"{cells.label} looks like numbers or dates, but {culprit!r} "
            "cannot be read as one. Remove units and notes, and write every cell in one way."
            + _declaring(len(different))
        )
    return _category(cells, declared=False)


def _declaring(levels: int) -> str:
    return f" {_DECLARE}" if levels <= _MOST_TO_DECLARE else ""


def _category(cells: Cells, declared: bool) -> Category:
    levels = sorted({composed(level_of(cell)) for cell in cells.values}, key=lambda level: (level is None, level))
    labels, rows = list(filter(None, levels)), len(cells.values)
    identifies = len(levels) > _MOST_LEVELS / 2 and 2 * len(levels) > rows
    examples = listing([level and level[:40] for level in levels], 3)
    problem = f"{cells.label} has {len(levels)} different labels in {rows} rows ({examples})"
    if not declared and (identifies or len(levels) > _MOST_LEVELS):
        raise ValueError(
            f"{problem}. Drop it if it is an identifier or free text, or convert it to numbers, or merge its rarer "
            f"labels.{_declaring(len(levels))}"
        )
    if identifies:
        warn(f"{problem}, too many to learn from. Drop it, or merge levels.", DataWarning)
    elif not declared and len(labels) > max(2, (~cells.missing).sum() / 2) and _are_sentences(labels):
        warn(f"{problem}, which look like free text, and tell a model nothing. Drop it. {_DECLARE}", DataWarning)
    spellings: dict[str, str] = {}
    for level in () if declared else labels:
        if (other := spellings.setdefault(level.casefold(), level)) != level:
            message = f"{cells.label} has both {other!r} and {level!r}, which count as two levels. "
            warn(f"{message}If they are one, use .str.lower(). {_DECLARE}", DataWarning)
            break
    return Category(levels)


def _are_sentences(labels: list[str]) -> bool:
    return sum(len(label.split()) for label in labels) >= _SENTENCE_WORDS * len(labels)


def check_precision(cells: Cells) -> None:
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
