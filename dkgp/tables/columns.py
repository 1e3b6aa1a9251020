"""Converting a CSV file's columns of text to numbers, dates or labels."""

import re
from contextlib import suppress
from decimal import Decimal
from itertools import zip_longest
from typing import Any

import numpy as np

from dkgp._extras import require
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables import text
from dkgp.tables.cells import Cells

_NOTATIONS = {".": "decimal point", ",": "decimal comma"}
# Excel's errors in any language, and LibreOffice's.
ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]*[!?]|#NV|Err:\d+|#{3,}")
_WITH_UNIT = re.compile(r"(?P<before>[$€£¥₹]?)\s*+(?P<number>[-+−]?[\d.,\s']*\d)\s*+(?P<after>[^\d\s]{0,8})")
_ISO_LINES = re.compile(r"(?:(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?+)?+)?+)?+\n)*+", re.ASCII)
_FRACTION = re.compile(r":\d\d[.,]\d{4}")
_GROUP_SEPARATOR = re.compile(r"[\s'’]|(?:[.,](?=\d{3}[.,]))|(?<=[.,]\d{3})[.,]")
_DITTOS = ['"', "〃"]


def plain(rows: list[list[str]], marks: list[str], decimal: str | None) -> tuple[str | None, dict[int, bool]]:
    """From a file's first rows, find the decimal mark, and the plainly numeric columns with whether each is whole."""
    sample = [_cells([cell for cell in column if cell not in marks]) for column in zip_longest(*rows, fillvalue="")]
    readings = [_reading(cells) for cells in sample]
    mark = decimal or _common_mark(readings)
    number, found = re.compile(rf"[-+]?\d++(?:[{mark}]\d*+)?(?:[eE][-+]?\d+)?" if mark else r"[-+]?\d+"), {}
    for i, (cells, reading) in enumerate(zip(sample, readings, strict=True)):
        different = text.distinct(cells)
        if different and all(map(number.fullmatch, different)) and (reading or _has_fraction(different)):
            whole = different[0].lstrip("+-").isdigit()
            if not (whole and text.DATES["year first"](different[0])) and (not reading or reading.kind == "number"):
                found[i] = whole
    return mark, found


def typed(
    names: list[str], body: list[np.ndarray], marks: list[str], decimal: str | None, seen: str | None
) -> dict[int, Any]:
    """Convert each column that has a name or a value, by position. `seen` is the numeric columns' decimal mark."""
    dates = {i: iso for i, column in enumerate(body) if (iso := _iso_dates(column, marks)) is not None}
    wordy = [i for i, column in enumerate(body) if column.dtype == object and i not in dates]
    texts = {i: _cleaned(f"Column {names[i]!r}", body[i], marks) for i in wordy}
    readings = {i: _reading(cells) for i, cells in texts.items()}
    mark = decimal or _common_mark(list(readings.values()), seen)
    codes = [code for cell in marks if (code := text.NUMBERS[_NOTATIONS[mark or "."]](cell)) is not None]
    codes = [code for code in codes if not 2**53 <= abs(code) < 2**64]  # rounded, those would match their neighbours
    found = {}
    for i, column in enumerate(body):
        if i not in texts:
            found[i] = dates[i] if i in dates else _numbers(column, codes)
        elif (reading := readings[i]) and reading.kind == "date":
            found[i] = _dates(texts[i], reading.values)
        elif reading:
            found[i] = _exact(texts[i], _numbers(reading.values, codes))
        elif names[i] or not texts[i].missing.all():
            found[i] = _unsettled(texts[i], mark, codes)
    return found


def _cells(values: Any, label: str = "") -> Cells:
    values = np.array(values, dtype=object)
    values[values == ""] = None
    return Cells(label, "mixed", values)


def _reading(cells: Cells) -> text.Reading | None:
    with suppress(ValueError):  # a model will say what is ambiguous, if the column is used
        return text.interpret(cells)
    return None


def _has_fraction(cells: list[str]) -> bool:
    return any(re.search(r"[.,]0*[1-9]", cell) for cell in cells)


def _common_mark(readings: list[text.Reading | None], seen: str | None = None) -> str | None:
    """The decimal mark that the unambiguous columns agree on, or `None`."""
    insisted = [reading.notations for reading in readings if reading]
    marks = [mark for mark, notation in _NOTATIONS.items() if mark == seen or [notation] in insisted]
    return marks[0] if len(marks) == 1 else None


def _cleaned(label: str, column: np.ndarray, marks: list[str]) -> Cells:
    """A column without the marks of missing cells, a spreadsheet's errors, or a unit that stands in every cell."""
    different = dict.fromkeys(column)
    changes: dict[str, str] = {mark: "" for mark in marks if mark in different}
    if errors := {cell: "" for cell in filter(ERROR.fullmatch, different) if cell not in changes}:
        count, example = sum(cell in errors for cell in column), next(iter(errors))
        warn(f"{label} has {count} error(s) such as {example!r}, which count as missing.", DataWarning)
    if dittos := [cell for cell in _DITTOS if cell in different and cell not in changes]:
        warn(f"{label} has cells of {dittos[0]!r}. If they are ditto marks, write the values out.", DataWarning)
    changes |= errors
    units, numbers = set(), {}
    for cell in (cell for cell in different if cell and cell not in changes and not text.is_blank(cell)):
        found = _WITH_UNIT.fullmatch(cell) if len(cell) <= text.LONGEST else None
        units.add(found["before"] + found["after"] if found and text.is_number(found["number"]) else "")
        if not found or "" in units or len(units) > 1:
            break
        numbers[cell] = found["number"]
    else:
        if units:
            warn(f"{label} has {units.pop()!r} in every cell, so it is read as numbers in that unit.", DataWarning)
            changes = dict.fromkeys(different, "") | numbers
    return _cells([changes.get(cell, cell) for cell in column] if changes else column, label)


def _numbers(values: np.ndarray, codes: list[float]) -> np.ndarray:
    """Numbers with NaN for the codes of missing cells, and as integers if they all are."""
    values = np.where(np.isin(values, codes), np.nan, values) if codes else values
    whole = values.dtype.kind == "f" and (values == values.round()).all() and (np.abs(values) < 2**53).all()
    return values.astype(np.int64) if whole else values


def _exact(cells: Cells, values: np.ndarray) -> Any:
    """Keep whole numbers that float64 would round, as integers; or failing that as text, with a warning."""
    large = np.flatnonzero(np.abs(values) >= 2**53).tolist()
    digits = {i: _GROUP_SEPARATOR.sub("", cells.values[i]).replace("−", "-") for i in large}
    whole = {i: Decimal(cell) for i, cell in digits.items() if re.fullmatch(r"[-+]?\d+", cell)}
    if all(number == Decimal(values[i]) for i, number in whole.items()):
        return values
    if (values == values.round())[~np.isnan(values)].all() and np.nanmax(np.abs(values)) < 2**63:
        exact = [None if value != value else int(whole.get(i, value)) for i, value in enumerate(values)]
        return require("pandas", "pandas", "read_csv").array(exact, dtype="Int64" if None in exact else "int64")
    for i, number in whole.items():
        if number not in (Decimal(values[i]), Decimal(str(values[i]))):
            message = f"{cells.label} has whole numbers such as {number:.40} that float64 rounds, so it stays text."
            warn(message, DataWarning)
            return cells.values
    return values


def _iso_dates(column: np.ndarray, marks: list[str]) -> np.ndarray | None:
    """A quick reading of a column of nothing but ISO dates, with the result that `_dates` would give."""
    if column.dtype == object and any(column) and _ISO_LINES.fullmatch(lines := "\n".join(column) + "\n"):
        with suppress(ValueError):
            if lines.count("\n") == len(column) and not any(mark in lines for mark in marks):
                dates = column.astype("datetime64[us]")
                return dates if (dates[~np.isnat(dates)].astype(np.int64) % 1000).any() else dates.astype("M8[ms]")
    return None


def _dates(cells: Cells, days: np.ndarray) -> np.ndarray:
    """Dates in milliseconds, or in the finer unit that they need. Those with a time zone stay text."""
    if text.has_zone(cells):
        return cells.values
    if not _FRACTION.search("\n".join(filter(None, cells.values))):
        return (days * 86_400_000).round().astype("datetime64[ms]")
    # Days in float64 are too coarse for the fractions, so those come from the text.
    fractions = [re.search(r":\d\d[.,](\d+)", cell or "") for cell in cells.values]
    nanoseconds = np.array([int(found[1][:9].ljust(9, "0")) if found else 0 for found in fractions])
    seconds = (days * 86_400 - nanoseconds / 1e9).round().astype("datetime64[s]")
    unit, step = next(pair for pair in [("ms", 10**6), ("us", 10**3), ("ns", 1)] if not (nanoseconds % pair[1]).any())
    if unit == "ns" and np.nanmax(np.abs(days)) > 106_000:  # outside the years that nanoseconds reach
        return cells.values
    return seconds + (nanoseconds // step).astype(f"timedelta64[{unit}]")


def _unsettled(cells: Cells, mark: str | None, codes: list[float]) -> np.ndarray:
    """Convert a column that is not plainly numbers or dates: to NaN if empty, by the decimal mark, or left as text."""
    if all(cell is None or (text.is_blank(cell) and "*" not in cell) for cell in cells.values):
        return np.full(len(cells.values), np.nan)
    if mark is None or text.are_codes(different := text.distinct(cells)) or not different:
        return cells.values
    reading = text.read(cells, {_NOTATIONS[mark]: text.NUMBERS[_NOTATIONS[mark]]})
    return np.where(np.isin(reading.values, codes), np.nan, reading.values) if reading else cells.values
