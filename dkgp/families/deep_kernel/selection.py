"""Model selection for the final GP, by rows that the network never saw.

The network has fitted its training rows, so their evidence says that the noise is tiny and the network perfect.
Only held-out rows can tell how far to trust it.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.data.holdout import LEAST_COVERED, MOST_WIDENING
from dkgp.data.replicates import PureError
from dkgp.families.deep_kernel.mixing import Mix
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.inducing import ROWS_AT_ONCE, add_outer, choose_points, factor_at, project
from dkgp.runtime import Budget

_RATIOS = torch.logspace(-9, 1, 81, dtype=torch.float64)
# The kernel's variance may be multiplied by a factor in this range, under a log-normal prior of this width.
_FACTORS, _FACTOR_WIDTH = (0.5, 300.0), 2.0
# Early stopping and this choice both flatter the held-out rows, by about this many rows' worth of error. That is
# why this takes the place of the pseudo-count in `holdout.variance_factor`.
_FLATTERY = 10.0
# To win, a mix must gain this many nats, and this many standard errors more.
_LEAST_GAIN, _STANDARD_ERRORS = 2.0, 1.5
# A shorter lengthscale must leave the prior variance this many times the posterior's. Else it just mimics noise.
_LEAST_CONTRAST = 36.0


class Trial(NamedTuple):
    """A mix, the log densities `(h,)` that it gives the held-out rows, and what is needed to solve it.

    `contrast` is the prior variance over the median posterior variance at those rows.
    """

    mix: Mix
    scores: Tensor
    state: Any
    contrast: float = 0.0


def choose(
    candidates: list[Mix], attempt: Callable[[Mix], Trial], weights: Tensor, stretch: bool, budget: Budget
) -> Trial:
    """Return the best mix that there is time to try. One that trusts the network more must win by more than chance."""
    trials: list[Trial] = []
    budget = budget.share()

    def beats(challenger: Trial, holder: Trial) -> bool:
        gains = challenger.scores - holder.scores
        chance = (weights * (gains - weights @ gains / weights.sum())).norm()
        return bool(weights @ gains > _LEAST_GAIN + _STANDARD_ERRORS * chance)

    def tried(mix: Mix) -> bool:
        if trials and budget.expired(within=2 * budget.elapsed / len(trials)):  # the final solve costs about one more
            return False
        trials.append(attempt(mix))
        return True

    for mix in candidates:
        tried(mix)
    plain = next((trial for trial in trials if not trial.mix.share), None)
    best, *bolder = sorted((trial for trial in trials if trial is not plain), key=lambda trial: trial.mix.share)
    best = next((trial for trial in bolder if beats(trial, best)), best)
    if stretch and best.mix.can_stretch:
        start = next(mix for mix in candidates if mix.share == best.mix.share)
        for factor in 1 / 2, 1 / 4, 1 / 8:
            if not (
                tried(start.stretched(factor)) and trials[-1].contrast > _LEAST_CONTRAST and beats(trials[-1], best)
            ):
                break
            best = trials[-1]
    return best if plain is None or beats(best, plain) else plain


@torch.no_grad()
def try_gaussian(
    mix: Mix,
    kernel: gpytorch.kernels.Kernel,
    mean: gpytorch.means.Mean,
    noise: Gaussian,
    rows: Dataset,
    held: Dataset,
    count: int | None,
    seed: int,
    repeats: PureError,
) -> Trial:
    """Score a mix at the best factors for its variance and its noise. The state is that noise and the points.

    One eigendecomposition gives the predictions at every ratio of the two. The plain GP is scored as it is.

    Args:
        mix: The candidate.
        kernel: Its kernel on the rows' columns.
        mean: The prior mean.
        noise: The plain GP's noise, which also says how much noisier rows with missing cells are.
        rows: The network's training rows.
        held: The others.
        count: How many inducing points; `None` for the exact GP.
        seed: Chooses the points.
        repeats: The scatter at equal inputs. Held-out rows are all at new ones, where noise looks like ignorance.
    """
    prior = diagonal(kernel, rows.x[:ROWS_AT_ONCE]).mean()
    own, new = ((noise(part.x) if part.noise is None else part.noise).clamp_min(1e-10 * prior) for part in (rows, held))
    learned = noise.learned and rows.noise is None
    if count is None:
        points, lower = rows.x, factor_at(kernel, rows.x)
    else:
        points, lower = choose_points(kernel, rows, count, torch.Generator().manual_seed(seed))
    gram, shift, missed = torch.zeros_like(lower), lower.new_zeros(len(lower)), lower.new_zeros(())
    for part in linalg.blocks(len(rows.x), ROWS_AT_ONCE):
        x, scale = rows.x[part], (rows.weights[part] / own[part]).sqrt()
        if count is None:
            phi = lower[part].T.clone()
        else:
            phi, unexplained = project(kernel, points, lower, x)
            missed += unexplained @ rows.weights[part] / rows.weights.sum()
        add_outer(gram, phi.mul_(scale))
        shift += phi @ (scale * (rows.y[part] - mean(x)))
    values, vectors = torch.linalg.eigh(gram)
    phi, unexplained = project(kernel, points, lower, held.x)
    phi = vectors.T @ phi

    # Each ratio multiplies the noise while the kernel stays. Then a factor multiplies both.
    ratios = prior.new_ones(1) if not mix.share else _RATIOS.to(prior) * prior / own.mean()
    if mix.share and not learned:
        least, most = map(math.log, _FACTORS)
        ratios = 1 / torch.linspace(least, most, 20, dtype=prior.dtype, device=prior.device).exp()
    effective = (ratios + missed / own.mean())[:, None]  # as `collapse` counts what the points miss
    shrink = 1 / (values.clamp_min(0) + effective)
    errors = (held.y - mean(held.x) - (shrink * (shift @ vectors)) @ phi).square()
    latent = unexplained + (effective * shrink) @ phi.square()
    variances = latent + ratios[:, None] * new
    factors, weight = 1 / ratios, held.weights.sum()
    if mix.share and learned:
        squares = errors / variances
        likeliest = squares @ held.weights / weight * (1 + _FLATTERY / len(held.y))
        covering = squares.kthvalue(math.ceil(LEAST_COVERED * len(held.y))).values / 1.96**2
        factors = covering.clamp(likeliest, MOST_WIDENING * likeliest).clamp(*_FACTORS)
    variances = factors[:, None] * variances
    scores = -(errors / variances + (2 * math.pi * variances).log()) / 2
    penalties = (factors.log() / _FACTOR_WIDTH).square() / 2 + learned * repeats.penalty(factors * ratios * own.mean())
    best = (scores @ held.weights - penalties).argmax()
    if learned:
        noise = copy.deepcopy(noise)
        noise.raw_variances.data += (factors * ratios)[best].log()
        noise.floor *= (factors * ratios)[best]
    return Trial(mix.times(factors[best].item()), scores[best], (noise, points), (prior / latent[best].median()).item())
