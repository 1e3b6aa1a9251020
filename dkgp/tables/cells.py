"""Any table, array or tensor as columns of a few plain kinds. Text is not parsed here."""

import datetime as dt
import math
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal, Self

import narwhals.stable.v2 as nw
import numpy as np
import torch
from narwhals.exceptions import DuplicateError

from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.linalg import require_memory
from dkgp.tables.vectors import is_vector, stacked

Kind = Literal["number", "date", "duration", "category", "mixed", "vector"]

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64("1970-01-01")


@dataclass(frozen=True, eq=False)
class Cells:
    """One column.

    Attributes:
        label: How messages refer to it.
        kind: Numbers, dates and durations are float64, with NaN where missing; the last two are in days,
            and dates count from 1970. Vectors are float64 too, `(n, length)`, and all NaN where missing. The other
            kinds hold Python objects, with `None` where missing.
        values: One for each row.
        zoned: Whether dates came with a time zone, and so are in UTC.
        spacing: The relative spacing of the numbers' original type, if that was coarser than float64.
        digits: If any whole number is too large for float64, its digits as text, with `None` in the other rows.
        were_booleans: Whether the numbers came as booleans.
    """

    label: str
    kind: Kind
    values: np.ndarray
    zoned: bool = False
    spacing: float = 0.0
    digits: np.ndarray | None = None
    were_booleans: bool = False

    @property
    def missing(self) -> np.ndarray:
        """Which rows have no value."""
        if self.values.dtype == object:
            return np.array([value is None for value in self.values], dtype=bool)
        return gaps_in(self.values)

    def take(self, mask: np.ndarray) -> Self:
        """The rows where the mask is true."""
        return replace(self, values=self.values[mask], digits=None if self.digits is None else self.digits[mask])

    def objects(self) -> list[Any]:
        """The cells as Python objects, with `None` where missing, and whole numbers exact."""
        if self.values.dtype == object:
            return list(self.values)
        if self.kind == "vector":
            raise TypeError(f"{self.label} holds vectors, where single values are needed. Name another column.")
        epoch = dt.datetime(1970, 1, 1, tzinfo=dt.UTC if self.zoned else None)
        forms: dict[str, Any] = {"number": float, "duration": dt.timedelta, "date": lambda n: epoch + dt.timedelta(n)}
        cells = [None if value != value else forms[self.kind](value) for value in self.values.tolist()]
        if self.digits is None:
            return cells
        return [cell if exact is None else int(exact) for cell, exact in zip(cells, self.digits, strict=True)]

    def check_rounding(self) -> None:
        """Warn if float64 makes different whole numbers equal."""
        whole = set() if self.digits is None else set(self.digits) - {None}
        if (left := len(set(map(float, whole)))) < len(whole):
            warn(
                f"{self.label} has whole numbers above 2**53, and float64 tells only {left} of those {len(whole)} "
                "apart. Subtract an offset first, or if they are codes, make the column categorical.",
                DataWarning,
            )


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length, and their names if they have any."""

    columns: list[Cells]
    rows: int
    names: list[Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """`(rows, columns)`."""
        return self.rows, len(self.columns)

    def take(self, mask: np.ndarray) -> Self:
        """The rows where the mask is true."""
        if mask.all():
            return self
        return replace(self, columns=[cells.take(mask) for cells in self.columns], rows=int(mask.sum()))


def gaps_in(values: np.ndarray) -> np.ndarray:
    """Which rows of a column of numbers `(n,)`, or of vectors `(n, length)`, are missing."""
    return np.isnan(values) if values.ndim == 1 else np.isnan(values).all(1)


def composed(label: Any) -> Any:
    """Normalise text to Unicode's NFC, so that all ways of typing an accent compare equal."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def days_since_epoch(dates: Any) -> Any:
    """Return NumPy's dates as float64 days from 1970."""
    return (dates - _EPOCH) / _DAY


def require_room(size: float, what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless `size` bytes of main memory are free."""
    require_memory(size, torch.device("cpu"), what, remedy)


def read_table(data: Any, argument: str = "X", vector_ok: bool = False) -> Table:
    """Split a data frame, array, tensor or nested list into columns.

    Args:
        data: The caller's object.
        argument: Its name, for messages.
        vector_ok: Whether one-dimensional data counts as a single column.
    """
    table = split_columns(data, argument, vector_ok)
    for cells in table.columns:
        cells.check_rounding()
    return table


def split_columns(data: Any, argument: str = "X", vector_ok: bool = False) -> Table:
    """Return `read_table`'s result with no warning of rounding, which does no harm to a group's labels."""
    if isinstance(data, Table):
        return data
    try:
        native = nw.from_native(data, pass_through=True, allow_series=True)
    except DuplicateError as error:
        raise ValueError(f"{argument} has several columns of one name. Rename or drop them. {error}") from None
    if isinstance(native, nw.LazyFrame):
        native = native.collect()
    if isinstance(native, nw.Series) and vector_ok:
        return Table([_from_series(native, argument)], len(native))
    if isinstance(native, nw.DataFrame):
        _require_copy(native.shape, argument)
        columns = [_from_series(s, f"Column {s.name!r} of {argument}") for s in native.iter_columns()]
        return Table(columns, len(native), list(native.columns))
    array, spacing = as_array(data, argument)
    _require_copy(array.shape, argument)
    if array.ndim == 1 and vector_ok:
        return Table([_from_array(array, argument, spacing)], len(array))
    if array.ndim != 2:
        remedy = "Flatten each row." if array.ndim > 2 else "Pass a table or an array."
        if array.ndim == 1:
            remedy = (
                f"Reshape your data: {argument}.reshape(-1, 1) or frame[[name]] for one column, "
                f"{argument}.reshape(1, -1) or frame.iloc[[i]] for one row."
            )
            if array.size and isinstance(array[0], str) and " " in array[0]:
                remedy += " For sentences, pass a tokenizer's result or a column of their embeddings."
        raise ValueError(f"{argument} must be 2D, (rows, columns), but has shape {array.shape}. {remedy}")
    return Table([_from_array(c, f"Column {i} of {argument}", spacing) for i, c in enumerate(array.T)], len(array))


def _require_copy(shape: tuple[int, ...], argument: str) -> None:
    require_room(
        8 * math.prod(shape), f"Reading {argument}, of shape {shape}, as float64", "Pass fewer rows or columns."
    )


def as_array(data: Any, argument: str) -> tuple[np.ndarray, float]:
    """The data as an array, and the relative spacing of its numbers if NumPy has no type for them."""
    if hasattr(data, "toarray") or getattr(data, "is_sparse", False) is True:
        raise TypeError(f"{argument} is sparse, but dense data is required. Convert it with .toarray().")
    if isinstance(data, dict | str):
        raise TypeError(f"{argument} must be a data frame, an array or a tensor, not a {type(data).__name__}.")
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.dtype == torch.bfloat16:
            return data.float().numpy(), torch.finfo(data.dtype).eps
        data = data.numpy()
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(np.ma.getmaskarray(data), None, data.data.astype(object))  # type: ignore[call-overload]
    try:
        if isinstance(data, list | tuple) and any(map(mixes_cells, data[:1])):
            return np.stack([np.fromiter(row, dtype=object) for row in data]), 0.0
        array = _with_text(data) if isinstance(data, list | tuple) and _has_text(data) else np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{argument}'s rows have unequal lengths. Give each the same columns. {error}") from None
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        array = np.asarray(data, dtype=object)  # or numbers beside text would turn into text
    return array, 0.0


def mixes_cells(row: Any) -> bool:
    """Whether a row of a nested list has vectors beside single values."""
    return isinstance(row, list | tuple) and len(set(map(is_vector, row))) > 1


def _has_text(rows: Any) -> bool:
    return any(str in map(type, row if isinstance(row, list | tuple) else [row]) for row in rows)


def _with_text(rows: Any) -> np.ndarray:
    """Rows as an array of objects. NumPy's own type for text would make every cell as long as the longest."""
    if len({len(row) if isinstance(row, list | tuple | np.ndarray) else None for row in rows}) > 1:
        raise ValueError("Some are longer than others.")
    return np.array(rows, dtype=object)


def _from_series(series: Any, label: str) -> Cells:
    dtype = series.dtype
    if dtype == nw.Datetime:
        zoned = dtype.time_zone is not None
        naive = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else series
        return replace(_from_array(naive.to_numpy(), label), zoned=zoned)
    if (dtype.is_numeric() and not _is_beyond_numpy(series)) or dtype in (nw.Boolean, nw.Date, nw.Duration):
        return _from_array(series.to_numpy(), label)
    if dtype in (nw.Array, nw.List):  # as Python's lists, they would take four times the memory
        return _from_array(_arrays(series), label)
    values = np.fromiter(series.to_list(), dtype=object, count=len(series))
    if dtype in (nw.Categorical, nw.Enum):
        return Cells(label, "category", np.fromiter(map(_or_none, values), dtype=object, count=len(values)))
    return _from_array(values, label)


def _arrays(series: Any) -> np.ndarray:
    """A column of a list or array type as objects: an array for each row, or `None`."""
    pairs = zip(series.to_numpy(), series.is_null().to_numpy(), strict=True)
    return np.fromiter((None if is_null else cell for cell, is_null in pairs), dtype=object, count=len(series))


def _is_beyond_numpy(series: Any) -> bool:
    """Whether NumPy would lose a column's integers: those of 128 bits, or long ones among missing cells."""
    if series.dtype in (nw.Int64, nw.UInt64) and series.null_count():
        return bool((series.drop_nulls().abs() > 2**53).any())
    return series.dtype in (nw.Int128, nw.UInt128)


def _from_array(values: np.ndarray, label: str, spacing: float = 0.0) -> Cells:
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported. {label} is complex: split it into real and imaginary parts.")
    if kind in "biuf":
        if kind == "f" and values.dtype.itemsize < 8:
            spacing = spacing or float(np.finfo(values.dtype).eps)
        return _numbers(values, label, spacing)
    if kind == "M":
        return Cells(label, "date", days_since_epoch(values))
    if kind == "m":
        return Cells(label, "duration", values / _DAY)
    first: Any = next((cell for cell in values if not _is_absent(cell)), None)
    if is_vector(first):
        length = first.shape[-1] if hasattr(first, "shape") else len(first)
        require_room(8 * len(values) * length, f"{label}, as float64,", "Pass fewer rows, or shorter vectors.")
        return Cells(label, "vector", stacked(values, [i for i, c in enumerate(values) if not _is_absent(c)], label))
    cells = [_plain(value, label, row) for row, value in enumerate(values)]
    present = [cell for cell in cells if cell is not None]
    if all(isinstance(cell, Real) for cell in present):
        return _numbers(np.array(cells, dtype=object), label)
    if all(isinstance(cell, dt.timedelta) for cell in present):
        return Cells(label, "duration", np.array([np.nan if c is None else c / dt.timedelta(days=1) for c in cells]))
    return Cells(label, "mixed", np.fromiter(cells, dtype=object, count=len(cells)))


def _numbers(values: np.ndarray, label: str, spacing: float = 0.0) -> Cells:
    """Numbers as float64, with the digits of any whole ones that it may round."""
    floats, digits = values.astype(np.float64), None
    if values.dtype.kind != "f" and (large := np.abs(floats) >= 2**53).any():
        digits = np.full(len(values), None)
        digits[large] = [str(value) if isinstance(value, Integral) else None for value in values[large].tolist()]
    return Cells(label, "number", floats, spacing=spacing, digits=digits, were_booleans=values.dtype == bool)


def _or_none(value: Any) -> Any:
    """`None` for every spelling of a missing cell: NaN, NaT and pandas' NA."""
    return None if type(value).__name__ == "NAType" or value != value else value


def _is_absent(cell: Any) -> bool:
    return not is_vector(cell) and _or_none(cell) is None


def _plain(value: Any, label: str, row: int) -> Any:
    """A cell as `None`, a number, text, a datetime or a timedelta."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value.strip() or None
    if type(value).__name__ == "Interval":  # a label from pandas.cut
        return str(value)
    if hasattr(value, "to_timestamp"):  # a pandas Period
        value = value.to_timestamp()
    if is_vector(value):
        raise TypeError(f"{label} holds single values, but row {row} has a vector. Make all of its cells alike.")
    if _or_none(value) is None:
        return None
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, Real | dt.datetime | dt.timedelta):
        return value
    if isinstance(value, dt.date):
        return dt.datetime.combine(value, dt.time())
    raise TypeError(
        f"{label} holds a {type(value).__name__} in row {row}, but each cell of this argument must be "
        "a string, a number, a date, a boolean, or a list or array of numbers. Convert or drop the column."
    )
