"""The prior mean of a latent function behind a link.

The Gaussian fit that starts a model sees targets such as log y, whose mean is not log E[y]. A flexible kernel makes up
the difference at a price in evidence, and a linear one cannot. Under low noise, Adam's steps are too coarse for it.
"""

import math

import torch
from gpytorch.means import Mean
from torch import Tensor
from torch.nn.functional import pad

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import linear_form
from dkgp.gp.variational import Latents, Sites, Weights
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.inducing import ROWS_AT_ONCE
from dkgp.predictive.quadrature import rising_root
from dkgp.runtime import Budget

# The precision of the weak prior on the mean's standardised coefficients, which the data may leave open.
_PRECISION = 0.25
# The steps end once one is expected to gain fewer nats than this.
_TOLERANCE = 0.02
# The step of the differences in the logarithm of the dispersion.
_DIFFERENCE = 0.01
_SHIFT_ROWS, _SHIFT_WIDTH, _LARGEST_SHIFT = 20_000, 3.0, 100.0


@torch.no_grad()
def fit_mean(
    group: Latents, likelihood: Likelihood, rows: Dataset, most_passes: int, budget: Budget, repeats: float = 1.0
) -> None:
    """Raise an SVGP's ELBO by Fisher scoring: in one of dkgp's own means, the sites and the likelihood's `log_width`.

    Only a regression likelihood with a link and one latent function needs this. Any other model is left as it is.

    Args:
        group: The latent function. It is changed in place.
        likelihood: The likelihood, which is changed too.
        rows: The rows, or this shard's.
        most_passes: The most passes over them.
        budget: No pass starts after its end.
        repeats: How many rows each stands for.
    """
    if not _has_link(likelihood) or (form := linear_form(group.means[0], rows.x[:1])) is None:
        return
    size, move, best, share = len(group.points), form[1], -math.inf, 1.0
    width = rows.y.new_zeros(()) if likelihood.log_width is None else likelihood.log_width

    def place() -> Tensor:
        coefficients = (one.flatten() for one in group.means[0].parameters())
        return torch.cat([Weights.of(group.sites).mean[0], *coefficients, width[None]])

    def go_to(point: Tensor, gram: Tensor) -> None:
        move((point - place())[size:-1])
        width.copy_(point[-1])
        group.keep(Sites(gram[None], (gram @ point[:size] + point[:size])[None]))

    point, gram = place(), group.gram[0]
    step, target, gain = torch.zeros_like(point), gram, 0.0
    precision = torch.cat([point.new_ones(size), point.new_full((len(point) - size - 1,), _PRECISION)])
    for _ in range(most_passes):
        if budget.expired():
            break
        q, trial = Weights.of(group.sites), place()
        (below, total, above), slope, curvature = (repeats * one for one in _pass(group, likelihood, rows, q, width))
        bound = total - q.divergence - _PRECISION * trial[size:-1].square().sum() / 2
        if (agreed := rows.collect(bound.item())[0]) > best:  # rounding must not send the shards different ways
            best, point, gram, share = agreed, trial, group.gram[0], min(1.0, 2 * share)
            slope, target = slope - precision * point[:-1], curvature[:size, :size]
            step = torch.cholesky_solve(slope[:, None], linalg.cholesky(curvature + precision.diag())[0])[:, 0]
            rise, bend = (above - below) / (2 * _DIFFERENCE), (2 * total - above - below) / _DIFFERENCE**2
            # While the mean is far off, the dispersion would only widen to cover its error.
            widening = rise / torch.maximum(bend, rise.abs()).clamp_min(1.0) * (step @ slope < bend.abs())
            gain, step = rows.collect((step @ slope + widening * rise).item() / 2)[0], torch.cat([step, widening[None]])
        else:
            share /= 3
        if not share * gain > _TOLERANCE:
            break
        go_to(point + share * step, gram.lerp(target, share))
    go_to(point, gram)


def _pass(group: Latents, likelihood: Likelihood, rows: Dataset, q: Weights, width: Tensor) -> list[Tensor]:
    """Return the expected log likelihood at three widths, and its slope and curvature in the weights and the mean."""
    totals: list[Tensor] = []
    for part in linalg.blocks(len(rows.x), ROWS_AT_ONCE):
        x, y, weights, noise = rows.take(part)
        phi, form, middle = group.features(x, group.lower), linear_form(group.means[0], x), width.clone()
        assert form is not None
        beliefs, design = Beliefs(y, *group.marginals(x, phi, phi, q), noise), torch.cat([phi, form[0].T])
        expected = y.new_empty(3)
        for i in 0, 2, 1:
            width.copy_(middle + (i - 1) * _DIFFERENCE)
            expected[i] = weights @ likelihood.expected_log_prob(beliefs)
        slope, curvature = (weights * one[:, 0] for one in likelihood.newton(beliefs))
        found = [expected, design @ slope, design * curvature @ design.T]
        totals = [a + b for a, b in zip(totals, found, strict=True)] if totals else found
    rows.reduce(*totals)
    return totals


@torch.no_grad()
def shift_mean(mean: Mean, likelihood: Likelihood, rows: Dataset, latent: Tensor, variance: Tensor) -> Tensor:
    """Add to one of dkgp's own means the constant under which the rows are likeliest, and return that constant.

    It is zero unless the likelihood has a link and one latent function.

    Args:
        mean: The prior mean. It is changed in place.
        likelihood: The likelihood.
        rows: The rows.
        latent: The function's present means at them, `(n, 1)`.
        variance: Its variances there.
    """
    if not _has_link(likelihood) or (form := linear_form(mean, rows.x[:1])) is None:
        return latent.new_zeros(())
    some = slice(None, None, 1 + len(rows.x) // _SHIFT_ROWS)
    (_, y, weights, noise), (design, move) = rows.take(some), form

    def fall(shift: Tensor, _: Tensor) -> Tensor:
        slope, curvature = likelihood.newton(Beliefs(y, latent[some] + shift, variance[some], noise))
        prior = shift / _SHIFT_WIDTH**2  # keeps it finite if every count is zero
        return (prior - weights @ slope) / (weights @ curvature + 1)

    shift = rising_root(fall, y.new_zeros(1), y.new_ones(1), (-_LARGEST_SHIFT, _LARGEST_SHIFT))
    move(pad(shift / design[0, 0], (0, design.shape[1] - 1)))
    return shift[0]


def _has_link(likelihood: Likelihood) -> bool:
    return not (likelihood.is_centered or likelihood.is_classifier or likelihood.n_latent > 1)
