"""The posterior process of the nearest-neighbour GP, alone or beside inducing points.

A point x is predicted by kriging from its k nearest rows N. Inducing points, if there are any, carry a part φ(x)ᵀu of
the function, and the neighbours krige the remainder (the full-scale form of Gyger, Furrer & Sigrist 2025):

    f(x) = mean(x) + wᵀ r[N] + ψᵀu + e(x),   with ψ = φ(x) − φ(N) w.

The covariance between points is that of their kriging errors e under the exact prior, plus that of ψᵀu. So it is
positive semidefinite, and depends on no other query.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.data.replicates import Replicates
from dkgp.kernels.evaluation import cross, diagonal, evaluate, terms
from dkgp.neighbors import stencils
from dkgp.neighbors.metric import Coordinates, metrics
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.neighbors.search import Search
from dkgp.neighbors.stencils import Stencil
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.innovations import innovations, remainder_factor, with_features
from dkgp.posteriors.process import LEAST_NOISE, Prior, Updated, floored, with_diagonal

# Each row that is added exactly, on top of the process, makes a prediction cost as much again.
_MOST_EXACT_ADDITIONS = 8
# The rows at one place count as a single one if the others have less than this share of their precision.
_ALONE = 1e-9


class Kriging(NamedTuple):
    """The predictions at m points, with what their covariances and sample paths need.

    Attributes:
        mean: `(m,)`, without the prior's mean.
        variance: `(m,)`.
        index: The neighbours, `(m, k)`.
        weights: Their weights w, `(m, k)`, if they were asked for.
        missed: The features ψ that the neighbours leave to the inducing values, `(m, M)`.
        doubt: R⁻¹ψ `(m, M)`, whose inner products are the covariances of ψᵀu.
    """

    mean: Tensor
    variance: Tensor
    index: Tensor  # type: ignore[assignment]
    weights: Tensor
    missed: Tensor
    doubt: Tensor


class Neighbors(Updated):
    """A process that predicts each point from its nearest rows in the kernel's metric.

    Args:
        parent: The prior.
        x: Distinct inputs, `(n, d)`.
        y: Their targets, `(n,)`.
        noise: Their noise variances, `(n,)`.
        count: The number of neighbours, k.
        basis: The inducing values' posterior given these rows and any others, or `None`.
        carried: The positions, among the kernel's `terms`, of those that make up the kernel of `basis`.
        origin: The rows that set the metric, if not x. They are kept, so that adding rows does not change it.
        is_added: Whether x has only rows that were added after a fit, whose own rows are in `basis` alone.
    """

    parent: Prior
    # Whether the rows that `left_out` is given may be among x. If not, any at the same place are other rows.
    has_rows = True

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        parent: Prior,
        x: Tensor,
        y: Tensor,
        noise: Tensor,
        count: int,
        basis: Inducing | None = None,
        carried: Sequence[int] = (),
        origin: Tensor | None = None,
        is_added: bool = False,
    ) -> None:
        if not (y.shape == noise.shape == x.shape[:1] and count >= 1):
            raise ValueError(f"the targets, noise variances and neighbour count are not those of {len(x):,} rows")
        self.parent, self.points, self.y, self.count = parent, x, y, int(count)
        self.basis, self.carried, self.is_added = basis, list(carried), is_added
        self.origin = outline(x) if origin is None else origin
        self.least_noise = LEAST_NOISE * diagonal(parent.kernel, self.origin).mean()
        self.noise, self.residual = noise.clamp_min(self.least_noise), y - parent.mean(x)
        require_neighbors(min(self.count, len(x)), x.device)

    @cached_property
    def metrics(self) -> list[Coordinates]:
        """The kernel's metrics."""
        return metrics(self.parent.kernel, self.origin)

    @cached_property
    @torch.inference_mode(False)
    def search(self) -> Search:
        """The search among the rows. It is built at first use, and is not saved."""
        return Search(self.metrics, self.points)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("metrics", "search")}

    def but(self, **changes: Any) -> Self:
        """Return a process that shares this one's search, with some other attributes."""
        other = copy.copy(self)
        vars(other).update({"metrics": self.metrics, "search": self.search} | changes)
        return other

    @property
    def size(self) -> int:
        """The numbers that a prediction holds for each point."""
        return 4 * min(self.count, len(self.points)) + (0 if self.basis is None else len(self.basis.points))

    def nearest(self, x: Tensor, more: int = 0) -> Tensor:
        """Return the neighbours `(m, k)` of points `(m, d)`, and so many `more`."""
        if self.count >= len(self.points) - 1:  # a row has one fewer before it, so that many must be exact too
            return torch.arange(len(self.points), device=x.device).expand(len(x), -1)
        return self.search.nearest(x.detach(), self.count + more)

    def krige(
        self,
        x: Tensor,
        term: gpytorch.kernels.Kernel | None = None,
        weights: bool = False,
        rows: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Kriging:
        """Predict at x `(m, d)`.

        Args:
            x: The points.
            term: A term of the kernel, to predict in place of the whole.
            weights: Whether to find the neighbours' weights, which takes one more solve.
            rows: The neighbours' indices, residuals and noise variances `(m, k)`, in place of the process's own.
                Infinite noise leaves a row out.
        """
        kernel, basis = self.parent.kernel if term is None else term, self.basis
        index, residual, noise = rows or (near := self.nearest(x), self.residual[near], self.noise[near])
        shared = slice(1 if rows is None and index.stride(0) == 0 else None)  # all the points have all the rows
        own, prior, pieces = self._features(x, term), diagonal(kernel, x), []
        for part, features in self._with_features(index) if len(x) else ():
            known, given = self.points[index[part]], noise[part][shared]
            present = None if rows is None else given.isfinite()
            some = None if features is None else features[shared]
            lower = self._factor(known[shared], given.nan_to_num(posinf=0), present, some)
            between = evaluate(kernel, known, x[part, None])
            between = between if features is None else between - features @ own[part, :, None]
            white = torch.linalg.solve_triangular(lower, torch.cat([between, residual[part, :, None]], -1), upper=False)
            found, missed = own[part, :0], own[part]
            if weights or features is not None:
                found = torch.linalg.solve_triangular(lower.mT, white[..., :1], upper=True)[..., 0]
                missed = missed if features is None else missed - (found[:, None] @ features)[:, 0]
            pieces.append((white.prod(-1).sum(-1), white[..., 0].square().sum(-1), found, missed))
        empty = [(prior, prior, residual, own)]
        mean, explained, found, missed = (torch.cat(parts) for parts in zip(*pieces or empty, strict=True))
        variance, doubt = prior - explained, missed
        if basis is not None:
            doubt = linalg.Factor(basis.root).solve(missed.T).T
            mean, variance = mean + doubt @ basis.whitened[:, 0], variance - own.square().sum(1) + doubt.square().sum(1)
        return Kriging(mean, floored(variance, prior), index, found, missed, doubt)

    def _with_features(self, index: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
        """Yield batches of the points whose neighbours are `index`, with the neighbours' features if there are any."""
        return with_features(self.basis, self.points, index)

    def _factor(self, known: Tensor, noise: Tensor, present: Tensor | None, features: Tensor | None) -> Tensor:
        """Return the Cholesky factor for each group of neighbours."""
        return remainder_factor(self.parent.kernel, known, noise, present, features)

    def _features(self, x: Tensor, term: gpytorch.kernels.Kernel | None) -> Tensor:
        """Return the covariances `(m, M)` of the function, or of one term's, with the whitened inducing values."""
        if self.basis is None:
            return x.new_zeros(len(x), 0)
        if term is None:
            return self.basis.features(x).T
        every, points = terms(self.parent.kernel), self.basis.points
        # A term that is not one of the kernel's own lies inside a kernel that is no plain sum, and so is carried.
        parts = [one for one in terms(term) if one not in every or every.index(one) in self.carried]
        return self.basis.whiten(sum((cross(one, points, x) for one in parts), x.new_zeros(len(points), len(x)))).T

    def mean(self, x: Tensor) -> Tensor:
        return self.moments(x)[0]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        found = self.krige(x.flatten(0, -2))
        return self.parent.mean(x) + found.mean.view(x.shape[:-1]), found.variance.view(x.shape[:-1])

    def term_moments(self, term: gpytorch.kernels.Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        found = self.krige(x.flatten(0, -2), term)
        return found.mean.view(x.shape[:-1]), found.variance.view(x.shape[:-1])

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.krige(x.flatten(0, -2), weights=x.shape[-2] > 1)
        mean, variance = self.parent.mean(x) + found.mean.view(x.shape[:-1]), found.variance.view(x.shape[:-1])
        if x.shape[-2] <= 1:
            return mean, variance, torch.diag_embed(variance)
        return mean, variance, with_diagonal(self._between(x, found, x, found), variance)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        return self.term_covariance(None, known, query)

    def term_covariance(self, term: gpytorch.kernels.Kernel | None, known: Tensor, query: Tensor) -> Tensor:
        if known.ndim == 2 and query.ndim > 2:
            flat = self.term_covariance(term, known, query.flatten(0, -2))
            return flat.unflatten(1, query.shape[:-1]).movedim(0, -2)
        first, second = self.krige(known.flatten(0, -2), weights=True), self.krige(query.flatten(0, -2), term, True)
        return self._between(known, first, query, second, term)

    def _between(
        self, x1: Tensor, first: Kriging, x2: Tensor, second: Kriging, term: gpytorch.kernels.Kernel | None = None
    ) -> Tensor:
        """Return the covariance `(..., m, m′)` between the errors of two krigings. The second may be of a `term`."""
        batch, shape = linalg.broadcast(x1.shape[:-2], x2.shape[:-2]), (x1.shape[-2], x2.shape[-2])
        if 0 in (*batch, *shape):
            return x1.new_zeros(*batch, *shape)

        def in_sets(x: Tensor, found: Kriging) -> list[Tensor]:
            parts = (x, *(part.unflatten(0, x.shape[:-1]) for part in found[2:]))
            return [part.expand(*batch, -1, -1).reshape(batch.numel(), *part.shape[-2:]) for part in parts]

        (*a, missed1, doubt1), (*b, missed2, doubt2) = in_sets(x1, first), in_sets(x2, second)
        left, right = Stencil._make([*a, 1.0]), Stencil._make([*b, float(term is None)])
        total = stencils.covariance(self.parent.kernel, self.points, self.noise, left, right)
        if term is not None:
            alone = Stencil(right.x, right.index[..., :0], right.weights[..., :0])
            total = total + stencils.covariance(term, self.points, self.noise, left, alone)
        return (total - missed1 @ missed2.mT + doubt1 @ doubt2.mT).reshape(*batch, *shape)

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Krige each row from its other neighbours, and from any other rows at its own place."""
        index, level, noise = self.nearest(x, more=1), self.parent.mean(x), noise.clamp_min(self.least_noise)
        same, residual, given = self._is_at(index, x) & self.has_rows, self.residual[index], self.noise[index]
        rest = 1 - given / noise[:, None]
        others = (residual - (1 - rest) * (y - level)[:, None]) / rest, given / rest
        residual = residual.where(~same, others[0].where(rest > _ALONE, 0.0))
        found = self.krige(x, rows=(index, residual, given.where(~same, others[1].where(rest > _ALONE, torch.inf))))
        if (basis := self.basis) is None:
            return level + found.mean, found.variance
        # The row also observed the inducing values: through ψ if it is kept here, and otherwise through φ.
        kept, shared = same.any(1), found.doubt @ basis.whitened[:, 0]
        site = found.missed.where(kept[:, None], basis.features(x).T)
        doubt, value = linalg.Factor(basis.root).solve(site.T).T, y - level - kept * (found.mean - shared)
        total = torch.where(kept, found.variance - found.doubt.square().sum(1) + noise, noise / basis.trust)
        unknown, link = doubt.square().sum(1), (doubt * found.doubt).sum(1)
        tiny = torch.finfo(x.dtype).tiny
        gain = link / torch.maximum(total - unknown, total * unknown / site.square().sum(1).clamp_min(tiny))
        return level + found.mean + gain * (doubt @ basis.whitened[:, 0] - value), found.variance + gain * link

    def added_noise(self, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        if self.basis is None:
            return noise
        return noise.where(self._is_at(self.nearest(x), x).any(1), self.basis.added_noise(x, y, noise))

    def _is_at(self, index: Tensor, x: Tensor) -> Tensor:
        """Mark those of each point's neighbours `(m, k)` that are at the point itself."""
        return linalg.pointwise(
            lambda i, q: (self.points[i] == q[:, None]).all(-1), index, x, width=self.size * x.shape[1], core=1
        )

    def is_bulk(self, x: Tensor, y: Tensor, noise: Tensor) -> bool:
        plain = x.ndim == 2 and y.ndim == noise.ndim == 1 and not any(part.requires_grad for part in (x, y, noise))
        return plain and len(x) > _MOST_EXACT_ADDITIONS

    @torch.inference_mode(False)
    @torch.no_grad()
    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Neighbors":
        """Keep more rows. Only they and their neighbours are computed with, so the work does not grow with n."""
        x, y, noise = merged(x, y, noise.clamp_min(self.least_noise))
        near, residual, basis = self.nearest(x), y - self.parent.mean(x), self.basis
        if basis is not None:
            earlier = near.unique()
            pairs = (self.points, x), (self.residual, residual), (self.noise, noise)
            inputs, residuals, noises = (torch.cat([old[earlier], new]) for old, new in pairs)
            blocks = ordered_blocks(self.metrics, inputs, 2 * self.count, known=len(earlier))
            basis = innovations(self.parent.kernel, inputs, residuals, noises, blocks, basis).basis
        same = self._is_at(near, x)
        new, twins = ~same.any(1), near[same]
        # A row at a known place joins the rows there, so that repeats do not crowd out the other neighbours.
        share = self.noise[twins] / (self.noise[twins] + noise[~new])
        other = self.but(basis=basis, points=torch.cat([self.points, x[new]]))
        for name, values in {"y": y, "residual": residual, "noise": noise}.items():
            both = torch.cat([getattr(self, name), values[new]])
            both[twins] = (1 - share) * both[twins] + share * values[~new] * (name != "noise")
            setattr(other, name, both)
        other.noise = other.noise.clamp_min_(self.least_noise)
        other.search = self.search.extended(x[new]) if new.any() else self.search
        return other

    def solved_again(self) -> "Neighbors":
        return self if self.basis is None else self.but(basis=self.basis.solved_again())

    def _to_state(self) -> dict[str, Any]:
        rows = {"x": self.points, "y": self.y, "noise": self.noise, "origin": self.origin, "is_added": self.is_added}
        return {"parent": self.parent, "count": self.count, "basis": self.basis, "carried": self.carried} | rows


def outline(x: Tensor) -> Tensor:
    """Return a few rows that stand for all of x `(n, d)`: some of them, with those where some columns are extreme."""
    some = x[:, :: 1 + x.shape[1] // 64]
    return x[torch.cat([torch.arange(0, len(x), 1 + len(x) // 32, device=x.device), some.argmin(0), some.argmax(0)])]


def merged(x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return observations with those at equal inputs made into one."""
    groups = Replicates.of(rows := Dataset(x, y, torch.ones_like(y), noise).canonical(), rows.noise)
    return groups.x, groups.y, 1 / groups.precision


def require_neighbors(size: int, device: torch.device) -> None:
    """Refuse matrices among so many rows if they cannot fit in memory."""
    what = f"Conditioning on {size:,} neighbouring rows at once"
    linalg.require_memory(8 * 8 * size**2, device, what, "Lower n_neighbors: a few hundred are nearly always enough.")
