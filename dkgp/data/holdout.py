"""The rows that are kept from a learner of features, so that they can judge it."""

import math

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.dataset import Dataset
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.classes import Classes
from dkgp.runtime import ranks

# With fewer rows there are too few to hold out.
_FEWEST_ROWS = 10
_RARE_CLASS = 5


def split(
    rows: Dataset, keys: Tensor, likelihood: Likelihood, seed: int, seen: Tensor | None, needed: bool
) -> tuple[Tensor, Tensor]:
    """Training and held-out rows, in random order: a fifth of few rows, falling to a twentieth of many.

    `keys` are the rows' `fingerprints`, and `seen` those of the rows that an earlier fit trained on.
    """
    total = ranks.count(len(keys))
    order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(seed)).to(keys.device)
    size = max(min(total // 5, 400 + total // 30), min(total // 20, 5000))
    size = math.ceil(min(size, ranks.SAMPLE_ROWS) * len(keys) / total) if ranks.active() else size
    if not needed or total < _FEWEST_ROWS:
        return order, order[:0]
    unseen = order if seen is None else order[~torch.isin(keys[order], seen)]
    if isinstance(likelihood, Classes):  # the learner must see a rare class
        labels = rows.y.long()
        ranks.add_up(counts := labels.bincount(minlength=likelihood.n_classes))
        unseen = unseen[counts[labels[unseen]] >= _RARE_CLASS]
    held = torch.isin(keys[order], *ranks.joined([keys[unseen[:size]]]))  # with any other readings at the same inputs
    return (order, order[:0]) if ranks.count(bool(held.all())) else (order[~held], order[held])


def judges(rows: Dataset, held: Tensor) -> Dataset | None:
    """The held-out rows of all ranks, if there are any."""
    return rows.take(held).gather() if ranks.count(len(held)) else None


def trained_on(keys: Tensor, seen: Tensor | None) -> Tensor:
    """The fingerprints that a fit and any earlier one have learned from, on all ranks."""
    (keys,) = ranks.joined([keys])
    return keys if seen is None else torch.cat([seen, keys]).unique()


def can_judge(keys: Tensor, seen: Tensor) -> bool:
    """Whether enough of these rows are new to an earlier fit for it to go on."""
    new, total = ranks.summed(int((~torch.isin(keys, seen.to(keys.device))).sum()), len(keys))
    return new >= max(2, min(total // 10, 100))


def fingerprints(x: Tensor) -> Tensor:
    """A whole number for each row, which equal rows share and others almost never do."""
    width = x[0].numel()
    odd = 2 * torch.randint(2**61, (width,), generator=torch.Generator().manual_seed(0)).to(x.device) + 1

    def mixed(rows: Tensor) -> Tensor:
        bits = (rows.flatten(1).double() + 0.0).view(torch.int64)
        return ((bits ^ (bits >> 32)) * odd).sum(1)

    return linalg.in_rows((mixed(x[part]) for part in linalg.blocks(len(x), 2**20 // width)), len(x))
