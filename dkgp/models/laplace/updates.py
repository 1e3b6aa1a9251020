"""The linearised network after further observations. It is not trained again: its first-order model is conditioned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.models.laplace.process import Linearized, Points

_AT_ONCE = 2**21
# Newton's method for labels: its most steps, the most that one moves a logit, and a change that ends it.
_STEPS, _LONGEST_STEP, _CONVERGED = 100, 3.0, 1e-7


class Observed(NamedTuple):
    """`mix · (f − network)` was seen to be `values` at some points, with noise.

    Attributes:
        mix: `(..., k, c, c)`.
        values: `(..., k, c)`.
        noise: Variances, likewise.
    """

    points: Points
    mix: Tensor
    values: Tensor
    noise: Tensor


@dataclass(frozen=True, eq=False)
class Updated:
    """A `Linearized` process conditioned on further observations. It has the same methods.

    Attributes:
        steps: What was observed, in turn.
        known: Their points, joined where they can be.
        factor: The Cholesky factor of their covariance.
    """

    start: Linearized
    steps: tuple[Observed, ...] = ()
    known: tuple[Points, ...] = ()
    factor: linalg.Factor | None = None
    mix: Tensor | None = None
    whitened: Tensor | None = None

    @property
    def batch(self) -> torch.Size:
        """The leading dimensions that the observations have added."""
        return torch.Size() if self.whitened is None else self.whitened.shape[:-2]

    def observe(self, step: Observed) -> Self:
        """Return the process conditioned on one more set of observations."""
        steps, own = (*self.steps, step), self.start.linearization
        size = own.n_outputs * sum(one.points.size for one in steps)
        what, remedy = f"Conditioning on {size:,} values", "Fit again with all the rows."
        linalg.require_memory(32 * size**2 * len(step.points.places(step.points.batch)), own.device, what, remedy)
        prior = _mixed(step.mix, _mixed(step.mix, self.start.covariance(step.points, step.points)).mT)
        prior = prior + torch.diag_embed(step.noise.flatten(-2))
        if self.factor is None or self.mix is None:
            factor, mix = linalg.Factor(linalg.cholesky(prior)[0]), step.mix
        else:
            below = _mixed(step.mix, self._reach(step.points).mT)
            corner = linalg.cholesky(prior - below @ below.mT, prior.diagonal(dim1=-2, dim2=-1))[0]
            factor, mix = self.factor.extend(below, corner), linalg.concatenate([self.mix, step.mix], -3, core=3)
        whitened = factor.solve(linalg.concatenate([one.values.flatten(-2) for one in steps], -1, core=1)[..., None])
        return replace(
            self, steps=steps, known=_extended(self.known, step.points), factor=factor, mix=mix, whitened=whitened
        )

    def observe_at_mode(self, x: Points, expansion: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Self:
        """Condition on the Gaussian observations that have a log likelihood's slope and curvature at the new mode.

        `expansion` maps outputs to S and r, where Sᵀ S is that curvature and Sᵀ r that slope.
        """
        network, mean, covariance = self.start.mean(x), self.mean(x), self.covariance(x, x)
        logits = mean
        for _ in range(_STEPS):
            mix, residuals = expansion(logits)
            reach = _mixed(mix, covariance)
            lower = linalg.Factor(linalg.cholesky(_mixed(mix, reach.mT) + torch.eye(reach.shape[-1]).to(reach))[0])
            seen = ((mix @ (logits - mean)[..., None])[..., 0] + residuals).flatten(-2)[..., None]
            step = mean + _by_point(reach.mT @ lower.solve_transposed(lower.solve(seen)), x)[..., 0] - logits
            longest = step.detach().abs().amax((-2, -1), keepdim=True)
            if longest.max() < _CONVERGED:
                break
            logits = logits + step * (_LONGEST_STEP / longest).clamp_max(1)
        mix, residuals = expansion(logits)
        values = (mix @ (logits - network)[..., None])[..., 0] + residuals
        return self.observe(Observed(x, mix, values, values.new_ones(values.shape[-2:])))

    def _reach(self, x: Points) -> Tensor:
        """Return the whitened covariance between the observations and the outputs at x."""
        assert self.factor is not None
        assert self.mix is not None
        each = [self.start.covariance(known, x) for known in self.known]
        return self.factor.solve(_mixed(self.mix, linalg.concatenate(each, -2, core=2)))

    def _in_chunks(self, function: Callable[[Points, Tensor], Tensor], x: Points) -> Tensor:
        """A function of points and their reach, with values `(..., m, c, k)`, for a few points at a time."""
        assert self.whitened is not None
        entries = linalg.broadcast(self.batch, x.batch).numel()
        per_point = entries * self.whitened.shape[-2] * self.start.linearization.n_outputs
        parts = (x.take(part) for part in linalg.blocks(x.size, _AT_ONCE // per_point))
        return torch.cat([function(part, self._reach(part)) for part in parts], -3)

    def mean(self, x: Points) -> Tensor:
        """Return the mean, `(..., m, c)`."""
        if (whitened := self.whitened) is None:
            return self.start.mean(x)
        return self.start.mean(x) + self._in_chunks(lambda part, reach: _by_point(reach.mT @ whitened, part), x)[..., 0]

    def moments(self, x: Points) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance."""
        (mean, variance), whitened = self.start.moments(x), self.whitened
        if whitened is None:
            return mean, variance

        def changes(part: Points, reach: Tensor) -> Tensor:
            return _by_point(linalg.concatenate([reach.mT @ whitened, reach.square().sum(-2)[..., None]], -1, 2), part)

        shift, reduction = self._in_chunks(changes, x).unbind(-1)
        return mean + shift, torch.maximum(variance - reduction, 1e-15 * variance.detach())

    def covariance(self, a: Points, b: Points) -> Tensor:
        """Return the covariance `(..., n · c, m · c)` between two sets of points."""
        if not self.steps:
            return self.start.covariance(a, b)
        reach = self._reach(a)
        return self.start.covariance(a, b) - reach.mT @ (reach if a is b else self._reach(b))

    def own_covariances(self, x: Points) -> Tensor:
        """Return the covariances between each point's own outputs, `(..., m, c, c)`."""
        alone = Points(x.rows, (*x.batch, x.size), 1)
        blocks = self.start.covariance(alone, alone)
        if not self.steps:
            return blocks
        return blocks - self._in_chunks(lambda part, reach: (own := _by_point(reach.mT, part)) @ own.mT, x)

    def paths(self, count: int, generator: torch.Generator) -> Callable[[Points], Tensor]:
        """Draw the earlier paths, and correct them by Matheron's rule."""
        earlier = self.start.paths(count, generator)
        if self.factor is None or self.whitened is None:
            return earlier
        drawn = []
        for points, mix, _, noise in self.steps:
            seen = mix @ (earlier(points) - self.start.mean(points)[..., None])
            normal = standard_normal(*seen.shape[-3:], like=seen, generator=generator)
            drawn.append((seen + noise.sqrt()[..., None] * normal).flatten(-3, -2))
        missing = self.whitened - self.factor.solve(linalg.concatenate(drawn, -2, core=2))
        return lambda x: earlier(x) + self._in_chunks(lambda part, reach: _by_point(reach.mT @ missing, part), x)


def _mixed(mix: Tensor, matrix: Tensor) -> Tensor:
    """The block-diagonal matrix of `mix` times a matrix `(..., k · c, m)`."""
    return (mix @ matrix.unflatten(-2, mix.shape[-3:-1])).flatten(-3, -2)


def _by_point(values: Tensor, x: Points) -> Tensor:
    return values.unflatten(-2, (x.size, -1))


def _extended(known: tuple[Points, ...], new: Points) -> tuple[Points, ...]:
    last = known[-1] if known else None
    if last is None or last.batch or new.batch or not isinstance(last.rows, Tensor) or not isinstance(new.rows, Tensor):
        return *known, new
    if last.rows.shape[1:] != new.rows.shape[1:]:
        return *known, new
    return *known[:-1], Points(torch.cat([last.rows, new.rows]), (), last.size + new.size)
