"""The uncertainty of a constant or linear mean, which is called a trend in kriging.

A process is the posterior given the mean's fitted coefficients β. A change in β moves its mean by R(x) times that
change, where R is the design H less what the GP makes of H. So the function is the process plus R(x) δ, for a Gaussian
δ that is independent of it (universal kriging; Rasmussen & Williams 2006, section 2.7).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.neighbors import Kriging, Neighbors
from dkgp.posteriors.process import Dense, Updated, with_diagonal

Design = Callable[[Tensor], Tensor]

# So many of the rows that are folded in at once inform δ. Among more neighbours than these, that would be slow.
_MOST_FOLDED, _FEW_NEIGHBORS = 64, 2000


@dataclass(frozen=True, eq=False)
class Trend:
    """A mean's p coefficients: a constant, and slopes on standardised columns.

    Attributes:
        columns: The p − 1 columns that have slopes.
        center: Their centres.
        scale: Their scales.
        information: The precision `(p, p)` of δ, but for what the process can tell of its own rows.
        score: Likewise, that precision times δ's mean, `(p,)`.
        is_centered: Whether δ's mean is zero, as it is until rows are added to a mean that was fitted to all rows.
        missed: Under m inducing points, the part `(m, p)` of the rows' pull on their whitened values that H's values at
            those points do not account for. It is `None` if that is negligible.
    """

    columns: Tensor
    center: Tensor
    scale: Tensor
    information: Tensor
    score: Tensor
    is_centered: bool
    missed: Tensor | None = None

    def design(self, x: Tensor) -> Tensor:
        """Return H `(..., m, p)` at points `(..., m, d)`."""
        return torch.nn.functional.pad((x[..., self.columns] - self.center) / self.scale, (1, 0), value=1.0)

    @property
    def prior_std(self) -> Tensor:
        """The standard deviations `(p,)` of δ, for a trend that is a prior, whose `information` is diagonal."""
        return self.information.diagonal().rsqrt()

    def prior_features(self, x: Tensor) -> Tensor:
        """Return features `(..., m, p)` whose inner products are the mean's covariances under such a prior."""
        return self.design(x) * self.prior_std


class Response:
    """R(x) for one process. This base asks the process itself, through its `trend`.

    Args:
        process: The posterior process.
        design: The function H.
    """

    def __init__(self, process: Any, design: Design) -> None:
        self.process, self.design = process, design

    @cached_property
    @torch.inference_mode(False)
    def _own(self) -> tuple[Any, Tensor]:
        return self.process.trend(self.design)

    def __call__(self, x: Tensor) -> Tensor:
        """Return R `(..., m, p)` at x."""
        return self._own[0](x)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the process's mean and variance at x, and R there."""
        mean, variance = self.process.moments(x)
        return mean, variance, self(x)

    def of_term(self, term: Any, x: Tensor) -> Tensor:
        """Return how far δ moves the function of one `term` of the kernel, `(..., m, p)`. With H, these add up to R."""
        return self._own[0](x, term)

    @property
    def information(self) -> Tensor | float:
        """Hᵀ C⁻¹ H `(..., p, p)` over the rows that the process holds exactly."""
        return self._own[1]

    @property
    def score(self) -> Tensor | float:
        """Hᵀ C⁻¹ r `(..., p)` over those rows, whose residuals are r."""
        return self.process.trend_score(self.design)


class DenseResponse(Response):
    """R for a `Dense` process, from that of its parent. Inducing points know H by its values there, and by `missed`."""

    def __init__(self, process: Dense, design: Design, parent: Response | None, missed: Tensor | None) -> None:
        super().__init__(process, design)
        self._missed = missed
        self.parent, self._before, self._is_exact = parent, parent or design, not isinstance(process, Inducing)

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def values(self) -> Tensor:
        """The parent's R at the process's points, `(..., n, p)`."""
        return self._before(self.process.points)

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def weights(self) -> Tensor:
        """The process's α `(..., n, p)`, had its residuals been those values."""
        weights = self.process.smoothing_weights(self.values)
        return weights if self._is_exact or self._missed is None else weights + self.process.pulled(self._missed)

    def __call__(self, x: Tensor) -> Tensor:
        return self._before(x) - self.process.parent.covariance(self.process.points, x).mT @ self.weights

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        process, covariance = self.process, self.process.parent.covariance(self.process.points, x)
        *moments, before = self.parent.moments(x) if self.parent else (*process.parent.moments(x), self.design(x))
        return *process.updated(*moments, covariance)[:2], before - covariance.mT @ self.weights

    def of_term(self, term: Any, x: Tensor) -> Tensor:
        own = -self.process.parent.term_covariance(term, self.process.points, x).mT @ self.weights
        return own + self.parent.of_term(term, x) if self.parent else own

    @property
    def information(self) -> Tensor | float:
        own = self.values.mT @ self.weights if self._is_exact else 0.0
        return own + (self.parent.information if self.parent else 0.0)

    @property
    def score(self) -> Tensor | float:
        own = (self.values * self.process.alpha).sum(-2) if self._is_exact else 0.0
        return own + (self.parent.score if self.parent else 0.0)


class LocalResponse(Response):
    """R for the nearest-neighbour GP: the design less its kriged value."""

    information = score = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return self.moments(x)[2]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found, shape = self.process.krige(x.flatten(0, -2), weights=True), x.shape[:-1]
        response = self.design(x) - self._kriged(found).unflatten(0, shape)
        return self.process.parent.mean(x) + found.mean.view(shape), found.variance.view(shape), response

    def of_term(self, term: Any, x: Tensor) -> Tensor:
        return -self._kriged(self.process.krige(x.flatten(0, -2), term, weights=True)).unflatten(0, x.shape[:-1])

    def _kriged(self, found: Kriging) -> Tensor:
        points, basis = self.process.points, self.process.basis

        def near(index: Tensor, weights: Tensor) -> Tensor:
            return (weights[..., None] * self.design(points[index])).sum(-2)

        local = linalg.pointwise(near, found.index, found.weights, width=found.index.shape[1] * points.shape[1], core=1)
        return local if basis is None else local + found.missed @ basis.smoothed(self.design(basis.points))


def response_of(process: Updated, trend: Trend, earlier: Response | None = None) -> Response:
    """Return a process's R. What an `earlier` one has solved is used again, if they have updates in common."""
    known, design = earlier, trend.design
    while known is not None and known.process is not process:
        known = getattr(known, "parent", None)
    if known is not None:
        return known
    if hasattr(process, "trend"):
        return Response(process, design)
    if isinstance(process, Neighbors):
        return LocalResponse(process, design)
    assert isinstance(process, Dense)
    parent = response_of(process.parent, trend, earlier) if isinstance(process.parent, Updated) else None
    return DenseResponse(process, design, parent, trend.missed)


class Trended:
    """A process plus R(x) δ. It has the methods by which a posterior predicts from a process.

    Args:
        process: The posterior process, given the fitted mean.
        trend: The mean's coefficients.
        earlier: The same before the latest rows were added, if any were.
    """

    def __init__(self, process: Updated, trend: Trend, earlier: "Trended | None" = None) -> None:
        self.process, self.trend = process, trend
        self.response: Response = response_of(process, trend, earlier.response if earlier else None)

    def __reduce__(self) -> Any:
        return type(self), (self.process, self.trend)

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def root(self) -> Tensor:
        """A matrix S `(..., p, p)` such that δ has the covariance S Sᵀ."""
        lower = linalg.cholesky(self.trend.information + self.response.information)[0]
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower.mT, identity, upper=True)

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def shift(self) -> Tensor:
        """The mean of δ, `(..., p, 1)`."""
        if self.trend.is_centered:
            return torch.zeros_like(self.trend.score)[:, None]
        return self.root @ (self.root.mT @ (self.trend.score + self.response.score)[..., None])

    def _moved(self, mean: Tensor, response: Tensor) -> Tensor:
        return mean if self.trend.is_centered else mean + (response @ self.shift)[..., 0]

    def mean(self, x: Tensor) -> Tensor:
        """Return the mean `(..., m)` at x."""
        mean = self.process.mean(x)
        return mean if self.trend.is_centered else self._moved(mean, self.response(x))

    def plus(self, mean: Tensor, variance: Tensor, response: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments `(..., m)` of a Gaussian value plus `response` `(..., m, p)` times δ."""
        return self._moved(mean, response), variance + (response @ self.root).square().sum(-1)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance at x."""
        return self.plus(*self.response.moments(x))

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and variance `(..., m)`, and a covariance `(..., m, m)` with that diagonal."""
        (mean, variance, covariance), response = self.process.joint(x), self.response(x)
        spread = response @ self.root
        mean, variance = self.plus(mean, variance, response)
        return mean, variance, with_diagonal(covariance + spread @ spread.mT, variance)

    def without_rows(self, response: Response, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Let δ move when each row is left out of any process, by comparing its marginals with and without that row.

        Args:
            response: R for this process, or for the same one in a form that is quicker to solve.
            x: The rows' inputs, `(n, d)`.
            mean: The process's mean at each without that row, `(n,)`.
            variance: Its variance.
        """
        with_row, narrower, own = response.moments(x)
        variance = variance.clamp_min(torch.finfo(x.dtype).tiny)
        ratio = (variance / narrower).nan_to_num(1, 1).clamp_min(1)
        missed, precision = own * ratio[:, None], (1 - 1 / ratio) / variance
        known, moved = (missed @ self.root).square().sum(-1), self._moved(mean, missed)
        surprise, rest = (with_row - mean) / variance - (moved - mean) * precision, 1 - known * precision
        # A row cannot have told more of δ than is known, unless δ was not told of that row.
        added = known / rest.where(rest > 1e-9, torch.inf)
        return moved - surprise * added, variance + added.where(rest > 1e-9, known)

    def with_folded_rows(self, x: Tensor, y: Tensor, noise: Tensor) -> Trend:
        """Return the trend for a process that has taken in these rows, and any exact ones, and can tell of none."""
        information, score = self.response.information, self.response.score
        base = self.process.parent if isinstance(self.process.parent, Updated) else self.process
        if not isinstance(base, Neighbors) or len(base.points) <= _FEW_NEIGHBORS:
            x, y, noise = (part[:: -(-len(x) // _MOST_FOLDED)] for part in (x, y, noise))
            mean, _, covariance = self.process.joint(x)
            factor = linalg.Factor(linalg.cholesky(covariance + noise.diag())[0])
            white = factor.solve(torch.column_stack([self.response(x), y - mean]))
            information, score = information + white[:, :-1].T @ white[:, :-1], score + white[:, -1] @ white[:, :-1]
        return replace(self.trend, information=self.trend.information + information, score=self.trend.score + score)

    def left_out(self, mean: Tensor, variance: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Let δ move when each row of an exact process is left out. The arguments are `Conditioned.without`'s."""
        response: Any = self.response
        missed = response.weights * total[..., None]  # R at each row, without that row
        known = (missed @ self.root).square().sum(-1)
        added = known / (1 - known / total).clamp_min(1e-12)
        mean = self._moved(mean, missed)
        return mean - (response.process.y - mean) * added / total, variance + added, total + added
