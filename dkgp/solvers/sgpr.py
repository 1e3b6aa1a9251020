"""Sparse GP regression (SGPR; Titsias 2009), from one pass over the rows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_auto, check_count, check_finite
from dkgp.data import Dataset
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.linalg.memory import free_memory
from dkgp.posteriors.collapsed import Collapsed
from dkgp.posteriors.exact import weighting_constant
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing, add_outer, choose_points, factor_at, root_of
from dkgp.posteriors.process import LEAST_NOISE, Prior
from dkgp.runtime import Budget
from dkgp.runtime.checkpoint import Stage
from dkgp.solvers.base import GPPrior, Solution, Solver, gaussian
from dkgp.training import FitContext

# Exact inference ends where SGPR has as many points as rows, so quality does not drop at the switch.
MOST_POINTS = 5000
# Above some 40,000 rows, fewer points hold the time steady, down to this many.
_ROWS_TIMES_POINTS, FEWEST_POINTS = 2e8, 2304
# More points are of no use once what they leave out costs the bound less than this, in nats.
_NEGLIGIBLE_NATS = 1e-6
# The shards go through their rows in rounds of about this many each, and a checkpoint can follow any round.
_ROUND_ROWS = 2 * ROWS_AT_ONCE


@dataclass(frozen=True)
class Sparse(Solver):
    """The options of the solvers that have inducing points."""

    n_inducing: int | str = "auto"
    inducing_points: Any = None
    max_inducing: int | None = None

    takes_shards = True

    def __post_init__(self) -> None:
        check_auto(self, "n_inducing")
        if self.max_inducing is not None:
            check_count("max_inducing", self.max_inducing)
        if hasattr(self.inducing_points, "columns"):
            raise TypeError("A solver's inducing_points must be encoded. Pass a table as the estimator's own option.")

    def _asked(self, data: Dataset) -> Tensor | int | None:
        """Return the caller's points, or their number, or `None` if the solver is to choose."""
        if self.inducing_points is None:
            return None if isinstance(self.n_inducing, str) else int(self.n_inducing)
        points = as_float64("inducing_points", self.inducing_points, data.x.device)
        if points.shape[1:] != data.x.shape[1:] or not len(points):
            raise ValueError(
                f"inducing_points has shape {tuple(points.shape)}, but must be (m, {data.x.shape[1]}), in encoded "
                "columns. For rows of a table, use the estimator's own inducing_points."
            )
        check_finite("inducing_points", points)
        return points


@dataclass(frozen=True)
class SGPR(Sparse):
    """Sparse GP regression by Titsias's collapsed bound, in time n m². It is `inference="sparse"`.

    Args:
        n_inducing: The most inducing points, m. `"auto"` goes by the rows, the memory and the budget.
        inducing_points: Encoded inputs `(m, d)`, to use in place of chosen points.
        max_inducing: A limit on the number that `"auto"` chooses.
    """

    name = "sparse"

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        (kernel, (mean,)), points, budget = prior._modules(), self._asked(data), Budget()
        if points is None:
            rows, shards, budget = data.size(), data.n_shards, context.budget
            most = context.decide("inducing points", lambda: default_points(rows, shards, budget, data.x.device))
            points = min(most, self.max_inducing or most)
        return collapse(Prior(kernel, mean), gaussian(self, likelihood), data, points, context.generator(), budget)


def capped(solver: Solver, points: int) -> Solver:
    """Return a solver that chooses no more than so many inducing points."""
    return solver.with_options(max_inducing=min(points, getattr(solver, "max_inducing", None) or points))


def default_points(rows: int, shards: int, budget: Budget, device: torch.device) -> int:
    """Return the number of inducing points: as many as the time allows, if there is a budget."""
    count = min(rows, MOST_POINTS, math.isqrt(int(min(free_memory(device), 1e12) / 80)))
    if not budget.is_limited:
        return min(count, max(FEWEST_POINTS, int(_ROWS_TIMES_POINTS / rows)))
    affordable = shards * budget.flops(device)
    while count > 16 and _flops(rows, count) > affordable:
        count = int(0.97 * count)
    return count


def points_that_fit(outputs: int, device: torch.device) -> int:
    """Return the most points that each of so many GPs can keep: two triangular factors, and ten in the making."""
    return max(16, math.isqrt(int(min(free_memory(device), 1e15) / (64 + 16 * outputs))))


def _flops(rows: int, count: int) -> float:
    """Estimate the arithmetic of `collapse`, with the kernel's entries counted at their equivalent."""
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

    def added(self, rows: Dataset, count: int) -> "_Sums":
        """Return the sums over all shards, for the first points that all of them have kept."""
        count = min(rows.collect(count))
        sums = _Sums(self.gram[:count, :count].contiguous(), self.shift[:count], self.explained[:count])
        sums = _Sums(*map(Tensor.clone, sums)) if rows.n_shards > 1 else sums
        rows.reduce(*sums)
        return sums


def _stream(prior: Prior, points: Tensor, lower: Tensor, rows: Dataset, noise: Tensor, budget: Budget) -> _Sums:
    """One pass. If it falls behind, it drops the last points, since the features of earlier ones do not need them."""
    count, total, stage = len(points), len(rows.x), Stage("sparse pass", f"{len(points)} points")
    sums, first = _Sums(torch.zeros_like(lower), lower.new_zeros(count), lower.new_zeros(count)), 0
    if stage.saved is not None:
        count, first = len(stage.saved["sums"][1]), stage.saved["rounds"]
        sums = _Sums(*(saved.to(lower, copy=True) * (rows.shard == 0) for saved in stage.saved["sums"]))
        lower = lower[:count, :count].contiguous()
    parts, rounds = linalg.blocks(total, ROWS_AT_ONCE), 1 + rows.size() // (rows.n_shards * _ROUND_ROWS)
    (gram, shift, explained), done, budget = sums, 0.0, budget.share()
    for turn in range(first, rounds):
        if stage.is_due(turn):
            stage.keep({"sums": [part.clone() for part in sums.added(rows, count)], "rounds": turn})
        for part in parts[turn * len(parts) // rounds : (turn + 1) * len(parts) // rounds]:
            x, scale = rows.x[part], noise[part].rsqrt()
            phi = torch.linalg.solve_triangular(lower, cross(prior.kernel, points[:count], x), upper=False)
            explained[:count] += phi.square() @ rows.weights[part]
            add_outer(gram[:count, :count], phi.mul_(scale))
            shift[:count] += phi @ (scale * (rows.y[part] - prior.mean(x)))
            done += _pass_flops(len(x), count)
            affordable = budget.seconds * done / max(budget.elapsed, 1e-9)
            behind = _pass_flops(total - part.stop, count) + _closing_flops(count) > 1.05 * affordable
            if behind and total / 10 < part.stop < total:
                least = min(count, max(16, len(points) // 3))
                while count > least and _pass_flops(total - part.stop, count) + _closing_flops(count) > affordable:
                    count -= 1
                lower = lower[:count, :count].contiguous()
    return sums.added(rows, count)


@torch.no_grad()
def collapse(
    prior: Prior, likelihood: Gaussian, data: Dataset, points: Tensor | int, generator: torch.Generator, budget: Budget
) -> Solution:
    """Condition on inducing points, given as points or as their largest number, which a budget may lower.

    The diagnostics' `unexplained` is the mean prior variance that the points miss, as a share of the targets'.
    """
    rows = data.canonical()
    given = likelihood(rows.x) if rows.noise is None else rows.noise
    least = LEAST_NOISE * diagonal(prior.kernel, rows.x[:ROWS_AT_ONCE]).mean()
    noise = given.clamp_min(least) / rows.weights
    variance, squares = diagonal(prior.kernel, rows.x), (rows.y - prior.mean(rows.x)).square()
    constant = weighting_constant(noise, rows.weights) - (2 * math.pi * noise).log().sum() / 2
    terms = noise.reciprocal().sum(), (variance / noise).sum(), (squares / noise).sum(), variance @ rows.weights
    rows.reduce(totals := torch.stack([*terms, rows.weights.sum(), constant]))
    precision, scaled_variance, scaled_squares, weighted_variance, weight, constant = totals
    count = min(points, rows.size()) if isinstance(points, int) else len(points)
    linalg.require_memory(40 * count**2, rows.x.device, f"A sparse GP on {count:,} points", "Lower n_inducing.")
    if isinstance(points, int):
        enough = 2 * _NEGLIGIBLE_NATS / precision.item()
        points, lower = choose_points(prior.kernel, rows, count, generator, enough)
    else:
        lower = factor_at(prior.kernel, points)

    gram, shift, explained = _stream(prior, points, lower, rows, noise, budget)
    points, lower = points[: len(shift)], lower[: len(shift), : len(shift)].contiguous()
    root = root_of(gram, plus=1)
    unexplained = (scaled_variance - gram.trace()).clamp_min(0)
    fitted = linalg.Factor(root).solve(shift[:, None]).square().sum()
    bound = constant - (scaled_squares + unexplained - fitted) / 2 - root.diagonal().log().sum()
    # What the points miss acts as extra noise. Counting its mean needs no second pass, and on held-out rows
    # did as well as FITC's value for each row. With neither, a small noise makes the posterior overconfident.
    missed = (weighted_variance - explained.sum()).clamp_min(0) / weight
    rows.reduce(trust := (rows.weights / (given.clamp_min(least) + missed)).sum() / precision)
    del root
    process = Collapsed(Inducing(prior, points, lower, root_of(gram.mul_(trust), plus=1), trust * shift), trust.item())
    diagnostics = {
        "solver": "collapsed",
        "jitter": (least - given.min()).clamp_min(0).item(),
        "n_inducing": len(points),
        "unexplained": missed.item() / location_and_scale(*data.sample()[1:3])[1].item() ** 2,
    }
    return Solution(GPPosterior([process], likelihood), bound.item(), diagnostics)
