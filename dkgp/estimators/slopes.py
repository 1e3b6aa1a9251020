"""The gradient of any estimator's function, by the caller's own columns."""

from typing import Any

import numpy as np

from dkgp._checks import check_choice
from dkgp._warnings import quietly
from dkgp.estimators.observed import scheme_behind
from dkgp.posteriors.slopes import slopes
from dkgp.predictive.arrays import to_array
from dkgp.tables import Encoder
from dkgp.tables.fields import Quantity
from dkgp.tables.images import read_inputs
from dkgp.tables.named import NamedEncoder


class Slopes:
    """Gives an estimator `predict_gradient`."""

    def predict_gradient(self: Any, X: Any, return_std: bool = False) -> Any:
        """Return the slope of `predict` in each column of X; for a classifier, that of `predict_proba`.

        Slopes are in the caller's units, and per day for dates and durations. They are NaN for a category, a column of
        vectors, a group's labels, a fidelity and a column that was empty in training, and wherever a cell is missing.

        Args:
            X: m rows with the training columns, or images. Named columns may come in any order.
            return_std: Also return the posterior standard deviation of the function's slope, which has no observation
                noise. A kernel with a cusp, such as Matérn-1/2, has none, and raises `ValueError`.

        Returns:
            `(m, d)`, with the columns in their training order; or `(m, d, c)` for c outputs or classes. For images,
                d is an image's shape. With `return_std`, a pair of such arrays.
        """
        check_choice("return_std", return_std, [True, False])
        self._require_fit()
        if isinstance(self._encoder, NamedEncoder):
            raise ValueError(
                "predict_gradient needs a table or images, but the model was fitted with a dict of inputs. For inputs "
                "that are not tokens, differentiate posterior_ at encode(X)."
            )
        encoder, rows = self._encoder, read_inputs(X)
        posterior, x = self._posterior_and_inputs(rows if isinstance(encoder, Encoder) else X)
        if isinstance(encoder, Encoder):
            places = _numeric(encoder, scheme_behind(posterior).fidelity)
            with quietly():  # encoding has said it already
                cells = encoder._match(rows, type(self).__name__)  # type: ignore[arg-type]
            missing = {i: np.isnan(encoder.fields[i].read(cells[i])) for i in places}  # type: ignore[union-attr]
            found = slopes(posterior, x, list(places.values()), bool(return_std))
            arrays = [_by_column(to_array(one), missing, encoder.n_features) for one in found]
        else:
            found = slopes(posterior, x, list(range(posterior.input_shape.numel())), bool(return_std))
            arrays = [to_array(one.unflatten(1, encoder.shape)) for one in found]
        return tuple(arrays) if return_std else arrays[0]


def _numeric(encoder: Encoder, fidelity: int | None) -> dict[int, int]:
    """Return the encoded column of each of the caller's columns that has a slope, by its position."""
    return {
        origin.position: i
        for i, origin in enumerate(encoder.layout()[1])
        if origin.kind == "number" and i != fidelity and isinstance(encoder.fields[origin.position], Quantity)
    }


def _by_column(values: np.ndarray, missing: dict[int, np.ndarray], count: int) -> np.ndarray:
    """Spread slopes over `count` columns. `missing` marks the empty cells of each column that has them, in order."""
    table = np.full((len(values), count, *values.shape[2:]), np.nan)
    for i, (position, gaps) in enumerate(missing.items()):
        table[~gaps, position] = values[~gaps, i]
    return table
