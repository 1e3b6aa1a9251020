"""Leading batch dimensions."""

from collections.abc import Sequence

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
