"""Henderson's mixed-model equations, whose matrix is the weights' precision P = I + Φᵀ Λ Φ for noise precisions Λ.

A row has one level of the main grouping, so P = [[D, B], [Bᵀ, E]] with a block-diagonal D = L Lᵀ. With W = L⁻¹ B, only
the Schur complement S = E − Wᵀ W needs a dense factorisation.
"""

from functools import cached_property

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.posteriors.design import Design, Rows
from dkgp.posteriors.inducing import ROWS_AT_ONCE

# The noise's least share of the prior variance. Below it, the subtraction that gives S would lose the prior.
LEAST_NOISE = 1e-8
# A matrix with a smaller share of non-zero entries is multiplied as a sparse one.
_SPARSE = 0.04


def require_equations(design: Design, rows: int, functions: int, device: torch.device) -> None:
    """Refuse equations that would not fit in memory."""
    main, rest = design.n_levels * design.width, design.n_sparse + design.n_dense
    linalg.require_memory(
        8 * (2 * (functions + 1) * rest * (main + rest) + 3 * rows * design.n_dense),
        device,
        f"A mixed model of {rows:,} rows, with {main:,} weights in its largest grouping and {rest:,} others,",
        "Drop the smaller of two crossed Group terms or merge its levels, lower n_inducing, or fit to a subset.",
    )


class Equations:
    """The factorised precision of the weights.

    Args:
        design: The layout of the weights.
        rows: The observed rows' features.
        precision: The reciprocals `(n,)` of their noise variances.

    Attributes:
        log_determinant: That of P.
    """

    def __init__(self, design: Design, rows: Rows, precision: Tensor) -> None:
        self.design = design
        own, between, rest = _blocks(design, rows, precision)
        lower = torch.linalg.cholesky(own)
        self._whitener = torch.linalg.solve_triangular(lower, torch.eye(design.width).to(own), upper=False)
        self._coupling = self._whitener @ between
        del between
        flat, split = self._coupling.flatten(0, 1), design.n_sparse
        self._thin = flat[:, :split]
        if self._thin.count_nonzero() < _SPARSE * self._thin.numel():
            self._thin = self._thin.to_sparse()
        rest[:split] -= self._thin.t() @ flat
        rest[split:, split:] -= flat[:, split:].T @ flat[:, split:]
        rest[split:, :split] = rest[:split, split:].T
        self._root = linalg.Factor(linalg.cholesky(rest)[0])
        self.log_determinant = 2 * (lower.diagonal(dim1=1, dim2=2).log().sum() + self._root.diagonal.log().sum())

    def solve(self, rhs: Tensor) -> Tensor:
        """Return P⁻¹ `rhs`, `(q, p)`."""
        main, *others = self.design.apart(rhs)
        top = (self._whitener @ main).flatten(0, 1)
        return self.colored(
            torch.cat([top, self._root.solve(torch.cat(others) - self._coupling.flatten(0, 1).T @ top)])
        )

    def colored(self, normal: Tensor) -> Tensor:
        """Map standard normal columns `(q, p)` to ones whose covariance is P⁻¹."""
        main, *others = self.design.apart(normal)
        rest = self._root.solve_transposed(torch.cat(others))
        main = self._whitener.mT @ (main - (self._coupling.flatten(0, 1) @ rest).view_as(main))
        return torch.cat([main.flatten(0, 1), rest])

    def whitened(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return a `(n, k)` and b `(n, r)` such that φᵀ P⁻¹ φ′ = b·b′, plus a·a′ for rows of one main level."""
        main = (self._whitener[rows.level] * rows.main[:, None]).sum(-1)
        rest = self.spread_out(rows) - (main[..., None] * self._coupling[rows.level]).sum(1)
        return main, self._root.solve(rest.T).T

    def spread_out(self, rows: Rows) -> Tensor:
        """Return the features `(n, r)` on all weights but the main grouping's, with their zeros."""
        sparse = rows.sparse.new_zeros(len(rows.level), self.design.n_sparse).scatter_add(1, rows.index, rows.sparse)
        return torch.cat([sparse, rows.dense], 1)

    @cached_property
    @torch.inference_mode(False)
    def _inverse(self) -> tuple[Tensor, Tensor, Tensor]:
        """The blocks of P⁻¹ in the places of D's blocks, of B and of E."""
        rest, split = torch.cholesky_inverse(self._root.corner).contiguous(), self.design.n_sparse
        carried = (self._thin @ rest[:split]).addmm_(self._coupling.flatten(0, 1)[:, split:], rest[split:])
        carried, whitener = carried.view_as(self._coupling), self._whitener
        own = carried @ self._coupling.mT + torch.eye(self.design.width).to(rest)
        return whitener.mT @ own @ whitener, -whitener.mT @ carried, rest

    def pulled(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Return P⁻¹ φ for each row, only in the places of its own main, sparse and dense features."""
        (own, between, rest), split = self._inverse, self.design.n_sparse
        level, main, index, sparse, dense, _ = rows
        main_sparse = between.mT[level[:, None], index].mT
        main_dense, sparse_dense = between[..., split:][level], rest[:, split:][index]

        def applied(matrices: Tensor, vectors: Tensor) -> Tensor:
            return (matrices * vectors[:, None]).sum(-1)

        among = rest[index[:, :, None], index[:, None]]
        return (
            applied(own[level], main) + applied(main_sparse, sparse) + applied(main_dense, dense),
            applied(main_sparse.mT, main) + applied(among, sparse) + applied(sparse_dense, dense),
            applied(main_dense.mT, main) + applied(sparse_dense.mT, sparse) + dense @ rest[split:, split:],
        )

    def variances(self, rows: Rows) -> Tensor:
        """Return φᵀ P⁻¹ φ, `(n,)`."""
        pieces = (rows.take(part) for part in linalg.blocks(len(rows.level), ROWS_AT_ONCE))
        return torch.cat([some.dot(*self.pulled(some)) for some in pieces]).clamp_min(0)


def _blocks(design: Design, rows: Rows, precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the blocks `(levels, k, k)` of D, B as `(levels, k, r)`, and E `(r, r)` without its lower left part."""
    split, size = design.n_sparse, design.n_sparse + design.n_dense
    own = torch.eye(design.width).to(precision).repeat(design.n_levels, 1, 1)
    between = precision.new_zeros(design.n_levels, design.width, size)
    rest = torch.diag(precision.new_ones(size))
    for part in linalg.blocks(len(precision), ROWS_AT_ONCE * (1 if design.n_dense > 16 else 32)):
        (level, main, index, sparse, dense, _), scale = rows.take(part), precision[part, None]
        heavy_main, heavy_sparse = (scale * main)[..., None], (scale * sparse)[..., None]
        own.index_add_(0, level, heavy_main * main[:, None])
        between.mT.index_put_((level[:, None], index), heavy_sparse * main[:, None], accumulate=True)
        between[..., split:].index_add_(0, level, heavy_main * dense[:, None])
        rest.index_put_((index[:, :, None], index[:, None]), heavy_sparse * sparse[:, None], accumulate=True)
        rest[:, split:].index_add_(0, index.flatten(), (heavy_sparse * dense[:, None]).flatten(0, 1))
        rest[split:, split:] += (scale * dense).T @ dense
    return own, between, rest
