"""Matrix products for training steps. `@` calls MKL, which on AMD processors takes twice as long as it need.

In float32 oneDNN serves in its place, and for small float64 matrices `products.c`.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dkgp._native.builder import build

# The loops do not block for the cache, so the right-hand matrix must fit in it.
_MOST_RIGHT_ENTRIES = 2**17
# Below this many multiplications, oneDNN's set-up costs more than it saves.
_LEAST_WORK = 2**21
_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, for rows `(..., k)` and a matrix `(k, m)`."""
    plain = rows.is_cpu and rows.dtype == matrix.dtype and type(rows) is Tensor and matrix.ndim == 2
    if not plain or rows.numel() * matrix.shape[1] < _LEAST_WORK:
        return rows @ matrix
    if not (_LINEAR if rows.dtype == torch.float32 else rows.dtype == torch.float64 and _loops()):
        return rows @ matrix
    return _Product.apply(rows, matrix)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        if rows.dtype == torch.float64:
            out = rows.new_empty(*rows.shape[:-1], matrix.shape[1])
            multiply(rows.reshape(1, -1, len(matrix)), matrix[None], out.view(1, -1, matrix.shape[1]))
            return out
        assert _LINEAR is not None
        return _LINEAR(rows.contiguous(), matrix.T.contiguous(), None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, matrix), (for_rows, for_matrix) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            times(grad, matrix.T) if for_rows else None,
            rows.reshape(-1, len(matrix)).T @ grad.reshape(-1, matrix.shape[1]) if for_matrix else None,
        )


@cache
def _loops() -> Any:
    library = build("products")
    return library.multiply if library is not None and library.is_faster() else None


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`torch.bmm`, with no gradient. The result is written to `out`, or with `add` added to it."""
    out = a.new_empty(*a.shape[:2], b.shape[2]) if out is None else out
    plain = all(type(part) is Tensor and part.is_cpu and part.dtype == torch.float64 for part in (a, b, out))
    shaped = b.shape[:2] == a.shape[::2] and out.shape == (*a.shape[:2], b.shape[2]) and out.is_contiguous()
    if not (plain and shaped and b.shape[1:].numel() <= _MOST_RIGHT_ENTRIES and _loops()):
        return out.baddbmm_(a, b) if add else torch.bmm(a, b, out=out)
    b, numbers = b.contiguous(), (*a.shape, b.shape[2], *a.stride(), add, torch.get_num_threads())
    _loops()(*(ctypes.c_void_p(part.data_ptr()) for part in (a, b, out)), *map(ctypes.c_long, numbers))
    return out
