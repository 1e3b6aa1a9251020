"""Quadrature rules for expectations, and the inversion of a distribution function."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def _hermite(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    with torch.inference_mode(False):
        return torch.from_numpy(nodes).to(device, dtype), torch.from_numpy(weights / weights.sum()).to(device, dtype)


def normal_rule(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return Gauss-Hermite nodes and weights `(count,)` for an expectation under the standard normal.

    They have the dtype and device of `like`. They are cached, so do not change them.
    """
    return _hermite(count, like.dtype, like.device)


def log_gamma_rule(shape: Tensor, count: int = 96) -> tuple[Tensor, Tensor]:
    """Return evenly spaced nodes and their weights `(..., count)` for the log of a Gamma variable of mean 1."""
    shape = shape[..., None]
    reach = 16 / shape + 6 / shape.sqrt()
    share = torch.linspace(0, 1, count, dtype=shape.dtype, device=shape.device)
    nodes = share * (reach + reach.log1p()) - reach
    return nodes, (shape * (nodes - nodes.exp())).softmax(-1)


def mehler_covariance(values: Tensor, covariance: Tensor, variance: Tensor, terms: int) -> Tensor:
    """Return the covariance of pointwise functions of a Gaussian vector, by Mehler's series in its correlation.

    Args:
        values: Each function at the nodes of `normal_rule` for its own marginal, `(..., m, nodes)`.
        covariance: The Gaussian's covariance, `(..., m, m)`.
        variance: The diagonal of the result, `(..., m)`.
        terms: The number of terms of the series.
    """
    nodes, weights = normal_rule(values.shape[-1], values)
    std = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    correlation, total = covariance / (std[..., :, None] * std[..., None, :]), torch.zeros_like(covariance)
    for order in range(1, terms + 1):
        term = values @ (weights * torch.special.hermite_polynomial_he(nodes, order) / math.sqrt(math.factorial(order)))
        total = total + term[..., :, None] * term[..., None, :] * correlation**order
    return total.diagonal_scatter(variance, 0, -2, -1)


def sobol_normals(count: int, width: int) -> Tensor:
    """Return `count` quasi-random standard normal vectors, `(count, width)`, which are the same at every call."""
    uniform = torch.quasirandom.SobolEngine(width, scramble=True, seed=0).draw(count, dtype=torch.float64)
    return torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))


def normal_cdf(z: Tensor) -> Tensor:
    """Return the standard normal distribution function Φ(z), accurately in the lower tail."""
    return torch.erfc(z / -math.sqrt(2)) / 2


@torch.no_grad()
def bisect(cdf: Callable[[Tensor], Tensor], q: Tensor, low: Tensor, high: Tensor, whole: bool = False) -> Tensor:
    """Return the least value in (`low`, `high`] at which `cdf` reaches `q`; a whole number if `whole` is set."""
    for _ in range(64):
        middle = ((low + high) / 2).ceil() if whole else (low + high) / 2
        reached = cdf(middle) >= q
        low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        if whole and (high - low <= 1).all():
            break
    return high
