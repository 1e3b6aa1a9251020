"""Building batches of matrices from tiles, each computed from the points of its rows and of its columns."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Points = TypeVar("Points")
Size = tuple[int, ...]

_HUGE = 2**22


def spans(start: int, stop: int, step: int) -> list[slice]:
    """Return slices of length `step` that cover `range(start, stop)`. There is always one."""
    return [slice(i, min(i + step, stop)) for i in range(start, max(stop, start + 1), step)]


def tiles(size: Size, most: Size, symmetric: bool) -> Iterator[tuple[slice, slice, list[slice]]]:
    """Yield slices of the batch and of the columns, with their tiles' rows: from the diagonal down, if symmetric."""
    batch, height, width = (max(1, count) for count in most)
    for entries in spans(0, size[0], batch):
        for columns in spans(0, size[2], width):
            yield entries, columns, spans(columns.start if symmetric else 0, size[1], height)


def assemble(
    left: Callable[[slice, slice], Points],
    right: Callable[[slice, slice], Points],
    tile: Callable[[Points, Points], Sequence[Tensor]],
    size: Size,
    most: Size,
    symmetric: bool,
    unit: int = 1,
) -> list[Tensor]:
    """Build matrices `(batch, n · unit, m · unit)` tile by tile.

    Args:
        left: Given slices of the batch and of the rows, returns what `tile` needs of those points.
        right: Likewise for a slice of the columns.
        tile: Returns a tile of each matrix. On the diagonal of symmetric ones, it may get `right`'s result twice.
        size: `(batch, n, m)`.
        most: The largest size of a tile.
        symmetric: Whether the tiles above the diagonal mirror those below.
        unit: How many rows of a matrix each row stands for.
    """
    results: list[Tensor] = []
    for entries, columns, parts in tiles(size, most, symmetric):
        across, wide = right(entries, columns), slice(unit * columns.start, unit * columns.stop)
        for rows in parts:
            found = tile(across if symmetric and rows == columns else left(entries, rows), across)
            shape, tall = (size[0], unit * size[1], unit * size[2]), slice(unit * rows.start, unit * rows.stop)
            if found[0].shape == shape:
                return [(whole + whole.mT).div_(2) if symmetric else whole for whole in found]
            results = results or [_empty(shape, block) for block in found]
            for result, block in zip(results, found, strict=True):
                result[entries, tall, wide] = block
                if symmetric:
                    result[entries, wide, tall] = block.mT
        for result in results if symmetric else []:
            square = result[entries, wide, wide]
            square.copy_((square + square.mT).div_(2))
    return results


def _empty(shape: Size, like: Tensor) -> Tensor:
    """Allocate a result. A large one comes from NumPy, whose huge pages are several times quicker to touch first."""
    if like.is_cpu and math.prod(shape) >= _HUGE and like.dtype in (torch.float32, torch.float64):
        return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))
    return like.new_empty(shape)
