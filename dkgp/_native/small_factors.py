"""Cholesky factors of a batch of small float64 matrices on a CPU, on all threads."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dkgp._native.builder import build

# Less work is not worth a compiler, and on a larger matrix LAPACK is as fast.
_LEAST_ENTRIES, _LARGEST = 2**16, 400


@cache
def _library() -> Any:
    return build("small_factors")


def suits(matrices: Tensor) -> bool:
    """Return whether the C loops serve these matrices `(b, s, s)`."""
    plain = type(matrices) is Tensor and matrices.is_cpu and matrices.dtype == torch.float64
    return plain and matrices.numel() >= _LEAST_ENTRIES and matrices.shape[1] <= _LARGEST and _library() is not None


def lower_factors(matrices: Tensor) -> Tensor:
    """Return the lower factors of symmetric matrices `(b, s, s)`. One that fails has NaN on its diagonal."""
    out = matrices.clone(memory_format=torch.contiguous_format)
    sizes = *out.shape[:2], torch.get_num_threads()
    _library().factors(ctypes.c_void_p(out.data_ptr()), *map(ctypes.c_long, sizes))
    return out.mT
