"""The collapsed sparse GP (Titsias 2009), from one pass over the rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.evaluation import diagonal
from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.inducing import ROWS_AT_ONCE, Inducing, add_outer, choose_points, factor_at, project, root_of
from dkgp.models.gp.latent import GPPosterior
from dkgp.models.gp.posterior import weighting_constant
from dkgp.models.gp.process import Prior
from dkgp.models.gp.rows import Rows

# The noise's least share of the prior variance. Inducing points cannot pass exactly through every row.
_LEAST_NOISE = 1e-11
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
    return rows * count * (2.4 * count + 700) + min(rows, 2.5 * count) * count * (1.2 * count + 700) + 1.5 * count**3


@torch.no_grad()
def collapse(model: ExactGP, rows: Rows, points: Tensor | int, generator: torch.Generator) -> Collapsed:
    """The posterior on inducing points, given as points or as their largest number."""
    prior, rows = Prior(model.kernel, model.mean), rows.canonical()
    given = model.likelihood(rows.x) if rows.noise is None else rows.noise
    least = _LEAST_NOISE * diagonal(prior.kernel, rows.x[:ROWS_AT_ONCE]).mean()
    noise = given.clamp_min(least) / rows.weights
    count = min(points, len(rows.x)) if isinstance(points, int) else len(points)
    linalg.require_memory(40 * count**2, rows.x.device, f"A sparse GP on {count:,} points", "Lower n_inducing.")
    if isinstance(points, int):
        enough = 2 * _NEGLIGIBLE_NATS / noise.reciprocal().sum().item()
        points, lower = choose_points(prior.kernel, rows.x, count, generator, enough)
    else:
        lower = factor_at(prior.kernel, points)

    residual, scale = rows.y - prior.mean(rows.x), noise.rsqrt()
    gram, shift, unexplained = torch.zeros_like(lower), lower.new_zeros(len(lower)), torch.empty_like(noise)
    for part in linalg.blocks(len(rows.x), ROWS_AT_ONCE):
        phi, unexplained[part] = project(prior.kernel, points, lower, rows.x[part])
        add_outer(gram, phi.mul_(scale[part]))
        shift += phi @ (scale[part] * residual[part])

    root = root_of(gram, plus=1)
    misfit = ((residual.square() + unexplained) / noise).sum() - linalg.Factor(root).solve(
        shift[:, None]
    ).square().sum()
    bound = -(misfit + (2 * math.pi * noise).log().sum()) / 2 - root.diagonal().log().sum()
    # What the points miss acts as extra noise. Counting its mean needs no second pass, and on held-out rows
    # did as well as FITC's value for each row. With neither, a small noise makes the posterior overconfident.
    missed = unexplained @ rows.weights / rows.weights.sum()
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
