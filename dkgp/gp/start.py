"""Where an SVGP starts: its kernels, means, inducing points and first sites."""

import math
from collections.abc import Sequence
from dataclasses import replace

import gpytorch
import torch
from torch import Tensor

from dkgp import kernels
from dkgp._state import differentiating, frozen
from dkgp.data import Dataset
from dkgp.gp.exact import ExactGP
from dkgp.gp.levels import fit_mean
from dkgp.gp.means import constant, is_zero
from dkgp.gp.variational import Latents, VariationalGP, require_sites
from dkgp.kernels.adaptation import Hints, WeakPrior, adapt
from dkgp.kernels.summary import Column, DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import LOGIT_VARIANCE
from dkgp.posteriors.inducing import choose_points
from dkgp.runtime import Budget
from dkgp.training import train

_WARM_UP_ROWS = 1200
_ROWS_PER_POINT = 6
# Labels say too little to set each column's lengthscale freely, so their logarithms are held this close together.
_LENGTHSCALE_SPREAD = 0.5


@differentiating()
def variational_gp(
    x: Tensor,
    y: Tensor,
    weights: Tensor | None = None,
    noise_variance: Tensor | None = None,
    *,
    likelihood: Likelihood | None = None,
    kernel: gpytorch.kernels.Kernel | None = None,
    mean: str | gpytorch.means.Mean = "constant",
    inducing: Tensor | int = 512,
    n_rows: int | None = None,
    optimize: bool = True,
    standardize: bool = True,
    columns: Sequence[Column] | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    seed: int = 0,
) -> VariationalGP:
    """Build a `VariationalGP` (SVGP) that is ready to train. The rows may be a random sample of a larger stream.

    For regression, an exact GP on a subset gives the first hyperparameters, and the mean.

    Args:
        x: Inputs `(n, d)`.
        y: Targets `(n,)`; class indices for a classifier.
        weights: Row weights `(n,)`.
        noise_variance: The rows' known noise variances, for a Gaussian likelihood.
        likelihood: One of `dkgp.likelihoods`; Gaussian by default. It is copied.
        kernel: As for `GPRegressor`.
        mean: As for `GPRegressor`.
        inducing: The inducing points, or the most to choose among the rows.
        n_rows: The number of rows in the whole data, if these are a sample.
        optimize: Whether the first fit may change the kernel.
        standardize: As for `GPRegressor`.
        columns: As for `ExactGP.for_data`.
        max_iter: The most steps of the first fit.
        max_time: A budget for the first fit, in seconds.
        seed: Chooses the subset and the points.
    """
    rows, generator = Dataset.of(x, y, weights, noise_variance).canonical(), torch.Generator().manual_seed(seed)
    likelihood = (likelihood or Gaussian()).copy().to(rows.x.device, torch.float64)
    likelihood.check(rows.y)
    n_rows = n_rows or len(x)
    if isinstance(inducing, Tensor):
        require_sites(likelihood.n_shown, len(inducing), 0, rows.x.device)

    def latents(covariance: gpytorch.kernels.Kernel, means: list[gpytorch.means.Mean]) -> Latents:
        points = inducing if isinstance(inducing, Tensor) else choose_points(covariance, rows, inducing, generator)[0]
        return Latents(covariance, means, points.to(rows.x, copy=True))

    def summary() -> DataSummary:
        return DataSummary.of(rows.x, rows.y, rows.weights, columns, standardize)

    if likelihood.is_classifier:
        adapted, hints, means = class_prior(kernel, mean, likelihood, summary())
        group = latents(adapted, means)
        _start_classes(group, likelihood, rows, n_rows / len(x), generator)
        return VariationalGP([group], likelihood, hints.priors, n_rows)

    _, targets, _, known = stand_in(likelihood, rows)
    fixed = None if likelihood.is_learned or (given := likelihood.constant_variance) is None else given.item()
    first = ExactGP.for_data(
        rows.x,
        targets,
        rows.weights,
        kernel=kernel,
        mean=mean,
        noise_variance=fixed if known is None or fixed is not None else known.mean().item(),
        standardize=standardize,
        columns=columns,
    )
    first.most_rows = _WARM_UP_ROWS
    with frozen(*(() if optimize else (first.kernel, first.mean))):
        data = (rows.x, targets, rows.weights, *(() if known is None else (known,)))
        train(first, data, max_iter=max_iter, max_time=max_time, random_state=seed, verbose=False)
    noise = first.likelihood.variance.detach()
    likelihood = first.likelihood if likelihood.is_gaussian else likelihood
    likelihood.start(noise)
    groups = [latents(first.kernel, [first.mean])]
    priors: list[WeakPrior] = first.hints.priors
    for level, variance in likelihood.further_latents(noise):
        adapted, hints = adapt(kernels.Matern(), summary(), rows.y.new_tensor(variance))
        groups.append(latents(adapted, [constant(level)]))
        priors = priors + hints.priors

    with torch.no_grad():
        group = groups[0]
        sample = _site_rows(group, rows, generator)
        variances = (first.likelihood(rows.x) if known is None else known).clamp_min(group.least_noise)
        precision = (rows.weights / variances)[sample, None] * (n_rows / len(x) * len(rows.x) / len(sample))
        phi = group.features(rows.x[sample], group.lower)
        group.keep(group.target(rows.x[sample], phi, targets[sample, None], 0 * precision, precision))
    if optimize:
        repeats = n_rows / len(x) * len(rows.x) / len(sample)
        fit_mean(group, likelihood, rows.take(sample), 20, Budget.of(max_time), repeats)
    trained = {id(p) for part in (*groups, likelihood) for p in part.parameters()}
    return VariationalGP(groups, likelihood, [prior for prior in priors if id(prior.parameter) in trained], n_rows)


def stand_in(likelihood: Likelihood, rows: Dataset) -> Dataset:
    """Return the rows of the Gaussian fit that starts a regression under any likelihood.

    Their targets are on the scale of the first latent function, with any exposure or censoring allowed for. Their
    `noise` is a known variance for each, or `None` if one is to be learned.
    """
    targets, known = likelihood._stand_in_for(*rows)
    return rows._replace(y=targets, noise=known)


def class_prior(
    kernel: gpytorch.kernels.Kernel | None, mean: str | gpytorch.means.Mean, likelihood: Likelihood, data: DataSummary
) -> tuple[gpytorch.kernels.Kernel, Hints, list[gpytorch.means.Mean]]:
    """Return a classifier's kernel as it suits the data, its weak priors, and the mean of each logit."""
    # The lengthscales stay near their typical values, which a column's rare large values must not spoil.
    described = replace(data, intercept=not is_zero(mean), heavy_tails=True)
    adapted, hints = adapt(kernel or kernels.Matern(), described, data.y.new_tensor(LOGIT_VARIANCE))
    scales = {one.kernel.raw_lengthscale for one in hints.lengthscales}
    hints.priors = [
        one._replace(spread=_LENGTHSCALE_SPREAD) if one.parameter in scales else one for one in hints.priors
    ]
    levels = likelihood.base_rates(data.y, data.weights) * (not is_zero(mean))
    return adapted, hints, [constant(level) for level in levels]


@torch.no_grad()
def _start_classes(
    group: Latents, likelihood: Likelihood, rows: Dataset, repeats: float, generator: torch.Generator
) -> None:
    """Take a Newton step from the prior mean. Under a wide prior the likelihood is flat, and a step would overshoot."""
    sample = rows.take(_site_rows(group, rows, generator))
    mean, weights = group.prior_mean(sample.x), sample.weights[:, None] * (repeats * len(rows.x) / len(sample.x))
    slope, curvature = likelihood.newton(Beliefs(sample.y, mean, torch.zeros_like(mean)))
    phi = group.features(sample.x, group.lower)
    group.keep(group.target(sample.x, phi, mean, weights * slope, weights * curvature))


def _site_rows(group: Latents, rows: Dataset, generator: torch.Generator) -> Tensor:
    """Return the indices of enough random rows to give the group its first sites."""
    return torch.randperm(len(rows.x), generator=generator)[: _ROWS_PER_POINT * max(512, len(group.points))]


def function_size(likelihood: Likelihood, y: Tensor, weights: Tensor, noise: Tensor | None = None) -> float:
    """Return the typical standard deviation of the first latent function. `noise` is the rows' fourth field."""
    if likelihood.is_classifier:
        return math.sqrt(LOGIT_VARIANCE)
    return location_and_scale(likelihood._stand_in_for(None, y, weights, noise)[0], weights)[1].item()
