"""The rows that the check looks at: a bounded number, whatever their order, with copies counted once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.holdout import fingerprints


@dataclass(frozen=True, eq=False)
class Sample:
    """Some of the rows of a fit, in a random order.

    Attributes:
        index: Their places among the rows.
        removed: The weight to take out of the posterior with each, which includes that of its copies.
        weights: How much each counts in the check.
    """

    index: Tensor
    removed: Tensor
    weights: Tensor


def sample(rows: Dataset, most: int) -> Sample:
    """Return up to `most` rows. Equal rows are one reading, unless they may be equal by chance, as counts are."""
    x, y = rows.x.flatten(1), rows.y.reshape(len(rows.y), -1).nan_to_num()
    inputs = fingerprints(x[:, :: 1 + x.shape[1] // 64] if rows.x.ndim > 2 else x)
    known = y if rows.noise is None else torch.cat([y, rows.noise.reshape(len(y), -1).nan_to_num()], 1)
    keys, order = (inputs * 31 + fingerprints(known)).sort()
    kind, copies = keys.unique_consecutive(return_inverse=True, return_counts=True)[1:]
    first = copies.cumsum(0) - copies
    weight = rows.weights.new_zeros(len(copies)).index_add_(0, kind, rows.weights[order])
    place, targets = inputs[order[first]].unique(return_inverse=True, return_counts=True)[1:]
    alone, repeats = targets[place] == 1, int(copies.min())
    single = alone & bool((y != y.round()).any())
    readings = torch.where(single, 1, -(-copies // repeats))
    removed = torch.where(alone, weight / readings, (weight / readings).clamp_max(repeats))
    counted = torch.where(single, weight.clamp_max(1), weight / readings)
    kept = (torch.arange(len(keys), device=keys.device) - first[kind] < readings[kind]).nonzero()[:, 0]
    kept = kept[torch.randperm(len(kept), generator=torch.Generator().manual_seed(0))[:most].to(kept.device)]
    return Sample(order[kept], removed[kind[kept]], counted[kind[kept]])
