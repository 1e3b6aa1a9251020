"""Reading targets, class labels, sample weights and known noise variances."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from dkgp._checks import check_finite, check_non_negative
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.tables import text
from dkgp.tables.cells import composed, read_table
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


def check_indexes(X: Any, **others: Any) -> None:
    """Warn of pandas arguments whose index disagrees with X's, since rows are paired by position.

    An index of 0, 1, 2, ... was probably reset, so it disagrees only with the same numbers in another order.
    """
    own = X.index if nw.dependencies.is_pandas_dataframe(X) else None
    for argument, other in others.items():
        index = getattr(other, "index", None)
        if own is None or not nw.dependencies.is_pandas_index(index) or len(index) != len(own) or own.equals(index):
            continue
        reset = any(one.dtype.kind in "iu" and np.array_equal(one, np.arange(len(one))) for one in (own, index))
        if (shuffled := set(own) == set(index)) or not reset:
            aligned = f"To pair them by index, pass {argument}.loc[X.index]. " if shuffled and index.is_unique else ""
            warn(
                f"The index of {argument} differs from that of X, but their rows are paired by position. {aligned}"
                f"If they are in the right order, pass {argument}.to_numpy().",
                DataWarning,
            )


def respell(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The labels, with the spelling of a known one wherever they differ from it only in how accents are typed."""
    if labels.dtype.kind not in "OU":
        return labels
    exact = dict.fromkeys(known.tolist())
    spellings = {composed(label): label for label in exact}
    found = [label if label in exact else spellings.get(composed(label), label) for label in labels.tolist()]
    return labels if found == labels.tolist() else np.array(found, dtype=object if labels.dtype == object else None)


def read_labels(y: Any, rows: int, argument: str, known: np.ndarray | None = None) -> np.ndarray:
    """Class labels as `(rows,)`, each in one spelling: that of the `known` classes, if they have it."""
    if nw.dependencies.is_polars_series(y) and nw.from_native(y, series_only=True).dtype in (nw.Int128, nw.UInt128):
        y = y.to_list()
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
        if type(labels[0] if rows else None).__name__ == "Interval":
            raise TypeError(f"{argument} holds intervals, as from pandas.cut. Make them text, with .astype(str).")
        kinds = {isinstance(label, str) for label in labels}
        if len(kinds) > 1:
            raise TypeError(f"{argument} mixes text with other labels. Make them all text, with .astype(str).")
        labels = labels if kinds == {True} else np.array(labels.tolist())
    if labels.dtype.kind == "f" and (odd := ~np.isfinite(labels) | (labels != labels.round())).any():
        raise ValueError(
            f"Unknown label type: {argument} is continuous, with values such as {labels[odd][0]:g}. "
            "Use a regressor, or cut it into classes."
        )
    if known is None and labels.dtype.kind in "OU":
        known = np.array(list({composed(label): label for label in sorted(set(labels.tolist()))}.values()), object)
    return labels if known is None else respell(labels, known)


def read_targets(y: Any, rows: int, order: list[str] | None, gaps: bool) -> tuple[Tensor, list[str] | None]:
    """Regression targets as `(rows, outputs)`, and their names. Names that match `order` are put in it.

    With `gaps`, a target may be missing where there are several.
    """
    values, given = _numbers(y, "y", rows)
    if not (gaps and values.shape[1] > 1):
        hint = ", or use GPRegressor(correlated_outputs=True) with no output_rank" if values.shape[1] > 1 else ""
        check_finite("y", values.squeeze(1), f"Drop the rows whose target is missing{hint}.")
    names = None if given is None else [str(name) for name in given]
    if names is not None and order is not None:
        names = respell(np.array(names, dtype=object), np.array(order, dtype=object)).tolist()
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
