"""Calibration and conformal prediction: copies of a fitted model whose error bars are set by held-out rows."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.data.sketch import were_seen
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors import Conformal, Rescaled, Tempered, Warped, layers
from dkgp.posteriors.class_weights import ClassWeighted
from dkgp.predictive import Posterior
from dkgp.predictive.counts import has_atom, is_counts

Model = TypeVar("Model", bound=Estimator)

_FEW_ROWS = 20


def calibrate(model: Model, X: Any, y: Any) -> Model:
    """Return a copy of a fitted model whose confidence suits rows that it has never seen.

    A regressor keeps its means, and each output's standard deviations get the one factor under which the rows are
    likeliest. A classifier keeps its predicted labels, and its probabilities get a temperature. A new `fit` undoes it.

    Args:
        model: A fitted regressor or classifier.
        X: m rows that it has never seen.
        y: Their targets, `(m,)` or `(m, c)`.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> y = np.random.default_rng(0).normal(size=200)
        >>> too_sure = dkgp.GPRegressor(noise_variance=0.01, optimize=False)
        >>> model = dkgp.calibrate(too_sure.fit(X[::2], y[::2]), X[1::2], y[1::2])
        >>> model.predict([[0.5]], return_std=True)[1].round()
        array([1.])
    """
    x, targets = _held_out(model, X, y)
    if any(isinstance(layer, Conformal) for layer in layers(model.posterior_)):
        raise ValueError("model is conformal, which a rescaling would spoil. Calibrate first, and then conformalize.")
    if is_counts(model.posterior_(x[:1])):
        raise TypeError("model predicts counts, whose spread cannot be rescaled. Use dkgp.conformalize.")
    if has_atom(model.posterior_(x[:1])):
        raise TypeError("model predicts exact zeros, which a rescaling would move. Use dkgp.conformalize.")
    if len(x) < _FEW_ROWS:
        warn(f"{len(x)} held-out row(s) are too few to calibrate reliably. Use {_FEW_ROWS} or more.", AccuracyWarning)
    calibrated, calibration = _calibrated(
        model, x, targets, Tempered.fit if isinstance(model, Classifier) else Rescaled.fit
    )
    if isinstance(calibration, Rescaled) and (noise := getattr(calibrated, "noise_variance_", None)) is not None:
        calibrated.__dict__["noise_variance_"] = noise * calibration.factor.square().cpu().numpy()
    return calibrated


def conformalize(model: Model, X: Any, y: Any, level: float | None = None) -> Model:
    """Return a copy of a fitted model whose intervals, or class sets, come with a guarantee.

    If new rows come from the same source as these held-out ones, then `predict_dist(X).interval(level)` and
    `predict_set(X, level)` hold them with at least that probability, on average over the rows, however wrong the model
    is. Means, standard deviations, quantiles and densities stay the model's own. A new `fit` undoes it.

    Args:
        model: A fitted regressor or classifier.
        X: m rows that it has never seen.
        y: Their targets, `(m,)` or `(m, c)`.
        level: A level to check now that there are rows enough for. Any other can still be asked for later.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 1, 400)[:, None]
        >>> y = np.random.default_rng(0).uniform(-1, 1, 400)
        >>> model = dkgp.GPRegressor().fit(X[::2], y[::2])
        >>> model = dkgp.conformalize(model, X[1::2], y[1::2])
        >>> np.diff(model.predict_dist([[0.5]]).interval(0.99), axis=0).round()
        array([[2.]])
    """

    def fit(inner: Posterior, x: Tensor, y: Tensor) -> Conformal:
        conformal = Conformal.fit(inner.inner if isinstance(inner, Conformal) else inner, x, y)
        conformal.threshold(0.5 if level is None else level)
        return conformal

    return _calibrated(model, *_held_out(model, X, y), fit)[0]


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
def _calibrated(model: Model, x: Tensor, y: Tensor, fit: Callable[..., Posterior]) -> tuple[Model, Posterior]:
    """Return the new model and its calibration, which goes behind any warp, so that intervals stay above 0."""
    posterior = model.posterior_
    if isinstance(posterior, Warped):
        outer: Posterior = posterior.around(calibration := fit(posterior.inner, x, posterior.warp.checked(y, None)))
    elif isinstance(posterior, ClassWeighted) and fit == Tempered.fit:  # the rows' frequencies are not reweighted
        outer = posterior.around(calibration := fit(posterior.inner, x, y))
    else:
        outer = calibration = fit(posterior, x, y)
    if were_seen(model._record.sketch, x, y):
        warn(
            "Most of these rows are ones that the model was fitted to, so its error bars will come out too narrow. "
            "Pass rows that it has never seen.",
            AccuracyWarning,
        )
    calibrated = copy.copy(model)  # a fit replaces attributes and never changes them, so the two can share the rest
    calibrated.posterior_ = outer
    calibrated._record = replace(model._record, stream=None)  # a refit by `partial_fit` would undo the calibration
    calibrated.diagnostics_ = {
        key: value for key, value in model.diagnostics_.items() if not key.startswith("validation_")
    }
    return calibrated, calibration
