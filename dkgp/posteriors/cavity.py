"""Taking one Gaussian observation back out of a posterior: the cavity distribution of expectation propagation."""

import torch
from torch import Tensor


def cavity(mean: Tensor, variance: Tensor, y: Tensor, noise: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance `(n,)` of values, each without its own observation.

    Args:
        mean: The values' means, given all observations.
        variance: Their variances, likewise.
        y: The observation of each.
        noise: Its noise variance.
        prior: The variances before any observation. The result stays below them, even if `noise` is not quite the
            one that was used.
    """
    tiny = torch.finfo(variance.dtype).tiny
    leverage = variance / noise.clamp_min(tiny)
    rest = torch.maximum(1 - leverage, variance / prior.clamp_min(tiny)).clamp(tiny, 1)
    return mean + (mean - y) * (leverage.clamp_max(1) / rest), variance / rest


def places(rows: Tensor, among: Tensor) -> Tensor:
    """Return for each of `rows` `(n, d)` the index of an equal row in `among` `(k, d)`, or -1."""
    kinds = torch.unique(torch.cat([among, rows]).detach(), dim=0, return_inverse=True)[1]
    index = torch.arange(len(among), device=rows.device)
    return kinds.new_full(kinds.shape, -1).scatter_reduce(0, kinds[: len(among)], index, "amax")[kinds[len(among) :]]


def observation_places(rows: tuple[Tensor, Tensor, Tensor], among: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Return the `places` of observations (x, y, noise). Noise variances may differ by rounding."""
    tables = (torch.column_stack([x, y, noise.log().float()]) for x, y, noise in (rows, among))
    return places(*tables)
