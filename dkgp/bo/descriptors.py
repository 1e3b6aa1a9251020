"""A category's descriptors: reading them, and the coordinates that they give its levels."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp.bo.ranges import is_number, plain

_FORMS = "a data frame with the levels as its index, a dict of rows, or an array with a row for each level"


def read_descriptors(given: Any, levels: list[Any]) -> list[list[float]]:
    """Return a row of numbers for each level, in the levels' order."""
    labels, names, rows = _parts(given, levels)
    found: dict[str, list[list[Any]]] = {}
    for label, row in zip(labels, rows, strict=True):
        found.setdefault(_key(label), []).append([plain(cell) for cell in row])
    if absent := [level for level in levels if _key(level) not in found]:
        raise ValueError(
            f"descriptors has no row for {listing(absent)}. Its rows are for {listing(list(found))}. Add a row, or "
            f"drop the level.{suggestion(absent[0], found.keys() - set(map(_key, levels)))}"
        )
    for level in levels:
        row, *others = found[_key(level)]
        if len(row) != len(names) or not row:
            raise ValueError(f"descriptors has {len(row)} numbers for {level!r}. Give every level as many, and some.")
        for name, cell in zip(names, row, strict=True):
            if not (is_number(cell) or isinstance(cell, bool)):
                raise ValueError(
                    f"descriptors has {cell!r} for {level!r} in column {name!r}, which must be a number. Fill it in, "
                    "or drop that column."
                )
        if any(other != row for other in others):
            raise ValueError(f"descriptors has different rows for {level!r}. Keep one.")
    return [[float(cell) for cell in found[_key(level)][0]] for level in levels]


def _key(label: Any) -> str:
    return str(float(label)) if is_number(label := plain(label)) else str(label).strip()


def _parts(given: Any, levels: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The rows' labels, the columns' names, and the rows."""
    if isinstance(given, Mapping) or (getattr(given, "ndim", 0) == 1 and hasattr(given, "items")):
        labels, rows = [label for label, _ in given.items()], [row for _, row in given.items()]
        if rows and all(isinstance(row, Mapping) for row in rows):
            return labels, list(rows[0]), [[row.get(name) for name in rows[0]] for row in rows]
        rows = [np.ravel(np.asarray(row, dtype=object)).tolist() for row in rows]
        return labels, list(range(len(rows[0]) if rows else 0)), rows
    if isinstance(frame := nw.from_native(given, pass_through=True), nw.DataFrame):
        columns, wanted = frame.to_dict(as_series=False), set(map(_key, levels))
        index = [] if (own := nw.maybe_get_index(frame)) is None else list(own)
        options = {None: index} | {name: cells for name, cells in columns.items() if not all(map(is_number, cells))}
        name = max(options, key=lambda name: len(wanted & set(map(_key, options[name]))))
        labels = index if name is None else columns.pop(name)
        if not labels:
            raise ValueError("descriptors has neither an index nor a column with the levels in it. Add one.")
        return labels, list(columns), list(zip(*columns.values(), strict=True)) or [()] * len(labels)
    array = np.asarray(given, dtype=object)
    if array.ndim not in (1, 2) or len(array) != len(levels):
        raise ValueError(f"descriptors has shape {array.shape}, for {len(levels)} levels. It must be {_FORMS}.")
    array = array.reshape(len(levels), -1)
    return levels, list(range(array.shape[1])), array.tolist()


def coordinates(descriptors: list[list[float]], most_apart: int) -> Tensor:
    """Centred coordinates `(levels, k)`, between which the mean squared distance is 1.

    Up to `most_apart` descriptors are only standardised. More become their principal components, which keep the same
    distances in no more columns than there are levels.
    """
    table = torch.tensor(descriptors, dtype=torch.float64)
    table = table[:, table.amax(0) - table.amin(0) > 1e-12 * table.abs().amax(0)]
    if not table.shape[1]:
        return table
    table = (table - table.mean(0)) / table.std(0) / (2 * table.shape[1]) ** 0.5
    if table.shape[1] <= most_apart:
        return table
    left, sizes, _ = torch.linalg.svd(table, full_matrices=False)
    return left * sizes
