"""A kernel with `Group` terms in weight space: f(x) = φ(x)·w with standard normal weights w, and a sparse φ.

A random effect has a weight for each level, and a random slope one for each level and column. A `Linear` term has one
for each column. All other terms together are smooth, and have one for each inducing point.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel
from torch import Tensor

from dkgp import linalg
from dkgp.kernels import Group, Linear
from dkgp.kernels.evaluation import cross, diagonal, terms
from dkgp.kernels.group import factors_of, groups_in
from dkgp.posteriors.inducing import ROWS_AT_ONCE

# Relative jitter at the inducing points. It is always added, so that the evidence is smooth in the hyperparameters.
_JITTER = 1e-8
UNSUITED = (
    "inference='mixed' needs a kernel in which each term is a Group, a Group times a Linear, or has no Group. "
    "Write the kernel as such a sum, or use inference='auto'."
)


class Effect(NamedTuple):
    """A term that is a product of `Group` kernels and at most one `Linear`, or a `Linear` alone."""

    term: Kernel
    groups: list[Group]
    slope: Linear | None

    @property
    def columns(self) -> tuple[int, ...]:
        """The input columns whose labels together make a level."""
        return tuple(sorted({i for one in self.groups for i in one.column_index.tolist()}))  # type: ignore[union-attr]

    def values(self, x: Tensor) -> Tensor:
        """Return the features `(n, k)` that rows x `(n, d)` have at their own level."""
        plain = torch.ones_like(x[:, :1]) if self.slope is None else self.slope.select(x) * self.slope.variance.sqrt()
        return plain * math.prod(one.variance.sqrt() for one in self.groups)


class Parts(NamedTuple):
    """A kernel's terms by kind."""

    random: list[Effect]
    linear: list[Effect]
    smooth: list[Kernel]

    @property
    def smooth_sum(self) -> Kernel:
        """The sum of the smooth terms, which shares their parameters."""
        return AdditiveKernel(*self.smooth)


def parts_of(kernel: Kernel) -> Parts | None:
    """Sort a kernel's terms. Return `None` if it has a `Group` in a term that has no finite weights."""
    parts = Parts([], [], [])
    for term in terms(kernel):
        groups, rest = factors_of(term)
        if not rest or (len(rest) == 1 and type(rest[0]) is Linear):
            (parts.random if groups else parts.linear).append(Effect(term, groups, rest[0] if rest else None))
        elif groups_in(term):
            return None
        else:
            parts.smooth.append(term)
    return parts


class Levels:
    """The distinct labels that some columns of the rows x have together."""

    def __init__(self, x: Tensor, columns: Sequence[int]) -> None:
        self._steps: list[tuple[int, Tensor, Tensor]] = []
        level = x.new_zeros(len(x), dtype=torch.long)
        for column in columns:
            codes, rank = x[:, column].unique(return_inverse=True)
            keys, level = (level * len(codes) + rank).unique(return_inverse=True)
            self._steps.append((column, codes, keys))
        self.count = len(self._steps[-1][2]) if self._steps else 1

    def find(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's level `(n,)`, and whether it is known. If not, its level is an arbitrary one."""
        level, known = x.new_zeros(len(x), dtype=torch.long), x.new_ones(len(x), dtype=torch.bool)
        for column, codes, keys in self._steps:
            rank, has_code = _looked_up(x[:, column].detach().contiguous(), codes)
            level, has_key = _looked_up(level * len(codes) + rank, keys)
            known = known & has_code & has_key
        return level, known


def _looked_up(values: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor]:
    place = torch.searchsorted(ordered, values).clamp_max(len(ordered) - 1)
    return place, ordered[place] == values


class Rows(NamedTuple):
    """The non-zero features of n rows. The weights are in this order: the main grouping's, the others', the dense.

    Attributes:
        level: The level `(n,)` in the grouping that has the most weights.
        main: The features `(n, k)` at that level.
        index: The places `(n, s)` among the weights of the other groupings.
        sparse: The features `(n, s)` there.
        dense: The features `(n, m)` that all rows have.
        missed: The variance `(n,)` of the smooth terms that the inducing points leave unexplained.
    """

    level: Tensor
    main: Tensor
    index: Tensor  # type: ignore[assignment]
    sparse: Tensor
    dense: Tensor
    missed: Tensor

    def take(self, part: slice) -> "Rows":
        """Return some of the rows."""
        return Rows(*(one[part] for one in self))

    def dot(self, main: Tensor, sparse: Tensor, dense: Tensor) -> Tensor:
        """Return each row's inner product `(n,)` with values in the same places."""
        return (self.main * main).sum(1) + (self.sparse * sparse).sum(1) + (self.dense * dense).sum(1)


class Design:
    """The features of a kernel that `parts_of` accepts. They follow its parameters.

    Args:
        kernel: The kernel, in the data's units.
        x: The rows `(n, d)` whose levels get weights. Any other level has no features.
        points: The inducing points `(m, d)` of the smooth terms.

    Attributes:
        n_levels: The number of levels in the main grouping.
        width: The number of weights for each of them.
        n_sparse: The number of weights of all other groupings.
        n_dense: The number of linear features and inducing points.
    """

    def __init__(self, kernel: Kernel, x: Tensor, points: Tensor) -> None:
        if (parts := parts_of(kernel)) is None:
            raise ValueError(UNSUITED)
        self.parts, self.points, self._groupings = parts, points, []
        for columns in dict.fromkeys(one.columns for one in parts.random) or [()]:  # no Group: one level of no weights
            effects = [one for one in parts.random if one.columns == columns]
            self._groupings.append((Levels(x, columns), effects, sum(one.values(x[:1]).shape[1] for one in effects)))
        self._groupings.sort(key=lambda one: -one[0].count * one[2])
        self.n_levels, self.width = self._groupings[0][0].count, self._groupings[0][2]
        self.n_sparse = sum(levels.count * width for levels, _, width in self._groupings[1:])
        self.n_dense = len(points) + sum(one.values(x[:1]).shape[1] for one in parts.linear)

    @property
    def all_levels(self) -> int:
        """The number of levels over all groupings."""
        return sum(levels.count for levels, effects, _ in self._groupings if effects)

    def is_new(self, effect: Effect, x: Tensor) -> Tensor:
        """Return which rows of x `(n, d)` have a level of that effect with no weights."""
        return ~next(levels for levels, own, _ in self._groupings if own[0].columns == effect.columns).find(x)[1]

    def lower(self) -> Tensor:
        """Return the Cholesky factor `(m, m)` of the smooth terms at the inducing points."""
        if not self.parts.smooth:
            return self.points.new_zeros(0, 0)
        matrix = cross(self.parts.smooth_sum, self.points, self.points)
        return linalg.cholesky(matrix + torch.diag(_JITTER * matrix.diagonal()))[0]

    def rows(self, x: Tensor, lower: Tensor, only: Sequence[Kernel] | None = None) -> Rows:
        """Return the features of x `(n, d)`, given `lower()`: those of all terms, or with zeros for all but some."""

        def is_kept(term: Kernel) -> bool:
            return only is None or any(term is one for one in only)

        def values(effects: list[Effect]) -> Tensor:
            return torch.cat([x[:, :0].detach(), *(one.values(x) * is_kept(one.term) for one in effects)], 1)

        found = [(*levels.find(x), values(effects)) for levels, effects, _ in self._groupings]
        (level, main), *others = ((place, own * known[:, None]) for place, known, own in found)
        index, start = [level[:, None][:, :0]], 0
        for (place, _), (levels, _, width) in zip(others, self._groupings[1:], strict=True):
            index.append(start + width * place[:, None] + torch.arange(width, device=x.device))
            start += width * levels.count
        sparse, dense = torch.cat([main[:, :0], *(own for _, own in others)], 1), values(self.parts.linear)
        phi, missed = x.new_zeros(len(x), len(lower)), x.new_zeros(len(x))
        if smooth := [term for term in self.parts.smooth if is_kept(term)]:
            kernel = AdditiveKernel(*smooth)
            pieces = (cross(kernel, self.points, some) for some in x.split(ROWS_AT_ONCE))
            phi = linalg.in_rows((torch.linalg.solve_triangular(lower, one, upper=False).T for one in pieces), len(x))
            missed = (diagonal(kernel, x) - torch.einsum("nm,nm->n", phi, phi)).clamp_min(0)
        return Rows(level, main, torch.cat(index, 1), sparse, torch.cat([dense, phi], 1), missed)

    def apart(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split weights `(q, p)` into the main grouping's `(levels, k, p)`, the other groupings', and the dense."""
        main, sparse, dense = weights.tensor_split([size := self.n_levels * self.width, size + self.n_sparse])
        return main.unflatten(0, (self.n_levels, self.width)), sparse, dense

    def times(self, rows: Rows, weights: Tensor) -> Tensor:
        """Return Φ `weights`, `(n, p)`."""
        main, sparse, dense = self.apart(weights)
        own = (rows.main[..., None] * main[rows.level]).sum(1) + (rows.sparse[..., None] * sparse[rows.index]).sum(1)
        return own + rows.dense @ dense

    def transposed(self, rows: Rows, values: Tensor) -> Tensor:
        """Return Φᵀ `values`, `(q, p)`."""
        main = values.new_zeros(self.n_levels, self.width, values.shape[1])
        main.index_add_(0, rows.level, rows.main[..., None] * values[:, None])
        sparse = values.new_zeros(self.n_sparse, values.shape[1])
        sparse.index_add_(0, rows.index.flatten(), (rows.sparse[..., None] * values[:, None]).flatten(0, 1))
        return torch.cat([main.flatten(0, 1), sparse, rows.dense.T @ values])

    def kernel_times(self, x: Tensor, values: Tensor) -> Tensor:
        """Return Φ Φᵀ `values`, `(n, p)`, without the cost of the smooth terms' features."""
        exact = [one.term for one in (*self.parts.random, *self.parts.linear)]
        rows = self.rows(x, x.new_zeros(0, 0), exact)
        product = self.times(rows, self.transposed(rows, values))
        if not self.parts.smooth:
            return product
        each = [cross(self.parts.smooth_sum, self.points, some) for some in x.split(ROWS_AT_ONCE)]
        total = torch.stack([block @ some for block, some in zip(each, values.split(ROWS_AT_ONCE), strict=True)]).sum(0)
        solved = torch.cholesky_solve(total, self.lower())
        return product + torch.cat([block.T @ solved for block in each])
