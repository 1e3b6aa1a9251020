"""More inducing points for a batch of draws, where added rows lie beyond the reach of those that they have."""

import math

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors.process import Prior

# The most numbers in the factor of all draws, which bounds the cost of an update. With 32 draws it allows 512 points.
_MOST_ENTRIES, _MOST_POINTS = 2**23, 1024
# A row needs no point once the variance that is missed there is below this share of its noise, or of the prior's.
_OF_NOISE, _OF_PRIOR = 0.1, 1e-4
_JITTER = 1e-8
# Rows are lost if the points miss this share of their variance.
_POOR_COVERAGE = 0.5


def further_points(prior: Prior, x: Tensor, phi: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Choose rows as points by a pivoted Cholesky factorisation, whose pivots all n draws share.

    Args:
        prior: The prior.
        x: The k rows under each draw, `(n, k, r)`.
        phi: Their whitened features at the m points so far, `(n, m, k)`.
        noise: Their noise variances, which broadcast to `(n, k)`.

    Returns:
        The indices `(j,)` of the chosen rows, the further features of all rows `(n, j, k)`, and the corner `(n, j, j)`
        by which the points' Cholesky factor grows.
    """
    variance, (draws, count, size) = prior.moments(x)[1], phi.shape
    missed, enough = variance - phi.square().sum(-2), torch.maximum(_OF_NOISE * noise, _OF_PRIOR * variance)
    room = max(0, min(size, min(_MOST_POINTS, math.isqrt(_MOST_ENTRIES // draws)) - count))
    features, roots = phi.new_zeros(draws, room, size), phi.new_zeros(draws, room)
    chosen: list[int] = []
    for j in range(room):
        need, i = (missed / enough).nan_to_num().mean(0).max(0)
        if need <= 1:
            break
        column = prior.covariance(x[:, i, None], x) - phi[..., i, None].mT @ phi
        column -= features[:, :j, i, None].mT @ features[:, :j]
        roots[:, j] = (missed[:, i].clamp_min(0) + _JITTER * variance[:, i]).sqrt()
        features[:, j] = column[:, 0] / roots[:, j, None]
        missed -= features[:, j].square()
        chosen.append(int(i))
    if len(chosen) == room and ((missed / variance).mean(0) > _POOR_COVERAGE).float().mean() > 0.1:
        warn(
            f"The added rows lie beyond the reach of the {count + room:,} inducing points, which is the most that they "
            "can grow to, so much of what those rows say is lost. Fit again on all rows.",
            AccuracyWarning,
        )
    index, features = torch.tensor(chosen, dtype=torch.long, device=x.device), features[:, : len(chosen)]
    return index, features, features[..., index].mT.tril(-1) + roots[:, : len(chosen)].diag_embed()
