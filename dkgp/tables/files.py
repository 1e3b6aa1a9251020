"""Reading a CSV file as a spreadsheet saved it."""

import codecs
import csv
import io
import os
import re
from collections import Counter
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from dkgp._checks import check_count
from dkgp._extras import require
from dkgp._warnings import quietly, warn
from dkgp.exceptions import DataWarning
from dkgp.tables import text
from dkgp.tables.cells import Cells
from dkgp.tables.fields import Quantity, infer

_DELIMITERS = "\t;,|"
_ROWS_LOOKED_AT = 200
_FOOTERS = {"total", "grand total", "sum", "mean", "average", "median", "stdev", "std", "sd", "summe", "mittelwert"}
# Excel's errors in any language, and LibreOffice's.
_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]*[!?]|#NV|Err:\d+|#{3,}")
_WITH_UNIT = re.compile(r"(?P<before>[$€£¥₹]?)\s*(?P<number>[-+−]?[\d.,\s']*\d)\s*(?P<after>[^\d\s]{0,8})")


def read_csv(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
) -> Any:
    """A pandas frame from a CSV file with a header row, whichever country's spreadsheet saved it.

    Titles above the header and empty rows and columns are left out. Numbers and dates are read as a model would
    read them, and a column that could mean two things stays text.

    Args:
        path: The file.
        delimiter: By default whichever of tab, semicolon, comma and bar cuts the rows most evenly.
        decimal: `"."` or `","`, to settle a column such as `1,200`. By default the other columns settle it.
        encoding: By default UTF-8 or UTF-16, and failing those Windows' Western European code page.
        skip_rows: How many rows to pass over before looking for the header, empty ones included.
    """
    pandas = require("pandas", "pandas", "read_csv")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.', ',' or None, not {decimal!r}.")
    lines = _split(_decoded(Path(path).expanduser(), encoding), delimiter)
    names, rows = _header_and_rows(lines[check_count("skip_rows", skip_rows, least=0) :], path)
    columns = [_cleaned(f"Column {name!r}", [row[i] for row in rows]) for i, name in enumerate(names)]
    kept = [(name, cells) for name, cells in zip(names, columns, strict=True) if name or not cells.missing.all()]
    if repeated := [name for name, count in Counter(name for name, _ in kept if name).items() if count > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]!r}. Rename or remove them.")
    notation = {".": "decimal point", ",": "decimal comma", None: _common_notation(columns)}[decimal]
    return pandas.DataFrame({name or f"unnamed {i}": _typed(cells, notation) for i, (name, cells) in enumerate(kept)})


def _decoded(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook, not a CSV file. Save it as CSV, or use pandas.read_excel.")
    try:
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode(encoding or ("utf-16" if wide else "utf-8")).lstrip("\ufeff")
    except UnicodeDecodeError:
        if encoding:
            raise
        return content.decode("cp1252")


def _split(content: str, delimiter: str | None) -> list[list[str]]:
    if content.startswith("sep="):  # Excel's own hint
        hint, _, content = content.partition("\n")
        delimiter = delimiter or hint[4]

    def rows(mark: str, part: str) -> list[list[str]]:
        found = csv.reader(io.StringIO(part, newline=""), delimiter=mark, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in found]

    def evenness(mark: str) -> int:
        widths = Counter(len(row) for row in rows(mark, content[: 200 * _ROWS_LOOKED_AT]) if any(row))
        return max((count for width, count in widths.items() if width > 1), default=0)

    return rows(delimiter or max(_DELIMITERS, key=evenness), content)


def _header_and_rows(rows: list[list[str]], path: Any) -> tuple[list[str], list[list[str]]]:
    if sum(map(any, rows)) < 2:
        raise ValueError(f"{path} needs a header row and at least one row of data. Check that it is the right file.")
    header, *body = filter(any, rows[_header_position(rows) :])
    width = len(header)
    if all(map(_is_number, filter(None, header))):
        raise ValueError(f"{path} starts with numbers, {header[:3]}, and not with column names. Add a header row.")
    if long := next((row for row in body if any(row[width:])), None):
        raise ValueError(
            f"{path} has a row with more cells than its header: {long}. Quote that cell, or pass delimiter."
        )
    body = [row for row in body if row != header]
    end = len(body)
    while end > 1 and _is_footer(body[end - 1], body[0]):
        end -= 1
    if body[end:]:
        warn(f"The end of {path} looks like a summary or a note, and is left out: {body[end:]}.", DataWarning)
    body = [row[:width] + [""] * (width - len(row)) for row in body[:end]]
    if _starts_with_units(body):
        warn(f"The row under the header of {path} looks like units, and is left out: {body.pop(0)}.", DataWarning)
    return header, body


def _header_position(rows: list[list[str]]) -> int:
    """That of the first row that is nearly as full as the fullest, unless a gap and a likelier header follow it."""
    filled = {i: count for i, row in enumerate(rows) if (count := sum(map(bool, row)))}
    fullest = max(list(filled.values())[:_ROWS_LOOKED_AT])
    full = [i for i, count in filled.items() if count >= max(fullest - 1 - fullest // 10, min(2, fullest))]
    wordy = list(takewhile(lambda i: not any(map(_is_number, rows[i])), full[1:]))
    after_gaps = [i for i in wordy if i - 1 not in filled and filled[i] >= filled[full[0]]]
    return after_gaps[-1] if after_gaps and len(wordy) + 1 < len(full) else full[0]


def _is_footer(row: list[str], usual: list[str]) -> bool:
    cells = list(filter(None, row))
    return cells[0].lower().rstrip(":") in _FOOTERS or (len(cells) == 1 and sum(map(bool, usual)) > 2)


def _cleaned(label: str, cells: list[str]) -> Cells:
    """A column without a spreadsheet's errors, or a unit that stands in every cell."""
    if errors := [cell for cell in cells if _ERROR.fullmatch(cell)]:
        warn(f"{label} has {len(errors)} error(s) such as {errors[0]!r}, which count as missing.", DataWarning)
    values = [cell if cell and not _ERROR.fullmatch(cell) else None for cell in cells]
    parts = {
        cell: _WITH_UNIT.fullmatch(cell) for cell in text.distinct(Cells(label, "mixed", np.array(values, object)))
    }
    numbers = {cell: found["number"] for cell, found in parts.items() if found and _is_number(found["number"])}
    units = {found["before"] + found["after"] for found in parts.values() if found}
    if len(numbers) == len(parts) and len(units) == 1 and (unit := units.pop()):
        warn(f"{label} has {unit!r} in every cell, so it is read as numbers in that unit.", DataWarning)
        values = [numbers.get(cell) for cell in values]
    return Cells(label, "mixed", np.array(values, dtype=object))


def _is_number(cell: str) -> bool:
    return any(read(cell) is not None for read in text.NUMBERS.values())


def _starts_with_units(body: list[list[str]]) -> bool:
    """Whether the first row has words above numbers, and nothing that could be data."""
    found = False
    for first, *rest in zip(*body[:_ROWS_LOOKED_AT], strict=True):
        if any(rest) and all(map(_is_number, filter(None, rest))) and not _is_number(first):
            found |= bool(first)
        elif first.strip("-") and first[0] not in "([":
            return False
    return found


def _common_notation(columns: list[Cells]) -> str | None:
    """The one way of writing numbers that some column insists on."""
    insisted = set()
    for cells in columns:
        with suppress(ValueError):
            if (reading := text.read(cells, text.NUMBERS)) and len(reading.notations) == 1:
                insisted.add(reading.notations[0])
    return insisted.pop() if len(insisted) == 1 else None


def _typed(cells: Cells, notation: str | None) -> np.ndarray:
    if not text.distinct(cells):
        return np.full(len(cells.values), np.nan)
    try:
        with quietly():
            field = infer(cells)
    except ValueError:  # a model will say what is wrong with it, if it is used
        reading = notation and text.read(cells, {notation: text.NUMBERS[notation]})
        return reading.values if reading else cells.values
    if not isinstance(field, Quantity) or field.zoned:
        return cells.values
    values = text.read(cells, {name: (text.NUMBERS | text.DATES)[name] for name in field.notations}).values  # type: ignore[union-attr]
    if field.kind == "date":
        return (values * 86_400_000).round().astype("timedelta64[ms]") + np.datetime64("1970-01-01")
    return values.astype(np.int64) if (np.abs(values) < 2**53).all() and (values == values.round()).all() else values
