"""Encoding one plain row cell by cell, which is far quicker than reading each of its columns as an array.

Whatever would need parsing, a warning or an error is left to `Encoder.transform`.
"""

import datetime as dt
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dkgp.tables.cells import Cells, days_since_epoch
from dkgp.tables.encoder import Encoder
from dkgp.tables.fields import Category, Counts, Empty, Quantity, Vector, level_of

_FLOATS = frozenset({float, np.float64})
_PLAIN = _FLOATS | {int, bool, str, type(None)}
# float64 holds every whole number below this.
_EXACT = 2**53


def encode_row(encoder: Any, data: Any) -> np.ndarray | None:
    """Return the encoded table `(1, d)` if `data` is one row of numbers, dates, vectors and labels, or else `None`."""
    if type(encoder) is not Encoder or (cells := _in_training_order(encoder, data)) is None:
        return None
    values: list[float] = []
    gaps: list[float] = []
    for field, cell in zip(encoder.fields, cells, strict=True):
        if type(field) is Quantity or (type(field) is Counts and _is_number(cell) and cell >= 0):
            is_usual = type(cell) is float and field.kind == "number"
            if math.isfinite(value := cell if is_usual else _quantity(field, cell)):
                values.append(value)
                if field.has_gaps:
                    gaps.append(0.0)
            elif field.has_gaps and math.isnan(value):
                values.append(field.fill)
                gaps.append(1.0)
            else:
                return None
        elif type(field) is Category and (indicators := _indicators(field, cell)):
            values += indicators
        elif type(field) is Vector and (entries := _entries(field, cell)):
            values += entries
            gaps += [0.0] * field.has_gaps
        elif type(field) is Empty and type(cell) in _PLAIN:
            values.append(0.0)
        else:
            return None
    return np.array([values + gaps], dtype=np.float64)


def _is_number(cell: Any) -> bool:
    return type(cell) in _FLOATS or (type(cell) is int and abs(cell) < _EXACT)


def _quantity(field: Quantity, cell: Any) -> float:
    """Return a cell's number or its date in days; NaN if it is missing, and infinity if it is anything else."""
    if cell is None:
        return math.nan
    if field.kind == "number":
        return float(cell) if _is_number(cell) or type(cell) is bool else math.inf
    if field.kind != "date" or (getattr(cell, "tzinfo", None) is not None) != field.zoned:
        return math.inf
    if type(cell) is _class_of("pandas", "Timestamp"):
        return days_since_epoch(cell.to_datetime64()).item()
    if type(cell) not in (dt.date, dt.datetime):
        return math.inf
    return days_since_epoch(np.datetime64(cell.astimezone(dt.UTC).replace(tzinfo=None) if field.zoned else cell)).item()


def _entries(field: Vector, cell: Any) -> list[float] | None:
    """Return a vector's entries, if it is an array or a list of the right number of usable ones."""
    if type(cell) is list and all(map(_is_number, cell)):
        cell = np.array(cell)
    if type(cell) is not np.ndarray or cell.shape != (len(field.fill),) or cell.dtype.kind not in "biuf":
        return None
    return cell.tolist() if np.isfinite(cell).all() and not (field.is_counts and cell.min() < 0) else None


def _indicators(field: Category, cell: Any) -> list[float] | None:
    """Return a label's columns, unless it is one that may be warned of."""
    if not (type(cell) is str or cell is None or _is_number(cell)):
        return None
    indicators = [0.0] * len(field.levels)
    if (label := level_of(cell)) in field.levels:
        indicators[field.levels.index(label)] = 1.0
        return indicators
    if type(cell) is not str or label is None:
        return None
    field.write(Cells("", "category", np.array([cell], dtype=object)), unseen := np.array([indicators]))
    return unseen[0].tolist()


def _in_training_order(encoder: Encoder, data: Any) -> Sequence[Any] | None:
    """Return the one row's cell for each of the encoder's fields."""
    cells, names = _cells_and_names(data)
    if cells is None:
        return None
    if names is None:
        return cells if encoder.names is None and len(cells) == len(encoder.fields) else None
    if names == encoder.names:
        return cells
    named = dict(zip(map(str, names), cells, strict=True))
    if len(named) < len(cells) or len(set(names)) < len(cells):
        return None
    if encoder.names is None:
        return cells if len(cells) == len(encoder.fields) else None
    if len(named.keys() & encoder.names) < len(encoder.names):
        return None
    used = [named.pop(name) for name in encoder.names]
    return used if all(type(cell) in _PLAIN or isinstance(cell, dt.date) for cell in named.values()) else None


def _cells_and_names(data: Any) -> tuple[Sequence[Any] | None, list[Any] | None]:
    """Return the cells as Python objects, if there is just one row; and the names of a frame's columns."""
    kind = type(data)
    if kind is np.ndarray:
        if data.ndim == 2 and len(data) == 1 and data.dtype.kind in "biufOU":
            return data.tolist()[0], None
    elif kind is list:
        if len(data) == 1 and type(data[0]) in (list, tuple):
            return data[0], None
    elif kind is torch.Tensor:
        if data.ndim == 2 and len(data) == 1 and data.layout is torch.strided:
            return data.tolist()[0], None
    elif kind is _class_of("pandas", "DataFrame"):
        if len(data) == 1:
            return data.to_numpy(dtype=object).tolist()[0], data.columns.tolist()
    elif kind is _class_of("polars", "DataFrame") and len(data) == 1:
        return data.row(0), data.columns
    return None, None


def _class_of(library: str, name: str) -> Any:
    """Return a library's class, without importing a library that the caller does not use."""
    return getattr(sys.modules.get(library), name, None)
