"""Scores of predictions. All but `rmse` and `accuracy` are proper scoring rules (Gneiting & Raftery 2007)."""

import math
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_choice
from dkgp._state import generator_from
from dkgp.metrics.inputs import last_step, result, with_targets
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.counts import is_counts
from dkgp.predictive.gaussian import gaussian_crps

_CELLS, _TAIL = 256, 1e-7
_DRAWS, _PAIRS_AT_ONCE = 2000, 64
_CELLS_AT_ONCE, _VALUES_AT_ONCE, _DISTANCES_AT_ONCE = 16, 2**17, 2**24


def rmse(dist: Any, y: Any) -> float:
    """Return the root mean squared error of a regressor's means. Lower is better.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their targets `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.

    Returns:
        The error in the target's units, pooled over any outputs.
    """
    tensors, y = with_targets(dist, y, "rmse", "numbers")
    return math.sqrt(result((tensors.mean - y).square(), y, False))


def accuracy(dist: Any, y: Any) -> float:
    """Return the share of rows whose likeliest class is right.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their labels, `(n,)`.

    Returns:
        The share, from 0 to 1.
    """
    tensors, y = with_targets(dist, y, "accuracy", "classes")
    return result(tensors.probs.argmax(-1) == y, y, False)


def log_density(dist: Any, y: Any, per_row: bool = False) -> Any:
    """Return the mean log predictive density of the targets, in their own units. Higher is better.

    It is the negative of the NLPD. For counts and classes it is the log probability.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`. They must not be joint.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.
        per_row: Return each row's value, and not the mean.

    Returns:
        The mean as a float; or with `per_row` an array `(n,)` or `(n, c)`.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 6, 60)[:, None]
        >>> y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=60)
        >>> dist = dkgp.GPRegressor().fit(X[::2], y[::2]).predict_dist(X[1::2])
        >>> round(dkgp.metrics.log_density(dist, y[1::2]))
        1
    """
    tensors, y = with_targets(dist, y, "log_density")
    if tensors.joint:
        raise ValueError("dist is joint, but log_density scores rows one by one. Pass joint=False to predict_dist.")
    return result(tensors.log_prob(y.nan_to_num(1.0)), y, per_row)


def brier_score(dist: Any, y: Any, per_row: bool = False) -> Any:
    """Return the squared error of the probabilities, summed over the classes, and so from 0 to 2. Lower is better.

    For two classes this is twice scikit-learn's default.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their labels, `(n,)`.
        per_row: Return each row's value, and not the mean.

    Returns:
        The mean as a float; or with `per_row` an array `(n,)`.
    """
    tensors, y = with_targets(dist, y, "brier_score", "classes")
    truth = torch.nn.functional.one_hot(y.nan_to_num().long(), tensors.probs.shape[-1])
    return result((tensors.probs - truth).square().sum(-1), y, per_row)


@torch.no_grad()
def crps(dist: Any, y: Any, per_row: bool = False) -> Any:
    """Return the continuous ranked probability score, ∫ (F(t) − [t ≥ y])² dt, in the target's units. Lower is better.

    For a prediction with no spread it is the absolute error, and one wild row sways it less than the log density. For
    predictions that are not Gaussian it comes from quadrature, to about 0.1%.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.
        y: Their targets `(n,)`, or `(n, c)` for c outputs, where NaN marks an unobserved value.
        per_row: Return each row's value, and not the mean.

    Returns:
        The mean as a float; or with `per_row` an array `(n,)` or `(n, c)`.
    """
    tensors, y = with_targets(dist, y, "crps", "numbers")
    if not isinstance(tensors, GaussianPredictive):
        return result(_integrated(tensors, y.nan_to_num(1.0)), y, per_row)
    return result(gaussian_crps(y, tensors.mean, tensors.std), y, per_row)


def _integrated(tensors: Any, y: Tensor) -> Tensor:
    """Return the CRPS by the midpoint rule, in cells that widen away from the median. For counts they end at steps."""
    levels = y.new_tensor([_TAIL, 0.25, 0.5, 0.75, 1 - _TAIL]).view(-1, *[1] * y.ndim)
    (low, first, middle, third, high), whole = tensors.quantile(levels), is_counts(tensors)
    unit, total = (third - first).clamp_min(float(whole) or 1e-300), torch.zeros_like(y)
    shares = torch.linspace(0, 1, _CELLS + 1).to(y).view(-1, *[1] * y.ndim)
    cells = max(1, min(_CELLS_AT_ONCE, _VALUES_AT_ONCE // y.numel()))
    for step, *ends in (0, torch.minimum(low, y), y), (1, y, torch.maximum(high, y)):
        start, stop = (((end - middle) / unit).asinh() for end in ends)
        for first_cell in range(0, _CELLS, cells):
            edges = middle + unit * torch.lerp(start, stop, shares[first_cell : first_cell + cells + 1]).sinh()
            edges = edges.round() if whole else edges
            total += (edges.diff(dim=0) * (tensors.cdf((edges[1:] + edges[:-1]) / 2) - step).square()).sum(0)
    return total


@torch.no_grad()
def pair_log_density(model: Any, X: Any, y: Any, pairs: str = "nearest", random_state: Any = 0) -> float:
    """Return the joint log density of pairs of rows, per row and output. Higher is better.

    It exceeds `log_density` as far as the model knows which errors go together, which is what choosing a batch of
    experiments relies on (Wang, Sun & Grosse 2021; Osband et al. 2022). Classes use 2,000 joint draws.

    Args:
        model: A fitted dkgp estimator, with Gaussian noise or classes.
        X: At least two held-out rows.
        y: Their targets or labels `(n,)`, or `(n, c)` for c outputs.
        pairs: Pair each row with the `"nearest"` other, in standardised columns, or with a `"random"` one.
        random_state: Seeds the pairs and the draws.

    Returns:
        The mean over the pairs, divided by the number of values in a pair, so that it compares with `log_density`.
    """
    check_choice("pairs", pairs, ["nearest", "random"])
    model, X = last_step(model, X)
    if not hasattr(model, "predict_dist"):
        raise TypeError(f"model must be a fitted dkgp estimator, not a {type(model).__name__}.")
    alone, y = with_targets(model.predict_dist(X), y, "pair_log_density")
    x, generator = model.encode(X), generator_from("random_state", random_state)
    if len(x) < 2 or y.isnan().any():
        raise ValueError("pair_log_density needs at least two rows, with every target observed. Give it more.")
    order = torch.randperm(len(x), generator=generator).to(x.device)
    index = torch.stack([order, _nearest(x)[order] if pairs == "nearest" else order.roll(1)], 1)
    totals, classes = [], isinstance(alone, ClassPredictive)
    for part in index.split(_PAIRS_AT_ONCE):
        both = model.posterior_(x[part], joint=True)
        totals.append(_class_pairs(both, y[part], generator) if classes else both.log_prob(y[part]))
    return torch.cat(totals).mean().item() / (2 * y[0].numel())


def _nearest(x: Tensor) -> Tensor:
    z = x.flatten(1).double()
    z = (z - z.mean(0)) / (z.std(0).clamp_min(1e-300) if x.ndim == 2 else 1)
    found = torch.empty(len(z), dtype=torch.long, device=z.device)
    for rows in torch.arange(len(z), device=z.device).split(max(1, min(1024, _DISTANCES_AT_ONCE // len(z)))):
        found[rows] = torch.cdist(z[rows], z).scatter_(1, rows[:, None], torch.inf).argmin(1)
    return found


def _class_pairs(both: Any, y: Tensor, generator: torch.Generator) -> Tensor:
    """Return each pair's log probability: its rows' exact marginals, plus a Monte Carlo estimate of the dependence."""
    index = y.long()[..., None]
    draws = both.sample_probs(_DRAWS, generator)
    chances = draws.gather(-1, index.expand(_DRAWS, -1, -1, -1))[..., 0].clamp_min(1e-150)
    together = chances.prod(-1).mean(0).log() - chances.mean(0).log().sum(-1)
    return both.probs.gather(-1, index).log().sum((-2, -1)) + together
