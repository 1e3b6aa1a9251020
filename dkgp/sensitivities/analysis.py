"""`dkgp.sensitivity`: the indices of a model's predictions, and the two sources of their error."""

from typing import Any

import numpy as np

from dkgp._checks import check_count
from dkgp._extras import data_frame
from dkgp._state import generator_from, seed_from
from dkgp._warnings import quietly, warn
from dkgp.exceptions import AccuracyWarning
from dkgp.sensitivities.estimates import SCRAMBLES, Functions, indices, sobol_pairs, with_errors
from dkgp.sensitivities.inputs import Inputs, read_inputs
from dkgp.sensitivities.models import Model

# With n_samples="auto" the sample grows through these sizes, while the model has no more rows than this to predict,
# until each Monte Carlo error is that small, or that share of the posterior's.
_SIZES, _MOST_ROWS, _SMALL_ERROR, _SMALL_SHARE = (2**11, 2**13, 2**15), 2**19, 0.001, 0.2
# Draws are costly, so they get fewer samples: so many for each training row, since more rows leave a smaller error.
_SAMPLES_PER_ROW, _FEWEST_FOR_DRAWS, _MOST_FOR_DRAWS = 2, 256, 2048
# Draws whose spread is off by this share are worth a warning, if that could move an error bar by so much.
_POOR, _MATERIAL = 0.25, 0.01
_PILOT = 64
# Predictions whose spread is below this share of their size differ only by rounding.
_ROUNDING = 1e-13


def sensitivity(
    model: Any,
    inputs: Any,
    *,
    output: Any = None,
    n_samples: int | str = "auto",
    n_draws: int = 64,
    random_state: Any = 0,
) -> Any:
    """Find the share of the variance of a regressor's predictions that is due to each column: its Sobol indices.

    The first-order index is the share that a column explains alone. The total index adds all its interactions, so a
    column whose total is near 0 can be fixed at any value. The columns vary independently.

    Args:
        model: A fitted regressor: of any dkgp family, or any of scikit-learn's, or a pipeline or a search.
        inputs: A dict with an entry for each column, by name or position: a tuple `(low, high)` for a uniform range, a
            SciPy law such as `stats.norm(0, 1)`, a list of equally likely levels, or one value to hold the column at.
            Or rows, from which each column takes its own distribution; it warns if they are strongly dependent.
        output: The one output to analyse, by name or position. By default several outputs give generalised indices,
            which weight each output's by its variance.
        n_samples: The size of the Monte Carlo sample, rounded up to a power of two. The model predicts that many rows
            for each column that varies, and twice more. `"auto"` takes 2,048 to 32,768, as the error needs.
        n_draws: The number of functions that a dkgp model draws from its posterior. 0 leaves their error out.
        random_state: A seed or a generator. `None` draws afresh.

    Returns:
        A data frame, indexed by column, with `first_order`, `first_order_std`, `total` and `total_std`. A `_std` has
            the Monte Carlo error. For a dkgp model it also has the root mean square distance to the indices of the
            posterior's draws. Any other model has no posterior, so its `_std` says nothing of how well it fits.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.random.default_rng(0).uniform(size=(40, 2))
        >>> model = dkgp.GPRegressor().fit(X, 2 * X[:, 0] + X[:, 1])
        >>> dkgp.sensitivity(model, {0: (0, 1), 1: (0, 1)})["total"].round(2).tolist()
        [0.8, 0.2]
    """
    if isinstance(n_samples, str) and n_samples != "auto":
        raise ValueError(f"n_samples={n_samples!r} is not an option. Pass 'auto' or a number.")
    given = None if isinstance(n_samples, str) else _power_of_two(check_count("n_samples", n_samples, 8 * SCRAMBLES))
    n_draws, random = check_count("n_draws", n_draws, 0), np.random.default_rng(seed_from("random_state", random_state))
    subject = Model(model, output)
    columns = read_inputs(inputs, subject)
    varied, predictions = columns.varied, _predictions(subject, columns, random)
    first, *later = [given] if given else _SIZES
    variance, found, errors = with_errors(predictions, first, len(varied), random)
    if not variance > np.square(_ROUNDING * predictions.center / predictions.unit).sum():
        raise ValueError(
            "model predicts the same value for all of inputs, so there is no variance to share out. Check that the "
            "ranges are in the units of its training rows, that it has learned something from them, and that any "
            "output you chose varies."
        )
    doubt = _doubt(subject, columns, predictions, n_draws, random)
    for size in later:
        if size * (len(varied) + 2) <= _MOST_ROWS and (errors > np.maximum(_SMALL_ERROR, _SMALL_SHARE * doubt)).any():
            _, found, errors = with_errors(predictions, size, len(varied), random)
    table = np.zeros((4, len(columns.names)))
    # Monte Carlo error could put an index outside its range, or a first-order one above its total.
    table[::2, varied], table[1::2, varied] = np.minimum(found, found[1]).clip(0, 1), np.hypot(errors, doubt)
    keys = "first_order", "first_order_std", "total", "total_std"
    return data_frame({"column": columns.names} | dict(zip(keys, table.tolist(), strict=True)), "sensitivity", "column")


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _predictions(model: Model, columns: Inputs, random: np.random.Generator) -> Functions:
    """Return `predict` as a function on the unit cube. Any warnings about the rows come from one small call."""
    every = model.predictions(columns.table(np.concatenate(sobol_pairs(_PILOT, len(columns.varied), random))))
    center = (pilot := model.chosen(every)).mean(1, keepdims=True)

    def values(points: np.ndarray) -> np.ndarray:
        with quietly():
            return model.chosen(model.predictions(columns.table(points)))

    return Functions(values, center, float(np.abs(pilot - center).max()) or 1.0, every.shape[2])


def _doubt(model: Model, columns: Inputs, predictions: Functions, n: int, random: np.random.Generator) -> np.ndarray:
    """Return the root mean square distance `(2, k)` from the predictions' indices to those of n posterior draws."""
    if model.inner is None or not n:
        return np.zeros((2, len(columns.varied)))
    size = _power_of_two(_SAMPLES_PER_ROW * (model.inner._record.n_rows or _MOST_FOR_DRAWS))
    pairs = sobol_pairs(min(max(size, _FEWEST_FOR_DRAWS), _MOST_FOR_DRAWS), len(columns.varied), random)
    paths, error = model.draws(n, generator_from("random_state", random))
    draws = predictions._replace(
        values=lambda points: model.chosen(paths(columns.table(points))), center=predictions.center.repeat(n, 0)
    )
    # On the same points, most of the Monte Carlo error cancels between a draw and the predictions.
    doubt = np.sqrt(np.square(indices(draws, pairs) - indices(predictions, pairs)).mean(0))
    if error > _POOR and error * doubt.max() > _MATERIAL:
        message = f"The spread of this model's sample paths is off by about {error:.0%}, and so may the error bars be."
        warn(f"{message} The indices do not use those paths. Read the bars as rough.", AccuracyWarning)
    return doubt
