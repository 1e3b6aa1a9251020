"""The posterior of a constant or linear mean's coefficients, given a GP that any solver has fitted."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import DifferentiatedMean, plane_of
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods.base import Beliefs
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.gradients import DerivativeTrend
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing
from dkgp.posteriors.innovations import innovations
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import LEAST_NOISE, Prior, Updated, prior_of
from dkgp.posteriors.trend import Trend, response_of

# The prior standard deviations of the constant, and of a slope on a standardised column, in those of the targets.
_CONSTANT_WIDTH, _SLOPE_WIDTH = 2.0, 5.0
MOST_SLOPES = 4096
# So many scattered rows know a constant about as well as all do, or else so well that its error does not matter.
_ROWS_FOR_CONSTANT = 2000
_NEIGHBORS, _PROBES = 64, 128


def prior_trend(mean: Any, data: Dataset) -> Trend | None:
    """Return the weak prior around one of dkgp's own means, or `None` for any other."""
    if (plane := plane_of(mean)) is None:
        return None
    columns, sample = torch.arange(0, device=data.x.device), data.sample()
    if 0 < len(plane.slopes) <= MOST_SLOPES:
        varies = location_and_scale(sample.x, sample.weights)[2][: len(plane.slopes)]
        columns = (varies & mean.scale.isfinite()).nonzero()[:, 0]
    widths = mean.y_scale * data.x.new_tensor([_CONSTANT_WIDTH, *[_SLOPE_WIDTH] * len(columns)])
    parts = columns, mean.center[columns], mean.scale[columns], (widths**-2).diag(), 0 * widths, False
    return DerivativeTrend(*parts, width=len(mean.center)) if isinstance(mean, DifferentiatedMean) else Trend(*parts)


@torch.no_grad()
def with_uncertain_mean(posterior: Any, data: Dataset, may_move: bool) -> Any:
    """Return the posterior with the uncertainty of its first function's mean, if that is constant or linear.

    Args:
        posterior: What a solver has fitted. One that is not dkgp's own is returned as it is.
        data: Its rows.
        may_move: Whether slopes that were fitted to a subset, or to stand-in targets, move to their best on all rows.
    """
    if not isinstance(posterior, GPPosterior) or posterior._trended:
        return posterior
    process = posterior._processes[0]
    if (trend := prior_trend(prior_of(process).mean_function, data)) is None:
        return posterior
    may_move = may_move and len(trend.columns) > 0
    if may_move and isinstance(posterior, ExactPosterior):  # its search saw all rows, but counted copies once
        may_move = bool((posterior._rows.canonical().weights > 1).any())
    if isinstance(process, Inducing):
        process, information, trend = _of_points(posterior, process, trend, data, may_move)
    elif isinstance(process, Neighbors):
        process, information = _of_neighbors(process, trend, may_move and process.basis is None)
    elif may_move:
        return posterior._with_trend(process, trend)
    else:
        score = response_of(process, trend).score
        return posterior._with_trend(process, replace(trend, score=trend.score - score, is_centered=True))
    return posterior._with_trend(process, replace(trend, information=trend.information + information, is_centered=True))


def _moved(prior: Prior, trend: Trend, change: Tensor) -> Prior:
    """Return the prior with that change `(p,)` to its mean's coefficients."""
    mean = copy.deepcopy(prior.mean_function)
    mean.base_mean.intercept += change[0] / mean.y_scale
    mean.base_mean.slopes[trend.columns] += change[1:] / mean.y_scale
    return Prior(prior.kernel, mean)


def _of_points(
    posterior: GPPosterior, process: Inducing, trend: Trend, data: Dataset, may_move: bool
) -> tuple[Updated, Tensor, Trend]:
    """Return the process, the rows' information and the trend. A constant that the points carry needs no pass."""
    values, sample = trend.design(process.points), data.sample().x
    if not len(trend.columns) and data.once(lambda: _carries(process, values, sample)):
        return process, process.whiten(values).T @ process.smoothed(values), trend
    size, likelihood = len(trend.score), posterior._likelihood
    gram, across, score = data.x.new_zeros(size, size), data.x.new_zeros(len(process.points), size), 0 * trend.score
    for part in linalg.blocks(len(data.x), ROWS_AT_ONCE):
        x, y, weights, noise = data.take(part)
        design, covariance = trend.design(x), process.parent.covariance(process.points, x)
        if likelihood.is_gaussian:
            prior_mean, prior_variance = process.parent.moments(x)
            own: Any = likelihood.noise(x) if noise is None else noise
            precision = process.trust / (own / weights).clamp_min(LEAST_NOISE * prior_variance)
            slope = precision * (y - prior_mean - process.alpha[:, 0] @ covariance)
        else:
            newton = likelihood.newton(Beliefs(y, *posterior.latent_moments(x), noise))
            slope, precision = (weights * one[:, 0] for one in newton)
        gram += (design.T * precision) @ design
        across += covariance @ (precision[:, None] * design)
        score += slope @ design
    data.reduce(gram, across, score)
    pull = process.whiten(across)
    explained = linalg.Factor(process.root).solve(pull)
    sizes, vectors = torch.linalg.eigh(gram - explained.T @ explained)
    information = (vectors * sizes.clamp_min(0)) @ vectors.T  # the subtraction may round below zero
    trend = replace(trend, missed=pull - process.pull_of(values))
    if may_move:
        change = torch.linalg.solve(trend.information + information, score)
        process = process.with_weights(process.root, process.shift - pull @ change)
        process.parent = _moved(process.parent, trend, change)
    return process, information, trend


def _carries(process: Inducing, ones: Tensor, x: Tensor) -> bool:
    """Return whether the points interpolate a constant about as well as they do the function. A line's do not."""
    x = x[:: 1 + len(x) // _PROBES]
    share = process.unexplained(x).mean() / process.parent.moments(x)[1].mean()
    return bool((1 - process.whiten(ones).T @ process.features(x)).square().mean() < 1e-3 + 10 * share)


def _of_neighbors(process: Neighbors, trend: Trend, may_move: bool) -> tuple[Updated, Tensor]:
    """Return the process and the rows' information, from a pass through Vecchia's conditionals."""
    some = slice(None, None, 1 if len(trend.columns) else 1 + len(process.points) // _ROWS_FOR_CONSTANT)
    x, residual, noise = process.points[some], process.residual[some], process.noise[some]
    blocks = ordered_blocks(process.metrics, x, len(x) if process.count >= len(x) - 1 else _NEIGHBORS)
    found = innovations(process.parent.kernel, x, residual, noise, blocks, design=trend.design(x))
    if may_move:
        change = torch.linalg.solve(trend.information + found.information, found.information @ found.coefficients)
        parent = _moved(process.parent, trend, change)
        process = process.but(parent=parent, residual=process.y - parent.mean(process.points))
    return process, found.information
