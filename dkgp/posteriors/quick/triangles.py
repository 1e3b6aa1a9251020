"""Solving with Cholesky factors, for one right-hand side each. The time goes on reading the factors."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.linalg import blas, lapack

Solve = Callable[[np.ndarray], np.ndarray]

# Factors with more entries than this are used where they lie. A copy of the others takes at most 64 MB.
_MOST_COPIED = 2**24
# Up to this size, products with several inverses are quicker than solves.
_MOST_INVERTED = 128
# Inverses are tried at about so many points, and may have this relative error.
_PROBES, _ROUNDING = 16, 1e-13
_LEAST_SKIPPED = 32
# A factor is ill-conditioned if its least pivot is below this share of its greatest.
_SMALL_PIVOT = 1e-3


def is_ill_conditioned(lower: np.ndarray) -> bool:
    """Return whether a factor `(n, n)` magnifies rounding errors by much."""
    return bool(lower.diagonal().min() < _SMALL_PIVOT * lower.diagonal().max())


def solver(lower: np.ndarray) -> Solve:
    """Return the function from b `(n,)` to L⁻¹ b, for L `(n, n)`."""
    size, (matrix, is_transposed) = len(lower), (lower, 0) if lower.flags.f_contiguous else (lower.T, 1)
    matrix, is_lower = np.asfortranarray(matrix), 1 - is_transposed
    if lower.size > _MOST_COPIED:
        return lambda b: blas.dtrsv(matrix, b, lower=is_lower, trans=is_transposed)
    packed = lapack.dtrttp(matrix, "UL"[is_lower])[0]  # with no gaps in it, it is read faster
    return lambda b: blas.dtpsv(size, packed, b, lower=is_lower, trans=is_transposed)


def batch_solver(lowers: np.ndarray) -> Solve:
    """Return the function from b `(k, n)` to each L⁻¹ b, for k factors `(k, n, n)`."""
    if lowers.shape[-1] <= _MOST_INVERTED:
        inverses = np.tril([lapack.dtrtri(lower, lower=1)[0] for lower in lowers])
        if _are_accurate(inverses, lowers):
            return _product_with(inverses)
    matrices = torch.from_numpy(lowers)
    return lambda b: torch.linalg.solve_triangular(matrices, torch.from_numpy(b[..., None]), upper=False).numpy()[
        ..., 0
    ]


def _product_with(lowers: np.ndarray) -> Solve:
    """Return the function that multiplies by k lower triangles. It skips a block of zeros that is worth a call."""
    if (half := lowers.shape[-1] // 2) < _LEAST_SKIPPED:
        return lambda b: (lowers @ b[..., None])[..., 0]
    top, bottom = lowers[:, :half, :half].copy(), lowers[:, half:].copy()
    return lambda b: np.concatenate([top @ b[:, :half, None], bottom @ b[..., None]], 1)[..., 0]


def _are_accurate(inverses: np.ndarray, lowers: np.ndarray) -> bool:
    """Return whether the inverses explain the variances of some of the known points about as well as solves would."""
    rows = lowers[:, :: 1 + lowers.shape[-1] // _PROBES].swapaxes(1, 2)
    found, wanted = ((inverses @ (lowers @ rows)) ** 2).sum(1), (rows**2).sum(1)
    return bool((abs(found - wanted) <= _ROUNDING * wanted).all())
