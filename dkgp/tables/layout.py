"""Finding a CSV file's table among the comments, titles, units, notes and totals around it."""

import re
from dataclasses import replace
from itertools import takewhile, zip_longest
from reprlib import repr as shown
from statistics import median_low
from typing import Any

import numpy as np

from dkgp.tables import text
from dkgp.tables.columns import ERROR
from dkgp.tables.sheet import LINE, Row, Sheet, is_filled

_TOTALS = {"total", "grand total", "sum", "mean", "average", "median", "stdev", "std", "sd", "summe", "mittelwert"}
_COLUMNS_LOOKED_AT = 100


def without_comments(sheet: Sheet, comment: str | None, header_given: bool) -> Sheet:
    """The sheet with its comment lines emptied, so that all rows keep their positions."""
    if comment:
        q, mark = sheet.quote or "\0", re.escape(comment)
        quoted = rf"{q}(?<![^\s,;|{re.escape(sheet.delimiter or '')}]{q})(?:[^{q}]++|{q}{q})*+{q}"
        return replace(sheet, content=re.sub(rf"({quoted})|{mark}(?<![^\r\n]{mark})[^\r\n]*", r"\1", sheet.content))
    lines = list(takewhile(lambda line: line[0][0] in "#\r\n", LINE.finditer(sheet.content)))

    def without(count: int) -> Sheet:
        comments = sum(line[0][0] == "#" for line in lines[:count])
        if not comments:  # to `re.sub`, a count of 0 means all
            return sheet
        return replace(sheet, content=re.sub(r"(?<![^\r\n])#[^\r\n]*", "", sheet.content, count=comments))

    if comment == "" or header_given or not lines:
        return without(min(len(lines), sheet.skip))
    rest = without(len(lines)).delimited()
    if not (rows := rest.head()):
        return sheet
    named = _are_names(rows, sheet.marks)
    if named[at := _find_header(rows, named, sheet.skip)[0]]:
        return rest
    # No header is evident under them, so the last lines are the table's own if they are as wide: `#,name` or `# x,y`.
    delimiters = len(rows[at].cells) - 1
    narrow = [i for i, line in enumerate(lines) if line[0].strip() and line[0].count(rest.delimiter) < delimiters]
    return without(narrow[-1] + 1 if narrow else 0)


def one_column(sheet: Sheet, decimal: str | None) -> Sheet:
    """Handle a file with a one-cell header, whose rows have decimal commas or space-separated numbers."""
    rows = [row.cells for row in sheet.head()]
    if len(rows) < 2 or len(rows[0]) > 1:
        return sheet
    problem, lines = f"is read as one column, {shown(rows[0][0])}", [sheet.delimiter.join(row) for row in rows[1:]]
    if sheet.delimiter == "," and all(text.is_number(line) or text.is_blank(line) for line in lines):
        if decimal != ",":
            sheet.warn(f"{problem}, with commas in its numbers. Pass decimal=',' if they are decimal commas.")
        return replace(sheet, delimiter=";")
    spaced = [words for line in lines if len(words := line.split()) > 1 and any(map(text.is_number, words))]
    if max(map(len, rows)) == 1 and len(rows[0][0].split()) > 1 and 2 * len(spaced) > len(lines):
        sheet.warn(f"{problem}. Pass delimiter=' ' if spaces separate its columns, and otherwise delimiter=';'.")
    return sheet


def header(sheet: Sheet, rows: list[Row]) -> tuple[list[str], int]:
    """Find the header's names, and the index of the last row before the data: the header, or a row of units."""
    named = _are_names(rows, sheet.marks)
    at, doubt = _find_header(rows, named, sheet.skip)
    names, under = rows[at].cells, rows[at + 1 :]
    settle = f"header={rows[at].position - sheet.skip}"
    if all(map(text.is_number, filter(None, names))):
        above = f" If the header is {shown(rows[at - 1].cells)}, check delimiter and quote the cells." if at else ""
        raise ValueError(f"{sheet.source} starts with numbers, {names[:3]}. Add a header row, or pass {settle}.{above}")
    has_units = _starts_with_units([row.cells for row in under if row.cells != names], sheet.marks)
    if has_units := has_units and under[0].cells != names:
        sheet.warn(
            f"has a row under its header that looks like units, and is left out: {shown(under[0].cells)}. "
            f"Pass {settle} if it is data, or its position if it is the header."
        )
    for i in range(at + 1 + has_units, len(rows)):  # a second header, near the top or after a gap
        cells, likely = rows[i].cells, i < at + 10 or rows[i].position > rows[i - 1].position + 1
        if not doubt and likely and named[i] and cells != names and _are_words(cells) and cells[0][:1] != "#":
            doubt = _rival(rows[i], sheet.skip)
    if not doubt and not named[at] and _could_be_data(names):
        doubt = "that looks like data, in a file that needs a header row"
    if doubt:
        sheet.warn(f"is read with the header {shown(names)}, but {doubt}. Pass {settle}, or the right position.")
    return names, at + has_units


def _rival(row: Row, skip: int) -> str:
    return f"it could be {shown(row.cells)}, at position {row.position - skip}"


def _could_be_data(names: list[str]) -> bool:
    """Whether a header has numbers, other than a rising series such as years or wavelengths."""
    read = text.NUMBERS["decimal point"]
    numbers = [number for name in names if (number := read(name.replace(",", "."))) is not None]
    whole = all(number % 1 == 0 for number in numbers)
    return bool(numbers) and (len(numbers) < 3 - whole or numbers != sorted(set(numbers)))


def _count_numbers(row: Row) -> int:
    return sum(map(text.is_number, row.cells[:_COLUMNS_LOOKED_AT]))


def _are_words(cells: list[str]) -> bool:
    return sum(map(bool, cells)) >= min(2, len(cells)) and not any(map(text.looks_measured, cells))


def _is_gap(cell: str, marks: list[str]) -> bool:
    return not cell or text.is_blank(cell) or cell in marks or ERROR.fullmatch(cell) is not None


def _are_names(rows: list[Row], marks: list[str]) -> np.ndarray:
    """Which rows look like a header: they have words over the columns that have numbers or dates under them."""
    values, words = np.zeros((2, len(rows), _COLUMNS_LOOKED_AT), dtype=int)
    for i, row in enumerate(rows):
        for j, cell in enumerate(row.cells[:_COLUMNS_LOOKED_AT]):
            (values if text.is_number(cell) or text.looks_measured(cell) else words)[i, j] = not _is_gap(cell, marks)
    values_under, words_under = (kind.sum(0) - kind.cumsum(0) for kind in (values, words))
    return ((words - values) * values_under * (values_under > words_under)).sum(1) > 0


def _find_header(rows: list[Row], named: np.ndarray, skip: int) -> tuple[int, str | None]:
    """Which row is the header, and any reason to doubt it."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    reach = [max(j for j, cell in enumerate(row.cells, 1) if cell) for row in rows]
    follows = [i > 0 and row.position == rows[i - 1].position + 1 for i, row in enumerate(rows)]
    usual, fullest = median_low(filled), max(filled)
    # The first row that is nearly as full as any, unless a gap and a likelier header follow it.
    full = [i for i, count in enumerate(filled) if count >= max(fullest - 1 - fullest // 10, min(2, fullest))]
    wordy = list(takewhile(lambda i: not _count_numbers(rows[i]), full[1:]))
    after_gaps = [i for i in wordy if not follows[i] and filled[i] >= filled[full[0]] and len(wordy) + 1 < len(full)]
    at = after_gaps[-1] if after_gaps else full[0]
    if not named[at]:  # it may be data, with a note beside it, or under a header that leaves an index unnamed
        at = next((i for i in range(at) if filled[i] >= max(2, usual) or reach[i] >= len(rows[at].cells)), at)
    for i in range(at + 1, len(rows)):  # or it may be a title, such as `Operator,Kim,`
        if named[i] and filled[i] > filled[at] and reach[i] > reach[at] and not _count_numbers(rows[i]):
            return i, _rival(rows[at], skip)
        if filled[i] >= usual and not named[i]:
            break
    numbers = [_count_numbers(row) for row in rows[:at]]
    if sum(count > 1 for count in numbers) > 1 or sum(map(bool, numbers)) > 10:
        return at, f"the {at} rows above it, which are left out, look like data"
    padded_title = reach[at - 1] == 1 < len(rows[at - 1].cells)
    if follows[at] and not padded_title and (not named[at] or reach[at - 1] >= reach[at]):
        return at, _rival(rows[at - 1], skip)
    if reach[at] < median_low(reach):
        return at, "that leaves the last column without a name"
    if rows[at].cells[0].startswith("# ") and not named[at]:
        return at, "that could be a comment, which comment='#' would leave out"
    return at, None


def _starts_with_units(rows: list[list[str]], marks: list[str]) -> bool:
    """Whether the first row has words above numbers, and nothing that could be data."""
    found = False
    for first, *rest in zip_longest(*(row[:_COLUMNS_LOOKED_AT] for row in rows), fillvalue=""):
        values = [cell for cell in rest if not _is_gap(cell, marks)]
        if values and all(map(text.is_number, values)) and not text.is_number(first):
            found |= (first == "-" and first not in rest) or not _is_gap(first, marks)
        elif first.strip("-") and first[0] not in "([":
            return False
    return found


def row_of(body: list[np.ndarray], i: Any) -> list[str]:
    """One row as text."""
    return [cell if isinstance(cell := column[i], str) else f"{cell:.15g}".replace("nan", "") for column in body]


def without_repeats(sheet: Sheet, names: list[str], body: list[np.ndarray]) -> list[np.ndarray]:
    """Drop copies of the header, as concatenated files have. Warn if one could be data."""
    same = np.ones(len(body[0]), dtype=bool)
    for name, column in zip(names, body, strict=True):
        values = [name] if column.dtype == object else [v for n in text.NUMBERS.values() if (v := n(name)) is not None]
        same[same] = np.isin(column[same], values) if name else ~is_filled(column[same])
    if not same.any():
        return body
    rows = [names, *(row_of(body, i) for i in np.flatnonzero(~same)[:200])]
    if not _are_names([Row(0, 0, cells) for cells in rows], sheet.marks)[0]:
        sheet.warn(f"has {same.sum()} row(s) that repeat its header, and are left out. Pass header to keep them.")
    return [column[~same] for column in body]


def count_footers(sheet: Sheet, body: list[np.ndarray]) -> int:
    """Count the closing rows that are totals or one-cell notes, and warn if there are any."""

    def shape(cell: str) -> str:
        return "0" if text.is_number(cell) or text.is_blank(cell) else re.sub(r"\d+", "0", cell)

    def is_footer(i: int) -> bool:
        (j, cell), *others = [(j, cell) for j, cell in enumerate(row_of(body, i)) if cell] or [(0, "")]
        if (is_total := cell.lower().rstrip(":") in _TOTALS) or others or len(body) == 1:
            return is_total
        above = {shape(row[j]) for row in first[:i] if row[j]}
        if shape(cell) in above and (j == 0 or (i + 1 == rows and not is_filled(body[0][:i]).all())):
            return False  # a row of data with gaps
        return sum(map(bool, first[0])) > 2 or (j == 0 and bool(above) and all(map(text.looks_measured, above)))

    end = rows = len(body[0])
    first = [row_of(body, i) for i in range(min(rows, 20))]
    while end > 1 and is_footer(end - 1):
        end -= 1
    if end < rows:
        sheet.warn(
            f"ends with {rows - end} row(s) that are left out: {shown(row_of(body, end))} looks like a summary or a "
            f"note. Pass skip_footer={rows - end} if that is right, or 0 to keep them."
        )
    return rows - end


def ends_with_sums(sheet: Sheet, columns: list[Any]) -> bool:
    """Whether the last row surely holds the sums of the others. Warn even if it only may."""
    arrays = [column for column in columns if isinstance(column, np.ndarray) and column.dtype.kind in "if"]
    numeric = [column for column in arrays if abs(column[-1]) > 0 and not (np.abs(column) > 1e300).any()]
    digits = matches = 0
    for column in numeric:
        above, last = column[:-1][~np.isnan(column[:-1])], abs(column[-1])
        miss = abs(above.sum(dtype=float) - column[-1]) if np.count_nonzero(above) > 1 else last
        exact, rounded = miss < 1e-9 * last, miss < 1e-3 * last and last > 2.1 * np.abs(above).max()
        matches += exact or rounded
        digits += exact * len(f"{last:.9g}".replace(".", "").strip("0"))
    sure = digits >= 4 and len(columns[0]) > 3  # less can agree by chance, as in 1, 2, 3 or 250, 250, 500
    if not matches or 2 * matches < len(numeric) or (len(columns[0]) < 4 and digits < 4):
        return False
    sheet.warn(
        f"ends with a row that looks like a summary, since it holds the sums of the others. It is "
        f"{'left out' if sure else 'kept'}. Pass skip_footer=1 to leave it out, or 0 to keep it."
    )
    return sure
