"""A GP whose slopes have a known sign at some points (Riihimäki & Vehtari 2010).

A slope is the difference between the function's values at two close points, so any process that has a covariance serves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.process import floored, prior_of, with_diagonal
from dkgp.posteriors.truncation import Truncation
from dkgp.predictive import GaussianPredictive, Predictive, SamplePaths

# What is added to a difference's variance, as shares of itself and of the prior variance, whose rounding it covers.
_SOFTNESS, _ROUNDING = 1e-7, 1e-14
_POINTS_AT_ONCE, _OUTSIDE_AT_ONCE = 512, 64


@dataclass(frozen=True, eq=False)
class Constraint:
    """The function is at least as high at each point of `above` as at the same row of `below`.

    Attributes:
        columns: The k columns in which it is monotone.
        steps: The distance `(k,)` between a pair's points in each, which is negative where the function falls.
        low: The least value `(k,)` of each column between which pairs are placed. Beyond, the function is a line.
        high: The greatest.
        above: The points `(q, d)`.
        below: Their partners.
    """

    columns: Tensor
    steps: Tensor
    low: Tensor
    high: Tensor
    above: Tensor
    below: Tensor

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return points a and b within the limits, and a multiple t `(..., m)`, for f(x) = f(a) + t (f(a) − f(b))."""
        own = x[..., self.columns]
        beyond = own - (inside := own.clamp(self.low, self.high))
        multiple = (beyond / self.steps).abs().sum(-1).clamp_min(1)
        a, b = (x.index_copy(-1, self.columns, one) for one in (inside, inside - beyond / multiple[..., None]))
        return a, b, multiple * beyond.any(-1)

    def in_order(self, x: Tensor, values: Tensor) -> Tensor:
        """Sort draws `(..., m)` along each line of the points `(m, d)` that differ only in a monotone column."""
        for column, step in zip(self.columns.tolist(), self.steps.sign().tolist(), strict=True):
            line = x.index_fill(1, x.new_tensor([column]).long(), 0).unique(dim=0, return_inverse=True)[1]
            places, ranks = (one.argsort(stable=True) for one in (step * x[:, column], values))
            places, ranks = (one.gather(-1, line[one].argsort(stable=True)) for one in (places, ranks))
            values = values.gather(-1, ranks)[..., places.argsort()]
        return values


def latent_covariance(gp: Any, known: Tensor, query: Tensor) -> Tensor:
    """Return the covariance `(..., n, m)` of a `GPPosterior`'s function between points `known` and `query`."""
    if isinstance(gp, AveragedPosterior):
        members, weights, points = gp._members, gp.weights[..., None], (known.unsqueeze(-3), query.unsqueeze(-3))
        a, b = (means - (weights * means).sum(-2, keepdim=True) for means in map(members.mean, points))
        return (weights[..., None] * members.covariance(*points)).sum(-3) + (weights * a).mT @ b
    covariance = gp._processes[0].covariance(known, query)
    if (trended := gp._trended) is None:
        return covariance
    return covariance + (trended.response(known) @ trended.root) @ (trended.response(query) @ trended.root).mT


def with_differences(gp: GPPosterior, above: Tensor, below: Tensor, query: Tensor) -> Tensor:
    """Return the covariance `(..., q, m)` between q differences of the function, and its values at m points."""
    pairs, parts = torch.cat([above, below]), linalg.blocks(query.shape[-2], _POINTS_AT_ONCE)
    both = torch.cat([latent_covariance(gp, pairs, query[..., part, :]) for part in parts], -1)
    return both[..., : len(above), :] - both[..., len(above) :, :]


def least_variance(gp: GPPosterior, points: Tensor) -> Tensor:
    """Return the variances below which those of differences at some points are only rounding."""
    return _ROUNDING * prior_of(gp._processes[0]).moments(points)[1] + torch.finfo(points.dtype).tiny


class Monotone(Lowered):
    """The posterior of a GP, given that it obeys a `Constraint`.

    Its function is the Gaussian with the moments that expectation propagation finds, so it gives marginal predictions
    to any likelihood. Joint draws and sample paths are bent so that they obey the constraint too.

    Args:
        inner: The posterior without the constraint. If it is a mixture, its moments count.
        constraint: The constraint.
        sites: Those of its `Truncation`, if they are known.
        start: Otherwise, sites to start from.
    """

    inner: Any

    @torch.inference_mode(False)
    def __init__(
        self, inner: GPPosterior, constraint: Constraint, sites: Tensor | None = None, start: Tensor | None = None
    ) -> None:
        super().__init__(inner)
        self.constraint, count = constraint, len(constraint.above)
        pairs = torch.cat([constraint.above, constraint.below])
        mean, across = self._differences(self._free_mean(pairs)), self._across(pairs, scaled=False)
        covariance = self._differences(across)
        variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0) * (1 + _SOFTNESS)
        self._std = (variance + least_variance(inner, pairs[:count])).sqrt()
        moments = (
            mean / self._std,
            with_diagonal(covariance / self._std[..., None] / self._std[..., None, :], self._std**0),
        )
        self.truncation = Truncation.of(*moments, start) if sites is None else Truncation.given(*moments, sites)

    @property
    def _likelihood(self) -> Any:
        return self.inner.mean_noise if isinstance(self.inner, AveragedPosterior) else self.inner._likelihood

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence without the constraint."""
        return self.inner.log_marginal_likelihood

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Refuse, since the constraint would have to be fitted again for each row. `latent` makes no difference."""
        raise ValueError("leave_one_out has no closed form with monotonic. Use dkgp.compare, or held-out rows.")

    def _free_mean(self, x: Tensor) -> Tensor:
        return self.inner._mean(x) if self._likelihood.is_centered else self.inner._sources[0].mean(x)

    def _differences(self, values: Tensor) -> Tensor:
        """Return the differences `(..., q)` of values `(..., 2q)` at the points above, and then at those below."""
        above, below = values.tensor_split(2, -1)
        return above - below

    def _across(self, x: Tensor, scaled: bool = True) -> Tensor:
        """Return the covariance `(..., q, m)` between the differences, in their standard deviations, and f at x."""
        across = with_differences(self.inner, self.constraint.above, self.constraint.below, x)
        return across / self._std[..., None] if scaled else across

    def _extended(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return a linear function of f's values, whose last axis is the points', with f a line beyond the limits."""
        a, b, multiple = self.constraint.ends(x)
        values = function(a)
        if not multiple.any():
            return values
        return values + (multiple[..., None, :] if function == self._across else multiple) * (values - function(b))

    def _free(self, x: Tensor, joint: bool) -> GaussianPredictive:
        """Return the distribution of the function without the constraint, but as a line beyond the limits."""
        a, b, multiple = self.constraint.ends(x)
        if not multiple.any():
            f = self.inner._predict(x, joint, True)
            return GaussianPredictive(f.mean, f.variance, f.covariance if joint else None)
        if not joint:
            each = [self._free(x[..., part, :], True) for part in linalg.blocks(x.shape[-2], _OUTSIDE_AT_ONCE)]
            return GaussianPredictive(torch.cat([f.mean for f in each], -1), torch.cat([f.variance for f in each], -1))
        f = self.inner._predict(torch.cat([a, b], -2), True, True)
        mixing = torch.cat([(1 + multiple).diag_embed(), -multiple.diag_embed()], -1)
        covariance = mixing @ f.covariance @ mixing.mT
        variance = covariance.diagonal(dim1=-2, dim2=-1).maximum(f.variance[..., : x.shape[-2]])
        return GaussianPredictive((mixing @ f.mean[..., None])[..., 0], variance, with_diagonal(covariance, variance))

    def _latent(self, x: Tensor, joint: bool) -> GaussianPredictive:
        if not joint and x.shape[-2] > 16 * _POINTS_AT_ONCE:
            each = [self._latent(part, False) for part in x.split(16 * _POINTS_AT_ONCE, -2)]
            return GaussianPredictive(torch.cat([f.mean for f in each], -1), torch.cat([f.variance for f in each], -1))
        free, across = self._free(x, joint), self._extended(self._across, x)
        mean, lowered = free.mean + self._shift(across), self.truncation.reduction @ across
        variance = floored(free.variance - lowered.square().sum(-2), free.variance)
        if not joint:
            return GaussianPredictive(mean, variance)
        covariance = with_diagonal(free.covariance - lowered.mT @ lowered, variance)
        return _Ordered(GaussianPredictive(mean, variance, covariance), self, x, across)

    def _shift(self, across: Tensor) -> Tensor:
        return (self.truncation.weights[..., None, :] @ across)[..., 0, :]

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        f, gp = self._latent(x, joint), self.inner
        return f if latent else self._likelihood.predictive(x, [f, *(gp._marginals(p, x) for p in gp._processes[1:])])

    def _mean(self, x: Tensor) -> Tensor:
        if not self._likelihood.is_centered:
            return self._likelihood.point_prediction(self._predict(x, False, False))
        parts = x.split(16 * _POINTS_AT_ONCE, -2)
        return torch.cat(
            [self._extended(lambda q: self._free_mean(q) + self._shift(self._across(q)), p) for p in parts], -1
        )

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        return type(self)(self.inner._condition_on(x, y, noise, weights), self.constraint)

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        """Correct the free paths by Matheron's rule, as if the sites had been observed, and then bend them."""
        paths, known, pairs = self.inner._sample_paths(n, generator), self.truncation, self.constraint
        free = self._differences(paths(torch.cat([pairs.above, pairs.below]))).movedim(0, -1) / self._std[..., None]
        normal = standard_normal(*free.shape, like=free, generator=generator)
        errors = known.sites[..., :1].clamp_min(1e-30).rsqrt() * normal
        weights = known.weights[..., None] - known.reduction.mT @ (
            known.reduction @ (free - known.prior_mean[..., None] + errors)
        )
        bend = known.made_positive(free + known.prior @ weights)
        weights = weights + bend - known.reduction.mT @ (known.reduction @ (known.prior @ bend))

        def values(x: Tensor) -> Tensor:
            return self._extended(lambda q: paths(q) + (weights.mT @ self._across(q)).movedim(-2, 0), x)

        return SamplePaths(values, paths.error)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "constraint": self.constraint, "sites": self.truncation.sites}


class _Ordered(GaussianPredictive):
    """A `Monotone` posterior's joint Gaussian, whose draws obey the constraint before any noise is added.

    Args:
        gaussian: The function's moments.
        source: The posterior.
        x: The points.
        across: The covariance between the differences and the function there, without the constraint.
    """

    def __init__(self, gaussian: GaussianPredictive, source: Monotone, x: Tensor, across: Tensor) -> None:
        vars(self).update(vars(gaussian))
        self._function, self._source, self._x, self._across = gaussian, source, x, across

    def plus_noise(self, noise: Tensor) -> GaussianPredictive:
        noisy = _Ordered(super().plus_noise(noise), self._source, self._x, self._across)
        noisy._function = self._function
        return noisy

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        n, generator = self._draw_count(n, copies=6), generator_or_fresh(generator)
        known, f = self._source.truncation, self._function

        def normal(count: int) -> Tensor:
            return standard_normal(*self.mean.shape[:-1], count, n, like=self.mean, generator=generator)

        # The differences and the function are drawn together under the sites, and then bent.
        across = self._across - (known.reduction @ known.prior).mT @ (known.reduction @ self._across)
        root, white = linalg.cholesky(known.covariance)[0], normal(across.shape[-2])
        shared = torch.linalg.solve_triangular(root, across, upper=False)
        own = linalg.root(f.covariance - shared.mT @ shared) @ normal(across.shape[-1])
        bend = known.made_positive(known.moments()[0][..., None] + root @ white)
        draws = (f.mean[..., None] + shared.mT @ white + own + across.mT @ bend).movedim(-1, 0)
        if self._x.ndim == 2:
            draws = self._source.constraint.in_order(self._x, draws)
        return draws + (self.variance - f.variance).sqrt() * normal(across.shape[-1]).movedim(-1, 0)
