"""The column that a `Group` kernel reads, as one code for each label."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables.cells import Cells, composed
from dkgp.tables.fields import check_precision, level_of

# Whole numbers of up to seven digits are their own codes. Even float32 holds those.
_SMALL = re.compile(r"0|-?[1-9]\d{0,6}", re.ASCII)
_SMALL_LIMIT = 10**7
# Any other label is hashed to one of the whole numbers from here to twice as far, all of which float64 holds.
_HASHES = 2**52
_TRUTHS = {"True": "1", "False": "0"}


@dataclass(frozen=True)
class Labels:
    """A column of group labels. A code depends on its label alone, so a new label has the same one in every call.

    Attributes:
        count: The number of different labels in the training rows.
    """

    count: int

    @classmethod
    def of(cls, cells: Cells) -> Self:
        """Describe a training column, and warn of labels that are missing or that rounding has merged."""
        if missing := int(cells.missing.sum()):
            warn(
                f"{cells.label} has no label in {missing:,} row(s), which count as one group. If they are not, give "
                'each its own label or drop them. If they are, name it, as with .fillna("unknown").',
                DataWarning,
            )
        if cells.kind == "number":
            check_precision(cells)
        return cls(len(np.unique(codes(cells))))

    @property
    def kind(self) -> str:
        """What a summary calls the column."""
        return f"{self.count:,} groups"


def codes(cells: Cells) -> np.ndarray:
    """The float64 code of each row. 3, 3.0 and "3" are one label, and so are all missing cells."""
    values = cells.values
    if cells.kind == "number" and ((np.abs(values) < _SMALL_LIMIT) & (values == values.round())).all():
        return values + 0.0
    each = labels(cells)
    known = {label: _code(label) for label in set(each)}
    return np.array([known[label] for label in each], dtype=np.float64)


def labels(cells: Cells) -> list[Any]:
    """Each row's label as text, or `None` where it is missing."""
    return [level_of(cell) for cell in cells.objects()]


def _code(label: str | None) -> int:
    text = "" if label is None else composed(_TRUTHS.get(label, label))
    if _SMALL.fullmatch(text):
        return int(text)
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return _HASHES + int.from_bytes(digest, "big") % _HASHES
