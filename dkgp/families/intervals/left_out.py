"""Predictions of a fit's own rows, each without its observation: exact where that is cheap, or else a stand-in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.records import wrappers
from dkgp.models.deep.posterior import DeepPosterior
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.iterative import Iterative
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.monotone import Monotone
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import LEAST_NOISE, Conditioned
from dkgp.predictive import GaussianPredictive, Posterior, Predictive

# A stand-in takes no more leverage than this out of a row, since it would magnify the posterior's own errors.
_MOST_LEVERAGE = 0.5
_MOST_ROWS, _COSTLY_ROWS, _FEWEST_ROWS = 1000, 300, 150
# Rows times the cube of their number of neighbours.
_NEIGHBOR_WORK = 2_500_000_000

# Predicts rows, given the weight to remove with each. A new reading is predicted, and not the mean of several.
Predictor = Callable[[Dataset, Tensor], Predictive[Tensor]]


def has_left_out(posterior: Posterior) -> bool:
    """Return whether a posterior is a GP's, from which a row costs little to take out."""
    return isinstance(_own_gp(posterior), GPPosterior)


def affordable_rows(posterior: Any, rows: Dataset) -> int:
    """Return how many of a fit's rows can be predicted in a small share of the time that the fit took."""
    count = len(rows.x)
    if not has_left_out(posterior) or rows.x.ndim > 2:  # a network or many draws must run for each
        return min(_MOST_ROWS, max(_COSTLY_ROWS, count // 10))
    process = _own_gp(posterior)._processes[0]
    if isinstance(process, Neighbors):
        return min(_MOST_ROWS, max(_NEIGHBOR_WORK // min(process.count, count) ** 3, _FEWEST_ROWS, count // 50))
    return _MOST_ROWS


def exact_on(posterior: Posterior, rows: Dataset) -> ExactPosterior | Lowered | None:
    """Return the GP whose `leave_one_out` predicts just these rows, each as one reading, if there is one."""
    gp = _own_gp(posterior)
    is_exact = isinstance(gp, ExactPosterior | Lowered)
    return gp if is_exact and gp.n_rows == len(rows.x) and (rows.weights == 1).all() else None


def _own_gp(posterior: Posterior) -> Any:
    """Return the GP behind any network. A monotone GP is checked without its constraint."""
    return posterior.inner if isinstance(posterior, DeepPosterior | Monotone) else posterior


def predictor(posterior: Any, likelihood: Likelihood, some: Dataset) -> Predictor:
    """Return what predicts any of `some` rows of a fit. Their weights are those that the posterior gave them."""
    if isinstance(posterior, DeepPosterior | Monotone):
        inner = predictor(posterior.inner, likelihood, some)
        return lambda rows, weights: inner(rows._replace(x=posterior._inputs(rows.x)), weights)
    if not isinstance(posterior, GPPosterior):
        return lambda rows, weights: _from_marginals(posterior, likelihood, rows, weights)
    if isinstance(posterior._processes[0], Iterative):
        posterior = _on_these_alone(posterior, some)
    return lambda rows, weights: _left_out(posterior, rows, weights)


def _noise(posterior: GPPosterior, rows: Dataset) -> Any:
    return posterior._likelihood.noise(rows.x) if rows.noise is None else rows.noise


def _left_out(posterior: GPPosterior, rows: Dataset, weights: Tensor) -> Predictive[Tensor]:
    if not posterior._likelihood.is_gaussian:
        return posterior.left_out(rows.x, rows.y, weights, rows.noise)
    f = posterior.left_out(rows.x, rows.y, weights, rows.noise, latent=True)
    return GaussianPredictive(f.mean, f.variance).plus_noise(_noise(posterior, rows) / rows.weights)


def _on_these_alone(posterior: GPPosterior, rows: Dataset) -> GPPosterior:
    """Return the same GP on fewer rows. Conjugate gradients would need a solve with all the rows for each."""
    prior: Any = posterior._processes[0].parent
    noise = _noise(posterior, rows).clamp_min(LEAST_NOISE * prior.moments(rows.x)[1].mean()) / rows.weights
    return GPPosterior([Conditioned.on(prior, rows.x, rows.y, noise)], posterior._likelihood)


def _from_marginals(posterior: Posterior, likelihood: Likelihood, rows: Dataset, weights: Tensor) -> Predictive[Tensor]:
    """Take each row out as a linear model would, by its leverage. Unless the noise is Gaussian, the row stays in.

    Where this errs it flatters the model, so it raises no false alarm.
    """
    if wrappers(likelihood):  # each row has an exposure of its own
        f = posterior(rows.x, latent=True)
        return likelihood._predictive_for(rows.x, [GaussianPredictive(f.mean, f.variance)], rows.noise)
    found = posterior(rows.x)
    if not likelihood.is_gaussian:
        return found
    mean, unknown, variance = (
        one.reshape(rows.y.shape) for one in (found.mean, found.epistemic_variance, found.variance)
    )
    noise = (variance - unknown if rows.noise is None else rows.noise).clamp_min(torch.finfo(mean.dtype).tiny)
    weights, own = (one.reshape(-1, *[1] * (mean.ndim - 1)) for one in (weights, rows.weights))
    rest = 1 - (weights * unknown / noise).clamp_max(_MOST_LEVERAGE)
    y = rows.y.where(~rows.y.isnan(), mean)
    return GaussianPredictive(y + (mean - y) / rest, unknown / rest + noise / own, epistemic_variance=unknown / rest)
