"""A GP's `monotonic` option: the last stage of a fit, which places the points where the slopes are constrained."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.derivative import require_smooth
from dkgp.kernels.features import nearby
from dkgp.kernels.jets import short_step
from dkgp.kernels.summary import column_label
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.monotone import Constraint, Monotone, least_variance, with_differences
from dkgp.posteriors.process import prior_of
from dkgp.solvers import SGPR, SVGP, FitContext, FitResult, Solver, Vecchia
from dkgp.solvers.automatic import Automatic

MOST_POINTS = 384
# The constraint reaches beyond the data until the prior's correlation has fallen by about this much, but by no more
# than a column's range.
_FADED = 0.6
# The longest step of a difference, as that share; and the most that the prior's correlation may fall over one.
_STEP, _LOSS = 5e-3, 1e-4
# The candidates for one column, and for more.
_CANDIDATES = 768, 1536
_ROUNDS, _SHORTLIST, _EACH_ROUND, _ALIKE = 16, 192, 48, 0.9
# A slope is safe once its mean is this many times the spread that the constrained slopes leave it; or once its sign
# is right, and they leave only this share of its spread.
_SAFE, _KNOWN = 2.0, 0.15
# The standard deviations by which a slope of the free GP must have the wrong sign, for the data to contradict it.
_CONTRARY = 5.0
_MOST_WRONG = 0.01


def smooth_solver(solver: Solver, reason: str, likelihood: Likelihood) -> tuple[Solver, str]:
    """Return a solver whose mean is continuous, and the reason. That of the nearest neighbours jumps."""
    if isinstance(solver, Automatic):
        return SGPR() if likelihood.is_gaussian else SVGP(), "the rows are many, and monotonic needs a smooth mean"
    if isinstance(solver, Vecchia):
        raise ValueError(
            "monotonic cannot be combined with nearest neighbours, whose mean jumps. Leave inference and n_neighbors "
            "as 'auto'."
        )
    return solver, reason


def constrained(result: FitResult, signs: dict[int, int], data: Dataset, context: FitContext) -> FitResult:
    """Return a fit's result with its function monotone in some encoded columns, in the direction of their signs."""
    if not isinstance(gp := result.posterior, GPPosterior):
        raise ValueError(f"monotonic cannot constrain the {type(gp).__name__} of this solver. Use inference='auto'.")
    x, labels = data.sample().x, {column: column_label(context.columns[column]) for column in signs}
    posterior, found = data.once(lambda: placed(gp, signs, x, labels))
    return replace(result, posterior=posterior, diagnostics=result.diagnostics | found)


@torch.no_grad()
def placed(
    gp: GPPosterior, signs: dict[int, int], x: Tensor, labels: dict[int, str]
) -> tuple[Monotone, dict[str, Any]]:
    """Return a GP with the constraint around the rows x, and the entries of `diagnostics_`.

    From a pool of candidates, each round constrains those whose slopes are likeliest to have the wrong sign.
    """
    pool, which = _candidates(gp, signs, x, labels)
    pairs = torch.stack([pool.above, pool.below], 1)
    mean, variance = _difference_moments(gp, pairs)
    std = (variance + least_variance(gp, pool.above)).sqrt()
    mean = mean / std
    if mean.min() < -_CONTRARY:
        column = list(signs)[which[mean.argmin()]]
        warn(
            f"monotonic says that y never {'falls' if signs[column] > 0 else 'rises'} with {labels[column]}, but the "
            f"data clearly does, near {pool.above[mean.argmin(), column]:.4g}. The fit obeys the constraint, so it "
            "misses those rows, and its intervals there are too narrow. Check the sign, or drop the constraint.",
            AccuracyWarning,
        )
    chosen, across, score, model = which[:0], mean.new_zeros(0, len(mean)), mean, None
    for _ in range(_ROUNDS):
        more = _unlike(gp, pairs, std, score, min(_EACH_ROUND, MOST_POINTS - len(chosen)), model is None)
        if not len(more):
            break
        new = with_differences(gp, *pairs[more].unbind(1), pairs.flatten(0, 1)).unflatten(1, (-1, 2))
        across = torch.cat([across, (new[..., 0] - new[..., 1]) / std[more, None] / std])
        chosen = torch.cat([chosen, more])
        model = Monotone(gp, replace(pool, above=pool.above[chosen], below=pool.below[chosen]))
        moved = mean + model.weights @ across
        root = torch.linalg.cholesky(model.correlation + 1e-4 * torch.eye(len(chosen)).to(mean))
        free = (1 - torch.linalg.solve_triangular(root, across, upper=False).square().sum(0)).clamp_min(1e-4).sqrt()
        score = (moved / free).masked_fill((free < _KNOWN) & (moved > 0), torch.inf).index_fill(0, chosen, torch.inf)
    assert model is not None
    if (wrong := (moved < -1e-3).double().mean().item()) > _MOST_WRONG:
        warn(
            f"With monotonic held at {len(chosen)} points, the mean's slope still has the wrong sign at {wrong:.0%} of "
            "the places that were tried. Constrain fewer columns, drop columns that do not matter, or add rows.",
            AccuracyWarning,
        )
    return model, {"monotonic_points": len(chosen), "monotonic_violations": wrong}


def _candidates(gp: GPPosterior, signs: dict[int, int], x: Tensor, labels: dict[int, str]) -> tuple[Constraint, Tensor]:
    """Return a constraint at many points among the rows and between them, and each point's place in `signs`."""
    kernel, generator = prior_of(gp._processes[0]).kernel, torch.Generator().manual_seed(0)
    columns, x = torch.tensor(list(signs), device=x.device), x.unique(dim=0)
    low, high = x[:, columns].amin(0), x[:, columns].amax(0)
    span = (high - low).where(high > low, high.abs().clamp_min(1))
    some, steps, margins = x[:: 1 + len(x) // 64], [], []
    for i, column in enumerate(signs):
        require_smooth(kernel, x, column, span[i], f"monotonic names {labels[column]}")
        steps.append(signs[column] * short_step(kernel, some, column, _STEP * span[i], _LOSS))
        margins.append(short_step(kernel, some, column, span[i], _FADED))
    step, margin, count = torch.stack(steps), torch.stack(margins), _CANDIDATES[x.shape[1] > 1]
    low, high = low - margin, high + margin

    rows = x[torch.randint(len(x), (count // 2,), generator=generator).to(x.device)]
    points = torch.cat([rows, nearby(x, count // 2, 0.1, generator)])
    shares = torch.rand(count, generator=generator, dtype=x.dtype).argsort().to(x) / (count - 1)
    which = torch.arange(count, device=x.device) % len(signs)
    # In its own column, a candidate lies anywhere, or at an end, or else where the rows are dense.
    anywhere = torch.lerp(low[which], high[which], (1.1 * shares - 0.05).clamp(0, 1))
    dense = x[:, columns].sort(0).values[:: 1 + len(x) // 4096].quantile(shares, 0).gather(1, which[:, None])[:, 0]
    own = dense.where(torch.arange(count, device=x.device) // len(signs) % 3 == 0, anywhere)
    half = step[which] / 2
    own = own.clamp(low[which] + half.abs(), high[which] - half.abs())
    above, below = (points.scatter(1, columns[which, None], (own + sign * half)[:, None]) for sign in (1, -1))
    return Constraint(columns, step, low, high, above, below), which


def _difference_moments(gp: GPPosterior, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance `(n,)` of the function's difference between the points of `(n, 2, d)`."""
    each, signs = [gp._predict(part, True, True) for part in pairs.split(256)], pairs.new_tensor([1, -1])
    variance = torch.cat([f.covariance @ signs @ signs for f in each]).clamp_min(0)
    return torch.cat([f.mean @ signs for f in each]), variance


def _unlike(gp: GPPosterior, pairs: Tensor, std: Tensor, score: Tensor, most: int, at_least_one: bool) -> Tensor:
    """Return some of the candidates with the lowest scores, of which no two have closely correlated slopes."""
    order = score.argsort()[: min(_SHORTLIST, max(int((score < _SAFE).sum()), at_least_one)) * (most > 0)]
    if len(order) < 2:
        return order
    across = with_differences(gp, *pairs[order].unbind(1), pairs[order].flatten(0, 1)).unflatten(1, (-1, 2))
    is_alike = ((across[..., 0] - across[..., 1]) > _ALIKE * std[order].outer(std[order])).tolist()
    kept: list[int] = []
    for i, row in enumerate(is_alike):
        if len(kept) < most and not any(row[j] for j in kept):
            kept.append(i)
    return order[kept]
