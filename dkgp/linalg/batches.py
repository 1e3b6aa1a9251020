"""Leading batch dimensions."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """`torch.broadcast_shapes`, without its half second of imports at first use. Raises `ValueError`."""
    return torch.Size(np.broadcast_shapes(*map(tuple, shapes)))


def concatenate(parts: Sequence[Tensor], dim: int, core: int) -> Tensor:
    """`torch.cat`, after broadcasting every dimension but the last `core`."""
    batch = broadcast(*(part.shape[: part.ndim - core] for part in parts))
    return torch.cat([part.expand(*batch, *part.shape[part.ndim - core :]) for part in parts], dim)


def in_rows(parts: Iterable[Tensor], total: int) -> Tensor:
    """`torch.cat` of parts that are made one by one. Keeping them in a list would fragment the memory between them."""
    result, done = None, 0
    for part in parts:
        if len(part) == total:
            return part
        result = part.new_empty(total, *part.shape[1:]) if result is None else result
        result[done : (done := done + len(part))] = part
    assert result is not None
    return result
