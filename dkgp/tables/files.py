"""Reading a CSV file as a spreadsheet saved it."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from statistics import median_low
from typing import IO, Any

import chardet
import numpy as np

from dkgp._checks import check_count
from dkgp._extras import require
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables import columns, layout
from dkgp.tables.cells import require_room
from dkgp.tables.sheet import Sheet, is_filled

# What spreadsheets write. Each further candidate would claim some short Western European files.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1250"]
_ENCODINGS += ["cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "euc-jp", "gb18030", "mac-roman"]
# Signs such as ² and £ give chardet next to no evidence. Scores this close are a tie, which the commonest page wins.
_WESTERN, _TIE = "Windows-1252", 0.003
_FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\xbf×€‰]\w{0,20}")  # anything but ASCII and those signs
_NOT_TEXT = (
    "Save a workbook as CSV or use pandas.read_excel, read Parquet with pandas.read_parquet, and open a compressed "
    "file first, as with gzip.open(path). If it is text, pass the encoding that it was saved in."
)


def read_csv(
    path: str | os.PathLike[str] | IO[str] | IO[bytes],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    header: int | None = None,
    skip_footer: int | None = None,
    comment: str | None = None,
    missing: str | float | Iterable[str | float] = (),
    quote: str = '"',
) -> Any:
    """Read a CSV file with a header row, detecting its encoding, delimiter and decimal mark.

    Titles and comments above the header, and empty rows and columns, are left out. Any other row that is left out or is
    in doubt gets a `DataWarning`, which names the argument that settles it. Numbers and dates are read as a model would
    read them, and a column that could mean two things stays text.

    Args:
        path: The file's path, or an open text or binary file, which is read to its end and left open.
        delimiter: The character between cells. By default whichever of tab, semicolon, comma and bar cuts the rows most
            evenly.
        decimal: The decimal mark, `"."` or `","`, for a column such as `1,200`. By default the other columns decide.
        encoding: The text encoding. By default chardet detects it. A file that is open as text has its own.
        skip_rows: How many rows to pass over before looking for the header, empty ones included.
        header: The header's position among the rows after those, from 0. The data then starts right under it.
        skip_footer: How many of the last rows that are not empty to leave out. By default, any totals and notes.
        comment: Lines that start with this are left out, wherever they are; `""` for none. By default, those above the
            header that start with `#`.
        missing: Further marks of a missing cell, such as `"M"` or `-999`.
        quote: The character that encloses a cell with a delimiter or a line break in it; `""` for none.

    Returns:
        A pandas data frame, with a row for each row of data.

    Raises:
        ValueError: If the file is not text, has no header or no data, or has an unclosed quote or too long a row.
        TooLargeError: If reading it needs more memory than is free.
    """
    pandas = require("pandas", "pandas", "read_csv")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.', ',' or None, not {decimal!r}.")
    if delimiter and (not isinstance(delimiter, str) or len(delimiter) > 1 or delimiter in ("\r", "\n", quote)):
        raise ValueError(f"delimiter must be one character, such as ';', or ' ' for runs of spaces, not {delimiter!r}.")
    if quote not in ('"', "'", ""):
        raise ValueError(f"quote must be a double quote, a single quote or '', not {quote!r}.")
    if not isinstance(comment, str | None):
        raise TypeError(f"comment must be the text that starts a comment line, such as '#', not {comment!r}.")
    skip = check_count("skip_rows", skip_rows, 0) + (0 if header is None else check_count("header", header, 0))
    skip_footer = None if skip_footer is None else check_count("skip_footer", skip_footer, 0)
    if isinstance(missing, Mapping):
        raise TypeError("missing must be a mark or a list of marks for all columns. For one column, use its replace.")
    several = isinstance(missing, Iterable) and not isinstance(missing, str)
    marks = [str(mark).strip() for mark in (missing if several else [missing])]  # type: ignore[union-attr]
    source = str(path if isinstance(path, str | os.PathLike) else getattr(path, "name", "The file"))

    content = _text(path, encoding, source)
    if hint := re.match(r'"?sep=([^\r\n])[^\r\n]*', content):  # Excel's own
        content, delimiter, skip = content[hint.end() :], delimiter or hint[1], skip + 1
    sheet = layout.without_comments(Sheet(source, content, delimiter, quote, skip, marks), comment, header is not None)
    sheet = sheet if delimiter else layout.one_column(sheet.delimited(), decimal)
    names, body, seen = _table(sheet, header is not None, skip_footer, decimal)
    if comment is None and body[0].dtype == object and (line := re.search("\0(# [^\0]*)", "\0".join(["", *body[0]]))):
        sheet.warn(f"has a row that starts {line[1][:40]!r}. Pass comment='#' to leave it out, or '' to keep it.")
    typed = columns.typed(names, body, marks, decimal, seen)
    if skip_footer is None and layout.ends_with_sums(sheet, list(typed.values())):
        typed = columns.typed(names, [column[:-1] for column in body], marks, decimal, seen)
    labels = [names[i] or f"unnamed {place}" for place, i in enumerate(typed)]
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"{source} has several columns named {repeated[0]!r}. Rename or remove them, or pass header.")
    # pandas complains of a wide frame whose columns were not copied together.
    return pandas.DataFrame(dict(zip(labels, typed.values(), strict=True)), copy=len(labels) > 20)


def _table(
    sheet: Sheet, header_given: bool, skip_footer: int | None, decimal: str | None
) -> tuple[list[str], list[np.ndarray], str | None]:
    """The columns' names and cells, and the decimal mark of those that are numbers already."""
    remedy = "Check the file, and any skip_rows, header or skip_footer."
    no_data = f"{sheet.source} needs a header row and at least one row of data. {remedy}"
    rows = sheet.head()
    line_by_line = sheet.check_quotes(median_low([len(row.cells) for row in rows] or [1]))
    if not rows:
        raise ValueError(no_data)
    names, last = (rows[0].cells, 0) if header_given else layout.header(sheet, rows)
    body, seen = sheet.cut(rows[last].end, len(names), rows[last + 1 :], decimal, line_by_line)
    if (long := np.any([is_filled(column) for column in body[len(names) :]], axis=0)).any():
        raise ValueError(
            f"{sheet.source} has a row with more cells than its header, {reprlib.repr(names)}: "
            f"{reprlib.repr(layout.row_of(body, long.argmax()))}. Quote that cell, or pass delimiter or header."
        )
    body = body[: len(names)] if header_given else layout.without_repeats(sheet, names, body[: len(names)])
    end = len(body[0]) - (layout.count_footers(sheet, body) if skip_footer is None else skip_footer)
    if end < 1:
        raise ValueError(no_data)
    if line_by_line and names[-1] and not is_filled(body[-1][:end]).all():
        sheet.warn_of_short_rows()
    return names, [column[:end] for column in body], seen


def _text(path: Any, encoding: str | None, source: str) -> str:
    """Read and decode a file. It is read in blocks, so that one too large is refused before it fills the memory."""
    if not (hasattr(path, "read") or isinstance(path, str | os.PathLike)):
        raise TypeError(f"path must be a path or an open file, not a {type(path).__name__}.")
    with nullcontext(path) if hasattr(path, "read") else Path(path).expanduser().open("rb") as file:
        blocks, size = [], 0
        while block := file.read(2**26):
            size += len(block)
            require_room(8 * size, f"Reading just the first {size / 1e6:,.0f} MB of {source}", "Read it in parts.")
            blocks.append(block)
    content = blocks[0][:0].join(blocks) if blocks else ""
    if isinstance(content, bytes):
        content = _decoded(content, encoding, source)
    if "\0" in content:
        raise ValueError(f"{source} is not a CSV file: it has null characters. {_NOT_TEXT}")
    return content.lstrip("\ufeff")


def _decoded(content: bytes, encoding: str | None, source: str) -> str:
    name, rival = (encoding, None) if encoding else _likeliest_encodings(content, source)
    try:
        found = content.decode(name)
    except UnicodeDecodeError as error:
        error.reason += f". {source} is not a CSV file in {name}. {_NOT_TEXT}"
        raise
    if rival and found != content.decode(rival, "replace") and (word := _FOREIGN_WORD.search(found)):
        warn(
            f"{source} is read as {name}, which is a guess, and gives {word[0]!r}. Pass encoding={name!r} if that is "
            f"right, and otherwise another, such as {rival!r}.",
            DataWarning,
        )
    return found


def _likeliest_encodings(content: bytes, source: str) -> tuple[str, str | None]:
    """The likeliest encoding by chardet, and the runner-up if the evidence is weak."""
    window = chardet.DEFAULT_MAX_BYTES if content.isascii() else len(content)  # more plain digits would tell it nothing
    ranked = chardet.detect_all(content, ignore_threshold=True, max_bytes=window, include_encodings=_ENCODINGS)
    best = max(ranked, key=lambda one: one["confidence"] + _TIE * (one["encoding"] == _WESTERN))
    if not best["encoding"]:
        raise ValueError(f"{source} is not a CSV file, but a workbook or other data ({best['mime_type']}). {_NOT_TEXT}")
    rival = ranked[0]["encoding"] if best["encoding"] == _WESTERN else _WESTERN
    return best["encoding"], rival if best["confidence"] < 0.5 else None
