"""A small record of the training rows: their spreads, and hashes by which to know them if they come back."""

import numpy as np
import torch
from torch import Tensor

from dkgp.data.dataset import Dataset
from dkgp.kernels.summary import location_and_scale
from dkgp.runtime import ranks

_KEPT, _COLUMNS, _FEWEST = 128, 16, 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _hashes(x: Tensor, y: Tensor) -> np.ndarray:
    x = x.flatten(1)
    values = torch.cat([x[:, :: 1 + x.shape[1] // _COLUMNS].double(), y.reshape(len(y), -1).double()], 1)
    found = np.zeros(len(values), np.uint64)
    for column in values.detach().cpu().numpy().view(np.uint64).T:
        found = (found ^ column ^ (column >> np.uint64(32))) * _MIXER
        found ^= found >> np.uint64(29)
    return (found >> np.uint64(12)).astype(np.int64)  # few enough bits for any reader of JSON


def of(data: Dataset, is_table: bool) -> tuple[list[float] | None, list[int]]:
    """Return the standard deviation of each column of a table, and the smallest hashes of the rows that occur once.

    A row that repeats may fairly turn up again.
    """
    sample = data.sample()
    x, y, weights, _ = sample.take(slice(None, None, 1 + len(sample.x) // ranks.SAMPLE_ROWS))
    hashes, counts = np.unique(_hashes(x, y), return_counts=True)
    spreads = torch.mul(*location_and_scale(x, weights)[1:]).tolist() if is_table else None
    return spreads, hashes[counts == 1][:_KEPT].tolist()


def were_seen(kept: list[int], x: Tensor, y: Tensor) -> bool:
    """Return whether most of these rows are in the sketch, of those that it can speak for."""
    hashes = _hashes(x, y)
    hashes = hashes if len(kept) < _KEPT else hashes[hashes <= kept[-1]]
    return len(hashes) >= _FEWEST and bool(np.isin(hashes, kept).mean() > 0.6)
