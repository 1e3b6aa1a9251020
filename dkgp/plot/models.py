"""What the plots need to know of a fitted model: its estimator, its columns and its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dkgp._checks import check_choice
from dkgp.estimators.base import Estimator
from dkgp.estimators.observed import scheme_behind
from dkgp.metrics.inputs import last_step, with_targets
from dkgp.plot import canvas
from dkgp.posteriors.levels import levels_behind
from dkgp.predictive.arrays import to_array
from dkgp.tables import Encoder, read_table
from dkgp.tables.variables import Variable, table_of, variables


def fitted(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the fitted dkgp estimator inside `model`, and the rows X as it sees them."""
    canvas.pyplot()
    model, X = last_step(model, X)
    if not isinstance(model, Estimator):
        raise TypeError(f"model must be a fitted dkgp estimator, not a {type(model).__name__}.")
    model._require_fit()
    return model, X


def columns_of(model: Any, X: Any) -> list[Variable]:
    """Return the columns of the table X, as the estimator `model` reads them."""
    if not isinstance(model._encoder, Encoder):
        raise TypeError("This plot goes by columns, but model was fitted to images or a dict. Use plot.calibration.")
    if not (table := read_table(X)).rows:
        raise ValueError("X has no rows. Give some, to show the columns' ranges.")
    found = variables(model._encoder, table, type(model).__name__)
    if (column := scheme_behind(model.posterior_).column) is not None:
        place = model._encoder.layout()[1][column].position
        found[place] = replace(found[place], is_exposure=True)
    if levels := levels_behind(model.posterior_):
        place = model._encoder.layout()[1][levels.column].position
        found[place] = replace(found[place], fidelities=levels.values.tolist())
    return found


def held(model: Any, every: list[Variable], at: Any) -> list[Variable]:
    """Return the columns at one row: `at`, a table or a dict with some of them, and otherwise their typical values."""
    names, center = [one.name for one in every], [one.holding([one.typical]) for one in every]
    if isinstance(at, Mapping):
        table = table_of(center)
        for key, value in at.items():
            table.columns[position("at", key, names)] = read_table(np.fromiter([value], object)[None], "at").columns[0]
        at = table
    return center if at is None else columns_of(model, at)


def position(argument: str, key: Any, names: Sequence[Any]) -> int:
    """Return the index among `names` of a `key` that is a name or a position. An error names `argument`."""
    if key in names:
        return list(names).index(key)
    check_choice(argument, key, list(names) if isinstance(key, str) else range(len(names)))
    return int(key)


class Output:
    """The one output of a model that a plot shows.

    Args:
        model: A fitted estimator.
        key: The output's name or position.

    Attributes:
        name: The caller's name for it, or `"y"`.
        index: Its position.
        predicted: The label of an axis of predictions: the name, or for a classifier `"probability"`.
    """

    def __init__(self, model: Any, key: Any) -> None:
        count, single = model.posterior_.output_shape.numel(), model._record.target_label or "y"
        names = getattr(model, "_target_names", None) or ([single] if count == 1 else [f"y{i}" for i in range(count)])
        self.index = position("output", key, names)
        self.name = names[self.index]
        self.predicted = "probability" if hasattr(model, "classes_") else self.name

    def of(self, values: np.ndarray) -> np.ndarray:
        """Return this output's column `(m,)` of `values` `(m,)` or `(m, c)`."""
        return values.reshape(len(values), -1)[:, self.index]

    def targets(self, dist: Any, y: Any, plot: str) -> np.ndarray:
        """Return this output's column `(m,)` of y, after checking y against the predictions `dist`."""
        return self.of(to_array(with_targets(dist, y, plot, "numbers")[1]))
