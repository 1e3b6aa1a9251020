"""Quadrature rules for expectations, and the inversion of a distribution function."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

# The ends of panels: in standard deviations, and in widths of a step. Each panel has four Gauss-Legendre nodes.
_NORMAL_EDGES = (-8.3, -6.5, -5.0, -3.6, -2.4, -1.2, 0.0, 1.2, 2.4, 3.6, 5.0, 6.5, 8.3)
_STEP_EDGES = (-20.0, -9.0, -4.5, -2.4, -1.1, 0.0, 1.1, 2.4, 4.5, 9.0, 20.0)
_PANEL_RULE = np.polynomial.legendre.leggauss(4)
_MOST_ROOT_STEPS, _ROOT_TOLERANCE = 100, 1e-10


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


def normal_rule_around(place: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Return nodes and weights `(..., k)` for the standard normal expectation of a function that has a steep step.

    Args:
        place: Where the step is, `(...)`.
        width: Its width, `(...)`, which may be far below 1.
    """
    step = (place[..., None] + width[..., None] * place.new_tensor(_STEP_EDGES)).nan_to_num()
    fixed = place.new_tensor(_NORMAL_EDGES).expand(*step.shape[:-1], -1)
    edges = torch.cat([fixed, step.clamp(_NORMAL_EDGES[0], _NORMAL_EDGES[-1])], -1).sort(-1).values
    (points, shares), lengths = (place.new_tensor(part.tolist()) for part in _PANEL_RULE), edges.diff()[..., None]
    nodes = edges[..., :-1, None] + lengths * (points + 1) / 2
    weights = (lengths * shares * (-nodes.square() / 2).exp()).flatten(-2)
    return nodes.flatten(-2), weights / weights.sum(-1, keepdim=True)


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


@torch.no_grad()
def invert(cdf: Callable[[Tensor], Tensor], q: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the least value in [`low`, `high`] at which `cdf` reaches `q`, by false position on its normal scores.

    A smooth one takes a tenth of the evaluations of `bisect`. Where the steps gain little, as at a jump, they halve.
    """
    tolerance = (_ROOT_TOLERANCE * torch.minimum(q, 1 - q) / 100).maximum(1e-15 * q)
    target, resolution = torch.special.ndtri(q + tolerance / 2), 1e-15 * (high - low)

    def score(reached: Tensor) -> Tensor:
        return (torch.special.ndtri(reached.clamp(0, 1)).clamp(-40, 40) - target).abs()

    first = cdf(low)
    done, last, below, above = ~(first < q), first < math.inf, score(first), score(cdf(high))
    root = low.where(done, high)
    for made in range(_MOST_ROOT_STEPS):
        if done.all():
            break
        share = (below / (below + above)).nan_to_num(0.5) if made < 8 or (made < 40 and made % 2) else 0.5
        reached = cdf(x := torch.lerp(low, high, share))
        up, close = reached >= q, (reached >= q) & (reached - q <= tolerance)
        again, last = 1 + ((up == last) & (made > 0)), up
        low, below = low.where(up, x), (below / again).where(up, score(reached))
        high, above = x.where(up, high), score(reached).where(up, above / again)
        root = root.where(done, x.where(close, high))
        done = done | close | (high - low <= resolution.maximum(4e-16 * x.abs()))
    return root


@torch.no_grad()
def rising_root(
    excess: Callable[[Tensor, Tensor], Tensor],
    guess: Tensor,
    step: Tensor,
    limits: tuple[float, float],
    is_tight: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Return where each of n rising functions reaches zero, in far fewer evaluations than `bisect` takes.

    Growing steps bracket the root, and the Illinois form of false position closes in on it.

    Args:
        excess: Maps arguments `(k,)`, and the indices `(k,)` of k of the functions, to their values.
        guess: Where to start, `(n,)`.
        step: The change in the argument that changes a value by about 1, `(n,)`.
        limits: The least and the greatest result.
        is_tight: For step functions, says whether the ends of a bracket are on adjacent steps. The upper is returned.
    """
    rows, result = torch.arange(len(guess), device=guess.device), guess.clone()
    x, last = guess.clamp(*limits), torch.zeros_like(guess)
    low, high, below, above = (torch.full_like(guess, end) for end in (-math.inf, math.inf, -1.0, 1.0))
    margin = 1e-9 if is_tight is None else 0.05
    for made in range(_MOST_ROOT_STEPS):
        if not len(rows):
            break
        value = excess(x, rows)
        up, again = value >= 0, 1 + (value * last > 0)
        low, below = low.where(up, x), (below / again).where(up, value)
        high, above = x.where(up, high), value.where(up, above / again)
        done = (high <= limits[0]) | (low >= limits[1]) | (high - low < 1e-14 * (1 + x.abs())) | value.isnan()
        done |= value.abs() < _ROOT_TOLERANCE if is_tight is None else is_tight(low, high)
        result[rows] = x if is_tight is None else high.clamp_max(limits[1])
        inside = torch.lerp(low, high, (below / (below - above)).clamp(margin, 1 - margin))
        outside = (x - value.sign() * step * (value.abs().clamp_max(4) + 0.1) * 2.0**made).clamp(*limits)
        state = rows, inside.where((high - low).isfinite(), outside), value.sign(), low, high, below, above, step
        rows, x, last, low, high, below, above, step = (part[~done] for part in state)
    return result
