"""Broadcasting over leading batch dimensions, and working through them in bounded memory."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from dkgp.linalg.tiles import blocks

_AT_ONCE = 2**21


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """Broadcast shapes, or raise `ValueError`. `torch.broadcast_shapes` would first spend half a second on imports."""
    return torch.Size(np.broadcast_shapes(*map(tuple, shapes)))


def concatenate(parts: Sequence[Tensor], dim: int, core: int) -> Tensor:
    """Concatenate along `dim`, after broadcasting every dimension but the last `core`."""
    batch = broadcast(*(part.shape[: part.ndim - core] for part in parts))
    return torch.cat([part.expand(*batch, *part.shape[part.ndim - core :]) for part in parts], dim)


def in_rows(parts: Iterable[Tensor], total: int) -> Tensor:
    """Concatenate parts into `total` rows as they are made. A list of them all would fragment the memory."""
    result, done = None, 0
    for part in parts:
        if len(part) == total:
            return part
        result = part.new_empty(total, *part.shape[1:]) if result is None else result
        result[done : (done := done + len(part))] = part
    assert result is not None
    return result


def pointwise(function: Callable[..., Tensor], *tensors: Tensor, width: int, core: int = 0) -> Tensor:
    """Compute `function(*tensors)` in bounded memory, for a function that treats each point by itself.

    Args:
        function: Its result has the tensors' leading dimensions, and may have more after those.
        tensors: Their dimensions before the last `core` index the points, and broadcast.
        width: How many numbers the function's largest temporary has for each point.
        core: The number of dimensions that belong to one point.
    """
    batch = broadcast(*(one.shape[: one.ndim - core] for one in tensors))
    if not batch or batch.numel() * width <= _AT_ONCE:
        return function(*tensors)
    whole = [one.expand(*batch, *one.shape[one.ndim - core :]) for one in tensors]
    if (most := _AT_ONCE // (width * batch[1:].numel())) or len(batch) == 1:
        return in_rows((function(*(one[part] for one in whole)) for part in blocks(batch[0], most)), batch[0])
    entries = ([one[i] for one in whole] for i in range(batch[0]))
    return in_rows((pointwise(function, *entry, width=width, core=core)[None] for entry in entries), batch[0])
