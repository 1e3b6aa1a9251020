"""A GP whose slopes have a known sign at some points.

A slope is the difference between the function's values at two close points, so any process with a covariance serves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.process import floored, prior_of, with_diagonal
from dkgp.posteriors.projection import lowering, mean_weights, multipliers
from dkgp.predictive import GaussianPredictive, Predictive, SamplePaths
from dkgp.predictive.ensemble import Ensemble

# What is added to a difference's variance, as shares of itself and of the prior variance, whose rounding it covers.
_SOFTNESS, _ROUNDING = 1e-7, 1e-14
# The least difference, in its standard deviations. It keeps a plateau from dipping between the points.
LEAST = 1e-3
_POINTS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Constraint:
    """The function is at least as high at each point of `above` as at the same row of `below`.

    Attributes:
        columns: The k columns in which it is monotone.
        steps: The distance `(k,)` between a pair's points in each, which is negative where the function falls.
        low: The least value `(k,)` of each column between which pairs are placed. Beyond, the function is level.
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

    def inside(self, x: Tensor) -> Tensor:
        """Return the nearest points within the limits."""
        return x.index_copy(-1, self.columns, x[..., self.columns].clamp(self.low, self.high))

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
    """The posterior of a GP whose every draw moves to the nearest function that obeys a `Constraint`.

    Its function counts as a Gaussian with the moments of `projection`, so it gives predictions to any likelihood. Joint
    draws and sample paths are the projected ones themselves.

    Args:
        inner: The posterior without the constraint. If it is a mixture, its moments count.
        constraint: The constraint.
        weights: The result of `mean_weights`, if it is known.

    Attributes:
        correlation: That of the differences `(..., q, q)`, without the constraint.
    """

    inner: Any

    @torch.inference_mode(False)
    def __init__(self, inner: GPPosterior, constraint: Constraint, weights: Tensor | None = None) -> None:
        super().__init__(inner)
        self.constraint, self._pairs = constraint, torch.cat([constraint.above, constraint.below])
        covariance = _differences(with_differences(inner, constraint.above, constraint.below, self._pairs))
        variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0) * (1 + _SOFTNESS)
        self._std = std = (variance + least_variance(inner, constraint.above)).sqrt()
        self.correlation = with_diagonal(covariance / std[..., None] / std[..., None, :], torch.ones_like(std))
        self._slack = self._excess(self.free_mean(self._pairs))
        self.weights = mean_weights(self._slack, self.correlation) if weights is None else weights

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _lowering(self) -> Tensor:
        return lowering(self._slack, self.correlation)

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence without the constraint."""
        return self.inner.log_marginal_likelihood

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Refuse, since the constraint would have to be imposed again for each row. `latent` makes no difference."""
        raise ValueError("leave_one_out has no closed form with monotonic. Use dkgp.compare, or held-out rows.")

    def _inputs(self, x: Tensor) -> Tensor:
        return self.constraint.inside(x)

    def free_mean(self, x: Tensor) -> Tensor:
        """Return the mean `(..., m)` of the function without the constraint, at the points x."""
        return self.inner._mean(x) if self.inner._likelihood.is_centered else self.inner._sources[0].mean(x)

    def _excess(self, values: Tensor) -> Tensor:
        """Return by how many standard deviations `(..., q)` the values at the pairs obey the constraint."""
        return _differences(values) / self._std - LEAST

    def _across(self, x: Tensor) -> Tensor:
        """Return the covariance `(..., q, m)` between the differences, in their standard deviations, and f at x."""
        return with_differences(self.inner, self.constraint.above, self.constraint.below, x) / self._std[..., None]

    def _shift(self, across: Tensor) -> Tensor:
        return (self.weights[..., None, :] @ across)[..., 0, :]

    def _latent(self, x: Tensor, joint: bool) -> GaussianPredictive:
        if not joint and x.shape[-2] > _POINTS_AT_ONCE:
            each = [self._latent(part, False) for part in x.split(_POINTS_AT_ONCE, -2)]
            return GaussianPredictive(torch.cat([f.mean for f in each], -1), torch.cat([f.variance for f in each], -1))
        free, across = self.inner._predict(inside := self._inputs(x), joint, True), self._across(inside)
        mean, lowered = free.mean + self._shift(across), self._lowering @ across
        variance = floored(free.variance - (across * lowered).sum(-2), free.variance)
        if not joint:
            return GaussianPredictive(mean, variance)
        covariance = free.covariance
        f = GaussianPredictive(mean, variance, with_diagonal(covariance - across.mT @ lowered, variance))
        return _WithOwnDraws(f, partial(self._draws, x, free.mean, covariance, across), variance)

    def _draws(
        self, x: Tensor, mean: Tensor, covariance: Tensor, across: Tensor, normal: Callable[[int], Tensor]
    ) -> Tensor:
        """Draw the free function and its differences together, and project them. The result is `(n, ..., m)`."""
        root, white = linalg.cholesky(self.correlation)[0], normal(across.shape[-2])
        shared = torch.linalg.solve_triangular(root, across, upper=False)
        own = linalg.root(covariance - shared.mT @ shared) @ normal(across.shape[-1])
        moves = across.mT @ multipliers(self.correlation, self._slack[..., None] + root @ white)
        draws = (mean[..., None] + shared.mT @ white + own + moves).movedim(-1, 0)
        return self.constraint.in_order(x, draws) if x.ndim == 2 else draws

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        f, gp = self._latent(x, joint), self.inner
        if isinstance(gp, AveragedPosterior) and not latent:
            return gp._shown(self._noisy_mixture(f, x))
        return f if latent else gp._likelihood.predictive(x, [f, *(gp._marginals(p, x) for p in gp._processes[1:])])

    def _noisy_mixture(self, f: GaussianPredictive, x: Tensor) -> Ensemble:
        """Add each draw of the hyperparameters' noise. Marginals also keep the spread of the draws' variances."""
        gp, each = self.inner, [f] * self.inner.weights.shape[-1]
        if not f.joint:
            own = gp._each(self._inputs(x), False, True).variance
            shares = own / (gp.weights[..., None] * own).sum(-2, keepdim=True)
            each = [GaussianPredictive(f.mean, f.variance * share) for share in shares.unbind(-2)]
        parts: list[Any] = [
            one.plus_noise(noise) for one, noise in zip(each, gp._priors.noise(x).unbind(-2), strict=True)
        ]
        return Ensemble(parts, parts.__getitem__, gp._log_weights, 1, f.joint)

    def _mean(self, x: Tensor) -> Tensor:
        if not self.inner._likelihood.is_centered:
            return self.inner._likelihood.point_prediction(self._predict(x, False, False))
        return self.latent_mean(x)

    def latent_mean(self, x: Tensor) -> Tensor:
        """Return the mean `(..., m)` of the function, behind any link, at the points x."""
        parts = self._inputs(x).split(_POINTS_AT_ONCE, -2)
        return torch.cat([self.free_mean(part) + self._shift(self._across(part)) for part in parts], -1)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        return type(self)(self.inner._condition_on(x, y, noise, weights), self.constraint)

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        paths = self.inner._sample_paths(n, generator)
        weights = multipliers(self.correlation, self._excess(paths(self._pairs)).movedim(0, -1)).mT

        def values(x: Tensor) -> Tensor:
            parts = self._inputs(x).split(_POINTS_AT_ONCE, -2)
            return torch.cat([paths(part) + (weights @ self._across(part)).movedim(-2, 0) for part in parts], -1)

        return SamplePaths(values, paths.error)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "constraint": self.constraint, "weights": self.weights}


def _differences(values: Tensor) -> Tensor:
    """Return the differences `(..., q)` of values `(..., 2q)` at the points above, and then at those below."""
    above, below = values.tensor_split(2, -1)
    return above - below


class _WithOwnDraws(GaussianPredictive):
    """A joint Gaussian whose function is drawn in another way.

    Args:
        gaussian: The moments.
        draw: Draws the function, given a source of standard normal numbers `(..., count, n)`.
        own: The function's variances. Any more is independent noise.
    """

    def __init__(self, gaussian: GaussianPredictive, draw: Callable[..., Tensor], own: Tensor) -> None:
        vars(self).update(vars(gaussian))
        self._draw, self._own = draw, own

    def plus_noise(self, noise: Tensor) -> GaussianPredictive:
        return _WithOwnDraws(super().plus_noise(noise), self._draw, self._own)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        n, generator = self._draw_count(n, copies=6), generator_or_fresh(generator)

        def normal(count: int) -> Tensor:
            return standard_normal(*self.mean.shape[:-1], count, n, like=self.mean, generator=generator)

        return self._draw(normal) + (self.variance - self._own).sqrt() * normal(self.mean.shape[-1]).movedim(-1, 0)
