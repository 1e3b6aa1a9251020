"""Choosing a suggestion's fidelity, by its expected improvement for its cost (Huang et al. 2006)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp.bo.beliefs import Belief

_AT_ONCE = 64


def log_shares(beliefs: Sequence[Belief], codes: Tensor, cheaper: Tensor) -> Tensor:
    """What measuring each of the `cheaper` points teaches about its twin in `codes`, beside measuring that itself.

    It is the logarithm of the ratio of the variances that the two would remove, on average over the outcomes.
    """
    found = []
    for own, other in zip(codes.split(_AT_ONCE), cheaper.split(_AT_ONCE), strict=True):
        shares = []
        for belief in beliefs:
            covariance, noise = belief.joint(torch.cat([own, other]))
            variances = covariance.diagonal(dim1=1, dim2=2).clamp_min(1e-13)
            shared = torch.cat([variances[:, : len(own)], covariance.diagonal(len(own), 1, 2)], 1)
            direct, indirect = (shared.square() / (variances + noise)).mean(0).chunk(2)
            shares.append((indirect / direct).clamp(1e-12, 1))
        found.append(torch.stack(shares).mean(0).log())
    return torch.cat(found)
