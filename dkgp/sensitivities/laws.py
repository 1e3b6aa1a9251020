"""The distribution of one input, from the ways in which a caller may describe it."""

import datetime as dt
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from dkgp._checks import listing, suggestion
from dkgp._warnings import quietly, warn
from dkgp.exceptions import DataWarning
from dkgp.tables.cells import split_columns
from dkgp.tables.fields import Category, Quantity, Vector
from dkgp.tables.labels import Labels

# A range of dates or durations has this many evenly spaced values.
_TIMES = 4096
_FORMS = "a range (low, high), a SciPy law such as stats.norm(0, 1), a list of levels, or one value to hold"


class Law(NamedTuple):
    """An input's distribution.

    Attributes:
        quantile: Maps uniform numbers `(m,)` to a column of values.
        varies: Whether it has more than one value.
    """

    quantile: Callable[[np.ndarray], Any]
    varies: bool = True


def among(values: Any, order: np.ndarray, varies: bool) -> Law:
    """Return the law under which each of the `values` at the positions `order` is equally likely."""
    return Law(lambda u: values[order[(u * len(order)).astype(np.int64)]], varies)


def law_of(label: str, given: Any, field: Any, only: str | None) -> Law:
    """Read what `inputs` says of one column.

    Args:
        label: How messages refer to that entry of `inputs`.
        given: The entry.
        field: What a dkgp model took the column for, or `None`.
        only: What the column is, if its numbers can take only separate values: a fidelity, say.
    """
    if isinstance(field, Vector):
        raise ValueError(f"{label} is a column of vectors, which has no range. Pass rows of the table as inputs.")
    only = "a category" if isinstance(field, Category | Labels) else only
    inverse = getattr(given, "ppf", None) or getattr(given, "icdf", None)
    if inverse is not None:
        law = _from_scipy(label, inverse)
        values = law.quantile(np.linspace(0.01, 0.99, 64))
        if only and (values != values.round()).any():
            raise ValueError(f"{label} is a continuous law, but that column is {only}. Give a list of its levels.")
        _check_levels(label, values, field)
        return law
    if isinstance(given, tuple):
        if only:
            raise ValueError(f"{label} is a tuple, and so a range, but that column is {only}. Give a list of levels.")
        return _from_range(label, given, getattr(field, "kind", None) == "date")
    if isinstance(given, Mapping) or callable(given) or hasattr(given, "rvs") or getattr(given, "ndim", 0) > 1:
        raise TypeError(f"{label} must be {_FORMS}, not a {type(given).__name__}.")
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes) and getattr(given, "ndim", 1) == 1
    levels = sorted(given, key=str) if isinstance(given, set | frozenset) else list(given) if is_many else [given]
    if not levels or any(np.ndim(level) for level in levels):
        raise ValueError(f"{label} is {'nested' if levels else 'empty'}. Give {_FORMS}.")
    is_pair = isinstance(given, list | np.ndarray) and len(levels) == 2 and all(map(_is_number, levels))
    if is_pair and not only and levels[0] < levels[1]:
        low, high = (f"{level:g}" for level in levels)
        warn(
            f"{label} is a list, so it takes only the two values {low} and {high}. For the range between them, pass "
            f"the tuple ({low}, {high}). If two values are meant, the set {{{low}, {high}}} says so.",
            DataWarning,
        )
    values = _as_column(levels)
    _check_levels(label, values, field)
    return among(values, np.arange(len(values)), len(set(map(str, levels))) > 1)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _as_column(values: list[Any]) -> np.ndarray:
    """Return an array of the values' own type. NumPy would turn numbers beside text into text."""
    if all(isinstance(one, dt.datetime) and one.tzinfo is None for one in values):
        return np.array(values, dtype="datetime64[us]")
    column = np.array(values)
    return np.array(values, dtype=object) if column.dtype.kind in "US" else column


def _check_levels(label: str, values: np.ndarray, field: Any) -> None:
    """Refuse values that a dkgp model's column cannot hold. It would take a misspelt level for a new one."""
    with quietly():
        cells = split_columns(values, label, vector_ok=True).columns[0]
        if isinstance(field, Quantity) and np.isnan(field.read(cells)).any() and not field.has_gaps:
            raise ValueError(
                f"{label} is missing (None or NaN), which that column never was in training. Give {_FORMS}."
            )
        if isinstance(field, Category) and (unseen := field.positions(cells) == len(field.levels)).any():
            level = values[unseen].tolist()[0]
            raise ValueError(
                f"{label} has the level {level!r}, which model was not fitted with. "
                f"Choose from {listing(field.levels)}.{suggestion(level, field.levels)}"
            )


def _from_scipy(label: str, inverse: Callable[[np.ndarray], Any]) -> Law:
    def quantile(u: np.ndarray) -> np.ndarray:
        try:
            values = np.asarray(inverse(u), dtype=np.float64)
        except (TypeError, ValueError):
            values = np.zeros(0)
        if values.shape != u.shape or not np.isfinite(values).all():
            raise ValueError(
                f"{label} is a law whose parameters are missing, invalid, or more than one column's. Give it one "
                "valid value for each, as in stats.beta(2, 5)."
            )
        return values

    return Law(quantile)


def _from_range(label: str, ends: tuple[Any, ...], is_date: bool) -> Law:
    if len(ends) != 2:
        raise ValueError(f"{label} is a tuple of {len(ends)}, but a range is (low, high). For levels, pass a list.")
    low, high = (_as_time(end, is_date) for end in ends)
    is_numeric = _is_number(low) and _is_number(high)
    if is_numeric and is_date:
        raise TypeError(f"{label} is a range of numbers, but that column holds dates. Give the first and last date.")
    if not is_numeric and not any(isinstance(low, k) and isinstance(high, k) for k in (dt.datetime, dt.timedelta)):
        raise TypeError(
            f"{label} is the range {ends!r}, whose ends must be numbers, dates or durations. For levels, pass a list."
        )
    if is_numeric and not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"{label} is the range {ends!r}, which is not finite. Give finite ends, or a SciPy law.")
    if not low < high:
        raise ValueError(
            f"{label} is the range {ends!r}, but low must be below high. Put the lower end first; or, to hold the "
            "column fixed, give one value."
        )
    if is_numeric:
        return Law(lambda u: float(low) + (float(high) - float(low)) * u)
    return among(
        _as_column([low + (high - low) * ((i + 0.5) / _TIMES) for i in range(_TIMES)]), np.arange(_TIMES), True
    )


def _as_time(end: Any, is_date: bool) -> Any:
    """Return any kind of date or duration as Python's own, and anything else as it is."""
    if isinstance(end, np.datetime64 | np.timedelta64):
        return end.astype(f"{end.dtype.kind}8[us]").item()
    if is_date and isinstance(end, str):
        try:
            return dt.datetime.fromisoformat(end)
        except ValueError:
            return end
    return dt.datetime.combine(end, dt.time()) if type(end) is dt.date else end
