"""Reading a regressor's `exposure`, `censored`, `fidelity` and `monotonic` from the caller's tables."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp._warnings import quietly
from dkgp.estimators.gradients import Sloped
from dkgp.families import GP
from dkgp.families.scheme import Scheme
from dkgp.posteriors.levels import levels_behind
from dkgp.posteriors.recorded import check_exposure, recorded_layer
from dkgp.predictive import Posterior
from dkgp.tables import Encoder, Table
from dkgp.tables.cells import read_table
from dkgp.tables.fields import Empty, Quantity, Vector

_CODES = "0 where y is exact, +1 where the truth is above y, and -1 where it is below"
_CONTENTS = {
    "exposure": "numbers or durations, and not text, dates or labels. Convert it",
    "fidelity": "numbers, and not text, dates or labels. Number its levels, with the larger nearer the truth",
}


class Censoring(NamedTuple):
    """The caller's `censored`, which travels in the place of `noise_variance`; and that too, if it was passed."""

    codes: Any
    noise_variance: Any = None


def fourth_argument(estimator: Any, noise_variance: Any, censored: Any, gradients: Any = None) -> Any:
    """Return what the caller has said about how the rows were observed, as the one argument that the driver takes."""
    if gradients is not None:
        if estimator._family is not GP:
            raise ValueError(f"{type(estimator).__name__} cannot learn from gradients. Use GPRegressor, or omit them.")
        return Sloped(gradients, fourth_argument(estimator, noise_variance, censored))
    if censored is None:
        return noise_variance
    if not ("exposure" in vars(estimator) or estimator._takes_censored):
        if not np.any(np.asarray(censored) != 0):
            return noise_variance
        raise ValueError(
            f"{type(estimator).__name__} cannot fit censored targets. Use GPRegressor, DeepKernelRegressor or "
            "DeepKernelProcessRegressor."
        )
    return Censoring(censored, noise_variance)


def read_codes(censored: Any, y: Any, shape: tuple[int, int], order: list[str] | None) -> Tensor:
    """Return censoring codes as integers of the targets' `shape`, with the outputs in the `order` of their names."""
    if np.isscalar(censored):
        raise ValueError(f"censored must have an entry for each row, not {censored!r}: {_CODES}.")
    table = read_table(censored, "censored", vector_ok=True)
    if table.rows != shape[0] or len(table.columns) not in (1, shape[1]):
        raise ValueError(
            f"censored has shape {table.shape}, but y has {shape[0]} rows and {shape[1]} output(s). Give one code for "
            "each row, or one for each value of y."
        )
    values = np.column_stack([cells.values for cells in table.columns])
    if (bad := ~((values == 0) | (values == 1) | (values == -1))).any():
        found = values[bad][:1].tolist()[0]
        raise ValueError(f"censored has {found!r}, but must be {_CODES}. True counts as +1, and False as 0.")
    codes = torch.from_numpy(values.astype(np.int64)).expand(shape)
    # Its own names say which output a column belongs to. Otherwise its columns come as those of y did.
    for names in (table.names, read_table(y, "y", vector_ok=True).names) if order and len(table.columns) > 1 else ():
        if names and order and sorted(labels := [str(name) for name in names]) == sorted(order):
            return codes[:, [labels.index(name) for name in order]]
    return codes


def scheme_of(options: dict[str, Any], encoder: Any, censored: bool) -> Scheme:
    """Return how the rows of a fit were observed, given the estimator's options and the table's encoder."""
    exposure, label = _named_column("exposure", options.get("exposure"), encoder)
    fidelity = _named_column("fidelity", options.get("fidelity"), encoder)[0]
    return Scheme(exposure, label, censored, fidelity, _signs(options.get("monotonic"), encoder))


def _signs(monotonic: Any, encoder: Any) -> dict[int, int]:
    """Return the direction of each encoded column in which the function is to be monotone."""
    if monotonic is None:
        return {}
    if not isinstance(monotonic, Mapping):
        raise TypeError(
            f"monotonic must be a dict from columns to directions, not a {type(monotonic).__name__}. For a function "
            "that falls with the dose, pass monotonic={'dose': -1}."
        )
    signs: dict[Any, int] = {}
    for key, sign in monotonic.items():
        if isinstance(sign, bool) or not isinstance(sign, Real) or sign not in (-1, 0, 1):
            raise ValueError(f"monotonic[{key!r}] is {sign!r}, but must be 1 to rise, -1 to fall, or 0 for neither.")
        if key is None:
            raise TypeError("monotonic has the key None. Name a column of X, or give its position.")
        if sign:
            column, label = _named_column("monotonic", key, encoder)
            if signs.setdefault(column, int(float(sign))) != sign:
                raise ValueError(f"monotonic gives {label} both directions. Keep one.")
    return signs


def _named_column(option: str, key: Any, encoder: Any) -> tuple[int | None, str]:
    """Return the encoded column of numbers that an option names, if it is set, and how messages refer to it."""
    if key is None:
        return None, ""
    if isinstance(key, bool) or not isinstance(key, str | Integral):
        raise TypeError(
            f"{option} must be the name or the position of a column of X, not a {type(key).__name__}. "
            "Add the values to X as a column."
        )
    if not isinstance(encoder, Encoder):
        raise ValueError(f"{option} names a column of a table, but X holds images. Leave it as None.")
    names, count = encoder.names or [], encoder.n_features
    if isinstance(key, str) and key not in names:
        has = f"X has {listing(names)}" if names else "X has no column names. Pass a data frame, or give a position"
        raise ValueError(f"{option} names the column {key!r}, but {has}.{suggestion(key, names)}")
    position = names.index(key) if isinstance(key, str) else int(key)
    if not -count <= position < count:
        raise ValueError(f"{option} is column {position}, but X has columns 0 to {count - 1}. Give one of those.")
    field, label = encoder.fields[position], f"column {repr(names[position]) if names else position % count}"
    if option == "monotonic":
        if not isinstance(field, Quantity):
            kind = "empty" if isinstance(field, Empty) else "a category, whose levels have no order"
            kind = "a column of vectors" if isinstance(field, Vector) else kind
            raise ValueError(f"monotonic names {label}, which is {kind}. Give it numbers, or leave it out.")
    elif isinstance(field, Empty) or getattr(field, "has_gaps", False):
        raise ValueError(f"The {option}, {label}, is missing (NaN) in some rows. Fill or drop them.")
    elif not isinstance(field, Quantity) or field.kind == "date":
        raise TypeError(f"The {option}, {label}, must hold {_CONTENTS[option]}, or name another column.")
    return [one.position for one in encoder.layout()[1]].index(position % count), label


def scheme_behind(posterior: Posterior) -> Scheme:
    """Return the exposure or the fidelity of a fitted model, whatever its options are now."""
    if levels := levels_behind(posterior):
        return Scheme(fidelity=levels.column)
    return Scheme() if (layer := recorded_layer(posterior)) is None else Scheme(layer.column, layer.label)


def check_table(scheme: Scheme, table: Any, encoder: Any, owner: str) -> None:
    """Refuse rows with a bad exposure or with no fidelity, before the encoder can fill in a missing one."""
    if not isinstance(table, Table):
        return
    if scheme.column is not None:
        check_exposure(torch.tensor(_values(scheme.column, table, encoder, owner)), scheme.label, whole=False)
    if scheme.fidelity is not None and (count := np.isnan(_values(scheme.fidelity, table, encoder, owner)).sum()):
        origin = encoder.layout()[1][scheme.fidelity]
        raise ValueError(
            f"The fidelity, column {origin.position if origin.name is None else repr(origin.name)}, is missing (NaN) "
            f"in {count} row(s). Fill in the level that each is to have, or drop them."
        )


def has_new_level(posterior: Posterior, x: Tensor) -> bool:
    """Return whether encoded rows have a fidelity that the model has not seen."""
    return (levels := levels_behind(posterior)) is not None and not levels.nearest(x)[1].all()


def _values(column: int, table: Table, encoder: Any, owner: str) -> np.ndarray:
    position = encoder.layout()[1][column].position
    with quietly():  # the encoder will say it again
        cells = encoder._match(table, owner)[position]
    return encoder.fields[position].read(cells)
