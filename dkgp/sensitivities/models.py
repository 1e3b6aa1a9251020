"""What the analysis needs of a regressor: its columns, its predictions, and any draws from its posterior."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from dkgp._checks import listing, suggestion
from dkgp._warnings import quietly
from dkgp.estimators.base import Estimator
from dkgp.metrics.inputs import last_step
from dkgp.posteriors.response import response_paths
from dkgp.predictive.arrays import to_array
from dkgp.tables import Encoder
from dkgp.tables.named import NamedEncoder

# Maps a table of m rows to the values `(n, m, c)` of n functions.
OfTable = Callable[[Any], np.ndarray]


class Model:
    """A fitted regressor, of dkgp's or any other, perhaps inside pipelines and searches.

    Args:
        model: The caller's model.
        output: The name or position of the one output to keep. `None` keeps all.

    Attributes:
        inner: The dkgp estimator that makes its predictions, if one does.
        encoder: That estimator's encoder, if it sees the caller's columns as they are.
        names: The names of the columns that it was fitted with, if they had any.
        width: The number of those columns, if it says.
    """

    def __init__(self, model: Any, output: Any) -> None:
        _require_regressor(model)
        self.model, self.output = model, output
        last, is_direct = _final(model)
        self.inner = last if isinstance(last, Estimator) else None
        encoder = last._encoder if self.inner is not None and is_direct else None
        if isinstance(encoder, NamedEncoder):
            raise TypeError("sensitivity goes by columns, but model was fitted with a dict. Fit one to a table.")
        if encoder is not None and not isinstance(encoder, Encoder):
            raise TypeError(
                "sensitivity goes by columns, but model was fitted to images. Use model.predict_gradient(X) for the "
                "effect of each pixel."
            )
        self.encoder: Encoder | None = encoder
        names = getattr(model, "feature_names_in_", None) if encoder is None else encoder.names
        self.names = None if names is None else [str(name) for name in names]
        self.width: int | None = getattr(model, "n_features_in_", None)

    def predictions(self, table: Any) -> np.ndarray:
        """Return `predict` as one function, `(1, m, c)`."""
        values = np.asarray(self.model.predict(table), dtype=np.float64)
        return values.reshape(1, len(values), -1)

    def draws(self, n: int, generator: torch.Generator) -> tuple[OfTable, float]:
        """Return n functions from the posterior of `inner`, and the relative error of their spread."""
        inner: Any = self.inner
        with quietly():  # whether that error matters depends on the indices
            paths = response_paths(inner.posterior_, n, generator)

        @torch.no_grad()
        def values(table: Any) -> np.ndarray:
            with quietly():  # the predictions have warned about the rows
                x = inner.encode(last_step(self.model, table)[1])
            return to_array(paths(x))

        return values, paths.error

    def chosen(self, values: np.ndarray) -> np.ndarray:
        """Return the outputs of `values` `(n, m, c)` that are to be analysed, or refuse any that are not finite."""
        if self.output is not None:
            values = values[..., [self._position(values.shape[2])]]
        if not np.isfinite(values).all():
            raise ValueError(
                "model gives NaN or infinity for some of these inputs. Narrow inputs to where the model holds."
            )
        return values

    def _position(self, count: int) -> int:
        key, names = self.output, getattr(self.inner, "_target_names", None) or []
        if self.inner is not None and count == 1 and self.inner._record.target_label:
            names = [self.inner._record.target_label]
        if isinstance(key, str) and key in names:
            return names.index(key)
        if isinstance(key, Integral) and not isinstance(key, bool) and -count <= int(key) < count:
            return int(key)
        named = f", or one of {listing(names)}" if names else ""
        raise ValueError(
            f"output={key!r} is not one of model's {count:,} output(s). Give a position from 0 to {count - 1}{named}, "
            f"or None for all.{suggestion(key, names)}"
        )


def _require_regressor(model: Any) -> None:
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}. Pass a fitted one: {model.__name__}().fit(X, y).")
    name = type(model).__name__
    if not hasattr(model, "predict"):
        raise TypeError(f"model must be a fitted regressor, but a {name} has no predict. Fit one to your runs first.")
    if is_classifier(model) if isinstance(model, BaseEstimator) else hasattr(model, "classes_"):
        raise TypeError(
            f"model is a classifier ({name}), but Sobol indices share out the variance of a number. Fit a regressor "
            "to the quantity behind the classes; or, for a dkgp classifier, use dkgp.plot.relevance."
        )
    if isinstance(model, BaseEstimator) and hasattr(model, "fit"):
        try:
            check_is_fitted(model)
        except NotFittedError:
            raise NotFittedError(f"model ({name}) is not fitted yet. Call model.fit(X, y) first.") from None


def _final(model: Any) -> tuple[Any, bool]:
    """Return the estimator inside any pipelines and searches, and whether no step transforms its rows."""
    if isinstance(model, Pipeline):
        last, is_direct = _final(model[-1])
        return last, is_direct and len(model) == 1
    return _final(model.best_estimator_) if hasattr(model, "best_estimator_") else (model, True)
