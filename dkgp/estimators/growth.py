"""`partial_fit`: conditioning on more rows, with a new fit from time to time if it began the model itself."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dkgp._warnings import noting, quietly, warn
from dkgp.estimators import reading
from dkgp.estimators.observed import Censoring, has_new_level
from dkgp.estimators.reading import Given
from dkgp.estimators.stream import LAST_FIT_ROWS, Stream
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors.recorded import is_censoring
from dkgp.tables import Table
from dkgp.tables.cells import read_table
from dkgp.tables.images import Images

# A checkpoint belongs to the first rows, and hyperparameters from a few rows are a poor start.
_FOR_REFITS = {"checkpoint": None, "warm_start": False}


@torch.inference_mode(False)
def begin(estimator: Any, *arguments: Any) -> None:
    """Have a model keep the rows to which `partial_fit` has just fitted it: X, y, weights and noise variances."""
    if not estimator.distributed and estimator._record.n_rows < LAST_FIT_ROWS:
        with quietly():
            estimator._record = replace(estimator._record, stream=Stream.of(_read(estimator, arguments)))


@torch.inference_mode(False)
def add(estimator: Any, *arguments: Any) -> None:
    """Give a fitted model more rows: X, y, weights and noise variances. It changes all at once, or not at all."""
    if (stream := estimator._record.stream) is None or estimator.distributed:
        return _take_over(estimator, copy.copy(estimator)._add_rows(*arguments), None)
    given = _read(estimator, arguments)
    arguments = _arguments(estimator, given)
    with quietly():
        rows = estimator._rows_like_training(*arguments)  # bad rows are refused, whether or not a fit is due
        stream = stream.plus(given, estimator._encoder)
        due = stream.is_due(estimator._encoder, hasattr(estimator, "classes_"))
    if not (due or has_new_level(estimator.posterior_, rows.x)):
        return _take_over(estimator, copy.copy(estimator)._add_rows(*arguments), stream)
    whole = stream.whole()
    stream = stream.after_fit(whole)
    try:
        model = _refitted(estimator, whole)
    except Warning:  # the caller's filter has made it an error
        raise
    except Exception as error:
        model = copy.copy(estimator)._add_rows(*arguments)
        with noting() as notes:
            warn(
                f"partial_fit could not refit the model to its {len(whole.y):,} rows, so the new ones are added with "
                f"the old hyperparameters. {'Wait for the next refit, or call' if stream else 'Call'} fit "
                f"on all of them. The cause was {type(error).__name__}: {error}",
                AccuracyWarning,
            )
        model.warnings_ = model.warnings_ + notes
    return _take_over(estimator, model, stream)


def _take_over(estimator: Any, model: Any, stream: Stream | None) -> None:
    estimator.__dict__ = vars(model) | {"_record": replace(model._record, stream=stream)}


def _read(estimator: Any, arguments: tuple[Any, ...]) -> Given:
    X, y, weights, noise = arguments
    return reading.read(estimator, X, y, weights, noise, getattr(estimator, estimator._targets_attribute))[1]


def _arguments(estimator: Any, rows: Given) -> tuple[Any, Any, Any, Any]:
    """Return rows that have been read as the X, y, weights and noise variances of a call."""
    y: Any = rows.y
    if hasattr(estimator, "classes_"):
        y = estimator.classes_[y[:, 0].long().numpy()]
    elif (names := estimator._target_names) is not None and len(names) == y.shape[1]:
        y = Table(read_table(y, "y").columns, len(y), names)
    noise = Censoring(rows.noise) if is_censoring(rows.noise) else rows.noise
    return rows.table.values if isinstance(rows.table, Images) else rows.table, y, rows.weights, noise


def _refitted(estimator: Any, rows: Given) -> Any:
    """Return a copy of the estimator that is fitted afresh."""
    model, (X, y, weights, noise) = copy.copy(estimator), _arguments(estimator, rows)
    vars(model).update(_FOR_REFITS)
    classes = getattr(estimator, "classes_", None)
    if isinstance(noise, torch.Tensor) and noise.isnan().any():  # those rows have the model's own noise
        own = noise.nanmean(0)
        if noise[0].isnan().any():  # the stream began with none, so that is what a fit without any finds
            with quietly():
                own = noise.new_tensor(np.asarray(model._fit_anew(X, y, weights, None, None).noise_variance_))
        noise = noise.where(~noise.isnan(), own)
    model._fit_anew(X, y, weights, noise, None, classes)
    model._record = replace(model._record, target_label=estimator._record.target_label)
    vars(model).update({name: getattr(estimator, name) for name in _FOR_REFITS})
    return model
