"""Whole functions from a process, by Matheron's rule (Wilson et al. 2020).

A function g is drawn from the parent, and then corrected by what is known at the points P:
f(x) = g(x) + k(x, P) (α − solve(g(P) − mean(P) + disturbance)). The prior's draws use finite features.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.features import Features, features, nearby
from dkgp.kernels.geographic import on_earth
from dkgp.posteriors.effects import Effects
from dkgp.posteriors.local_paths import local_draws
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Dense, Prior, Updated, prior_of
from dkgp.predictive.limits import require_paths

_POOR = 0.25
_PROBES = 64
_POINTS_AT_ONCE = 256
_REMEDY = "For exact draws at a fixed set of points, use posterior(x, joint=True, latent=True).sample(n)."


class Draws(NamedTuple):
    """n functions as a map from `(..., m, d)` to `(..., m, n)`, and the relative error of their spread."""

    values: Callable[[Tensor], Tensor]
    error: float


def draw(process: Updated, n: int, generator: torch.Generator, batch: tuple[int, ...] = ()) -> Draws:
    """Draw functions from a process, and warn if their standard deviation is far from the process's.

    Args:
        process: The posterior process.
        n: The number of functions.
        generator: The source of randomness.
        batch: Leading dimensions along which the functions are independent.
    """
    parent, points = process.parent, process.points
    if isinstance(process, Neighbors):
        kernel = process.parent.kernel
        values, error = local_draws(process, n, generator, lambda x, phi: _check_reach(phi, diagonal(kernel, x)))
        return Draws(values, announced(error))
    if isinstance(process, Effects):
        return Draws(process.paths(n, generator, batch), 0.0)
    assert isinstance(process, Dense)
    if isinstance(parent, Updated):
        _require_room(process, 0, n, batch)
        before, error = draw(parent, n, generator, batch)
    else:
        prior = prior_of(parent)
        basis = features(prior.kernel, process.known_inputs, generator)
        _require_room(process, basis.map(points[..., :1, :]).shape[-1], n, batch)
        before = _from_prior(prior, basis, points, n, generator, batch)
        error = announced(_error(process, basis, generator))
    normal = standard_normal(*batch, points.shape[-2], n, like=points, generator=generator)
    correction = process.alpha - process.solve(
        before(points) - parent.mean(points)[..., None] + process.disturbance(normal)
    )
    return Draws(lambda x: before(x) + parent.covariance(points, x).mT @ correction, error)


def announced(error: float) -> float:
    """Return the relative error of some paths' spread, with a warning if it is large."""
    if error > _POOR:
        warn(f"The spread of these sample paths is off by about {error:.0%}. {_REMEDY}", AccuracyWarning)
    return error


def _require_room(process: Dense, features: int, n: int, batch: tuple[int, ...]) -> None:
    """Refuse paths that cannot fit. Each keeps a weight for each feature and point, and needs three more a point."""
    values = math.prod(linalg.broadcast(process.alpha.shape[:-2], batch)) * process.points.shape[-2]
    require_paths(n, 8 * (math.prod(batch) * features + values), 24 * values, process.points.device)


def _from_prior(
    prior: Prior, basis: Features, like: Tensor, n: int, generator: torch.Generator, batch: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    weights = standard_normal(*batch, basis.map(like[..., :1, :]).shape[-1], n, like=like, generator=generator)

    def piece(x: Tensor) -> Tensor:
        phi = basis.map(x)
        if basis.local:
            _check_reach(phi, diagonal(prior.kernel, x))
        return prior.mean(x)[..., None] + phi @ weights

    return lambda x: torch.cat([piece(x[..., part, :]) for part in _pieces(x)], -2)


def _pieces(x: Tensor) -> list[slice]:
    return linalg.blocks(x.shape[-2], max(16, _POINTS_AT_ONCE // max(1, x.shape[:-2].numel())))


@torch.no_grad()
def _error(process: Dense, basis: Features, generator: torch.Generator) -> float:
    """Return the relative error of the paths' standard deviation, which has a closed form, at probe points."""
    points = process.points
    probes = on_earth(prior_of(process).kernel, nearby(process.known_inputs, _PROBES, 0.05, generator))
    influence, missed = process.solve(process.parent.covariance(points, probes)), basis.map(probes)
    for part in _pieces(points):
        missed = missed - influence[..., part, :].mT @ basis.map(points[..., part, :])
    variance = missed.square().sum(-1) + process.disturbance(influence, transposed=True).square().sum(-2)
    rounding = 1e-12 * process.parent.moments(probes)[1] + torch.finfo(variance.dtype).tiny
    ratio = (variance + rounding) / (process.moments(probes)[1] + rounding)
    return (ratio.sqrt() - 1).square().mean().sqrt().item()


def _check_reach(phi: Tensor, prior_variance: Tensor) -> None:
    """Warn at points where a Nyström basis has faded, so that paths would look more certain than they are."""
    missing = 1 - phi.detach().square().sum(-1) / prior_variance.detach()
    if (missing > _POOR).any():
        warn(
            f"Some points are far from the data, where these sample paths lack over {_POOR:.0%} of the "
            f"prior's variance. {_REMEDY}",
            AccuracyWarning,
        )
