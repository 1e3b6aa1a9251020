"""The comparison of models on a data set, by cross-validation."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold, StratifiedKFold, check_cv
from sklearn.utils import _safe_indexing

from dkgp import estimators, infinite, kernels, metrics
from dkgp._checks import check_choice, check_count, check_level
from dkgp._extras import data_frame
from dkgp._state import seed_from
from dkgp.metrics.inputs import predictive_of
from dkgp.tables import read_table, read_targets
from dkgp.tables.images import read_inputs
from dkgp.tables.named import Named
from dkgp.tables.targets import check_indexes
from dkgp.training.run import Verbose, check_budget, progress_bar

_COLUMNS = {
    "regression": ["rmse", "log_density", "crps", "coverage", "seconds"],
    "classification": ["accuracy", "log_density", "calibration_error", "coverage", "seconds"],
}
# Whole numbers with no more different values than this are taken for classes.
_MOST_CLASSES = 10
# With no models and no budget, a fit gets a second for this many rows, within these limits.
_ROWS_PER_SECOND, _LEAST_SECONDS, _MOST_SECONDS = 100, 3, 120


def compare(
    models: Mapping[str, Any] | None,
    X: Any,
    y: Any,
    cv: Any = 5,
    max_time: float | None = None,
    *,
    groups: Any = None,
    task: str = "auto",
    level: float = 0.95,
    n_jobs: int | None = None,
    random_state: Any = 0,
    verbose: Verbose = "auto",
) -> Any:
    """Cross-validate models on the same folds, and tabulate their scores.

    Args:
        models: Estimators by name: dkgp's, pipelines, or any of scikit-learn's. They are copied. `None` takes one of
            every family.
        X: The n rows: a table, an array or images.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs.
        cv: A number of shuffled folds, which are stratified for classes; or any scikit-learn splitter, or a list of
            splits. For rows in groups or in time order, use a splitter that respects that.
        max_time: The seconds for each fit of a dkgp model. With `models=None` it defaults to a second for each hundred
            rows, from 3 to 120, since the deep families' own schedules take minutes.
        groups: Each row's group `(n,)`, for a splitter such as `GroupKFold`.
        task: `"regression"` or `"classification"`. `"auto"` goes by the models; or else takes text, and whole numbers
            with at most ten different values, for classes.
        level: The nominal probability of the intervals or class sets whose `coverage` is reported.
        n_jobs: How many fits joblib runs at once. They then share the cores, which shows in `seconds`.
        random_state: Seeds the folds.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.

    Returns:
        A data frame with a row for each model. Its columns are `rmse` and `crps`, or `accuracy` and
            `calibration_error`; and `log_density`, `coverage` and `seconds`. Each has its standard error over the folds
            in a column that ends with `_se`. A model that fails has NaN scores and the reason in `error`, and the
            others go on. `warning` has the first warning of any of a model's fits.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 6, 40)[:, None]
        >>> line = dkgp.GPRegressor(dkgp.kernels.Linear())
        >>> models = {"gp": dkgp.GPRegressor(), "line": line}
        >>> dkgp.compare(models, X, np.sin(X[:, 0]), cv=3).log_density.idxmax()
        'gp'
    """
    check_budget(None, max_time, verbose)
    check_level(level)
    data_frame([], "compare")  # a missing library must not cost the results
    if isinstance(inputs := read_inputs(X), Named):
        raise TypeError("X is a dict, whose rows compare cannot split. Pass its matrix of input_ids, or embeddings.")
    check_indexes(X, y=y, groups=groups)
    if (rows := len(y) if hasattr(y, "__len__") else 0) != inputs.rows:
        raise ValueError(f"X has {inputs.rows} rows, but y has {rows}. Give a target for each row.")
    task = _task(task, models, y)
    if task == "regression":
        read_targets(y, rows, None, gaps=True)  # one error now, and not one for each model
    if models is None:
        models = _every_family(task, images=len(inputs.shape) > 2)
        max_time = max_time or min(_MOST_SECONDS, max(_LEAST_SECONDS, rows / _ROWS_PER_SECOND))
    folds = _folds(cv, task, y, groups, seed_from("random_state", random_state) % 2**32)
    jobs = [(name, fold) for name in models for fold in folds]
    work = (delayed(_trial)(models[name], X, y, *fold, task, max_time, level) for name, fold in jobs)
    trials, bar = defaultdict(list), progress_bar(verbose, "Comparing", len(jobs), "fits")
    try:
        for (name, _), trial in zip(jobs, Parallel(n_jobs, return_as="generator")(work), strict=True):
            trials[name].append(trial)
            if bar is not None:
                bar.update()
    finally:
        if bar is not None:
            bar.close()
    table = data_frame([{"model": name} | _row(trials[name], task) for name in models], "compare", index="model")
    getattr(table, "attrs", {})["level"] = level
    return table


def _task(task: str, models: Any, y: Any) -> str:
    check_choice("task", task, ["auto", *_COLUMNS])
    if models is not None:
        if not isinstance(models, Mapping) or not models:
            raise TypeError(f"models must be a dict such as {{'gp': dkgp.GPRegressor()}}, or None; not {models!r}.")
        if odd := [name for name, model in models.items() if isinstance(model, type) or not hasattr(model, "fit")]:
            raise TypeError(f"models[{odd[0]!r}] is not an estimator. Pass an instance, such as dkgp.GPRegressor().")
        kinds = {is_classifier(model) for model in models.values() if hasattr(model, "__sklearn_tags__")}
        if task == "auto" and len(kinds) == 1:
            return "classification" if kinds.pop() else "regression"
    if task != "auto":
        return task
    columns = read_table(y, "y", vector_ok=True).columns
    try:
        values = read_targets(y, len(y), None, gaps=True)[0].numpy()
    except (ValueError, TypeError):
        text = columns[0].kind in ("category", "mixed") and 2 * len(set(columns[0].values)) <= len(y)
        if len(columns) == 1 and text:
            return "classification"
        raise
    few = (values == values.round()).all() and len(np.unique(values)) <= _MOST_CLASSES
    return "classification" if len(columns) == 1 and (few or columns[0].kind == "category") else "regression"


def _every_family(task: str, images: bool) -> dict[str, Any]:
    kind = "Regressor" if task == "regression" else "Classifier"

    def make(family: str, *arguments: Any, **options: Any) -> Any:
        return getattr(estimators, family + kind)(*arguments, **options)

    hidden = infinite.Conv(3, 1, "same", 1.4, 0.1) if images else infinite.Dense(1.4, 0.1)
    net = infinite.Sequential(*[hidden, infinite.ReLU()] * 3, *[infinite.Flatten()] * images, infinite.Dense(1.0, 0.1))
    return {
        "GP": make("GP"),
        **({} if images else {"AutoGP": make("AutoGP")}),
        "NNGP": make("GP", kernels.NNGP(net)),
        "NTK": make("GP", kernels.NTK(net)),
        "deep kernel": make("DeepKernel"),
        "process": make("DeepKernelProcess"),
        "machine": make("DeepKernelMachine", architecture="resnet" if images else "dense"),
        "Laplace": make("Laplace"),
    }


def _folds(cv: Any, task: str, y: Any, groups: Any, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    if not hasattr(cv, "split") and not hasattr(cv, "__iter__"):
        if groups is not None:
            raise ValueError("groups needs a splitter that uses it. Pass cv=sklearn.model_selection.GroupKFold().")
        kind = StratifiedKFold if task == "classification" else KFold
        cv = kind(check_count("cv", cv, least=2), shuffle=True, random_state=seed)
    if not (folds := list(check_cv(cv).split(np.zeros((len(y), 1)), np.asarray(y), groups))):
        raise ValueError("cv gave no splits. Pass a number of folds, or a splitter.")
    return folds


def _trial(
    model: Any, X: Any, y: Any, train: Any, test: Any, task: str, max_time: float | None, level: float
) -> dict[str, Any]:
    """Fit a model on one fold, and return its scores or its error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, x, truth = _prepared(model, max_time), _safe_indexing(X, test), _safe_indexing(y, test)
            began = time.perf_counter()
            model.fit(_safe_indexing(X, train), _safe_indexing(y, train))
            found = {"seconds": time.perf_counter() - began} | _scores(model, x, truth, task, level)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
    notable = [str(one.message) for one in caught if issubclass(one.category, UserWarning)]
    return found | {"warning": next(iter(notable), "")}


def _prepared(model: Any, max_time: float | None) -> Any:
    model, changes = clone(model), dict[str, Any]()
    options = model.get_params()
    for prefix in (name.removesuffix("distributed") for name in options if name.endswith("distributed")):
        if f"{prefix}max_time" in options:  # it is dkgp's
            changes |= {f"{prefix}verbose": False, f"{prefix}checkpoint": None, f"{prefix}distributed": False}
            changes |= {} if max_time is None else {f"{prefix}max_time": max_time}
    return model.set_params(**changes)


def _scores(model: Any, X: Any, y: Any, task: str, level: float) -> dict[str, float]:
    if (dist := predictive_of(model, X)) is None:  # it has no error bars
        guess, truth = np.ravel(model.predict(X)), np.ravel(y)
        if task == "regression":
            return {"rmse": np.sqrt(np.mean((guess - truth) ** 2))}
        return {"accuracy": np.mean(guess == truth)}
    names = [name for name in _COLUMNS[task] if name not in ("coverage", "seconds")]
    return {name: getattr(metrics, name)(dist, y) for name in names} | {"coverage": metrics.coverage(dist, y, level)}


def _row(trials: list[dict[str, Any]], task: str) -> dict[str, Any]:
    error, warning = (next((one[key] for one in trials if one.get(key)), "") for key in ("error", "warning"))
    row: dict[str, Any] = {}
    for name in _COLUMNS[task]:
        values = np.array([math.nan if error else one.get(name, math.nan) for one in trials])
        values = values**2 if name == "rmse" else values  # or small folds would give the mean absolute error
        mean, spread = values.mean(), values.std(ddof=1) if len(values) > 1 and np.isfinite(values).all() else math.nan
        if name == "rmse":
            mean, spread = math.sqrt(mean), spread / (2 * math.sqrt(mean) or 1)
        row |= {name: float(mean), f"{name}_se": float(spread / math.sqrt(len(values)))}
    return row | {"warning": warning, "error": error}
