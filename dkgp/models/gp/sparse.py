"""The collapsed sparse GP (Titsias 2009), from one pass over the rows."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.inducing import ROWS_AT_ONCE, Inducing, add_outer, choose_points, factor_at, root_of
from dkgp.models.gp.latent import GPPosterior
from dkgp.models.gp.posterior import weighting_constant
from dkgp.models.gp.process import LEAST_NOISE, Prior
from dkgp.models.gp.rows import Rows

# More points are of no use once what they leave out costs the bound less than this, in nats.
_NEGLIGIBLE_NATS = 1e-6


class Collapsed(NamedTuple):
    """A sparse posterior, and how good it is.

    Attributes:
        posterior: The posterior.
        bound: Titsias's lower bound on the log evidence.
        n_inducing: The number of points used.
        unexplained: The mean prior variance that the points leave unexplained at the rows.
        jitter: The most that was added to a row's noise variance.
    """

    posterior: GPPosterior
    bound: float
    n_inducing: int
    unexplained: float
    jitter: float


def flops(rows: int, count: int) -> float:
    """Roughly the arithmetic of `collapse`, with the kernel's entries counted at their equivalent."""
    return _pass_flops(rows, count) + min(rows, 2.5 * count) * count * (1.2 * count + 700) + _closing_flops(count)


def _pass_flops(rows: int, count: int) -> float:
    return rows * count * (2.4 * count + 700)


def _closing_flops(count: int) -> float:
    return 1.5 * count**3


class _Sums(NamedTuple):
    """What a pass over the rows gathers: Σ β φφᵀ (its lower triangle), Σ β r φ, and Σ weight · φ²."""

    gram: Tensor
    shift: Tensor
    explained: Tensor


def _stream(prior: Prior, points: Tensor, lower: Tensor, rows: Rows, noise: Tensor, deadline: float) -> _Sums:
    """One pass. If it falls behind, it drops the last points, since the features of earlier ones do not need them."""
    count, total, done, began = len(points), len(rows.x), 0.0, time.perf_counter()
    gram, shift, explained = torch.zeros_like(lower), lower.new_zeros(count), lower.new_zeros(count)
    for part in linalg.blocks(total, ROWS_AT_ONCE):
        x, scale = rows.x[part], noise[part].rsqrt()
        phi = torch.linalg.solve_triangular(lower, cross(prior.kernel, points[:count], x), upper=False)
        explained[:count] += phi.square() @ rows.weights[part]
        add_outer(gram[:count, :count], phi.mul_(scale))
        shift[:count] += phi @ (scale * (rows.y[part] - prior.mean(x)))
        done, now = done + _pass_flops(len(x), count), time.perf_counter()
        affordable = (deadline - now) * done / (now - began)
        behind = _pass_flops(total - part.stop, count) + _closing_flops(count) > 1.05 * affordable
        if behind and total / 10 < part.stop < total:
            least = min(count, max(16, len(points) // 3))
            while count > least and _pass_flops(total - part.stop, count) + _closing_flops(count) > affordable:
                count -= 1
            lower = lower[:count, :count].contiguous()
    return _Sums(gram[:count, :count].contiguous(), shift[:count], explained[:count])


@torch.no_grad()
def collapse(
    model: ExactGP, rows: Rows, points: Tensor | int, generator: torch.Generator, deadline: float = math.inf
) -> Collapsed:
    """The posterior on inducing points, given as points or as their largest number, which a deadline may lower."""
    prior, rows = Prior(model.kernel, model.mean), rows.canonical()
    given = model.likelihood(rows.x) if rows.noise is None else rows.noise
    least = LEAST_NOISE * diagonal(prior.kernel, rows.x[:ROWS_AT_ONCE]).mean()
    noise = given.clamp_min(least) / rows.weights
    count = min(points, len(rows.x)) if isinstance(points, int) else len(points)
    linalg.require_memory(40 * count**2, rows.x.device, f"A sparse GP on {count:,} points", "Lower n_inducing.")
    if isinstance(points, int):
        enough = 2 * _NEGLIGIBLE_NATS / noise.reciprocal().sum().item()
        points, lower = choose_points(prior.kernel, rows.x, count, generator, enough)
    else:
        lower = factor_at(prior.kernel, points)

    gram, shift, explained = _stream(prior, points, lower, rows, noise, deadline)
    points, lower = points[: len(shift)], lower[: len(shift), : len(shift)].contiguous()
    variance, root = diagonal(prior.kernel, rows.x), root_of(gram, plus=1)
    unexplained = ((variance / noise).sum() - gram.trace()).clamp_min(0)
    fitted = linalg.Factor(root).solve(shift[:, None]).square().sum()
    misfit = ((rows.y - prior.mean(rows.x)).square() / noise).sum() + unexplained - fitted
    bound = -(misfit + (2 * math.pi * noise).log().sum()) / 2 - root.diagonal().log().sum()
    # What the points miss acts as extra noise. Counting its mean needs no second pass, and on held-out rows
    # did as well as FITC's value for each row. With neither, a small noise makes the posterior overconfident.
    missed = (variance @ rows.weights - explained.sum()).clamp_min(0) / rows.weights.sum()
    trust = (rows.weights / (given.clamp_min(least) + missed)).sum() / noise.reciprocal().sum()
    del root
    process = Inducing(prior, points, lower, root_of(gram.mul_(trust), plus=1), trust * shift)
    return Collapsed(
        GPPosterior([process], model.likelihood),
        (bound + weighting_constant(noise, rows.weights)).item(),
        len(points),
        missed.item(),
        (least - given.min()).clamp_min(0).item(),
    )
