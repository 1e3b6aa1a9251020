"""Censored targets, whose truth is only known to lie above or below y. Gaussian noise gives the Tobit model."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.special import log_ndtr

from dkgp import linalg
from dkgp.likelihoods import tails
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.likelihoods.exposed import Exposed
from dkgp.likelihoods.gaussian import Gaussian
from dkgp.likelihoods.records import Wrapper, sides_of, unwrapped
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.integrated import support_of
from dkgp.predictive.quadrature import normal_rule

# Quadrature over f: for Gaussian noise, and where each node needs a quadrature of its own.
_NODES, _FEW_NODES = 32, 12
# A row that says nothing keeps this share of an exact row's curvature.
_LEAST_CURVATURE = 1e-8
_FILLING_STEPS, _MOST_SLOPES = 40, 200


class Censored(Wrapper):
    """A likelihood under which a censored row contributes the probability of its side of y, in place of a density."""

    def __init__(self, likelihood: Likelihood) -> None:
        own = unwrapped(likelihood)
        if not isinstance(own, Gaussian) and not (own.n_latent == 1 and own._overrides("distribution")):
            raise ValueError(
                f"censored cannot be combined with the {type(own).__name__} likelihood. It needs one latent function "
                "and a distribution(f), as 'gaussian', 'student_t', 'poisson' and 'gamma' have. Choose one of those."
            )
        if isinstance(own, Gaussian) and not own.variance > 0:
            raise ValueError("censored needs some noise, but noise_variance is 0. Raise it, or leave it as None.")
        super().__init__(likelihood)

    def check_rows(self, y: Tensor, records: Tensor) -> None:
        inner = self.likelihood
        inner.check_rows(y, records) if isinstance(inner, Wrapper) else inner.check(y)
        if isinstance(inner, Gaussian):
            return
        support, sides = support_of(self._given(torch.zeros_like(records), records)), sides_of(records)
        low, high = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
        if (bad := ((sides < 0) & (y <= low)) | ((sides > 0) & (y >= high))).any():
            raise ValueError(
                f"censored says that a target is {'above' if sides[bad][0] > 0 else 'below'} {y[bad][0].item():g}, "
                f"which the {type(unwrapped(inner)).__name__} likelihood cannot give. The bound itself is excluded, "
                "so mark that row as exact, or move its bound."
            )

    def _given(self, f: Tensor, records: Tensor) -> Distribution:
        inner = self.likelihood
        return inner.given(f, records) if isinstance(inner, Exposed) else inner.distribution(f)

    @cached_property
    def _has_atom(self) -> bool:
        """Whether observations are continuous, but exactly zero with some probability."""
        f = (own := unwrapped(self))._probe()[0]
        return getattr(own.predictive(f[:, None], [GaussianPredictive(f, torch.ones_like(f))]), "has_atom", False)

    def _stand_in_for(
        self, x: Tensor | None, y: Tensor, weights: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        own = noise if isinstance(self.likelihood, Wrapper) else None
        targets, known = self.likelihood._stand_in_for(x, y, weights, own)
        return _filled(x, targets, weights, sides_of(noise)), known

    def start(self, noise_variance: Tensor) -> None:
        if isinstance(inner := self.likelihood, Gaussian) and inner.learned:
            inner.raw_variances.data.fill_(noise_variance.detach().log())
            inner.floor.copy_(1e-4 * noise_variance.detach())
        inner.start(noise_variance)

    def _exact(self, beliefs: Beliefs) -> Beliefs:
        """Return the beliefs as the inner likelihood takes them, as if no row were censored."""
        if isinstance(inner := self.likelihood, Wrapper):
            return beliefs
        return beliefs._replace(noise=inner.variance.expand_as(beliefs.y) if isinstance(inner, Gaussian) else None)

    def _at_censored(self, beliefs: Beliefs, exact: Tensor, function: Callable[..., Tensor], *more: Tensor) -> Tensor:
        """Return `exact` `(..., n, k)`, with a function of y, the records, the moments and `more` at censored rows."""
        parts = sides_of(beliefs.noise), beliefs.y, beliefs.noise, beliefs.mean[..., 0], beliefs.variance[..., 0], *more
        sides, *columns = torch.broadcast_tensors(*parts)
        exact = exact.expand(*sides.shape, -1)
        if not (chosen := sides != 0).any():
            return exact
        width = _NODES if self.likelihood.is_gaussian else _FEW_NODES * tails.NODES
        found = linalg.pointwise(function, *(part[chosen][:, None] for part in columns), width=width, core=1)
        return exact.masked_scatter(chosen[..., None], found)

    def _log_tails(self, y: Tensor, records: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log probability `(k, nodes)` of each row's side at Gauss-Hermite nodes; then the rule."""
        inner, sides = self.likelihood, sides_of(records)
        nodes, weights = normal_rule(_NODES if inner.is_gaussian else _FEW_NODES, mean)
        f = mean + variance.sqrt() * nodes
        if isinstance(inner, Gaussian):
            return log_ndtr(sides * (f - y) / inner.variance.sqrt()), nodes, weights
        given = self._given(f[..., None], records[..., None])
        return tails.log_tail(given, y[..., None], sides[..., None], self._has_atom), nodes, weights

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        def expected(*rows: Tensor) -> Tensor:
            logs, _, weights = self._log_tails(*rows)
            return logs @ weights[:, None]

        exact = self.likelihood.expected_log_prob(self._exact(beliefs))
        return self._at_censored(beliefs, exact[..., None], expected)[..., 0]

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        exact = torch.cat(torch.broadcast_tensors(*self.likelihood.newton(self._exact(beliefs))), -1)
        both = self._at_censored(beliefs, exact, self._newton, *exact.unbind(-1))
        return both[..., :1], both[..., 1:]

    def _newton(self, y: Tensor, records: Tensor, mean: Tensor, variance: Tensor, pull: Tensor, bend: Tensor) -> Tensor:
        """Return the slope and the curvature `(k, 2)` at censored rows, given those that exact ones would have."""
        if isinstance(inner := self.likelihood, Gaussian):
            (nodes, weights), scale = normal_rule(_NODES, mean), sides_of(records) / inner.variance.sqrt()
            z = scale * (mean + variance.sqrt() * nodes - y)
            hazard = _hazard(z)
            slope = scale * (hazard @ weights[:, None])
            curvature = bend * ((hazard * (hazard + z)).clamp(0, 1) @ weights[:, None])
        else:  # by Stein's lemma, which needs some variance
            variance = torch.maximum(variance, (1e-2 / bend).clamp_max(math.inf if self.is_centered else 1e-2))
            logs, nodes, weights = self._log_tails(y, records, mean, variance)
            slope = logs @ (weights * nodes)[:, None] / variance.sqrt()
            curvature = logs @ (weights * (1 - nodes.square()))[:, None] / variance
        # A tail can be all but straight. A step then ends a little beyond where an exact row's would.
        longest = pull.abs() / bend + 2 * bend.rsqrt()
        return torch.cat([slope, curvature.maximum(slope.abs() / longest).maximum(_LEAST_CURVATURE * bend)], -1)

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> Predictive[Tensor]:
        """Return the distribution of true values, with no censoring, given the `latents` at inputs `x`."""
        return self.likelihood.predictive(x, latents)

    def _predictive_for(self, x: Tensor, latents: list[GaussianPredictive], noise: Tensor | None) -> Predictive[Tensor]:
        return self.likelihood._predictive_for(x, latents, noise)

    def log_densities(self, beliefs: Beliefs) -> Tensor:
        inner = self.likelihood

        def averaged(y: Tensor, records: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
            if isinstance(inner, Gaussian):
                return log_ndtr(sides_of(records) * (mean - y) / (variance + inner.variance).sqrt())
            logs, _, weights = self._log_tails(y, records, mean, variance)
            return (logs + weights.log()).logsumexp(-1, keepdim=True)

        if isinstance(inner, Gaussian):
            exact = GaussianPredictive(beliefs.mean[:, 0], beliefs.variance[:, 0] + inner.variance).log_prob(beliefs.y)
        else:
            exact = inner.log_densities(self._exact(beliefs))
        return self._at_censored(beliefs, exact[:, None], averaged)[:, 0]

    def _misfit_for(self, y: Tensor, mean: Tensor, shares: Tensor, noise: Tensor | None) -> Tensor:
        if not self.is_centered:
            return super()._misfit_for(y, mean, shares, noise)
        # A mean on the right side of a bound has no error.
        return self.likelihood.misfit(y.where(sides_of(noise) * (mean[:, 0] - y) <= 0, mean[:, 0]), mean, shares)

    @property
    def log_width(self) -> Tensor | None:
        inner = self.likelihood
        return inner.raw_variances if isinstance(inner, Gaussian) and inner.learned else inner.log_width

    def recalibrate(self, beliefs: Beliefs, weights: Tensor) -> None:
        for _ in range(2 if self.likelihood.is_gaussian else 1):  # a log variance has twice as far to go
            super().recalibrate(beliefs, weights)


def _hazard(z: Tensor) -> Tensor:
    """Return φ(z) / Φ(z), the inverse Mills ratio."""
    return math.sqrt(2 / math.pi) / torch.special.erfcx(-z.clamp_max(25) / math.sqrt(2))


@torch.no_grad()
def _filled(x: Tensor | None, y: Tensor, weights: Tensor, sides: Tensor) -> Tensor:
    """Replace each bound by the value expected beyond it under a linear Tobit model, which EM fits."""
    design, (bounds, unit) = torch.ones_like(y)[:, None], _standardized(y, weights)
    if not (sides.any() and unit > 0):
        return y
    if x is not None and x.shape[1] <= min(_MOST_SLOPES, int((sides == 0).sum()) // 3):
        design = torch.cat([design, _standardized(x, weights)[0]], 1)
    gram = design.T @ (weights[:, None] * design) + 0.1 * torch.eye(design.shape[1], dtype=y.dtype, device=y.device)
    solver = torch.linalg.solve(gram, design.T * weights)
    filled, unknown = bounds, torch.zeros_like(y)
    for _ in range(_FILLING_STEPS):
        mean = design @ (solver @ filled)
        std = (weights @ ((filled - mean).square() + unknown) / weights.sum()).sqrt().clamp_min(1e-6)
        z = sides * (mean - bounds) / std
        hazard = _hazard(z)
        filled = torch.where(sides == 0, bounds, mean + sides * std * hazard)
        unknown = sides.abs() * std.square() * (1 - hazard * (hazard + z)).clamp(0, 1)
    return y + unit * (filled - bounds)


def _standardized(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return values with a mean of 0 and a variance of 1 over the rows, or 0 if constant; and their scale."""
    shares, offsets = weights / weights.sum(), values - values[0]
    offsets = offsets - shares @ offsets
    scale = (shares @ offsets.square()).sqrt()
    return offsets / scale.where(scale > 0, 1.0), scale
