"""Reading numbers and dates that arrive as text, without guessing.

A *notation* reads one cell, or gives `None`. A column is read only if some notation fits every cell,
and all notations that fit agree. So "1,5" is read, and so is "03/04/2021" beside "25/04/2021";
but a column of nothing but cells like "1,200" or "03/04/2021" is refused.
"""

import datetime as dt
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from dkgp.tables.cells import Cells

Notation = Callable[[Any], float | None]

_BLANKS = {"na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>", "#n/a", "missing", "-", "--", "–", "—", "?", "."}
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_SPACES = r"\s'’"
_TIME = re.compile(r"[T\s,]+(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([AP]M)?$", re.IGNORECASE)
_NAMED_MONTHS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %Y", "%B %Y"]
_MONTH = "(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*"
# Anything that a person would take for a quantity or a time, whether or not a notation can read it.
_QUANTITY = re.compile(
    rf"[<>≤≥~≈(]?\s*[-+−]?\s*(?:[$€£¥₹]|[A-Z]{{3}}\s)?\s*[-+−]?[.,]?\d[\d.,:/eE+\-{_SPACES}]*\s*[^\d\s]{{0,8}}[23]?\)?"
    rf"|.*\b\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}.*|.*\b{_MONTH}\b.*\d\d.*|\d{{4}}[-\s]?[QW]\d\d?|Q[1-4][-\s]\d{{4}}",
    re.IGNORECASE,
)


def _number(pattern: re.Pattern[str], mark: str, cell: Any) -> float | None:
    if isinstance(cell, Real):
        return float(cell)
    if not isinstance(cell, str):
        return None
    text = cell.replace("−", "-").lower()
    if not pattern.fullmatch(text):
        return _WORDS.get(text)
    return float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, "."))


def _number_notation(mark: str, grouping: str) -> Notation:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}([{grouping}{_SPACES}])\d{{3}}(?:\1\d{{3}})*)"
    return partial(_number, re.compile(rf"[-+]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"), mark)


def _moment(formats: list[str], cell: Any) -> dt.datetime | None:
    if not isinstance(cell, str):
        return cell if isinstance(cell, dt.datetime) else None
    with suppress(ValueError):
        moment = dt.datetime.fromisoformat(cell)
        return moment if not cell.isdigit() or 1900 <= moment.year <= 2100 else None
    clock = dt.timedelta()
    if time := _TIME.search(cell):
        hours, half = int(time[1]), (time[4] or "").upper()
        hours = hours % 12 + 12 * (half == "PM") if half else hours
        clock, cell = (
            dt.timedelta(hours=hours, minutes=int(time[2]), seconds=float(time[3] or 0)),
            cell[: time.start()],
        )
    for form in [*formats, *_NAMED_MONTHS]:
        with suppress(ValueError):
            day = dt.datetime.strptime(re.sub(r"[-/.,\s]+", " ", cell), form)
            if "%y" in form:
                # The forties could be either century. Refusing them keeps a series from being cut in two.
                if 40 <= (year := day.year % 100) < 50:
                    return None
                day = day.replace(year=year + (2000 if year < 40 else 1900))
            return day + clock
    return None


def _days(formats: list[str], cell: Any) -> float | None:
    moment = _moment(formats, cell)
    if moment is None:
        return None
    return (moment - dt.datetime(1970, 1, 1, tzinfo=moment.tzinfo and dt.UTC)) / dt.timedelta(days=1)


NUMBERS: dict[str, Notation] = {
    "decimal point": _number_notation(".", ","),
    "decimal comma": _number_notation(",", "."),
}
DATES: dict[str, Notation] = {
    "day first": partial(_days, ["%d %m %Y", "%d %m %y", "%Y %m %d"]),
    "month first": partial(_days, ["%m %d %Y", "%m %d %y", "%Y %m %d"]),
    "year first": partial(_days, ["%Y %m %d", "%y %m %d", "%Y %m"]),
}


class Reading(NamedTuple):
    """A column's values, with NaN where missing, and the notations that fit all of its cells."""

    values: np.ndarray
    notations: list[str]


def distinct(cells: Cells) -> list[Any]:
    """The column's different cells, in order of appearance, without those that stand for a missing number."""
    return [cell for cell in dict.fromkeys(cells.values) if cell is not None and str(cell).lower() not in _BLANKS]


def read(cells: Cells, notations: Mapping[str, Notation]) -> Reading | None:
    """Read a column, or give `None` if no notation fits it. Raise `ValueError` if it is ambiguous."""
    different = distinct(cells)
    fits = {
        name: table for name, notation in notations.items() if (table := _read_all(different, notation)) is not None
    }
    if not fits:
        return None
    (first, table), *others = fits.items()
    for second, other in others:
        for cell in (cell for cell in different if table[cell] != other[cell]):
            remedy = (
                "pandas.to_datetime(column, format=...)" if first in DATES else "read_csv(decimal=..., thousands=...)"
            )
            raise ValueError(
                f"{cells.label} is ambiguous: {cell!r} means one thing with the {first} and another with the "
                f"{second}. Convert the column yourself, for example with {remedy}."
            )
    return Reading(np.array([table.get(cell, math.nan) for cell in cells.values]), list(fits))


def _read_all(cells: Iterable[Any], notation: Notation) -> dict[Any, float] | None:
    table = {}
    for cell in cells:
        if (value := notation(cell)) is None:
            return None
        table[cell] = value
    return table


def first_unreadable(cells: Cells, notations: Mapping[str, Notation]) -> Any:
    """The first cell that spoils the notation which reads the most."""
    different = distinct(cells)
    return min(([cell for cell in different if read(cell) is None] for read in notations.values()), key=len)[0]


def has_zone(cells: Cells) -> bool:
    """Whether any of the column's dates states a time zone."""
    return any((moment := _moment([], cell)) is not None and moment.tzinfo is not None for cell in distinct(cells))


def looks_measured(cell: Any) -> bool:
    """Whether a cell looks like a number or a date, perhaps with a unit, and not like a label."""
    return not isinstance(cell, str) or _QUANTITY.fullmatch(cell) is not None
