"""Reading numbers and dates that arrive as text, without guessing.

A *notation* reads one cell, or gives `None`. A column is read only if some notation fits every cell,
and all notations that fit agree. So "1,5" is read, and so is "03/04/2021" beside "25/04/2021";
but a column of nothing but cells like "1,200" or "03/04/2021" is refused.
"""

import datetime as dt
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from dkgp.tables.cells import Cells

Notation = Callable[[Any], float | None]

# No number or date is longer, with its unit or in words. Longer cells never reach a pattern that backtracks.
LONGEST = 100
_EPOCH, _DAY = dt.datetime(1970, 1, 1), dt.timedelta(days=1)
_BLANKS = {"na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>", "#n/a", "missing", "-", "--", "–", "—", "?", "."}
_BLANKS |= {"*" * count for count in range(1, 33)}
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_SPACES = r"\s'’"
_PLAIN = re.compile(r"-?\d++(?:[.,]\d++)?")
_TIME = re.compile(r"[T\s,]+(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([AP]M)?$", re.IGNORECASE)
_NAMED_MONTHS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %Y", "%B %Y"]
_MONTH = "(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*"
_INTERVAL = re.compile(r"[(\[][^,]+, [^,]+[)\]]")  # as pandas.cut labels its bins
# Anything that a person would take for a quantity or a time, whether or not a notation can read it.
_QUANTITY = re.compile(
    rf"[<>≤≥~≈(]?\s*[-+−]?\s*(?:[$€£¥₹]|[A-Z]{{3}}\s)?\s*[-+−]?[.,]?\d[\d.,:/eE+\-{_SPACES}]*\s*[^\d\s]{{0,8}}[23]?\)?"
    rf"|.*\b\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}.*|.*\b{_MONTH}\b.*\d\d.*|\d{{4}}[-\s]?[QW]\d\d?|Q[1-4][-\s]\d{{4}}",
    re.IGNORECASE,
)


def _number(pattern: re.Pattern[str], mark: str, cell: Any) -> float | None:
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Real) else None
    text = cell.replace("−", "-").lower()
    if not (found := pattern.fullmatch(text)):
        return _WORDS.get(text)
    return float((text.replace(found[1], "") if found[1] else text).replace(mark, "."))


def _number_notation(mark: str, grouping: str) -> Notation:
    whole = rf"(?:\d++|[1-9]\d{{0,2}}([{grouping}{_SPACES}])\d{{3}}(?:\1\d{{3}})*)"
    return partial(_number, re.compile(rf"[-+]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"), mark)


def _moment(formats: tuple[str, ...], cell: Any) -> dt.datetime | None:
    if not isinstance(cell, str):
        return cell if isinstance(cell, dt.datetime) else None
    if len(cell) > LONGEST:
        return None
    try:
        moment = dt.datetime.fromisoformat(cell)
        return moment if not cell.isdigit() or 1900 <= moment.year <= 2100 else None
    except ValueError:
        time = _TIME.search(cell)
    day = _day(formats, cell[: time.start()] if time else cell)
    if not (day and time):
        return day
    hours, half = int(time[1]), (time[4] or "").upper()
    hours = hours % 12 + 12 * (half == "PM") if half else hours
    return day + dt.timedelta(0, 3600 * hours + 60 * int(time[2])) + dt.timedelta(0, float(time[3] or 0))


@lru_cache(maxsize=4096)
def _day(formats: tuple[str, ...], cell: str) -> dt.datetime | None:
    parts = re.sub(r"[-/.,\s]+", " ", cell)
    for form in _NAMED_MONTHS if any(map(str.isalpha, parts)) else formats:
        if form.count(" ") != parts.count(" "):
            continue
        with suppress(ValueError):
            day = dt.datetime.strptime(parts, form)
            if "%y" in form:
                # The forties could be either century. Refusing them keeps a series from being cut in two.
                if 40 <= (year := day.year % 100) < 50:
                    return None
                day = day.replace(year=year + (2000 if year < 40 else 1900))
            return day
    return None


def _days(formats: tuple[str, ...], cell: Any) -> float | None:
    moment = _moment(formats, cell)
    if moment is None:
        return None
    return (moment - (_EPOCH.replace(tzinfo=dt.UTC) if moment.tzinfo else _EPOCH)) / _DAY


NUMBERS: dict[str, Notation] = {
    "decimal point": _number_notation(".", ","),
    "decimal comma": _number_notation(",", "."),
}
DATES: dict[str, Notation] = {
    "day first": partial(_days, ("%d %m %Y", "%d %m %y", "%Y %m %d")),
    "month first": partial(_days, ("%m %d %Y", "%m %d %y", "%Y %m %d")),
    "year first": partial(_days, ("%Y %m %d", "%y %m %d", "%Y %m")),
}


class Reading(NamedTuple):
    """A column's values, with NaN where missing, and the notations that fit all of its cells."""

    values: np.ndarray
    notations: list[str]

    @property
    def kind(self) -> Literal["number", "date"]:
        """Whether the values are numbers, or days since 1970."""
        return "date" if self.notations[0] in DATES else "number"


def is_blank(cell: Any) -> bool:
    """Whether a cell is a usual mark for a missing number, such as `n/a`."""
    return str(cell).lower() in _BLANKS


def is_number(cell: Any) -> bool:
    """Whether some notation reads the cell as a number."""
    return bool(_PLAIN.fullmatch(str(cell))) or any(notation(cell) is not None for notation in NUMBERS.values())


def distinct(cells: Cells) -> list[Any]:
    """The column's different cells, in order of appearance, without those that stand for a missing number."""
    return [cell for cell in dict.fromkeys(cells.values) if cell is not None and str(cell).lower() not in _BLANKS]


def interpret(cells: Cells) -> Reading | None:
    """Read a column as dates or else as numbers, or give `None`. Raise `ValueError` if it is ambiguous."""
    if not (different := distinct(cells)):
        return None
    if (dates := _read(cells, different, DATES)) and not _are_decimals(different):
        return dates
    return None if are_codes(different) else _read(cells, different, NUMBERS)


def _are_decimals(cells: list[Any]) -> bool:
    """Decimal years, such as "2021.5", would also pass for a year and a month."""
    return all(re.fullmatch(r"\d+[.,]\d+", str(cell)) for cell in cells)


def are_codes(cells: list[Any]) -> bool:
    """Whether the cells are digits with leading zeros, such as postal codes, which are labels."""
    return all(str(cell).isdigit() for cell in cells) and any(re.match(r"0\d", str(cell)) for cell in cells)


def read(cells: Cells, notations: Mapping[str, Notation]) -> Reading | None:
    """Read a column, or give `None` if no notation fits it. Raise `ValueError` if it is ambiguous."""
    return _read(cells, distinct(cells), notations)


def _read(cells: Cells, different: list[Any], notations: Mapping[str, Notation]) -> Reading | None:
    fits = {name: _read_all(different, notation) for name, notation in notations.items()}
    if not (fitting := [(name, values) for name, values in fits.items() if values is not None]):
        return None
    (first, values), *others = fitting
    for second, other in others:
        if other != values:
            cell = next(cell for cell, a, b in zip(different, values, other, strict=True) if a != b)
            call = "to_datetime(column, format=...)" if first in DATES else "read_csv(decimal=..., thousands=...)"
            raise ValueError(
                f"{cells.label} is ambiguous: {cell!r} means one thing with the {first} and another with the "
                f"{second}. Convert the column yourself, for example with pandas.{call}."
            )
    table = dict(zip(different, values, strict=True))
    return Reading(np.array([table.get(cell, math.nan) for cell in cells.values]), [name for name, _ in fitting])


def _read_all(cells: list[Any], notation: Notation) -> list[float] | None:
    values = []
    for cell in cells:
        if (value := notation(cell)) is None:
            return None
        values.append(value)
    return values


def first_unreadable(cells: Cells, notations: Mapping[str, Notation]) -> Any:
    """The first cell that cannot be read by the notation which reads the most cells."""
    different = distinct(cells)
    return min(([cell for cell in different if read(cell) is None] for read in notations.values()), key=len)[0]


def has_zone(cells: Cells) -> bool:
    """Whether any of the column's dates states a time zone."""
    return any((moment := _moment((), cell)) is not None and moment.tzinfo is not None for cell in distinct(cells))


def looks_measured(cell: Any) -> bool:
    """Whether a cell looks like a number or a date, perhaps with a unit, and not like a label."""
    if not isinstance(cell, str):
        return True
    return len(cell) <= LONGEST and bool(_QUANTITY.fullmatch(" ".join(cell.split()))) and not _INTERVAL.fullmatch(cell)
