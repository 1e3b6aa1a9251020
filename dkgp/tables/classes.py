"""Reading the order of classes, and their weights."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_non_negative, listing
from dkgp.tables.targets import respell


def declared_order(y: Any) -> list[Any] | None:
    """The levels of an ordered pandas Categorical or a polars Enum, from the lowest. Other labels have `None`."""
    if nw.dependencies.is_pandas_dataframe(y) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    elif nw.dependencies.is_polars_dataframe(y) and y.width == 1:
        y = y.to_series()
    if nw.dependencies.is_polars_series(y):
        kind = nw.from_native(y, series_only=True).dtype
        return list(kind.categories) if isinstance(kind, nw.Enum) else None
    dtype: Any = getattr(y, "dtype", None)
    return dtype.categories.tolist() if getattr(dtype, "ordered", False) else None


def _spelled(labels: Any, classes: np.ndarray) -> list[Any]:
    plain = [label.item() if isinstance(label, np.generic | Tensor) else label for label in labels]
    if not all(np.isscalar(label) or np.ndim(label) == 0 for label in plain):
        raise TypeError(f"Each label must be one value, such as text or a number, but these are {listing(plain)}.")
    return respell(np.array(plain, dtype=object), classes).tolist()


def read_order(ordered: Any, declared: list[Any] | None, classes: np.ndarray) -> list[int] | None:
    """The indices of the sorted `classes`, from the lowest class to the highest; or `None` if they are not `ordered`.

    `declared` is the order that the labels' own type gives them. Levels that are not among the classes are skipped.
    """
    labels = classes.tolist()
    if isinstance(ordered, bool | np.bool_):
        if not ordered:
            return None
        if declared is None and isinstance(labels[0], str | bytes):
            raise ValueError(
                f"ordered=True, but the labels of y are text with no order: {listing(labels)}. List them from the "
                "lowest, as in ordered=['low', 'medium', 'high'], or make y an ordered pandas Categorical or a polars "
                "Enum."
            )
        ordered = labels if declared is None else declared
    elif isinstance(ordered, str | bytes | set | frozenset | Mapping) or not np.iterable(ordered):
        raise TypeError(f"ordered must be True, False, or a list of the labels from the lowest, not {ordered!r}.")
    levels = _spelled(ordered, classes)
    place = {label: i for i, label in enumerate(levels)}
    if repeated := [label for i, label in enumerate(levels) if place[label] != i]:
        raise ValueError(f"ordered has {listing(repeated)} more than once. List each label once, from the lowest.")
    if missing := [label for label in labels if label not in place]:
        raise ValueError(
            f"y has the label(s) {listing(missing)}, which ordered lacks. List every label, from the lowest."
        )
    return sorted(range(len(labels)), key=lambda i: place[labels[i]])


def read_class_weights(weights: Any, classes: np.ndarray) -> Tensor | str | None:
    """`class_weight` as a weight `(classes,)` for each class, if it is not `"balanced"` or `None`.

    As in scikit-learn, a class that is left out has weight 1, and other labels may be named only if none is left out.
    """
    if weights is None or (isinstance(weights, str) and weights == "balanced"):
        return weights
    if not isinstance(weights, Mapping):
        error = ValueError if isinstance(weights, str) else TypeError
        raise error(f"class_weight must be 'balanced', a dict from labels to weights, or None, not {weights!r}.")
    given, labels = dict(zip(_spelled(weights, classes), weights.values(), strict=True)), classes.tolist()
    if (unknown := [label for label in given if label not in labels]) and not all(label in given for label in labels):
        raise ValueError(f"class_weight names {listing(unknown)}, but the classes are {listing(labels)}. Correct it.")
    if odd := [value for value in given.values() if not isinstance(value, Real)]:
        raise TypeError(f"class_weight must give each label a number, not {odd[0]!r}.")
    values = torch.tensor([float(given.get(label, 1.0)) for label in labels], dtype=torch.float64)
    check_non_negative("class_weight", values)
    if not values.any():
        raise ValueError("class_weight is zero for every class. Give at least one a weight above 0.")
    return values
