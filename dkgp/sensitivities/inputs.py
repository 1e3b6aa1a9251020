"""The caller's `inputs` as a law for each of a model's columns, and the tables that are drawn from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from dkgp._checks import listing, suggestion
from dkgp._extras import data_frame
from dkgp.estimators.observed import scheme_behind
from dkgp.likelihoods import Binomial
from dkgp.posteriors.response import likelihoods_of
from dkgp.sensitivities.dependence import warn_if_dependent
from dkgp.sensitivities.laws import Law, among, law_of
from dkgp.sensitivities.models import Model
from dkgp.tables.cells import Cells, as_array, split_columns

_REMEDY = "Give each a range (low, high), a SciPy law, a list of levels, or one value to hold it at."


@dataclass(frozen=True)
class Inputs:
    """Independent inputs, in the order of a model's columns.

    Attributes:
        names: The columns' names; `x0`, `x1` and so on if they have none.
        laws: Their distributions.
        joined: Makes a table that the model takes from a list of columns.
    """

    names: list[str]
    laws: list[Law]
    joined: Callable[[list[Any]], Any]

    @property
    def varied(self) -> list[int]:
        """The positions of the k columns that vary."""
        return [i for i, law in enumerate(self.laws) if law.varies]

    def table(self, points: np.ndarray) -> Any:
        """Return the rows that `points` `(m, k)` of the unit cube stand for."""
        uniform = dict(zip(self.varied, points.T, strict=True))
        return self.joined([law.quantile(uniform.get(i, np.full(len(points), 0.5))) for i, law in enumerate(self.laws)])


def read_inputs(inputs: Any, model: Model) -> Inputs:
    """Read a dict of laws or a table of rows, and refuse one that does not describe the model's columns."""
    found = _from_dict(inputs, model) if isinstance(inputs, Mapping) else _from_rows(inputs, model)
    if not found.varied:
        raise ValueError("No column of inputs varies, so there is no variance to share out. Give at least one a range.")
    return found


def _from_dict(inputs: Mapping[Any, Any], model: Model) -> Inputs:
    names, has_names = model.names, model.names is not None
    if names is None and model.width is None and inputs and all(isinstance(key, str) for key in inputs):
        names, has_names = list(inputs), True
    names = names or [f"x{i}" for i in range(model.width or len(inputs))]
    keys: dict[int, Any] = {}
    for key in inputs:
        if (other := keys.setdefault(position := _position(key, names, has_names), key)) != key:
            raise ValueError(f"inputs has the column {names[position]!r} twice, as {other!r} and {key!r}. Drop one.")
    if absent := [name if has_names else i for i, name in enumerate(names) if i not in keys]:
        raise ValueError(f"inputs lacks the column(s) {listing(absent)}, which model was fitted with. {_REMEDY}")
    fields, stepped = model.encoder.fields if model.encoder else [None] * len(names), _stepped(model)
    laws = [law_of(f"inputs[{keys[i]!r}]", inputs[keys[i]], field, stepped.get(i)) for i, field in enumerate(fields)]

    def as_frame(columns: list[Any]) -> Any:
        return data_frame(dict(zip(names, columns, strict=True)), "sensitivity")

    return Inputs(names, laws, as_frame if has_names else _as_array)


def _position(key: Any, names: list[str], has_names: bool) -> int:
    is_whole = isinstance(key, Integral) and not isinstance(key, bool)
    if (isinstance(key, str) or is_whole) and str(key) in names:
        return names.index(str(key))
    if is_whole and -len(names) <= key < len(names):
        return int(key) % len(names)
    remedy = f"Its columns are {listing(names)}.{suggestion(key, names)}"
    if not has_names:
        remedy = f"It was fitted without column names, so use the positions 0 to {len(names) - 1} as keys."
    raise ValueError(f"inputs has the column {key!r}, but model does not. {remedy}")


def _stepped(model: Model) -> dict[int, str]:
    """Say what each column is, by position, whose numbers a dkgp model takes only at separate values."""
    if model.encoder is None or model.inner is None:
        return {}
    scheme, origins = scheme_behind(posterior := model.inner.posterior_), model.encoder.layout()[1]
    if scheme.fidelity is not None:
        return {origins[scheme.fidelity].position: "a fidelity"}
    if scheme.column is not None and isinstance(likelihoods_of(posterior)[0], Binomial):
        return {origins[scheme.column].position: "a number of trials"}
    return {}


def _as_array(columns: list[np.ndarray]) -> np.ndarray:
    is_numeric = all(column.dtype.kind in "biuf" for column in columns)
    return np.column_stack([column if is_numeric else column.astype(object) for column in columns])


def _from_rows(rows: Any, model: Model) -> Inputs:
    if isinstance(rows, list | tuple) and len(rows) == model.width and all(map(_is_range, rows)):
        raise TypeError("inputs is a list of ranges, but must be a dict by column, or rows. Pass dict(enumerate(...)).")
    table = split_columns(rows, "inputs")
    if table.rows < 2:
        raise ValueError(
            f"inputs has {table.rows} row(s), which describe no variation. Pass more, or a dict of ranges."
        )
    given = None if table.names is None else [str(name) for name in table.names]
    kept = _matched(given, len(table.columns), model)
    names, cells = model.names or given or [f"x{i}" for i in kept], [table.columns[i] for i in kept]
    joined: Callable[[list[Any]], Any] = _as_array
    if given is not None and (model.names is not None or model.width is None):
        frame = nw.from_native(rows)
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        series = list(frame.iter_columns())
        columns: list[Any] = [series[i] for i in kept]
        joined = _as_same_frame
    else:
        array = as_array(rows if given is None else nw.from_native(rows).to_numpy(), "inputs")[0]
        columns = list(array.T)
        if model.names is not None:
            joined = lambda parts: data_frame(dict(zip(names, parts, strict=True)), "sensitivity")  # noqa: E731
    codes = [_codes(one) for one in cells]
    warn_if_dependent(names, codes, [one.values.dtype == object for one in cells])
    laws = [among(own, code.argsort(kind="stable"), code.max() > 0) for own, code in zip(columns, codes, strict=True)]
    return Inputs(names, laws, joined)


def _is_range(item: Any) -> bool:
    return (isinstance(item, tuple) and len(item) == 2) or hasattr(item, "ppf")


def _matched(given: list[str] | None, width: int, model: Model) -> list[int]:
    """Return the position in the rows of each of the model's columns."""
    if given is not None and model.names is not None:
        if absent := [name for name in model.names if name not in given]:
            hint = suggestion(absent[0], [name for name in given if name not in model.names])
            raise ValueError(
                f"inputs lacks the column(s) {listing(absent)}, which model was fitted with. Add or rename them.{hint}"
            )
        return [given.index(name) for name in model.names]
    if model.width not in (None, width):
        raise ValueError(
            f"inputs has {width} column(s), but model was fitted with {model.width}. Pass rows like those of "
            "training, or a dict of ranges by column."
        )
    return list(range(width))


def _codes(cells: Cells) -> np.ndarray:
    """Number a column's distinct values from 0, in order. Missing cells count as one value."""
    values = np.array(list(map(str, cells.values))) if cells.values.dtype == object else cells.values
    if cells.kind == "vector":  # ordered by the first entry that differs
        return np.unique(np.nan_to_num(values, nan=np.inf), axis=0, return_inverse=True)[1].ravel()
    return np.unique(values, return_inverse=True)[1]


def _as_same_frame(columns: list[Any]) -> Any:
    """Join series into a frame of their own library, with their own types."""
    return nw.concat([nw.maybe_reset_index(one).to_frame() for one in columns], how="horizontal").to_native()
