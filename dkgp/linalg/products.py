"""Large float32 products on a CPU through oneDNN. `@` calls MKL, which can be slower on AMD processors."""

from typing import Any

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_LEAST_WORK = 2**21
_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`, for rows `(..., k)` and a matrix `(k, m)`."""
    plain = rows.is_cpu and rows.dtype == matrix.dtype == torch.float32 and type(rows) is Tensor and matrix.ndim == 2
    if not (_LINEAR and plain) or rows.numel() * matrix.shape[1] < _LEAST_WORK:
        return rows @ matrix
    return _Product.apply(rows, matrix)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        assert _LINEAR is not None
        return _LINEAR(rows.contiguous(), matrix.T.contiguous(), None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, matrix), (for_rows, for_matrix) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            times(grad, matrix.T) if for_rows else None,
            rows.reshape(-1, len(matrix)).T @ grad.reshape(-1, matrix.shape[1]) if for_matrix else None,
        )
