"""Whole functions from the nearest-neighbour GP, by Matheron's rule with the neighbours' weights.

A function g and a noise for each row are drawn from the prior. The error that kriging makes on them has the law of
its error on the data, so it is added to the prediction.
"""

from collections.abc import Callable

import torch
from gpytorch.kernels import AdditiveKernel
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.kernels.evaluation import terms
from dkgp.kernels.features import Features, features, nearby
from dkgp.kernels.geographic import on_earth
from dkgp.posteriors.neighbors import Kriging, Neighbors
from dkgp.predictive.limits import require_paths

_PROBES, _POINTS_AT_ONCE, _ENTRIES = 32, 256, 2**22
_KNOWN_ROWS = 4096

Function = Callable[[Tensor], Tensor]


def local_draws(
    process: Neighbors, n: int, generator: torch.Generator, check: Callable[[Tensor, Tensor], None]
) -> tuple[Function, float]:
    """Draw n functions. Return their map from `(..., m, d)` to `(..., m, n)`, and the relative error of their spread.

    `check` is shown the points and their features, if those hold only around the data.
    """
    rows, basis = process.points, process.basis
    some_rows = rows[:: 1 + len(rows) // _KNOWN_ROWS]
    shared, rest = _bases(process, some_rows, generator)
    widths = [one.map(rows[:1]).shape[-1] for one in (shared, rest)]
    require_paths(n, 8 * (sum(widths) + 2 * len(rows)), 8 * len(rows), rows.device)

    def normal(count: int) -> Tensor:
        return standard_normal(count, n, like=rows, generator=generator)

    def feature_map(x: Tensor) -> Tensor:
        return torch.cat([shared.map(x), rest.map(x)], -1)

    weights, noise = normal(sum(widths)), process.noise.sqrt()[:, None] * normal(len(rows))
    # The whitened inducing values of each feature. Their part of g gives way to a draw from their posterior.
    held = rows.new_zeros(0, widths[0]) if basis is None else basis.whiten(shared.map(basis.points))
    drawn, fresh = held @ weights[: widths[0]], normal(len(held))
    # Each row's noisy value of g is computed when it is first a neighbour.
    table, known = torch.empty_like(noise), torch.zeros_like(process.noise, dtype=torch.bool)

    def piece(x: Tensor) -> Tensor:
        found, own = process.krige(x, weights=True), feature_map(x)
        if shared.local or rest.local:
            check(x, own)
        needed = found.index.unique()
        for some in needed[~known[needed]].split(_POINTS_AT_ONCE):
            table[some] = feature_map(rows[some]) @ weights + noise[some]
            known[some] = True
        error = own @ weights - (found.weights[:, None] @ table[found.index])[:, 0]
        return (process.parent.mean(x) + found.mean)[:, None] + error - found.missed @ drawn + found.doubt @ fresh

    def values(x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        parts = linalg.blocks(len(flat), min(_POINTS_AT_ONCE, _ENTRIES // (n * min(process.count, len(rows)))))
        return torch.cat([piece(flat[part]) for part in parts]).unflatten(0, x.shape[:-1])

    with torch.no_grad():
        probes = on_earth(process.parent.kernel, nearby(some_rows, _PROBES, 0.05, generator))
        return values, _error(process, process.krige(probes, weights=True), probes, feature_map, held)


def _bases(process: Neighbors, x: Tensor, generator: torch.Generator) -> list[Features]:
    """Return features for the terms that the inducing points carry, and for the others."""
    every, none = list(enumerate(terms(process.parent.kernel))), Features(lambda q: q[..., :0])
    groups = ([term for i, term in every if (i in process.carried) == carried] for carried in (True, False))
    return [features(AdditiveKernel(*group), x, generator) if group else none for group in groups]


def _error(process: Neighbors, found: Kriging, probes: Tensor, feature_map: Function, held: Tensor) -> float:
    """Return the relative error of the paths' standard deviation, which has a closed form, at the probes."""
    kriged = [w @ feature_map(process.points[i]) for w, i in zip(found.weights, found.index, strict=True)]
    missed = feature_map(probes) - torch.stack(kriged)
    missed[:, : held.shape[1]] -= found.missed @ held
    variance = (
        missed.square().sum(1) + (found.weights**2 * process.noise[found.index]).sum(1) + found.doubt.square().sum(1)
    )
    rounding = 1e-12 * process.parent.moments(probes)[1] + torch.finfo(variance.dtype).tiny
    return (((variance + rounding) / (found.variance + rounding)).sqrt() - 1).square().mean().sqrt().item()
