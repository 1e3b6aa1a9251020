"""Tables that arrived in pieces, put together as if they had come at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dkgp.tables.cells import Cells, Table
from dkgp.tables.fields import level_of
from dkgp.tables.images import Images, Inputs
from dkgp.tables.named import Named, joined_named, read_named


def joined(pieces: Sequence[Any]) -> Inputs:
    """Return a copy of the rows of tables whose columns are in the same order, or of images. The first names them."""
    if isinstance(pieces[0], Images):
        return Images(torch.cat([piece.values for piece in pieces]))
    if isinstance(pieces[0], Named):
        return joined_named(pieces)
    columns = [_column(parts) for parts in zip(*(piece.columns for piece in pieces), strict=True)]
    return Table(columns, sum(piece.rows for piece in pieces), pieces[0].names)


def _column(parts: Sequence[Cells]) -> Cells:
    """Join a column. A piece with no values has no say in its kind."""
    telling = [part for part in parts if not part.missing.all()] or parts[:1]
    first, kinds = telling[0], {part.kind for part in telling}
    if len(kinds) == 1 and first.values.dtype != object:
        spacing = max(part.spacing for part in telling)
        return replace(first, values=joined_values(parts, telling), spacing=spacing, digits=joined_digits(parts))
    cells = [cell for part in parts for cell in part.objects()]
    if "category" in kinds:
        return Cells(first.label, "category", np.fromiter(map(level_of, cells), dtype=object, count=len(cells)))
    return Cells(first.label, "mixed", np.fromiter(cells, dtype=object, count=len(cells)))


def joined_values(parts: Sequence[Cells], telling: Sequence[Cells]) -> np.ndarray:
    """Return the numbers or vectors of a column's pieces together. All but the `telling` pieces are missing."""
    if len(shapes := {part.values.shape[1:] for part in telling}) > 1:
        raise ValueError(f"{parts[0].label} holds vectors of unequal lengths. Give every row the same length.")
    (shape,) = shapes
    return np.concatenate([p.values if p in telling else np.full((len(p.values), *shape), np.nan) for p in parts])


def joined_digits(parts: Sequence[Cells]) -> np.ndarray | None:
    """Return the `digits` of a column's pieces together."""
    if all(part.digits is None for part in parts):
        return None
    return np.concatenate([np.full(len(part.values), None) if part.digits is None else part.digits for part in parts])


def to_state(table: Inputs) -> Any:
    """Return a table as plain values and tensors, for a file."""
    if isinstance(table, Images):
        return table.values
    if isinstance(table, Named):
        return table.as_dict()

    def column(cells: Cells) -> list[Any]:
        values = list(cells.values) if cells.values.dtype == object else torch.from_numpy(cells.values)
        digits = [] if cells.digits is None else [list(cells.digits)]
        return [cells.label, cells.kind, values, cells.zoned, cells.spacing, *digits]

    return [table.names, *map(column, table.columns)]


def from_state(state: Any) -> Inputs:
    """Return the table that `to_state` was given."""
    if isinstance(state, torch.Tensor):
        return Images(state)
    if isinstance(state, dict):
        return read_named(state)
    columns = []
    for label, kind, saved, zoned, spacing, *digits in state[1:]:
        values = np.fromiter(saved, dtype=object, count=len(saved)) if isinstance(saved, list) else saved.numpy()
        columns.append(Cells(label, kind, values, zoned, spacing, np.array(digits[0], object) if digits else None))
    if len({len(cells.values) for cells in columns}) != 1:
        raise ValueError("the columns of a table differ in length")
    return Table(columns, len(columns[0].values), state[0])
