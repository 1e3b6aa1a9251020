"""A GP's `monotonic` option: the last stage of a fit, which places the points where the slopes are constrained."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.derivative import require_smooth
from dkgp.kernels.features import nearby
from dkgp.kernels.jets import short_step
from dkgp.kernels.summary import column_label
from dkgp.likelihoods import Likelihood
from dkgp.posteriors import outputs_of
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.independent import with_outputs
from dkgp.posteriors.monotone import LEAST, Constraint, Monotone, least_variance, with_differences
from dkgp.posteriors.process import prior_of
from dkgp.predictive import Posterior
from dkgp.solvers import SGPR, SVGP, FitContext, FitResult, Solver, Vecchia
from dkgp.solvers.automatic import Automatic

# The most points. Beyond the first number, they go only where the mean's own slope has the wrong sign.
_POINTS_FOR_DRAWS, MOST_POINTS = 160, 448
# The constraint reaches beyond the data until the prior's correlation has fallen by about this much, but by no more
# than a column's range.
_FADED = 0.6
# The longest step of a difference, as a share of that range; and the most that the correlation may fall over one.
_STEP, _LOSS = 5e-3, 1e-4
# The fewest and the most candidates, and their number times that of the points which a prediction draws on.
_FEWEST_CANDIDATES, _MOST_CANDIDATES, _WORK = 768, 6144, 2**21
_ROUNDS, _SHORTLIST, _EACH_ROUND, _ALIKE = 16, 128, 48, 0.9
# A slope is safe once its mean is this many times the spread that the constrained slopes leave it; or once its sign
# is right, and they leave only this share of its spread.
_SAFE, _KNOWN = 2.0, 0.15
# The standard deviations by which a slope of the free GP must have the wrong sign, for the data to contradict it.
_CONTRARY = 5.0
# The lines along which the result is tested, the points on each, and the reversal that is worth a warning, as a share
# of the function's spread.
_LINES, _ALONG, _MOST_REVERSAL = 24, 48, 0.05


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


def with_marked_columns(context: FitContext, signs: dict[int, int]) -> FitContext:
    """Return the context, with columns that tell the kernel's priors which of them are monotone."""
    return replace(context, columns=[replace(one, is_monotone=i in signs) for i, one in enumerate(context.columns)])


def constrained(result: FitResult, signs: dict[int, int], data: Dataset, context: FitContext) -> FitResult:
    """Return a fit's result with its function monotone in some encoded columns, in the direction of their signs."""
    if not isinstance(gp := result.posterior, GPPosterior):
        raise ValueError(f"monotonic cannot constrain the {type(gp).__name__} of this solver. Use inference='auto'.")
    x, labels = data.sample().x, {column: column_label(context.columns[column]) for column in signs}
    posterior, found = data.once(lambda: _placed(gp, signs, x, labels))
    return replace(result, posterior=posterior, diagnostics=result.diagnostics | found)


def renewed(posterior: Posterior, added: Tensor) -> tuple[Posterior, dict[str, Any]]:
    """Return a posterior that has taken more rows, with any constraint placed afresh; and entries of `diagnostics_`."""
    each: list[Any] = outputs_of(posterior)
    found = []
    if not isinstance(each[0], Monotone):
        return posterior, {}
    for i, old in enumerate(each):
        signs = dict(zip(old.constraint.columns.tolist(), old.constraint.steps.sign().int().tolist(), strict=True))
        x = torch.cat([old.inner._processes[0].known_inputs, added])
        each[i], own = _placed(old.inner, signs, x, {column: f"encoded column {column}" for column in signs})
        found.append(own)
    return with_outputs(posterior, each), {key: max(one[key] for one in found) for key in found[0]}


@torch.no_grad()
def _placed(gp: GPPosterior, signs: dict[int, int], x: Tensor, labels: dict[int, str]) -> tuple[Monotone, dict]:
    """Return a GP with the constraint around the rows x, and the entries of `diagnostics_`.

    From a pool of candidates, each round constrains those whose slopes are likeliest to have the wrong sign.
    """
    pool, which = _candidates(gp, signs, x := x.unique(dim=0), labels)
    pairs = torch.stack([pool.above, pool.below], 1)
    mean, variance = _difference_moments(gp, pairs)
    std = (variance + least_variance(gp, pool.above)).sqrt()
    mean, rise = mean / std, std * ((pool.high - pool.low) / pool.steps.abs())[which]
    chosen, across, order = which[:0], mean.new_zeros(0, len(mean)), mean.argsort()[: max(1, (mean < _SAFE).sum())]
    for _ in range(_ROUNDS):
        more = _unlike(gp, pairs, std, order[:_SHORTLIST], min(_EACH_ROUND, MOST_POINTS - len(chosen)))
        across = torch.cat([across, _between(gp, pairs[more], pairs) / std[more, None] / std])
        chosen = torch.cat([chosen, more])
        model = Monotone(gp, replace(pool, above=pool.above[chosen], below=pool.below[chosen]))
        moved = (mean + model.weights @ across).index_fill(0, chosen, torch.inf)
        order = ((moved - LEAST / 2) * rise).argsort()[: (is_wrong := moved < LEAST / 2).sum()]
        if len(chosen) < _POINTS_FOR_DRAWS:
            root = linalg.cholesky(model.correlation + 1e-4 * torch.eye(len(chosen)).to(mean))[0]
            free = (1 - linalg.Factor(root).solve(across).square().sum(0)).clamp_min(0).sqrt()
            score = (moved / free).masked_fill((free < _KNOWN) | is_wrong, torch.inf)
            order = torch.cat([order, score.argsort()[: (score < _SAFE).sum()]])
        if not len(order) or len(chosen) == MOST_POINTS:
            break
    _check_direction(model, pool, mean, which, x, labels)
    return model, {"monotonic_points": len(chosen), "monotonic_reversal": _reversal(model, x, labels)}


def _check_direction(
    model: Monotone, pool: Constraint, slopes: Tensor, which: Tensor, x: Tensor, labels: dict[int, str]
) -> None:
    """Warn if one of the free GP's standardised `slopes` is far on the wrong side, or if the constraint misses rows."""
    places, own = pool.above.gather(1, pool.columns[which, None])[:, 0], x[:, pool.columns]
    slopes = slopes.where((own.amin(0)[which] < places) & (places < own.amax(0)[which]), 0.0)
    gp, some, worst = model.inner, x[:: 1 + len(x) // 256], slopes.argmin()
    free = gp._predict(some, False, not gp._likelihood.is_gaussian)
    moves = (model.latent_mean(some) - free.mean).square()
    is_missed = (moves / free.variance).mean() > 1 and moves.mean() > _MOST_REVERSAL * free.mean.var(correction=0) > 0
    if slopes[worst] < -_CONTRARY or (is_missed and slopes[worst] < 0):
        warn(
            f"monotonic says that y never {'falls' if pool.steps[which[worst]] > 0 else 'rises'} with "
            f"{list(labels.values())[which[worst]]}, but the data clearly does, near {places[worst]:.4g}. The fit "
            "obeys the constraint, so it misses those rows, and its intervals there are too narrow. Check the sign, or "
            "drop the constraint.",
            AccuracyWarning,
        )


def _reversal(model: Monotone, x: Tensor, labels: dict[int, str]) -> float:
    """Return the most that the function's mean goes the wrong way along lines through some rows. Warn if much."""
    rows, worst = x[torch.linspace(0, len(x) - 1, _LINES if x.shape[1] > 1 else 1).long().unique()], {}
    for (column, label), sign in zip(labels.items(), model.constraint.steps.sign(), strict=True):
        lines = rows[:, None].repeat(1, _ALONG * _LINES // len(rows), 1)
        lines[..., column] = torch.linspace(x[:, column].min(), x[:, column].max(), lines.shape[1], dtype=x.dtype)
        values = sign * model.latent_mean(lines.flatten(0, 1)).view(len(rows), -1)
        worst[label] = (values.cummax(1).values - values).max().item()
    label, free = max(worst, key=worst.__getitem__), model.free_mean(x[:: 1 + len(x) // 256])
    if worst[label] > _MOST_REVERSAL * (spread := free.std(correction=0)) > 1e-12 * free.abs().max():
        warn(
            f"monotonic is held at {len(model.weights)} points, but between them the mean still goes the wrong way "
            f"along {label}, by up to {worst[label]:.3g}, where its standard deviation is {spread:.3g}. Take the "
            "logarithm of a column that spans orders of magnitude, drop columns that matter little, or give the kernel "
            "longer lengthscales.",
            AccuracyWarning,
        )
    return worst[label]


def _candidates(gp: GPPosterior, signs: dict[int, int], x: Tensor, labels: dict[int, str]) -> tuple[Constraint, Tensor]:
    """Return a constraint at many points among the rows and between them, and each point's place in `signs`."""
    kernel, generator = prior_of(gp._processes[0]).kernel, torch.Generator().manual_seed(0)
    columns = torch.tensor(list(signs), device=x.device)
    low, high = x[:, columns].amin(0), x[:, columns].amax(0)
    span = (high - low).where(high > low, high.abs().clamp_min(1))
    some, steps, margins = x[:: 1 + len(x) // 64], [], []
    for i, column in enumerate(signs):
        require_smooth(kernel, x, column, span[i], f"monotonic names {labels[column]}")
        steps.append(signs[column] * short_step(kernel, some, column, _STEP * span[i], _LOSS))
        margins.append(short_step(kernel, some, column, span[i], _FADED))
    step, margin = torch.stack(steps), torch.stack(margins)
    work = gp._processes[0].size * (len(gp.weights) * 8 if isinstance(gp, AveragedPosterior) else 1)
    count = max(_FEWEST_CANDIDATES, min(_MOST_CANDIDATES, _WORK // work // 2 * 2) * (x.shape[1] > 1))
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
    above, below = (points.scatter(1, columns[which, None], (own + sign * half)[:, None]) for sign in (1, -1))
    return Constraint(columns, step, low, high, above, below), which


def _difference_moments(gp: GPPosterior, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance `(n,)` of the function's difference between the points of `(n, 2, d)`."""
    each, signs = [gp._predict(part, True, True) for part in pairs.split(256)], pairs.new_tensor([1, -1])
    variance = torch.cat([f.covariance @ signs @ signs for f in each]).clamp_min(0)
    return torch.cat([f.mean @ signs for f in each]), variance


def _between(gp: GPPosterior, some: Tensor, others: Tensor) -> Tensor:
    """Return the covariance `(n, m)` between the differences within pairs `(n, 2, d)` and within pairs `(m, 2, d)`."""
    across = with_differences(gp, some[:, 0], some[:, 1], others.flatten(0, 1))
    return across[:, ::2] - across[:, 1::2]


def _unlike(gp: GPPosterior, pairs: Tensor, std: Tensor, order: Tensor, most: int) -> Tensor:
    """Return the first few candidates of an `order`, but for those whose slopes resemble an earlier one's."""
    is_alike = _between(gp, pairs[order], pairs[order]) > _ALIKE * std[order].outer(std[order])
    kept: list[int] = []
    for i, row in enumerate(is_alike.tolist()):
        if len(kept) < most and not any(row[j] for j in kept):
            kept.append(i)
    return order[kept]
