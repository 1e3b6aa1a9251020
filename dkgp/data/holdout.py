"""Validation rows: those that are kept from a learner of features, to stop it and to calibrate it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.dataset import Dataset
from dkgp.runtime import ranks

# With fewer rows there are too few to hold out.
_FEWEST_ROWS = 10
_RARE_CLASS = 5
# Held-out rows change the variances only as far as they outweigh this many rows that ask for no change.
_PSEUDO_COUNT = 4.0
# With heavy tails, the likeliest 95% intervals hold too few rows. Their variance may rise until they hold this share.
LEAST_COVERED, MOST_WIDENING = 0.94, 1.3


class Split(NamedTuple):
    """A division of one shard's rows.

    Attributes:
        training: The indices of the training rows, in random order.
        held: Those of the held-out rows.
        seen: The fingerprints of the rows of all shards that this fit and any earlier one train on.
    """

    training: Tensor
    held: Tensor
    seen: Tensor

    def validation(self, data: Dataset) -> Dataset | None:
        """Return the held-out rows of all shards, if there are any."""
        return data.take(self.held).gather() if ranks.count(len(self.held)) else None


def split(
    data: Dataset, likelihood: Any, seed: int, seen: Tensor | None, needed: bool, keys: Tensor | None = None
) -> Split:
    """Hold out a fifth of few rows, falling to a twentieth of many.

    Args:
        data: The rows of one output.
        likelihood: That output's. A classifier's rare classes stay in training.
        seed: Chooses the rows.
        seen: The fingerprints of the rows that an earlier fit trained on, which are never held out.
        needed: If false, no rows are held out.
        keys: The rows' fingerprints, if not those of their inputs as they are.
    """
    keys, seen = fingerprints(data.x) if keys is None else keys, None if seen is None else seen.to(data.x.device)
    total, order = data.size(), torch.randperm(len(keys), generator=torch.Generator().manual_seed(seed)).to(keys.device)
    size = max(min(total // 5, 400 + total // 30), min(total // 20, 5000))
    size = math.ceil(min(size, ranks.SAMPLE_ROWS) * len(keys) / total) if ranks.active() else size
    held = torch.zeros_like(order, dtype=torch.bool)
    if needed and total >= _FEWEST_ROWS:
        unseen = order if seen is None else order[~torch.isin(keys[order], seen)]
        if likelihood.is_classifier:
            labels = data.y.long()
            data.reduce(counts := labels.bincount(minlength=likelihood.n_classes))
            unseen = unseen[counts[labels[unseen]] >= _RARE_CLASS]
        chosen = torch.isin(keys[order], *ranks.joined([keys[unseen[:size]]]))  # with other readings at those inputs
        held = held if ranks.count(bool(chosen.all())) else chosen
    (trained,) = ranks.joined([keys[order[~held]]])
    return Split(order[~held], order[held], trained if seen is None else torch.cat([seen, trained]).unique())


def has_new_rows(data: Dataset, seen: Tensor) -> bool:
    """Return whether enough rows are new to an earlier fit to validate a warm start."""
    new, total = data.total(int((~torch.isin(fingerprints(data.x), seen.to(data.x.device))).sum()), len(data.x))
    return new >= max(2, min(total // 10, 100))


def variance_factor(squares: Tensor, weights: Tensor) -> float:
    """Return the factor on predictive variances that held-out rows ask for, by their squared standardised errors."""
    likeliest = ((weights @ squares + _PSEUDO_COUNT) / (weights.sum() + _PSEUDO_COUNT)).item()
    covering = squares.quantile(LEAST_COVERED).item() / 1.96**2
    return min(max(likeliest, covering), MOST_WIDENING * likeliest)


def fingerprints(x: Tensor) -> Tensor:
    """Return a whole number for each row, which equal rows share and others almost never do."""
    width = x[0].numel()
    odd = 2 * torch.randint(2**61, (width,), generator=torch.Generator().manual_seed(0)).to(x.device) + 1

    def mixed(rows: Tensor) -> Tensor:
        bits = (rows.flatten(1).double() + 0.0).view(torch.int64)
        return ((bits ^ (bits >> 32)) * odd).sum(1)

    return linalg.in_rows((mixed(x[part]) for part in linalg.blocks(len(x), 2**20 // width)), len(x))
