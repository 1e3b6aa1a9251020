"""Adding rows to a process, so that none is forgotten where the inducing points cannot hold it."""

import torch
from torch import Tensor

from dkgp.kernels.evaluation import diagonal, terms
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing
from dkgp.posteriors.innovations import innovations
from dkgp.posteriors.neighbors import Neighbors, merged
from dkgp.posteriors.process import LEAST_NOISE, Conditioned, Updated

_NEIGHBORS = 64
# The points hold a row if what they miss of it is below its noise, and below this share of its prior variance.
_MISSED = 0.01


def with_rows(process: Updated, x: Tensor, y: Tensor, noise: Tensor) -> Updated:
    """Return `process.condition(x, y, noise)`, unless that would fold rows into inducing points that miss them.

    Such rows, and all that follow them, are kept as neighbours beside the points.
    """
    base, rows = process, [x, y, noise]
    if isinstance(process, Conditioned) and not process.batch_shape and x.ndim - 1 == y.ndim == noise.ndim == 1:
        earlier = process.points, process.y, process.noise
        base, rows = process.parent, [torch.cat(pair) for pair in zip(earlier, rows, strict=True)]  # type: ignore[assignment]
    if (
        isinstance(base, Inducing)
        and not base.batch_shape
        and base.is_bulk(*rows)
        and not _holds(base, rows[0], rows[2])
    ):
        return _beside(base, *rows)
    return process.condition(x, y, noise)


def _holds(basis: Inducing, x: Tensor, noise: Tensor) -> bool:
    for some, given in zip(x.split(ROWS_AT_ONCE), noise.split(ROWS_AT_ONCE), strict=True):
        prior = diagonal(basis.parent.kernel, some)
        if (basis.unexplained(some) > given.clamp(1e3 * LEAST_NOISE * prior, _MISSED * prior)).any():
            return False
    return True


def _beside(basis: Inducing, x: Tensor, y: Tensor, noise: Tensor) -> Neighbors:
    prior = basis.parent
    rows = merged(x, y, noise.clamp_min(LEAST_NOISE * diagonal(prior.kernel, x)))
    process = Neighbors(prior, *rows, _NEIGHBORS)
    blocks = ordered_blocks(process.metrics, process.points, 2 * _NEIGHBORS)
    found = innovations(prior.kernel, process.points, process.residual, process.noise, blocks, basis)
    return process.but(basis=found.basis, is_added=True, carried=list(range(len(terms(prior.kernel)))))
