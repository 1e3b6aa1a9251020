"""Metrics of calibration: whether predictions are as confident as they should be."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count
from dkgp.metrics.inputs import result, tensors_of, with_targets
from dkgp.predictive.arrays import to_array
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.counts import cdf_step, has_atom, is_counts


@torch.no_grad()
def coverage(dist: Any, y: Any, level: float = 0.95, per_row: bool = False) -> Any:
    """Return the share of targets inside their prediction interval, or of labels inside their class set.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.
        level: The nominal probability of the intervals or class sets.
        per_row: Return 1 or 0 for each row, and not the mean.

    Returns:
        The mean as a float; or with `per_row` an array `(n,)` or `(n, c)`.
    """
    tensors, y = with_targets(dist, y, "coverage")
    return result(_inside(tensors, y, level), y, per_row)


def _inside(tensors: Any, y: Tensor, level: float) -> Tensor:
    if isinstance(tensors, ClassPredictive):
        return tensors.class_set(level).gather(-1, y.nan_to_num().long()[..., None])[..., 0]
    low, high = tensors.interval(level)
    return (low <= y) & (y <= high)


@torch.no_grad()
def interval_width(dist: Any, level: float = 0.95, per_row: bool = False) -> Any:
    """Return the mean width of the prediction intervals, in the target's units, or the mean size of the class sets.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        level: The nominal probability of the intervals or class sets.
        per_row: Return each row's value, and not the mean.

    Returns:
        The mean as a float; or with `per_row` an array `(n,)` or `(n, c)`.
    """
    tensors = tensors_of(dist, "interval_width")
    if isinstance(tensors, ClassPredictive):
        return result(tensors.class_set(level).sum(-1), None, per_row)
    low, high = tensors.interval(level)
    return result(high - low, None, per_row)


@torch.no_grad()
def calibration_curve(dist: Any, y: Any, n_bins: int = 15) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points of a reliability diagram: claimed probabilities against observed frequencies.

    For numbers, the claims are evenly spaced levels of the central interval. A count is spread evenly over its step of
    the distribution function (Czado, Gneiting & Held 2009). A conformal model leaves out the levels that it has too few
    rows for.

    For classes, rows are put into bins of equal width by the probability of their likeliest class, and empty bins are
    left out.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.
        n_bins: The number of levels or bins.

    Returns:
        The claimed probabilities, the observed frequencies, and the number of targets behind each pair. Each is `(b,)`,
            or `(b, c)` for c outputs, where b is at most `n_bins`.
    """
    (tensors, y), count = with_targets(dist, y, "calibration_curve"), check_count("n_bins", n_bins)
    if isinstance(tensors, ClassPredictive):
        seen = ~y.isnan()
        confidence, guess = (to_array(part[seen]) for part in tensors.probs.max(-1))
        bins = np.unique(np.clip(np.ceil(confidence * float(count)), 1, float(count)), return_inverse=True)[1]
        sizes, claimed, right = (np.bincount(bins, w) for w in (None, confidence, guess == to_array(y[seen])))
        return claimed / sizes, right / sizes, sizes
    linalg.require_memory(
        64 * count * y[0].numel(), torch.device("cpu"), f"A curve of {count:,} levels", "Lower n_bins."
    )
    levels = (np.arange(count) + 1) / (count + 1)
    while len(levels) > 1 and not _is_offered(tensors, levels[-1]):
        levels = levels[:-1]
    if (is_counts(tensors) or has_atom(tensors)) and tensors.threshold is None:
        below, above = cdf_step(tensors, y)
        step = (above - below).clamp_min(1e-12)
        shares = (
            (((1 + q) / 2 - below) / step).clamp(0, 1) - (((1 - q) / 2 - below) / step).clamp(0, 1) for q in levels
        )
    else:
        shares = (_inside(tensors, y, float(level)) for level in levels)
    sizes = to_array((~y.isnan()).sum(0))
    observed = np.array([np.nansum(result(share, y, True), 0) / np.maximum(sizes, 1) for share in shares])
    blank = np.zeros_like(observed)
    return (blank.T + levels).T, observed, blank.astype(int) + sizes.astype(int)


def _is_offered(tensors: Any, level: float) -> bool:
    try:
        tensors.interval(float(level))
    except ValueError:
        return False
    return True


def calibration_error(dist: Any, y: Any, n_bins: int = 15) -> float:
    """Return the mean gap between the claimed and the observed in `calibration_curve`. Lower is better.

    For classes this is the expected calibration error (ECE). Chance alone gives about 0.3 / √rows for numbers, and more
    for classes.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.
        n_bins: The number of levels or bins.

    Returns:
        The mean absolute gap, from 0 to 1, weighted by the number of targets.
    """
    claimed, observed, sizes = calibration_curve(dist, y, n_bins)
    return float(np.average(np.abs(claimed - observed), weights=sizes))
