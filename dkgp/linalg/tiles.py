"""Index ranges that cut a matrix into pieces small enough to stay in cache."""

import math
from itertools import pairwise

import torch

_TILE_SIDE = {"cpu": 320}
_ACCELERATOR_TILE_SIDE = 4096


def blocks(length: int, most: int) -> list[slice]:
    """Return slices of nearly equal size, none above `most`, that cover `range(length)`. There is always one."""
    count = max(1, math.ceil(length / max(1, most)))
    return [slice(start, stop) for start, stop in pairwise(length * i // count for i in range(count + 1))]


def lower_tiles(size: int, device: torch.device) -> list[tuple[slice, slice]]:
    """Return the (rows, columns) of square tiles that cover the lower triangle and the diagonal."""
    sides = blocks(size, _TILE_SIDE.get(device.type, _ACCELERATOR_TILE_SIDE))
    return [(rows, columns) for i, rows in enumerate(sides) for columns in sides[: i + 1]]
