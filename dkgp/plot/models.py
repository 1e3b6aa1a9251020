"""What the pictures of a fitted model need to know of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dkgp._checks import check_choice
from dkgp.estimators.base import Estimator
from dkgp.metrics.inputs import last_step, with_targets
from dkgp.plot import canvas
from dkgp.predictive.arrays import to_array
from dkgp.tables import Encoder, read_table
from dkgp.tables.variables import Variable, variables


def fitted(model: Any, X: Any) -> tuple[Any, Any]:
    """The estimator itself, and the rows as it sees them."""
    canvas.pyplot()
    model, X = last_step(model, X)
    if not isinstance(model, Estimator):
        raise TypeError(f"model must be a fitted dkgp estimator, not a {type(model).__name__}.")
    model._require_fit()
    return model, X


def columns_of(model: Any, X: Any) -> list[Variable]:
    """Those of a table."""
    if not isinstance(model._encoder, Encoder):
        raise TypeError("This plot goes by columns, but model was fitted to images. Use plot.calibration.")
    if not (table := read_table(X)).rows:
        raise ValueError("X has no rows. Give some, to show the columns' ranges.")
    return variables(model._encoder, table, type(model).__name__)


def position(argument: str, key: Any, names: Sequence[Any]) -> int:
    """That of something given by name or by position."""
    if key in names:
        return list(names).index(key)
    check_choice(argument, key, list(names) if isinstance(key, str) else range(len(names)))
    return int(key)


class Output:
    """One of a regressor's.

    Attributes:
        name: The caller's, or `"y"`.
        index: Its position.
    """

    def __init__(self, model: Any, key: Any) -> None:
        count, single = model.posterior_.output_shape.numel(), getattr(model, "_target_label", None) or "y"
        names = getattr(model, "_target_names", None) or ([single] if count == 1 else [f"y{i}" for i in range(count)])
        self.index = position("output", key, names)
        self.name = names[self.index]

    def of(self, values: np.ndarray) -> np.ndarray:
        """Its part of values `(m,)` or `(m, c)`."""
        return values.reshape(len(values), -1)[:, self.index]

    def targets(self, dist: Any, y: Any, plot: str) -> np.ndarray:
        """Its part of y, checked against the predictions."""
        return self.of(to_array(with_targets(dist, y, plot, "numbers")[1]))
