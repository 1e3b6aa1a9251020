"""Reading the `gradients` of a fit, as slopes in the encoded columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import as_float64, listing, suggestion
from dkgp.runtime import ranks
from dkgp.tables import Encoder, read_weights, text
from dkgp.tables.cells import Cells, read_table
from dkgp.tables.fields import Empty, Quantity
from dkgp.tables.targets import check_indexes

_NUMBERS = Quantity("number", list(text.NUMBERS))
_EACH_COLUMN = "a slope for each row and column of X, with NaN where it is unknown; or a dict of some columns' slopes"
_EACH_OUTPUT = "a slope for each row and output. In cross-validation pass a frame, since it cannot split a dict"


class Sloped(NamedTuple):
    """The caller's `gradients`, which travel in the place of `noise_variance`; and what else would be there."""

    gradients: Any
    known: Any


def read_gradients(gradients: Any, X: Any, weights: Any, rows: Any, encoder: Any) -> Tensor | None:
    """Return the slopes `(n, d, c)` of the `rows` that have weight, with NaN where unknown; or `None` if all are."""
    if ranks.active():
        raise ValueError("gradients cannot be combined with distributed=True. Fit in one process.")
    if not isinstance(encoder, Encoder):
        raise ValueError("gradients are slopes in the columns of a table, but X holds images. Flatten both.")
    check_indexes(X, gradients=gradients)
    count, outputs = rows.table.rows if np.ndim(weights) == 0 else len(weights), rows.y.shape[1]
    given = _by_column(gradients, encoder, count, outputs)[read_weights(weights, count) > 0]
    origins = encoder.layout()[1]
    slopes = given.new_full((len(given), len(origins), outputs), torch.nan)
    for position, (field, cells) in enumerate(zip(encoder.fields, rows.table.columns, strict=True)):
        if (own := given[:, position]).isnan().all() or isinstance(field, Empty):
            continue
        if not isinstance(field, Quantity):
            kind = "a column of vectors" if cells.kind == "vector" else "a category"
            raise ValueError(
                f"gradients has values for {cells.label}, which is {kind}, and so has no slope. Give NaN there, or "
                "pass a frame or a dict without that column."
            )
        index = next(i for i, one in enumerate(origins) if one.position == position)
        slopes[:, index] = own.masked_fill(torch.from_numpy(np.isnan(field.read(cells)))[:, None], torch.nan)
    return None if slopes.isnan().all() else slopes


def _by_column(gradients: Any, encoder: Encoder, count: int, outputs: int) -> Tensor:
    """Return the slopes `(n, columns of X, c)`."""
    width, named = encoder.n_features, None
    if getattr(gradients, "name", None) in (encoder.names or ()):  # a series
        gradients = {gradients.name: gradients}
    if getattr(gradients, "ndim", None) == 3 or (isinstance(gradients, list) and outputs > 1):
        values = as_float64("gradients", gradients).cpu()
        if values.isinf().any():
            raise ValueError("gradients contains infinity. Give NaN where a slope is unknown or unbounded.")
    elif isinstance(gradients, Mapping):
        if scalars := [key for key, one in gradients.items() if np.isscalar(one)]:
            raise ValueError(f"gradients[{scalars[0]!r}] is one value. Give a slope for each row.")
        named = {key: read_table(one, f"gradients[{key!r}]", vector_ok=True).columns for key, one in gradients.items()}
    elif (table := read_table(gradients, "gradients", vector_ok=True)).names and encoder.names:
        named = {str(name): [cells] for name, cells in zip(table.names, table.columns, strict=True)}
    else:
        values = _numbers(table.columns, table.rows)
    if named is not None:
        values = torch.full((count, width, outputs), torch.nan, dtype=torch.float64)
        for key, columns in named.items():
            found = _numbers(columns, count)
            _check_shape(f"gradients[{key!r}]", found, (count, outputs), _EACH_OUTPUT)
            values[:, _position(key, encoder)] = found
        return values
    wanted = (count, width) if outputs == 1 and values.ndim < 3 else (count, width, outputs)
    _check_shape("gradients", values, wanted, _EACH_COLUMN)
    return values.reshape(count, width, outputs)


def _numbers(columns: list[Cells], rows: int) -> Tensor:
    return torch.from_numpy(np.column_stack([_NUMBERS.read(cells) for cells in columns] or [np.zeros((rows, 0))]))


def _check_shape(name: str, values: Tensor, wanted: tuple[int, ...], meaning: str) -> None:
    if values.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but must be {wanted}. Give {meaning}.")


def _position(key: Any, encoder: Encoder) -> int:
    names = encoder.names or [f"x{i}" for i in range(encoder.n_features)]
    if isinstance(key, int | np.integer) and -encoder.n_features <= key < encoder.n_features:
        return int(key)
    if key not in names:
        raise ValueError(
            f"gradients has the column {key!r}, but X has {listing(names)}. Name each slope as its column of X, "
            f"or pass an array in the order of X.{suggestion(str(key), names)}"
        )
    return names.index(key)
