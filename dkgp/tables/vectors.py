"""Columns whose cells are vectors of one length, such as embeddings and fingerprints."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def is_vector(cell: Any) -> bool:
    """Whether a cell holds a sequence, and not one value."""
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def stacked(cells: np.ndarray, present: Sequence[int], label: str) -> np.ndarray:
    """Return the float64 array `(n, length)` of a column's cells. All rows but the `present` ones are NaN."""
    first = _entries(cells[present[0]], label, present[0])
    values = np.full((len(cells), len(first)), np.nan)
    for row in present:
        if len(entries := _entries(cells[row], label, row)) != len(first):
            raise ValueError(
                f"{label} holds vectors of unequal lengths: {len(first):,} entries in row {present[0]}, and "
                f"{len(entries):,} in row {row}. Give every row the same length, or None for a missing vector."
            )
        values[row] = entries
    return values


def _entries(cell: Any, label: str, row: int) -> np.ndarray:
    if not is_vector(cell):
        raise TypeError(
            f"{label} holds vectors, but row {row} has the single value {cell!r:.40}. Give every row a vector, or "
            "None for a missing one."
        )
    try:
        entries = np.asarray(cell.detach().cpu().double() if isinstance(cell, torch.Tensor) else cell)
        if entries.dtype.kind == "O":  # such as numbers beside None
            entries = np.array([np.nan if one is None else one for one in entries.tolist()])
    except (ValueError, TypeError):
        entries = np.array([None])
    if entries.dtype.kind not in "biuf":
        raise TypeError(
            f"{label} holds a {type(cell).__name__} in row {row} that is no vector of numbers. Convert or drop the "
            "column."
        )
    if not entries.size or entries.size != entries.shape[-1]:
        raise ValueError(
            f"{label} holds an array of shape {entries.shape} in row {row}, but a vector has one dimension and at "
            "least one entry. Flatten it, or give None for a missing one."
        )
    return entries.ravel()
