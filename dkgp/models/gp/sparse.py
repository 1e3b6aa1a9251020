"""The collapsed sparse GP (Titsias 2009), from one pass over the rows."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.models.gp.exact import ExactGP
from dkgp.posteriors.exact import weighting_constant
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing, add_outer, choose_points, factor_at, root_of
from dkgp.posteriors.process import LEAST_NOISE, Prior
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import Stage

# More points are of no use once what they leave out costs the bound less than this, in nats.
_NEGLIGIBLE_NATS = 1e-6
# The ranks go through their rows in rounds of about this many each, and a checkpoint can follow any round.
_ROUND_ROWS = 2 * ROWS_AT_ONCE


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

    def added(self, count: int) -> "_Sums":
        """A copy with the sums over the ranks, for the first points that all of them have kept."""
        count = min(ranks.gathered(count))
        sums = _Sums(self.gram[:count, :count].contiguous(), self.shift[:count], self.explained[:count])
        sums = _Sums(*map(Tensor.clone, sums)) if ranks.active() else sums
        ranks.add_up(*sums)
        return sums


def _stream(prior: Prior, points: Tensor, lower: Tensor, rows: Dataset, noise: Tensor, deadline: float) -> _Sums:
    """One pass. If it falls behind, it drops the last points, since the features of earlier ones do not need them."""
    count, total, stage = len(points), len(rows.x), Stage(f"sparse pass on {len(points)} points")
    sums, first = _Sums(torch.zeros_like(lower), lower.new_zeros(count), lower.new_zeros(count)), 0
    if stage.saved is not None:
        count, first = len(stage.saved["sums"][1]), stage.saved["rounds"]
        sums = _Sums(*(saved.to(lower, copy=True) * (ranks.rank() == 0) for saved in stage.saved["sums"]))
        lower = lower[:count, :count].contiguous()
    parts, rounds = linalg.blocks(total, ROWS_AT_ONCE), 1 + ranks.count(total) // (ranks.size() * _ROUND_ROWS)
    (gram, shift, explained), done, began = sums, 0.0, time.perf_counter()
    for turn in range(first, rounds):
        if stage.is_due(turn):
            stage.keep({"sums": [part.clone() for part in sums.added(count)], "rounds": turn})
        for part in parts[turn * len(parts) // rounds : (turn + 1) * len(parts) // rounds]:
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
    return sums.added(count)


@torch.no_grad()
def collapse(
    model: ExactGP, rows: Dataset, points: Tensor | int, generator: torch.Generator, deadline: float = math.inf
) -> Collapsed:
    """The posterior on inducing points, given as points or as their largest number, which a deadline may lower."""
    prior, rows = Prior(model.kernel, model.mean), rows.canonical()
    given = model.likelihood(rows.x) if rows.noise is None else rows.noise
    least = LEAST_NOISE * diagonal(prior.kernel, rows.x[:ROWS_AT_ONCE]).mean()
    noise = given.clamp_min(least) / rows.weights
    variance, squares = diagonal(prior.kernel, rows.x), (rows.y - prior.mean(rows.x)).square()
    constant = weighting_constant(noise, rows.weights) - (2 * math.pi * noise).log().sum() / 2
    terms = noise.reciprocal().sum(), (variance / noise).sum(), (squares / noise).sum(), variance @ rows.weights
    ranks.add_up(totals := torch.stack([*terms, rows.weights.sum(), constant]))
    precision, scaled_variance, scaled_squares, weighted_variance, weight, constant = totals
    count = min(points, ranks.count(len(rows.x))) if isinstance(points, int) else len(points)
    linalg.require_memory(40 * count**2, rows.x.device, f"A sparse GP on {count:,} points", "Lower n_inducing.")
    if isinstance(points, int):
        enough = 2 * _NEGLIGIBLE_NATS / precision.item()
        points, lower = choose_points(prior.kernel, rows, count, generator, enough)
    else:
        lower = factor_at(prior.kernel, points)

    gram, shift, explained = _stream(prior, points, lower, rows, noise, deadline)
    points, lower = points[: len(shift)], lower[: len(shift), : len(shift)].contiguous()
    root = root_of(gram, plus=1)
    unexplained = (scaled_variance - gram.trace()).clamp_min(0)
    fitted = linalg.Factor(root).solve(shift[:, None]).square().sum()
    bound = constant - (scaled_squares + unexplained - fitted) / 2 - root.diagonal().log().sum()
    # What the points miss acts as extra noise. Counting its mean needs no second pass, and on held-out rows
    # did as well as FITC's value for each row. With neither, a small noise makes the posterior overconfident.
    missed = (weighted_variance - explained.sum()).clamp_min(0) / weight
    ranks.add_up(trust := (rows.weights / (given.clamp_min(least) + missed)).sum() / precision)
    del root
    process = Inducing(prior, points, lower, root_of(gram.mul_(trust), plus=1), trust * shift)
    return Collapsed(
        GPPosterior([process], model.likelihood),
        bound.item(),
        len(points),
        missed.item(),
        (least - given.min()).clamp_min(0).item(),
    )
