"""Cholesky factors, with jitter that is relative to the diagonal, added only on need, and reported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.linalg import LinAlgError

_LARGEST_JITTER = 1e-3
_INVERSE_BLOCK = 96


class NotPositiveDefiniteError(LinAlgError, ValueError):
    """No jitter makes the matrix a covariance, so the kernel or its parameters are at fault."""


def _jitters(dtype: torch.dtype, finely: bool) -> list[float]:
    """Return the relative jitters to try in turn: none, then a hundred times more at each attempt."""
    first = 1e-11 if dtype == torch.float64 else 1e-5
    rounding = [share for i in range(1, 7) if finely and (share := torch.finfo(dtype).eps * 4**i) < first]
    return [0.0, *rounding, *(share for i in range(5) if (share := first * 100**i) <= _LARGEST_JITTER * 1.001)]


def _sound(lower: Tensor, info: Tensor, scale: Tensor) -> Tensor:
    """Mark the factorisations that ran to the end with every pivot above rounding error, and none NaN."""
    pivots = lower.diagonal(dim1=-2, dim2=-1).square()
    return (info == 0) & (pivots > 16 * torch.finfo(lower.dtype).eps * scale).all(-1)


def _positive(diagonal: Tensor) -> Tensor:
    """Return the diagonal, with its mean in place of any zero, so that every row can get jitter."""
    mean = diagonal.mean(-1, keepdim=True)
    return torch.where(diagonal > 0, diagonal, torch.where(mean > 0, mean, 1.0))


def _failure(diagonal: Tensor) -> LinAlgError:
    if not diagonal.isfinite().all():
        return NotPositiveDefiniteError("The kernel matrix has NaN or infinite entries. Check the kernel's parameters.")
    return NotPositiveDefiniteError(
        f"The kernel matrix is not positive definite, even with {_LARGEST_JITTER:.1%} added to its diagonal. "
        "Check that the kernel is a valid covariance with finite values, or raise noise_variance."
    )


def factorize_in_place(fill: Callable[[Tensor], object], out: Tensor, finely: bool = False) -> Tensor:
    """Build a matrix in `out` `(n, n)` and overwrite it with its lower Cholesky factor. No copy is made.

    Args:
        fill: Writes the lower triangle into its argument. It is called again for each retry.
        out: Contiguous storage for the matrix.
        finely: Try jitters of the size of rounding errors first, for a matrix that has been factorised before.

    Returns:
        The jitter `(n,)` that was added to the diagonal.
    """
    info = torch.empty((), dtype=torch.int32, device=out.device)
    for share in _jitters(out.dtype, finely):
        fill(out)
        scale = _positive(out.diagonal()) if share else out.diagonal().clone()
        jitter = share * scale
        out.diagonal().add_(jitter)
        # LAPACK works in place on column-major storage, where our lower triangle is its upper one.
        torch.linalg.cholesky_ex(out.mT, upper=True, out=(out.mT, info))
        if _sound(out, info, scale):
            return jitter
    fill(out)
    raise _failure(out.diagonal())


def invert_in_place(lower: Tensor) -> None:
    """Overwrite a factor from `factorize_in_place` with the whole inverse of its matrix.

    On a CPU the inverse grows from its last corner, a block of columns at a time (Takahashi's recurrence).
    That is the arithmetic of LAPACK's routine, but nearly all in large matrix products, and so faster.
    """
    if lower.device.type != "cpu":
        torch.cholesky_inverse(lower.mT, upper=True, out=lower.mT)
        return
    size = len(lower)
    step = _INVERSE_BLOCK * (1 if size < 1500 else 2)
    identity = torch.eye(min(step, size), dtype=lower.dtype)
    for start in reversed(range(0, size, step)):
        own, done = slice(start, start + step), slice(start + step, size)
        corner = lower[own, own]
        pivot = torch.linalg.solve_triangular(corner, identity[: len(corner), : len(corner)], upper=False)
        weights = lower[done, own] @ pivot
        torch.addmm(lower[done, own], lower[done, done], weights, beta=0, alpha=-1, out=lower[done, own])
        corner.copy_(torch.addmm(pivot.T @ pivot, weights.T, lower[done, own], alpha=-1))
        lower[own, done] = lower[done, own].T


def cholesky(matrix: Tensor, scale: Tensor | None = None, finely: bool = False) -> tuple[Tensor, Tensor]:
    """Return the differentiable lower factor of `(..., n, n)` matrices, and the jitter `(..., n)` added to each.

    A matrix gets jitter only if it needs some itself, so its factor does not depend on its batch.

    Args:
        matrix: Symmetric matrices.
        scale: What the jitter is relative to; the diagonal by default. For a matrix that came from a
            subtraction, pass the diagonal from before it, which sets the size of the rounding errors.
        finely: Try jitters of the size of rounding errors first.
    """
    diagonal = matrix.detach().diagonal(dim1=-2, dim2=-1)
    scale = _positive(diagonal if scale is None else scale.detach().expand_as(diagonal))
    jitter = torch.zeros_like(diagonal)
    lower, info = torch.linalg.cholesky_ex(matrix)
    for share in _jitters(matrix.dtype, finely)[1:]:
        sound = _sound(lower.detach(), info, scale)
        if sound.all():
            return lower, jitter
        jitter = torch.where(sound[..., None], jitter, share * scale)
        lower, info = torch.linalg.cholesky_ex(matrix + torch.diag_embed(jitter))
    if _sound(lower.detach(), info, scale).all():
        return lower, jitter
    raise _failure(diagonal)


def cholesky_and_inverse(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Cholesky factor L, L⁻¹, and the jitter. With L⁻¹ at hand, the gradient needs only matrix products."""
    return _WithInverse.apply(matrix)


class _WithInverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        lower, jitter = cholesky(matrix)
        identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        ctx.save_for_backward(lower, inverse)
        ctx.mark_non_differentiable(jitter)
        return lower, inverse, jitter

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_lower: Tensor, of_inverse: Tensor, _: Tensor) -> Tensor:
        """Return a gradient that is right for symmetric changes, though it is not symmetric itself."""
        lower, inverse = ctx.saved_tensors
        middle = (lower.mT @ of_lower).sub_(scratch := of_inverse @ inverse.mT).tril_()
        middle.diagonal(dim1=-2, dim2=-1).div_(2)
        return torch.matmul(inverse.mT, torch.matmul(middle, inverse, out=scratch), out=middle)


def root(covariance: Tensor) -> Tensor:
    """Return a matrix R with R Rᵀ equal to a covariance that may be singular, or indefinite by rounding."""
    try:
        return cholesky(covariance)[0]
    except LinAlgError:
        values, vectors = torch.linalg.eigh(covariance)
        return vectors * values.clamp_min(torch.finfo(values.dtype).tiny).sqrt()[..., None, :]


def invert_triangle(lower: Tensor) -> Tensor:
    """Invert a lower triangular matrix `(n, n)` by halves, in a third of the work of solving for the identity."""
    if (size := len(lower)) <= 2 * _INVERSE_BLOCK:
        return torch.linalg.solve_triangular(lower, torch.eye(size).to(lower), upper=False)
    half, inverse = size // 2, torch.zeros(size, size, dtype=lower.dtype, device=lower.device)
    inverse[:half, :half] = invert_triangle(lower[:half, :half])
    inverse[half:, half:] = invert_triangle(lower[half:, half:])
    below = lower[half:, :half] @ inverse[:half, :half]
    inverse[half:, :half] = torch.linalg.solve_triangular(lower[half:, half:], below, upper=False).neg_()
    return inverse
