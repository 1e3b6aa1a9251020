"""The covariances of one point with n known ones, under k kernels that differ only in their parameters."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp import gram
from dkgp.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic, Tanimoto
from dkgp.kernels.evaluation import COMBINATIONS
from dkgp.posteriors.quick.base import Unsupported, view
from dkgp.posteriors.sampled import SampledPriors

# From a point `(d,)` to its covariances `(k, n)`, in an array that the caller may overwrite, and its variances `(k,)`.
Covariances = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# From a parameter's name to its values `(k, size)`.
Parameters = Callable[[str], np.ndarray]

# Differences are squared before they are scaled, which is safe while lengthscales are within this factor of 1.
_WIDEST_UNIT = 1e100


def of_prior(prior: Any, points: np.ndarray) -> Covariances:
    """Return the covariances with `points` `(n, d)` under a prior's kernel, or under each of its draws."""
    if not isinstance(prior, SampledPriors):
        return _of_kernels([prior.kernel], points)
    if prior._radial is None:
        return _of_kernels(prior.kernels, points)
    drawn = {"lengthscale": view(prior._radial[0][:, 0]), "variance": view(prior._radial[1])}
    return _of_single(prior.kernel, drawn.__getitem__, points)


def digit_for_digit(prior: Any, points: Tensor) -> Covariances:
    """Return `of_prior` for one kernel. A radial one goes through the steps of its `covariance`, and so rounds alike.

    That is slower. But the weights of an ill-conditioned GP carry a covariance's last digit far into the mean, and one
    row's mean should be the one that it has among other rows.
    """
    kernel = prior.kernel
    if type(kernel) not in (RBF, Matern) or kernel.active_dims is not None:
        return of_prior(prior, view(points))
    own, scales, variance, profile = kernel.select(points), kernel.lengthscale, view(kernel.variance)[None], kernel.map
    origin = own.mean(-2, keepdim=True)
    known, center, units = (own - origin) / scales, view(origin), view(scales)
    index = slice(None) if kernel.column_index is None else view(kernel.column_index)

    def covariances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squared = gram.distance(known, torch.from_numpy((x[index] - center) / units)).square_()
        return variance * profile.at(squared.sqrt_())[0].numpy().T, variance

    return covariances


def _of_kernels(kernels: Sequence[Any], points: np.ndarray) -> Covariances:
    first = kernels[0]
    if first.active_dims is not None:
        raise Unsupported
    if (combine := COMBINATIONS.get(type(first))) is None:
        return _of_single(first, lambda name: np.stack([view(getattr(k, name)).ravel() for k in kernels]), points)
    parts = [_of_kernels(same, points) for same in zip(*(kernel.kernels for kernel in kernels), strict=True)]

    def combined(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        covariances, variances = zip(*[part(x) for part in parts], strict=True)
        return reduce(combine, covariances), reduce(combine, variances)

    return combined


def _of_single(kernel: Any, parameters: Parameters, points: np.ndarray) -> Covariances:
    if (build := _BUILDERS.get(type(kernel))) is None or kernel.active_dims is not None:
        raise Unsupported
    if kernel.column_index is None:
        return build(kernel, parameters, points.T.copy())
    select = operator.itemgetter(view(kernel.column_index))
    own = build(kernel, parameters, select(points.T).copy())
    return lambda x: own(select(x))


def _for_each_column(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.broadcast_to(values, (len(values), len(columns))).copy()


def _stationary(
    parameters: Parameters, columns: np.ndarray, factor: Any, profile: Callable[[np.ndarray], np.ndarray]
) -> Covariances:
    """Return a kernel whose correlation is the `profile` of `factor` · r². The points are `columns` `(d, n)`."""
    scales, variances = parameters("lengthscale"), parameters("variance")
    if not (scales.min() > 1 / _WIDEST_UNIT and scales.max() < _WIDEST_UNIT):
        raise Unsupported
    weights, own = _for_each_column(factor / scales**2, columns), variances[:, 0]
    variances = variances.repeat(columns.shape[1], 1)  # to broadcast them would take as long again

    def covariances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squares = columns - x[:, None]
        squares *= squares
        values = profile(weights.dot(squares))
        values *= variances
        return values, own

    return covariances


def _rbf(kernel: RBF | Matern, parameters: Parameters, columns: np.ndarray) -> Covariances:
    return _stationary(parameters, columns, -0.5, np.exp)


def _matern(kernel: Matern, parameters: Parameters, columns: np.ndarray) -> Covariances:
    if math.isinf(nu := kernel.nu):
        return _rbf(kernel, parameters, columns)

    def profile(squared: np.ndarray) -> np.ndarray:
        r = np.sqrt(squared)
        values = np.exp(-r)
        if nu == 2.5:
            squared *= 1 / 3
            r += squared
        if nu > 0.5:
            r += 1.0
            values *= r
        return values

    return _stationary(parameters, columns, 2 * nu, profile)


def _rational_quadratic(kernel: RationalQuadratic, parameters: Parameters, columns: np.ndarray) -> Covariances:
    alpha = parameters("alpha")
    return _stationary(parameters, columns, 0.5 / alpha, lambda squared: (1 + squared) ** -alpha)


def _periodic(kernel: Periodic, parameters: Parameters, columns: np.ndarray) -> Covariances:
    rates, variances = (math.pi / parameters("period"))[..., None], parameters("variance")
    weights = _for_each_column(-2 / parameters("lengthscale"), columns)[:, None]

    def covariances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sines = np.sin(rates * (columns - x[:, None]))
        return variances * np.exp((weights @ (sines * sines))[:, 0]), variances[:, 0]

    return covariances


def _linear(kernel: Linear, parameters: Parameters, columns: np.ndarray) -> Covariances:
    center = np.zeros(len(columns)) + (0 if kernel.center is None else view(kernel.center))
    centered, weights = columns - center[:, None], _for_each_column(parameters("variance"), columns)

    def covariances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weighted = weights * (offset := x - center)
        return weighted.dot(centered), weighted.dot(offset)

    return covariances


def _tanimoto(kernel: Tanimoto, parameters: Parameters, columns: np.ndarray) -> Covariances:
    squares, variances = (columns * columns).sum(0), parameters("variance")

    def covariances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shared, total = x.dot(columns), squares + x.dot(x)
        both_zero = total == 0
        return variances * ((shared + both_zero) / (total - shared + both_zero)), variances[:, 0]

    return covariances


# By exact class, since a subclass may compute anything.
_BUILDERS: dict[type, Callable[[Any, Parameters, np.ndarray], Covariances]] = {
    RBF: _rbf,
    Matern: _matern,
    RationalQuadratic: _rational_quadratic,
    Periodic: _periodic,
    Linear: _linear,
    Tanimoto: _tanimoto,
}
