"""New fitted models whose error bars are mended with held-out rows."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.sketch import were_seen
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors import Conformal, Rescaled, Tempered, Warped, layers
from dkgp.predictive import Posterior
from dkgp.predictive.counts import is_counts

Model = TypeVar("Model", bound=Estimator)

_FEW_ROWS = 20


def calibrate(model: Model, X: Any, y: Any) -> Model:
    """A copy of a fitted model whose confidence suits rows that it has never seen.

    A regressor keeps its means, and each output's standard deviations get the one factor under which the rows are
    likeliest. A classifier keeps its predicted labels, and its probabilities get a temperature. A new `fit` undoes it.

    Example:
        >>> import numpy as np, dkgp
        >>> X, noise = np.linspace(0, 1, 200)[:, None], np.random.default_rng(0).normal(size=200)
        >>> too_sure = dkgp.GPRegressor(noise_variance=0.01, optimize=False).fit(X[::2], noise[::2])
        >>> dkgp.calibrate(too_sure, X[1::2], noise[1::2]).predict([[0.5]], return_std=True)[1].round()
        array([1.])
    """
    x, targets = _held_out(model, X, y)
    if any(isinstance(layer, Conformal) for layer in layers(model.posterior_)):
        raise ValueError("model is conformal, which a rescaling would spoil. Calibrate first, and then conformalize.")
    if is_counts(model.posterior_(x[:1])):
        raise TypeError("model predicts counts, whose spread cannot be rescaled. Use dkgp.conformalize.")
    if len(x) < _FEW_ROWS:
        warn(f"{len(x)} held-out row(s) are too few to calibrate reliably. Use {_FEW_ROWS} or more.", AccuracyWarning)
    mended, repair = _repaired(model, x, targets, Tempered.fit if isinstance(model, Classifier) else Rescaled.fit)
    if isinstance(repair, Rescaled) and (noise := getattr(mended, "noise_variance_", None)) is not None:
        mended.__dict__["noise_variance_"] = noise * repair.factor.square().cpu().numpy()
    return mended


def conformalize(model: Model, X: Any, y: Any, level: float | None = None) -> Model:
    """A copy of a fitted model whose intervals, or class sets, come with a guarantee.

    If new rows come from the same source as these held-out ones, then `predict_dist(X).interval(level)` and
    `predict_set(X, level)` hold them with at least that probability, on average over the rows, however wrong the model
    is. Means, standard deviations, quantiles and densities stay the model's own. A new `fit` undoes it.

    Args:
        model: A fitted regressor or classifier.
        X: Rows that it has never seen.
        y: Their targets.
        level: A level to check now that there are rows enough for. Any other can still be asked for later.

    Example:
        >>> import numpy as np, dkgp
        >>> X, y = np.linspace(0, 1, 400)[:, None], np.random.default_rng(0).uniform(-1, 1, 400)
        >>> model = dkgp.conformalize(dkgp.GPRegressor().fit(X[::2], y[::2]), X[1::2], y[1::2])
        >>> np.diff(model.predict_dist([[0.5]]).interval(0.99), axis=0).round()
        array([[2.]])
    """

    def fit(inner: Posterior, x: Tensor, y: Tensor) -> Conformal:
        conformal = Conformal.fit(inner.inner if isinstance(inner, Conformal) else inner, x, y)
        conformal.threshold(0.5 if level is None else level)
        return conformal

    return _repaired(model, *_held_out(model, X, y), fit)[0]


def _held_out(model: Any, X: Any, y: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(model, Estimator):
        raise TypeError(
            f"model must be a fitted dkgp estimator, not a {type(model).__name__}. Of a pipeline, pass its last step "
            "and the transformed rows."
        )
    model._require_fit()
    rows = model._rows_like_training(X, y)
    return rows.x, rows.y.squeeze(1)


@torch.inference_mode(False)
@torch.no_grad()
def _repaired(model: Model, x: Tensor, y: Tensor, fit: Callable[..., Posterior]) -> tuple[Model, Posterior]:
    """The new model and its repair, which goes behind any warp, so that intervals stay above 0."""
    posterior = model.posterior_
    if isinstance(posterior, Warped):
        outer: Posterior = posterior.around(repair := fit(posterior.inner, x, posterior.warp.checked(y, None)))
    else:
        outer = repair = fit(posterior, x, y)
    if were_seen(getattr(model, "_sketch", []), x, y):
        warn(
            "Most of these rows are ones that the model was fitted to, so its error bars will come out too narrow. "
            "Pass rows that it has never seen.",
            AccuracyWarning,
        )
    mended = copy.copy(model)  # a fit replaces attributes and never changes them, so the two can share the rest
    mended.posterior_ = outer
    mended.diagnostics_ = {key: value for key, value in model.diagnostics_.items() if not key.startswith("validation_")}
    return mended, repair
