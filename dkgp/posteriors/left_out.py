"""Leave-one-out moments of a GP's latent functions, under any likelihood and in bounded memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.exceptions import TooLargeError
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.cavity import cavity, places
from dkgp.posteriors.iterative import Iterative
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import LEAST_NOISE, Conditioned, Updated, prior_of
from dkgp.posteriors.trend import Trended, response_of
from dkgp.predictive import GaussianPredictive

# Conjugate gradients need a solve for each row. Beyond this many rows, one factorisation costs less.
_MOST_SOLVES = 256
_MOST_FACTORIZED = 20_000
# Two sites are the same if their noises differ by less than this share, and their values by this much of its root.
_SAME = 0.1


def latents_left_out(
    processes: Sequence[Updated],
    trended: Trended | None,
    likelihood: Likelihood,
    rows: tuple[Tensor, ...],
    fitted: int,
    chunk: int,
) -> list[GaussianPredictive]:
    """Return the distribution of each latent function at some rows, each without its own observation.

    Args:
        processes: The functions' posterior processes.
        trended: The first with the error of its mean, if that has one.
        likelihood: The likelihood.
        rows: Inputs `(n, d)` and targets `(n,)`; then noise variances if the noise is Gaussian, and otherwise weights
            and any records.
        fitted: How many of the rows, from the first, the solver was given. The others were added afterwards.
        chunk: The number of rows to take at a time.
    """
    x = rows[0]
    processes = [_factorized(process) if len(x) > _MOST_SOLVES else process for process in processes]
    processes = [_absorbed(process) for process in processes]
    added = torch.arange(len(x), device=x.device) >= fitted

    response = trended and response_of(processes[0], trended.trend, trended.response)

    def moments(part: slice) -> Tensor:
        own = [one[part] for one in (*rows[:3], added, *rows[3:])]
        if likelihood.is_gaussian:
            each = [_without(processes[0], *own)]
        else:
            each = _without_sites(processes, trended, likelihood, *own)
        if trended and response:
            each[0] = torch.stack(trended.without_rows(response, own[0], *each[0].T), 1)
        return torch.stack(each, 1)

    table = linalg.in_rows(map(moments, linalg.blocks(len(x), chunk)), len(x))
    return [GaussianPredictive(both[:, 0], both[:, 1]) for both in table.unbind(1)]


def _without(process: Updated, x: Tensor, y: Tensor, noise: Tensor, added: Tensor) -> Tensor:
    """Return `left_out`'s means and variances side by side, `(n, 2)`."""
    if added.any():
        noise = noise.masked_scatter(added, process.added_noise(x[added], y[added], noise[added]))
    if not (isinstance(process, Neighbors) and process.is_added):
        return torch.stack(process.left_out(x, y, noise), 1)
    both = x.new_empty(len(x), 2)  # a row of the fit must not be taken for an added one at its place
    for one, rows in (process, added), (process.but(has_rows=False), ~added):
        if rows.any():
            both[rows] = torch.stack(one.left_out(x[rows], y[rows], noise[rows]), 1)
    return both


def _without_sites(
    processes: Sequence[Updated],
    trended: Trended | None,
    likelihood: Likelihood,
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    added: Tensor,
    records: Tensor | None = None,
) -> list[Tensor]:
    """Remove the Gaussian observations that stand for the rows at the present marginals."""
    marginals = [torch.broadcast_tensors(*process.moments(x)) for process in processes]
    means, variances = (torch.stack(parts, 1) for parts in zip(*marginals, strict=True))
    if trended and not trended.trend.is_centered:  # the sites were found where the mean had moved to
        means[:, 0] = trended.mean(x)
    steps = likelihood.newton(Beliefs(y, means, variances, records))
    slopes, curvatures = (weights * part.expand_as(means).T for part in steps)
    found = []
    for process, (mean, variance), at, slope, curvature in zip(
        processes, marginals, means.T, slopes, curvatures, strict=True
    ):
        noise = 1 / torch.maximum(curvature, 1e-9 / variance)
        noise = noise.maximum(LEAST_NOISE * (prior := prior_of(process).moments(x)[1]))
        value, both = at + slope * noise, x.new_empty(len(x), 2)
        value, noise = _as_held(process, x, value, noise)
        # The sites of an exact layer were found at earlier marginals, so it cannot know them by their values.
        exact = added & (places(x, process.points) >= 0 if isinstance(process, Conditioned) else False)
        if exact.any():
            both[exact] = torch.stack(cavity(mean, variance, value, noise, prior), 1)[exact]
        if not exact.all():
            both[~exact] = _without(process, *(part[~exact] for part in (x, value, noise, added)))
        found.append(both)
    return found


def _as_held(process: Updated, x: Tensor, value: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return a dense process's own sites where they are plainly the rows'. A high leverage would magnify any error."""
    if not isinstance(process, Conditioned) or isinstance(process.parent, Updated):
        return value, noise
    index = places(x, process.points)
    own_value, own_noise = process.y[index], process.noise[index]
    same = (index >= 0) & ((own_noise / noise - 1).abs() < _SAME) & ((own_value - value).abs() < _SAME * noise.sqrt())
    return own_value.where(same, value), own_noise.where(same, noise)


def _absorbed(process: Updated) -> Updated:
    """Make neighbours of the few rows that were added on top of neighbours, where they are slow to leave out."""
    if isinstance(process, Conditioned) and isinstance(process.parent, Neighbors):
        return process.parent.absorb(process.points, process.y, process.noise)
    return process


def _factorized(process: Updated) -> Updated:
    """Return the same process, with a Cholesky factor in place of any conjugate gradients."""
    if isinstance(process, Conditioned) and isinstance(process.parent, Iterative):
        return Conditioned.on(_factorized(process.parent), process.points, process.y, process.noise, process.jitter)
    if not isinstance(process, Iterative):
        return process
    what = f"Leaving out each of {process.size:,} rows under inference='iterative'"
    remedy = "Use held-out rows, or fit with inference='auto'."
    if process.size > _MOST_FACTORIZED:
        raise TooLargeError(f"{what} needs a factorisation, which is limited to {_MOST_FACTORIZED:,} rows. {remedy}")
    linalg.require_memory(8 * process.size**2, process.points.device, what, remedy)
    return Conditioned.on(process.parent, process.points, process.y, process.system.noise)
