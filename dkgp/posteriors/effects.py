"""The posterior process of a mixed model: a GP with `Group` terms, solved in weight space."""

import math
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.kernels.evaluation import cross, diagonal, terms
from dkgp.kernels.features import features
from dkgp.posteriors.cavity import cavity
from dkgp.posteriors.design import Design, Rows
from dkgp.posteriors.equations import LEAST_NOISE, Equations, require_equations
from dkgp.posteriors.process import Prior, Updated, floored, with_diagonal
from dkgp.predictive.limits import require_paths

Function = Callable[[Tensor], Tensor]


class Effects(Updated):
    """Conditioning on noisy rows through the weights of a `Design`. It is exact if the kernel has no smooth term.

    What the weights do not carry keeps its prior: the effects of new levels, and the smooth detail between the
    inducing points. In an observed row, that detail counts as noise.

    Args:
        parent: The prior.
        x: The observed points, `(n, d)`.
        y: The observed values, `(n,)`.
        noise: Their noise variances, `(n,)`.
        inducing: The inducing points `(m, d)` of the smooth terms, or none.

    Attributes:
        log_evidence: The log density of the observed values.
        missed: The mean variance that the inducing points leave unexplained.
    """

    parent: Prior

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, parent: Prior, x: Tensor, y: Tensor, noise: Tensor, inducing: Tensor) -> None:
        if not y.shape == noise.shape == (len(x),):
            raise ValueError(f"the targets and noise variances are not those of {len(x):,} rows")
        self.parent, self.points, self.y, self.noise = parent, x.clone(), y.clone(), noise.clone()
        self.design = Design(parent.kernel, x, inducing.clone())
        require_equations(self.design, len(x), 1, x.device)
        self._lower, self.least_noise = self.design.lower(), LEAST_NOISE * diagonal(parent.kernel, x).mean()
        rows = self._rows(x)
        self._precision = 1 / self._counted(noise, rows)
        self._equations = Equations(self.design, rows, self._precision)
        self._weights, misfit = self._fitted(rows, (y - parent.mean(x))[:, None])
        squares = self._precision @ misfit.square()[:, 0] + self._weights.square().sum()
        self.log_evidence = (
            -(squares + self._equations.log_determinant + (2 * math.pi / self._precision).log().sum()) / 2
        )
        self._alpha, self.missed = self._precision * misfit[:, 0], rows.missed.mean()

    @property
    def size(self) -> int:
        """The number of weights that a covariance with x goes through."""
        return max(1, self.design.width) * (1 + self.design.n_sparse + self.design.n_dense)

    def _rows(self, x: Tensor, term: gpytorch.kernels.Kernel | None = None) -> Rows:
        return self.design.rows(x.reshape(-1, x.shape[-1]), self._lower, None if term is None else terms(term))

    def _counted(self, noise: Tensor, rows: Rows) -> Tensor:
        return noise.clamp_min(self.least_noise) + rows.missed

    def _fitted(self, rows: Rows, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights' means `(q, p)` for targets `(n, p)` of zero prior mean, and what they leave of those."""
        weights = self._equations.solve(self.design.transposed(rows, self._precision[:, None] * targets))
        return weights, targets - self.design.times(rows, weights)

    def _values(self, x: Tensor, weights: Tensor, term: gpytorch.kernels.Kernel | None = None) -> Tensor:
        return self.design.times(self._rows(x, term), weights).view(*x.shape[:-1], weights.shape[1])

    def mean(self, x: Tensor) -> Tensor:
        return self.parent.mean(x) + self._values(x, self._weights)[..., 0]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._updated(self._rows(x), *self.parent.moments(x))

    def term_moments(self, term: gpytorch.kernels.Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._updated(self._rows(x, term), *self.parent.term_moments(term, x))

    def _updated(self, rows: Rows, mean: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        left = (prior - rows.dot(rows.main, rows.sparse, rows.dense).view_as(prior)).clamp_min(0)
        variance = floored(left + self._equations.variances(rows).view_as(prior), prior)
        return mean + self.design.times(rows, self._weights).view_as(prior), variance

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = self.moments(x)
        return mean, variance, with_diagonal(self.covariance(x, x), variance)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        before, after = self._products(known, query)
        return self.parent.covariance(known, query) - before + after

    def term_covariance(self, term: gpytorch.kernels.Kernel, known: Tensor, query: Tensor) -> Tensor:
        before, after = self._products(known, query, term)
        return self.parent.term_covariance(term, known, query) - before + after

    def _products(
        self, known: Tensor, query: Tensor, term: gpytorch.kernels.Kernel | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the covariances `(..., n, m)` that the weights give, under the prior and under the posterior."""

        def side(x: Tensor, rows: Rows) -> list[Tensor]:
            parts = rows.level[:, None], rows.main, self._equations.spread_out(rows), *self._equations.whitened(rows)
            return [part.reshape(*x.shape[:-1], part.shape[1]) for part in parts]

        left = side(known, self._rows(known))
        right = left if query is known and term is None else side(query, self._rows(query, term))
        same = left[0] == right[0].mT
        before, after = (same * (left[i] @ right[i].mT) + left[i + 1] @ right[i + 1].mT for i in (1, 3))
        return before, after

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Take out each row, which had a hold only on the part of its value that the weights carry."""
        rows, (mean, prior) = self._rows(x), self.parent.moments(x)
        mean, unknown = mean + self.design.times(rows, self._weights)[:, 0], self._equations.variances(rows)
        mean, unknown = cavity(mean, unknown, y, self._counted(noise, rows), prior - rows.missed)
        return mean, floored(unknown + rows.missed, prior)

    def influence(self, known: Tensor, x: Tensor) -> Tensor:
        unknown = self._equations.variances(self._rows(x))
        return self._products(known, x)[1] / unknown.clamp_min(torch.finfo(x.dtype).tiny)

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Effects":
        """Solve again with all the rows, so that their new levels get weights too."""
        pairs = (self.points, x), (self.y, y), (self.noise, noise.expand_as(y))
        points, values, noises = map(torch.cat, pairs)
        return Effects(self.parent, points, values, noises, self.design.points)

    def trend(self, design: Function) -> tuple[Callable[..., Tensor], Tensor]:
        """Return what a mean with the basis H needs for its uncertainty (Rasmussen & Williams 2006, eq. 2.41).

        Args:
            design: Maps inputs `(..., m, d)` to H, `(..., m, p)`.

        Returns:
            The function R(x), which is H(x) less the posterior mean had the targets been H's columns, with a prior
                mean of zero; and the information Hᵀ C⁻¹ H, `(p, p)`. R(x, term) is minus one term's part of that mean.
        """
        weights, misfit = self._fitted(self._rows(self.points), design(self.points))
        information = (misfit.T * self._precision) @ misfit + weights.T @ weights

        def response(x: Tensor, term: gpytorch.kernels.Kernel | None = None) -> Tensor:
            return (design(x) if term is None else 0) - self._values(x, weights, term)

        return response, information

    def trend_score(self, design: Function) -> Tensor:
        """Return Hᵀ C⁻¹ r `(p,)`, for the basis H of a `design` and the observed values less the prior mean, r."""
        return self._alpha @ design(self.points)

    def paths(self, n: int, generator: torch.Generator, batch: tuple[int, ...] = ()) -> Function:
        """Draw functions, as a map from `(..., m, d)` to `(..., m, n)`, that are independent along a `batch`.

        The weights are drawn exactly. Only what they do not carry comes from random features.
        """
        design, count, like = self.design, n * math.prod(batch), self.points
        kernels = [one.term for one in design.parts.random] + [design.parts.smooth_sum] * bool(design.parts.smooth)
        bases = [features(kernel, like, generator).map for kernel in kernels]
        sizes = [len(self._weights), *(basis(like[:1]).shape[1] for basis in bases)]
        require_paths(count, 8 * sum(sizes), 24 * sizes[0], like.device)
        normal, *loads = (standard_normal(size, count, like=like, generator=generator) for size in sizes)
        weights = self._weights + self._equations.colored(normal)
        if design.parts.smooth:  # a draw from the prior, less its part in the span of the inducing points
            noise = standard_normal(len(self._lower), count, like=like, generator=generator)
            kernel, points = kernels[-1], design.points
            jitter = (self._lower.square().sum(1) - cross(kernel, points, points).diagonal()).clamp_min(0)
            drawn = bases[-1](points) @ loads[-1] + jitter.sqrt()[:, None] * noise
            weights[-len(points) :] -= linalg.Factor(self._lower).solve(drawn)

        def piece(x: Tensor) -> Tensor:
            total = self.parent.mean(x)[:, None] + self._values(x, weights)
            for effect, basis, load in zip(design.parts.random, bases, loads, strict=False):
                if len(new := design.is_new(effect, x).nonzero()[:, 0]):
                    total = total.index_add(0, new, basis(x[new]) @ load)
            return total + bases[-1](x) @ loads[-1] if design.parts.smooth else total

        def values(x: Tensor) -> Tensor:
            flat = torch.cat([piece(some) for some in x.reshape(-1, x.shape[-1]).split(256)])
            every = flat.view(*x.shape[:-1], math.prod(batch), n)
            shape = linalg.broadcast(x.shape[:-2], batch)
            own = torch.arange(math.prod(batch), device=x.device).view(*batch, 1, 1, 1)
            return every.expand(*shape, -1, -1, -1).gather(-2, own.expand(*shape, x.shape[-2], 1, n))[..., 0, :]

        return values

    def solved_again(self) -> "Effects":
        return self  # loading has done so

    def _to_state(self) -> dict[str, Any]:
        rows = {"x": self.points, "y": self.y, "noise": self.noise}
        return {"parent": self.parent, "inducing": self.design.points} | rows
