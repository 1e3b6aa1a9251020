"""The checks of a metric's arguments: a prediction, and its targets."""

import inspect
from typing import Any, Literal

import numpy as np
import torch
from sklearn.pipeline import Pipeline
from torch import Tensor

from dkgp._checks import as_float64
from dkgp.predictive import ArrayPredictive, GaussianPredictive, Predictive
from dkgp.predictive.arrays import LabelPredictive, class_indices, to_array
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.labels import MultiLabelPredictive, PartlyLabelled, is_missing
from dkgp.tables import read_targets
from dkgp.tables.targets import read_labels

Task = Literal["numbers", "classes"] | None


def tensors_of(dist: Any, metric: str, task: Task = None) -> Any:
    """Return the distribution of tensors behind `dist`, after checking that it suits the `task` of `metric`."""
    if not isinstance(dist, Predictive):
        raise TypeError(
            f"dist must be a prediction from model.predict_dist(X), not a {type(dist).__name__}. "
            f"It comes first: {metric}(dist, ...)."
        )
    tensors: Any = dist.tensors if isinstance(dist, ArrayPredictive) else dist
    tensors = tensors.as_classes if isinstance(tensors, MultiLabelPredictive) else tensors
    if task is not None and (task == "classes") != isinstance(tensors, ClassPredictive):
        kind, other = ("classifier", "crps") if task == "classes" else ("regressor", "brier_score")
        instead = "plot.calibration" if metric.startswith("plot.") else f"log_density or {other}"
        raise TypeError(f"{metric} suits only a {kind}'s predictions. Use {instead}.")
    if not tensors.mean.numel():
        raise ValueError(f"dist has no rows, so {metric} means nothing. Predict at least one.")
    return tensors


def with_targets(dist: Any, y: Any, metric: str, task: Task = None) -> tuple[Any, Tensor]:
    """Return `tensors_of(dist)`, and y as targets or class indices of its shape. An unobserved output is NaN."""
    tensors = tensors_of(dist, metric, task)
    classes = tensors.probs.shape[-1] if isinstance(tensors, ClassPredictive) else 0
    like = tensors.mean[..., 0] if classes else tensors.mean
    if (rows := len(y) if hasattr(y, "__len__") else 0) != len(like):
        raise ValueError(f"y has {rows} rows, but there are {len(like)} predictions. Give a target for each.")
    if isinstance(dist, LabelPredictive):
        values = class_indices(read_labels(y, rows, "y", dist.classes), dist.classes)
    elif isinstance(dist, ArrayPredictive):
        values = read_targets(y, rows, dist.names, gaps=True)[0]
    else:
        values = as_float64("y", y)
    values = values[..., 0] if values.shape == (*like.shape, 1) else values
    if values.shape != like.shape:
        raise ValueError(
            f"y has shape {tuple(values.shape)}, but the predictions have {tuple(like.shape)}. Match them."
        )
    seen = values
    if isinstance(tensors, PartlyLabelled):
        seen, values = values[~is_missing(values)], values.masked_fill(is_missing(values), torch.nan)
        if not len(seen):
            raise ValueError(f"y has no label but -100 or NaN, so {metric} means nothing. Give at least one.")
    if classes and not torch.isin(seen.cpu(), torch.arange(classes)).all():
        raise ValueError(f"y must hold class indices from 0 to {classes - 1}.")
    return tensors, values.to(like.device)


def result(values: Tensor, y: Tensor | None, per_row: bool) -> Any:
    """Return `values` as an array if `per_row` is set, or else their mean wherever y is not NaN."""
    values = values.double() if y is None else values.double().where(~y.isnan(), torch.nan)
    return to_array(values) if per_row else (values if y is None else values[~y.isnan()]).mean().item()


def last_step(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the estimator inside any pipelines and searches of `model`, and the rows X as it sees them."""
    if isinstance(model, Pipeline):
        return last_step(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    return last_step(model.best_estimator_, X) if hasattr(model, "best_estimator_") else (model, X)


def predictive_of(model: Any, X: Any) -> ArrayPredictive | None:
    """Return the predictions at X of a dkgp model, or of any with probabilities or standard deviations; else None."""
    model, X = last_step(model, X)
    if hasattr(model, "predict_dist"):
        return model.predict_dist(X)
    if hasattr(model, "predict_proba"):
        probs = as_float64("probabilities", model.predict_proba(X))
        certain = GaussianPredictive(probs.log(), torch.zeros_like(probs), event_dims=2)
        return LabelPredictive(ClassPredictive(certain, probs, Tensor.exp), np.asarray(model.classes_))
    if "return_std" not in inspect.signature(model.predict).parameters:
        return None
    mean, std = (as_float64("predictions", part) for part in model.predict(X, return_std=True))
    return ArrayPredictive(GaussianPredictive(mean, std.square(), event_dims=mean.ndim))
