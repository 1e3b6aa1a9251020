"""Whole functions from an exact posterior, by Matheron's rule (Wilson et al. 2020).

A function g is drawn from the prior through finite features, and corrected by the data:
f(x) = posterior mean + g(x) − k(x, X) C⁻¹ (g(X) + noise).
"""

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.kernels.features import features, nearby
from dkgp.predictive import SamplePaths

if TYPE_CHECKING:
    from dkgp.models.gp.posterior import ExactPosterior

_POOR = 0.25
_PROBES = 64
_POINTS_AT_ONCE = 256
_REMEDY = "For exact draws at a fixed set of points, use posterior(x, joint=True, latent=True).sample(n)."


def draw_paths(posterior: "ExactPosterior", n: int, generator: torch.Generator) -> SamplePaths:
    """n functions, and the error that the finite features cause in their spread."""
    kernel, known, factor = posterior._kernel, posterior._x, posterior._factor
    basis = features(kernel, posterior._known_inputs, generator)
    at_known, spread = basis.map(known), posterior._added.sqrt()[..., None]
    weights = standard_normal(at_known.shape[-1], n, like=known, generator=generator)
    observed = at_known @ weights + spread * standard_normal(posterior.n_rows, n, like=known, generator=generator)
    correction = posterior._alpha - factor.solve_transposed(factor.solve(observed))

    def values(x: Tensor) -> Tensor:
        pieces = []
        for part in linalg.blocks(x.shape[-2], _POINTS_AT_ONCE):
            points = x[..., part, :]
            phi = basis.map(points)
            if basis.local:
                _check_reach(phi, diagonal(kernel, points))
            update = cross(kernel, known, points).mT @ correction
            pieces.append(posterior._prior_mean(points)[..., None] + phi @ weights + update)
        return torch.cat(pieces, -2)

    with torch.no_grad():
        probes = nearby(posterior._known_inputs, _PROBES, 0.05, generator)
        _, exact, whitened = posterior._moments(probes)
        influence = factor.solve_transposed(whitened)
        variance = (basis.map(probes) - influence.mT @ at_known).square().sum(-1) + (influence * spread).square().sum(
            -2
        )
        rounding = 1e-12 * diagonal(kernel, probes) + torch.finfo(exact.dtype).tiny
        error = (((variance + rounding) / (exact + rounding)).sqrt() - 1).square().mean().sqrt().item()
    if error > _POOR:
        message = f"The spread of these sample paths is off by about {error:.0%}. {_REMEDY}"
        warnings.warn(message, AccuracyWarning, stacklevel=4)
    return SamplePaths(lambda x: posterior._in_chunks(values, x).movedim(-1, 0), error)


def _check_reach(phi: Tensor, prior_variance: Tensor) -> None:
    """A Nyström basis fades away from its landmarks, where paths would look more certain than they are."""
    missing = 1 - phi.detach().square().sum(-1) / prior_variance.detach()
    if (missing > _POOR).any():
        warnings.warn(
            f"Some points are far from the data, where these sample paths lack over {_POOR:.0%} of the "
            f"prior's variance. {_REMEDY}",
            AccuracyWarning,
            stacklevel=2,
        )
