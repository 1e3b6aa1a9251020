"""Targets, and the numbers that go with each row."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from dkgp._checks import check_finite, check_non_negative
from dkgp.tables import text
from dkgp.tables.cells import read_table
from dkgp.tables.fields import Quantity


def _numbers(data: Any, argument: str, rows: int) -> tuple[Tensor, list[Any] | None]:
    """A vector or table of numbers as `(rows, columns)`, and its column names."""
    table = read_table(data, argument, vector_ok=True)
    if table.rows != rows or not table.columns:
        raise ValueError(
            f"X and {argument} have inconsistent numbers of samples: X has {rows} rows, and {argument} has shape "
            f"{(table.rows, len(table.columns))}. Give {argument} one entry for each row."
        )
    number = Quantity("number", list(text.NUMBERS))
    return torch.from_numpy(np.column_stack([number.read(cells) for cells in table.columns])), table.names


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def read_labels(y: Any, rows: int, argument: str) -> np.ndarray:
    """Class labels as `(rows,)`."""
    if isinstance(y, list | tuple):
        y = np.array(y, dtype=object)  # or a NaN among text would turn into the label "nan"
    labels = column_or_1d(y.detach().cpu() if isinstance(y, Tensor) else y, warn=True)
    if len(labels) != rows:
        raise ValueError(
            f"X and {argument} have inconsistent numbers of samples: {rows} and {len(labels)}. Give each row a label."
        )
    if (missing := read_table(labels, argument, vector_ok=True).columns[0].missing).any():
        raise ValueError(f"{argument} contains NaN: row {missing.argmax()} has no label. Drop the unlabelled rows.")
    if labels.dtype == object:
        kinds = {isinstance(label, str) for label in labels}
        if len(kinds) > 1:
            raise TypeError(f"{argument} mixes text with other labels. Make them all text, with .astype(str).")
        labels = labels if kinds == {True} else np.array(labels.tolist())
    if labels.dtype.kind == "f" and (odd := ~np.isfinite(labels) | (labels != labels.round())).any():
        raise ValueError(
            f"Unknown label type: {argument} is continuous, with values such as {labels[odd][0]:g}. "
            "Use a regressor, or cut it into classes."
        )
    return labels


def read_targets(y: Any, rows: int, order: list[str] | None, gaps: bool) -> tuple[Tensor, list[str] | None]:
    """Regression targets as `(rows, outputs)`, and their names. Names that match `order` are put in it.

    With `gaps`, a target may be missing where there are several.
    """
    values, given = _numbers(y, "y", rows)
    if not (gaps and values.shape[1] > 1):
        hint = ", or use GPRegressor(correlated_outputs=True)" if values.shape[1] > 1 else ""
        check_finite("y", values.squeeze(1), f"Drop the rows whose target is missing{hint}.")
    names = None if given is None else [str(name) for name in given]
    if names is not None and order is not None and sorted(names) == sorted(order):
        return values[:, [names.index(name) for name in order]], order
    return values, names


def read_weights(weights: Any, rows: int) -> Tensor:
    """`sample_weight` as `(rows,)`; ones if it is `None`."""
    if weights is None or _is_one_number(weights):
        weights = np.full(rows, 1.0 if weights is None else float(weights))
    values = _numbers(weights, "sample_weight", rows)[0]
    if values.shape[1] != 1:
        raise ValueError(f"sample_weight must be one number for each row, but has shape {tuple(values.shape)}.")
    check_non_negative("sample_weight", values[:, 0])
    if not values.any():
        raise ValueError("sample_weight is zero in every row. Give at least one row a non-zero weight.")
    return values[:, 0]


def read_noise(noise: Any, rows: int, outputs: int) -> Tensor | None:
    """Known noise variances as `(rows, outputs)`, from one number, one for each row, or one for each value."""
    if noise is None:
        return None
    values = _numbers(np.full(rows, float(noise)) if _is_one_number(noise) else noise, "noise_variance", rows)[0]
    if values.shape[1] not in (1, outputs):
        raise ValueError(
            f"noise_variance has {values.shape[1]} columns, but y has {outputs}. Give one column, or one for each."
        )
    check_non_negative("noise_variance", values.squeeze(1))
    return values.expand(rows, outputs)
