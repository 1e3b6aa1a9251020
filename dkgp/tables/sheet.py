"""CSV text cut into cells: its first rows by the csv module, to find the layout, and then all its data by pandas."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from dkgp._extras import require
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables import columns, text
from dkgp.tables.cells import require_room

_DELIMITERS = "\t;|,"  # a tie goes to the first, since commas are the commonest within cells
_HEAD_ROWS, _HEAD_CHARACTERS = 200, 500_000
_PIECE_CHARACTERS, _MOST_THREADS = 2**21, 8
LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")


class Row(NamedTuple):
    """A row that is not empty: its position among all rows, the offset of its end in the text, and its cells."""

    position: int
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """A file's text, and how to cut it.

    Attributes:
        source: How messages refer to the file.
        delimiter: `None` until `delimited` has chosen one.
        skip: How many rows come before the first that could be the header.
        marks: The caller's marks of a missing cell.
    """

    source: str
    content: str
    delimiter: Any
    quote: str
    skip: int
    marks: list[str]

    def warn(self, problem: str) -> None:
        """Give a `DataWarning` that starts with the file's name."""
        warn(f"{self.source} {problem}", DataWarning)

    def delimited(self) -> Self:
        """The sheet with a delimiter: the caller's, or the one that gives the most rows one width."""

        def evenness(sheet: Self) -> int:
            widths = Counter(len(row.cells) for row in sheet.head(characters=40_000))
            return max((count for width, count in widths.items() if width > 1), default=0)

        return self if self.delimiter else max((replace(self, delimiter=mark) for mark in _DELIMITERS), key=evenness)

    def head(self, characters: int = _HEAD_CHARACTERS) -> list[Row]:
        """The first rows after the skipped ones. They end early at a cell that is too long for the csv module."""
        rows: list[Row] = []
        end = 0

        def lines() -> Iterator[str]:
            nonlocal end
            for line in LINE.finditer(self.content):
                end = line.end()
                yield line[0]

        with suppress(csv.Error):
            for position, cells in islice(enumerate(csv.reader(lines(), **self._dialect)), self.skip, None):
                if any(cells := [cell.strip() for cell in cells]):
                    rows.append(Row(position, end, cells))
                    if len(rows) == _HEAD_ROWS or (len(rows) > 20 and end - rows[0].end > characters):
                        break
        return rows

    @property
    def _dialect(self) -> dict[str, Any]:
        quoting = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        return {
            "delimiter": self.delimiter,
            "quotechar": self.quote or None,
            "quoting": quoting,
            "skipinitialspace": True,
        }

    def line_at(self, offset: int) -> int:
        """The number, from 1, of the line that an offset lies in."""
        ends = [self.content.count(end, 0, offset) for end in ("\n", "\r", "\r\n")]
        return 1 + ends[0] + ends[1] - ends[2]

    def check_quotes(self, width: int) -> bool:
        """Refuse a quote that is never closed properly, and warn of a quoted cell that seems to hold whole rows.

        Return whether every row is one line.
        """
        if not self.quote or self.quote not in self.content:
            return True
        q, ends = self.quote, re.escape(self.delimiter) + r"\r\n"
        within_cell = rf"{q}(?:(?<=[^{ends} ]{q})|(?<=[^{ends} ] {q}))"
        on_one_line = rf"{q}[^{q}\r\n]*+(?:{q}{q}[^{q}\r\n]*+)*+{q}"
        # Passes over the harmless quotes to a cell of several lines, and takes its closing quote if that ends it.
        pattern = (
            rf"(?:[^{q}]++|{within_cell}|{on_one_line})*+(?:{q}((?:[^{q}]++|{q}{q})*+)({q}(?=[ \t]*(?:[{ends}]|\Z)))?)?"
        )
        remedy = "Correct that quote, or pass quote='' if quotes are ordinary characters here, such as ditto marks."
        if pair := re.search(rf"{q}(?<![^{ends}]{q}){re.escape(self.delimiter)}{q}(?![^{ends}])", self.content):
            self.warn(f"has a cell in line {self.line_at(pair.start())} that is only a quoted delimiter. {remedy}")
        warned, line_by_line = False, True
        for found in re.finditer(pattern, self.content):
            if (cell := found[1]) is not None and not found[2]:
                line = self.line_at(found.start(1))
                raise ValueError(f"{self.source} has a quote in line {line} that is not closed. {remedy}")
            line_by_line &= cell is None
            if cell and not warned and _holds_rows(cell, self.delimiter, width):
                lines, warned = f"{self.line_at(found.start(1))} to {self.line_at(found.end(1))}", True
                self.warn(f"has one quoted cell in lines {lines}, which look like rows. {remedy}")
        return line_by_line

    def warn_of_short_rows(self) -> None:
        """Warn if rows without a last cell may have lost another: to a run of spaces, or to a stray line break."""
        if self.delimiter == " ":
            self.warn("has short rows, and spaces do not show which of their cells are missing. Mark those, as NA.")
        elif "\n" in self.content and re.search("\r(?!\n)", self.content):
            self.warn("has short rows, and two kinds of line end. If one of them lies within cells, quote those.")

    def cut(
        self, start: int, width: int, sample: list[Row], decimal: str | None, line_by_line: bool
    ) -> tuple[list[np.ndarray], str | None]:
        """The columns from an offset on, and the decimal mark of those that are numbers.

        pandas converts the columns whose first rows are plain numbers. Any that dkgp might read otherwise is text.
        """
        width = max([width, *(len(row.cells) for row in sample)])
        mark, plain = columns.plain([row.cells for row in sample], self.marks, decimal)
        point = mark if mark and mark != self.delimiter else None
        gaps = {cell for row in sample for cell in row.cells if text.is_blank(cell)} | set(self.marks)
        step = max(_PIECE_CHARACTERS, 20_000 * width) if line_by_line else len(self.content)
        ends = {self.content.find("\n", offset) + 1 for offset in range(start + step, len(self.content), step)}
        cuts = [start, *sorted(ends - {0}), len(self.content)]
        found = self._parse(cuts, width, set(plain), point or ".", gaps)
        numbers = {i for i in plain if found[i].dtype.kind in ("if" if point else "i")}
        numbers -= {i for i in numbers if (found[i] >= 2**53).any() or (found[i] <= -(2**53)).any()}
        whole, inner = {i for i in numbers if plain[i]}, rf"[^\s{self.quote}{re.escape(self.delimiter)}]"
        if whole and re.compile(rf"0(?<!{inner}0)\d++(?!{inner})").search(self.content, start):
            numbers -= whole  # they could be codes, with leading zeros
        if gaps and (_are_empty(found).any() or sum(is_filled(column[-1:]).sum() for column in found) < 2):
            numbers = set()  # or a row of marks would pass for an empty one, or for a note
        if numbers != set(plain):
            found = self._parse(cuts, len(found), numbers, point or ".", gaps)
        if width > 1 and (empty := _are_empty(found)).any():  # one column has "" for a missing cell
            found = [column[~empty] for column in found]
        return found, mark if numbers - whole else None

    def _parse(self, cuts: list[int], width: int, numbers: set[int], decimal: str, gaps: set[str]) -> list[np.ndarray]:
        """The columns of the text between the first offset and the last, read in pieces that end at the others."""
        pandas = require("pandas", "pandas", "read_csv")
        rows = max(self.content.count(end) if end in self.content else 0 for end in "\r\n")
        size = 4 * len(self.content) + 5000 * width + rows * (40 * width + 120 * (width - len(numbers)))
        require_room(size, f"Reading {rows:,} rows of {width:,} cells from {self.source}", "Read it in parts.")
        mark = self.delimiter if self.delimiter.isascii() else "\x01"  # pandas cuts only at a single byte
        strip = str.strip if mark == self.delimiter else lambda cell: cell.replace(mark, self.delimiter).strip()
        options = self._dialect | {"delimiter": mark, "decimal": decimal, "skip_blank_lines": width == 1}
        # A made-up first row fixes the width, so that pandas never takes a long row's first cells for an index. It also
        # keeps text columns as text, where the option `dtype` would change the warning filters.
        first = mark.join("0" if i in numbers else "xy"[mark == "x"] for i in range(width))
        options |= {"na_values": {i: ["", *gaps] for i in numbers}, "keep_default_na": False, "low_memory": False}
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        # Older pandas rounds inexactly by default, and changes the warning filters, which threads must not do.
        if tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1):
            options["float_precision"], threads = "round_trip", 1

        def stripped(column: Any) -> np.ndarray:
            codes, cells = pandas.factorize(column)  # a cell that a short row lacks has the code -1
            return np.array([*map(strip, cells.tolist()), ""], dtype=object)[codes]

        def piece(span: tuple[int, int]) -> list[np.ndarray]:
            lines = self.content[slice(*span)].rstrip("\r\n").replace(self.delimiter, mark)
            frame = pandas.read_csv(io.BytesIO(f"{first}\n{lines}".encode()), header=None, **options)
            return [(column.to_numpy() if i in numbers else stripped(column))[1:] for i, column in frame.items()]

        try:
            with ThreadPoolExecutor(threads) as pool:
                return [np.concatenate(parts) for parts in zip(*pool.map(piece, pairwise(cuts)), strict=True)]
        except pandas.errors.ParserError as error:
            if not (longer := re.search(r"Expected \d+ fields in line \d+, saw (\d+)", str(error))):
                raise ValueError(f"{self.source} cannot be cut into cells. Pass delimiter or quote. {error}") from None
            return self._parse(cuts, max(int(longer[1]), width + width // 2), numbers, decimal, gaps)


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether a quoted cell has a row's worth of delimiters for its line breaks. Few breaks need more evidence."""
    breaks, count = len(LINE.findall(cell + " ")) - 1, cell.count(delimiter)
    if breaks > 2 or cell[0] in delimiter + "\r\n":
        return width == 1 or 2 * count > breaks * (width - 1)
    return width > 2 and count == breaks * (width - 1)


def is_filled(column: np.ndarray) -> np.ndarray:
    """Which cells of a column from `Sheet.cut` have something in them."""
    return column != "" if column.dtype == object else column == column


def _are_empty(found: list[np.ndarray]) -> np.ndarray:
    empty = np.ones(len(found[0]), dtype=bool)
    for column in found:
        empty[empty] = ~is_filled(column[empty])
    return empty
