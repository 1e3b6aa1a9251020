"""Cholesky factors and triangular solves, which ONNX lacks, as products."""

from typing import Any

import torch
from torch import Tensor

from dkgp import linalg

_SOLVED_AT_ONCE = 256
# Beyond this condition number, a product with an inverse is less accurate than substitution, and is refined.
_WELL_CONDITIONED = 1e3


def solve(matrix: Tensor, rhs: Tensor, *, upper: bool, left: bool = True, varies: bool, **options: bool) -> Any:
    """Substitute a block of rows at a time, with the inverses of the diagonal blocks. Only the triangle is kept.

    If the matrix `varies` with the rows, no inverse can be found beforehand, and each block is one number.
    """
    if options.get("unitriangular"):
        return NotImplemented
    if not left:
        return solve(matrix.mT, rhs.mT, upper=not upper, varies=varies).mT
    found = None
    for rows in linalg.blocks(matrix.shape[-1], 1 if varies else _SOLVED_AT_ONCE)[:: -1 if upper else 1]:
        block, rest = matrix[..., rows, rows], rhs[..., rows, :]
        if found is not None:
            rest = rest - matrix[..., rows, slice(rows.stop, None) if upper else slice(rows.start)] @ found
        part = rest / block if varies else _through_inverse(block.triu() if upper else block.tril(), rest, upper)
        found = part if found is None else torch.cat([part, found] if upper else [found, part], -2)
    return found


def _through_inverse(block: Tensor, rhs: Tensor, upper: bool) -> Tensor:
    inverse = torch.linalg.solve_triangular(block, torch.eye(block.shape[-1]).to(block), upper=upper)
    found = inverse @ rhs
    if (inverse.abs() @ block.abs().sum(-1, keepdim=True)).max() > _WELL_CONDITIONED:
        found = found + inverse @ (rhs - block @ found)
    return found


def cholesky_solve(rhs: Tensor, factor: Tensor, upper: bool = False, *, varies: bool) -> Tensor:
    """Solve with a factor, and then with its transpose."""
    lower = factor.mT if upper else factor
    return solve(lower.mT, solve(lower, rhs, upper=False, varies=varies), upper=True, varies=varies)


def cholesky(matrix: Tensor, *, upper: bool = False, **_: Any) -> Tensor:
    """Factorise symmetric matrices, a row of the upper factor at a time. One that fails gets NaN."""
    size, found = matrix.shape[-1], None
    for i in range(size):
        row = matrix[..., i, None, :]
        row = row if found is None else row - found[..., i, None].mT @ found
        row = (torch.arange(size, device=row.device) >= i) * row / row[..., i, None].sqrt()
        found = row if found is None else torch.cat([found, row], -2)
    assert found is not None
    return found if upper else found.mT
