"""The quick forms of GPs with Gaussian noise: exact, on inducing points, or averaged over their hyperparameters."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from dkgp.likelihoods import Gaussian
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.collapsed import Collapsed
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.process import Conditioned, Prior
from dkgp.posteriors.quick import kernels, triangles
from dkgp.posteriors.quick.base import Form, Unsupported, view
from dkgp.posteriors.trend import Trend

OfPoint = Callable[[np.ndarray], Any]

_EPS, _TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)
# Beyond this many numbers in the points, the arithmetic outweighs torch's overhead.
_MOST_NUMBERS = 2**20


class QuickGP(Form):
    """The form of one `Dense` update of a prior, with the error of its mean."""

    is_gaussian = True

    def __init__(self, posterior: GPPosterior) -> None:
        process: Any = posterior._processes[0]
        likelihood, trended = posterior._likelihood, posterior._trended
        if type(process) not in (Conditioned, Inducing, Collapsed) or type(process.parent) is not Prior:
            raise Unsupported
        if type(likelihood) is not Gaussian:
            raise Unsupported
        self._prior_mean = _mean(process.parent.mean_function, posterior._trend)
        self._noise = _noise(likelihood, likelihood.raw_variances)
        factors = [process.factor] if type(process) is Conditioned else [process._lower, process._root]
        self._factors, self._alpha = [view(factor.corner) for factor in factors], process.alpha.detach().mT
        known = _points(process.points)
        self._covariances = (
            kernels.digit_for_digit(process.parent, process.points)
            if triangles.is_ill_conditioned(self._factors[0])
            else kernels.of_prior(process.parent, known)
        )
        self._design = self._shift = None
        if trended:
            response: Any = trended.response
            self._design = _design(trended.trend)
            self._weights, self._root = view(response.weights), view(trended.root)
            self._shift = None if trended.trend.is_centered else view(trended.shift)[:, 0]

    @cached_property
    def _solvers(self) -> list[triangles.Solve]:
        return [triangles.solver(lower) for lower in self._factors]

    def _response(self, x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        assert self._design is not None
        return self._design(x) - covariance.dot(self._weights)

    def _mean(self, x: np.ndarray, covariance: np.ndarray) -> float:
        mean = (
            self._prior_mean(x) + (self._alpha @ torch.from_numpy(covariance[:, None])).item()
        )  # summed as in `Dense`
        return mean if self._shift is None else mean + self._response(x, covariance).dot(self._shift)

    def mean(self, x: np.ndarray) -> float:
        return self._mean(x, self._covariances(x)[0][0])

    def moments(self, x: np.ndarray, latent: bool) -> tuple[float, float]:
        covariances, priors = self._covariances(x)
        covariance, prior, solvers = covariances[0], priors[0], self._solvers
        whitened = solvers[0](covariance)
        reduction = whitened.dot(whitened)
        if len(solvers) == 2:  # the values at inducing points are themselves uncertain
            unknown = solvers[1](whitened)
            reduction -= unknown.dot(unknown)
        variance = max(prior - reduction, _EPS * prior + _TINY)
        if self._design is not None:
            spread = self._response(x, covariance).dot(self._root)
            variance += spread.dot(spread)
        return self._mean(x, covariance), variance if latent else variance + self._noise(x)


class QuickAverage(Form):
    """The form of a mixture of exact GPs, whose covariances include that of the mean."""

    def __init__(self, posterior: AveragedPosterior) -> None:
        members, priors = posterior._members, posterior._priors
        points, trend = members.points[0], priors.trend
        self.is_gaussian, self._weights = posterior._matched, view(posterior.weights)
        self._of_kernels = kernels.of_prior(priors, _points(points))
        self._prior_mean = _mean(priors.mean_function, trend)
        self._noise = _noise(priors.likelihood, priors._raw_noise)
        self._factors, self._alpha = view(members.factor.corner), view(members.alpha)
        self._of_trend = _trend_covariances(trend, points)

    @cached_property
    def _solve(self) -> triangles.Solve:
        return triangles.batch_solver(self._factors)

    def _each(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each draw's covariances with the points, its prior variance, and how far it moves the prior mean."""
        (covariances, priors), (shared, own) = self._of_kernels(x), self._of_trend(x)
        covariances += shared
        return covariances, priors + own, (covariances[:, None] @ self._alpha).ravel()

    def mean(self, x: np.ndarray) -> float:
        return self._prior_mean(x) + self._weights.dot(self._each(x)[2])

    def moments(self, x: np.ndarray, latent: bool) -> tuple[float, float]:
        covariances, priors, shifts = self._each(x)
        whitened, shift = self._solve(covariances), self._weights.dot(shifts)
        reductions = (whitened[:, None] @ whitened[..., None]).ravel()
        variances = np.maximum(priors - reductions, _EPS * priors + _TINY)
        shifts -= shift
        variances += shifts * shifts
        if not latent:
            variances += self._noise(x)
        return self._prior_mean(x) + shift, self._weights.dot(variances)


def _points(points: Tensor) -> np.ndarray:
    if points.numel() > _MOST_NUMBERS:
        raise Unsupported
    return view(points)


def _mean(mean: Any, trend: Trend | None) -> OfPoint:
    """Return a prior mean. One that has a trend is dkgp's own: a plane in standardised units."""
    if type(mean) is ZeroMean:
        return lambda x: 0.0
    if trend is None:
        return lambda x: mean(torch.from_numpy(x[None])).item()
    if type(trend) is not Trend:
        raise Unsupported
    level = (mean.y_center + mean.y_scale * mean.base_mean.intercept).item()
    if not len(mean.base_mean.slopes):
        return lambda x: level
    center, slopes = view(mean.center), view(mean.y_scale * mean.base_mean.slopes / mean.scale)
    return lambda x: level + (x - center).dot(slopes)


def _design(trend: Trend) -> OfPoint:
    """Return the function that gives a point's row `(p,)` of H."""
    one, columns, center, scale = np.ones(1), view(trend.columns), view(trend.center), view(trend.scale)
    if not len(columns):
        return lambda x: one
    return lambda x: np.concatenate([one, (x[columns] - center) / scale])


def _trend_covariances(trend: Trend | None, points: Tensor) -> OfPoint:
    """Return the function that gives the mean's prior covariances with the `points`, and its prior variance."""
    if trend is None:
        return lambda x: (0.0, 0.0)
    if not len(trend.columns):
        variance = trend.prior_std.square().item()
        return lambda x: (variance, variance)
    design, stds, known = _design(trend), view(trend.prior_std), view(trend.prior_features(points))

    def covariances(x: np.ndarray) -> tuple[np.ndarray, float]:
        features = design(x) * stds
        return known.dot(features), features.dot(features)

    return covariances


def _noise(likelihood: Gaussian, raw: Tensor) -> OfPoint:
    """Return the noise variance `(...)` under the raw variances `(..., size)`, as a function of the point."""
    variances, gaps = view(raw.exp()), view(likelihood.gaps)
    complete = likelihood.floor.item() + variances[..., :1].sum(-1)
    if variances.shape[-1] < 2:
        return lambda x: complete
    return lambda x: complete + variances[..., 1:].dot(x[gaps] ** 2)
