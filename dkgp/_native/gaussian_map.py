"""The normalised Gaussian map in one pass over a large float32 block on a CPU, where torch would take five."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dkgp._native.builder import build

_LEAST_ENTRIES, _MOST_COLUMNS = 2**15, 2**14


@cache
def _library() -> Any:
    return build("gaussian_map")


def suits(a: Tensor, g: Tensor, b: Tensor) -> bool:
    """Return whether the C loops serve inner products g `(..., m)` with lengths a `(..., 1)` and b `(m,)`."""
    shaped = b.shape == g.shape[-1:] and a.shape == (*g.shape[:-1], 1) and g.numel() >= _LEAST_ENTRIES
    plain = all(type(part) is Tensor and part.is_cpu and part.dtype == torch.float32 for part in (a, g, b))
    return shaped and plain and len(b) <= _MOST_COLUMNS and _library() is not None


def values(a: Tensor, g: Tensor, b: Tensor) -> Tensor:
    """Return a b exp(g / (a b) − 1), shaped as g."""
    _call(_library().values, a, g, b, out := g.new_empty(g.shape))
    return out


def gradients(a: Tensor, g: Tensor, b: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients with respect to a, g and b, given `grad`, the gradient with respect to the values."""
    of_a, of_g, of_b = a.new_empty(a.shape), g.new_empty(g.shape), b.new_empty(torch.get_num_threads(), len(b))
    _call(_library().gradients, a, g, b, grad, of_a, of_g, of_b)
    return of_a, of_g, of_b.sum(0)


def _call(function: Any, a: Tensor, g: Tensor, b: Tensor, *others: Tensor) -> None:
    tensors = [part.contiguous() for part in (a, g, b, b.reciprocal(), *others)]
    sizes = a.numel(), len(b), torch.get_num_threads()
    function(*(ctypes.c_void_p(part.data_ptr()) for part in tensors), *map(ctypes.c_long, sizes))
