"""Any torch distribution of an observation given f, averaged over a Gaussian f by quadrature.

Most torch distributions have no `cdf` or `icdf`, so only `log_prob`, `mean`, `variance`, `support` and `sample` are
used. The distribution function comes from a table of the integrated density, which is made on first need.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from dkgp import linalg
from dkgp._state import generator_or_fresh, seed_from, seeded
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.limits import require_prediction
from dkgp.predictive.quadrature import mehler_covariance, normal_cdf, normal_rule
from dkgp.predictive.tensors import TensorPredictive

Conditional = Callable[[Tensor], Distribution]

_NODES, _PEAK_NODES, _CELLS, _HERMITE_TERMS = 32, 65, 80, 20
# How many standard deviations of f are searched for the integrand's peak.
_REACH = 16.0
_LARGEST_COUNT = 1e15
# Replaces a log density that is NaN or infinite, as it can be where f or y is far out.
_NEVER = (-1e300,) * 3
# The lower node of the two-point Gauss-Legendre rule on (0, 1).
_LEGENDRE = (1 - 3**-0.5) / 2


def support_of(distribution: Distribution) -> Any:
    """Return a distribution's support. A mixture's is its components'."""
    return getattr(distribution.support, "base_constraint", distribution.support)


def integer_range(support: Any) -> tuple[float, float]:
    """Return the least and the greatest value of a discrete support, which must be the same for its whole batch."""
    ends = support.lower_bound, getattr(support, "upper_bound", _LARGEST_COUNT)
    low, high = (torch.as_tensor(end, dtype=torch.float64).unique().item() for end in ends)
    return low, high


class IntegratedPredictive(TensorPredictive):
    """The predictive distribution p(y) = ∫ p(y | f) N(f) df of a likelihood that is given as a torch distribution.

    Args:
        latent: The distribution of f.
        conditional: Maps values of f, of any shape, to the distribution of y at each.
    """

    def __init__(self, latent: GaussianPredictive, conditional: Conditional) -> None:
        self.latent, self.joint, self._conditional = latent, latent.joint, conditional
        self._support = support = support_of(conditional(latent.mean.new_zeros(())))
        self.whole = support.is_discrete
        if self.whole:  # the table starts one below the least count, which must lie inside the interval
            low, high = self._range = integer_range(support)
            support = constraints.interval(low - 2, high + 1)
        self._to_y = biject_to(support)  # from the real line, on which the table is spaced
        moments = linalg.pointwise(self._moments, latent.mean, latent.std, width=_NODES)
        self._mean, self._epistemic, self._variance = moments.unbind(-1)

    def _at_nodes(self, mean: Tensor, std: Tensor) -> tuple[Distribution, Tensor]:
        """Return the conditional distribution at Gauss-Hermite nodes along a new last axis, and their weights."""
        nodes, weights = normal_rule(_NODES, mean)
        return self._conditional(mean[..., None] + std[..., None] * nodes), weights

    def _moments(self, mean: Tensor, std: Tensor) -> Tensor:
        given, weights = self._at_nodes(mean, std)
        center = given.mean @ weights
        epistemic = (given.mean - center[..., None]).square() @ weights
        return torch.stack([center, epistemic, epistemic + given.variance @ weights], -1)

    @property
    def covariance(self) -> Tensor:
        """The covariance of the conditional means, with the noise on its diagonal."""
        means = self._at_nodes(self.latent.mean, self.latent.std)[0].mean - self._mean[..., None]
        return mehler_covariance(means, self.latent.covariance, self.variance, _HERMITE_TERMS)

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        y = self._aligned("y", y)
        possible, instead = self._support.check(y) & y.isfinite(), self._range[0] if self.whole else self._mean
        values = torch.where(possible, y, instead), self.latent.mean, self.latent.std
        logs = linalg.pointwise(self._log_density, *values, width=_PEAK_NODES)
        return torch.where(possible, logs, torch.where(y.isnan(), y, -math.inf))

    def _plain_log_density(self, y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        given, weights = self._at_nodes(mean, std)
        return (given.log_prob(y[..., None]).nan_to_num(*_NEVER) + weights.log()).logsumexp(-1)

    def _log_density(self, y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Integrate over z = (f − mean) / std, on nodes whose spacing grows with their distance from the peak.

        That resolves a likelihood of any width. Under heavy tails the integrand has two peaks, the likelihood's and
        the Gaussian's, and the higher is taken.
        """
        y, mean, std = (part[..., None] for part in torch.broadcast_tensors(y, mean, std))

        def logs(z: Tensor, prior: Tensor | float = 1.0) -> Tensor:
            return self._conditional(mean + std * z).log_prob(y).nan_to_num(*_NEVER) - prior * z.square() / 2

        with torch.no_grad():
            peaks, prior = y.new_zeros(*y.shape[:-1], 2), y.new_tensor([0.0, 1.0])
            for halvings in range(1, 15):
                step = _REACH / 2**halvings
                peaks += step * (logs(peaks + step / 64, prior) - logs(peaks - step / 64, prior)).sign()
            peaks = torch.nn.functional.pad(peaks, (0, 1))
            peak = peaks.gather(-1, logs(peaks).argmax(-1, keepdim=True))
        grid = torch.linspace(-10, 10, _PEAK_NODES, dtype=y.dtype, device=y.device)
        weights = 1e-3 * grid.cosh() * (grid[1] - grid[0]) / math.sqrt(2 * math.pi)
        return (logs(peak + 1e-3 * grid.sinh()) + weights.log()).logsumexp(-1)

    @cached_property
    def _table(self) -> tuple[Tensor, ...]:
        """The edges of cells on the real line, and the normal scores of the cdf there, both `(..., m, cells + 1)`."""
        require_prediction(self._mean.numel(), 4 * _CELLS, self._mean.device)
        with torch.set_grad_enabled(self._mean.requires_grad):
            moments = self.latent.mean, self.latent.std
            return linalg.pointwise(self._tabulate, *moments, width=2 * _CELLS * _PEAK_NODES).unbind(-2)

    def _tabulate(self, mean: Tensor, std: Tensor) -> Tensor:
        to_y, (given, weights), middle = self._to_y, self._at_nodes(mean, std), self._conditional(mean)
        center = to_y.inv(middle.mean)
        noise = middle.variance / (2 * to_y.log_abs_det_jacobian(center, middle.mean)).exp()
        epistemic = (to_y.inv(given.mean) - center[..., None]).square() @ weights
        grid = torch.linspace(-6, 6, _CELLS + 1, dtype=mean.dtype, device=mean.device).sinh()
        edges = (
            center[..., None] + (noise.clamp_max(25 if self.whole else math.inf) + epistemic).sqrt()[..., None] * grid
        )
        if self.whole:  # a cell holds the counts above one edge and up to the next
            counts = to_y(edges).round().clamp(self._range[0] - 1, self._range[1])
            edges, widths = to_y.inv(counts), counts.diff()
            inset = (_LEGENDRE * widths).floor()
            y = torch.stack([counts[..., :-1] + 1 + inset, counts[..., 1:] - inset], -1).clamp(*self._range)
        else:
            widths = edges.diff()
            nodes = edges[..., :-1, None] + widths[..., None] * grid.new_tensor([_LEGENDRE, 1 - _LEGENDRE])
            y = to_y(nodes).nan_to_num().clamp_min(getattr(self._support, "lower_bound", -math.inf) + 1e-300)
        # Where the noise is the wider, the plain rule is as good, and several times cheaper.
        wide, logs = epistemic < noise / 4, torch.empty_like(y)
        for chosen, rule in (wide, self._plain_log_density), (~wide, self._log_density):
            if chosen.any():
                logs[chosen] = rule(y[chosen], mean[chosen, None, None], std[chosen, None, None])
        masses = widths * (logs if self.whole else logs + to_y.log_abs_det_jacobian(nodes, y)).exp().sum(-1)
        shares = torch.nn.functional.pad(masses.cumsum(-1), (1, 0)) / masses.sum(-1, keepdim=True)
        return torch.stack([edges, torch.special.ndtri(shares.clamp(1e-16, 1 - 1e-16))], -2)

    def cdf(self, y: Any) -> Tensor:
        y = self._aligned("y", y)
        low, high = self._to_y(y.new_tensor([-math.inf, math.inf]))
        place = self._to_y.inv((y.floor() if self.whole else y).clamp(low, high))
        return normal_cdf(_interpolate(place, *self._table))

    def quantile(self, q: Any) -> Tensor:
        q = self._levels(q)
        inner = self._to_y(_interpolate(torch.special.ndtri(q.clamp(1e-15, 1 - 1e-15)), *self._table[::-1]))
        if self.whole:  # the nearest count, or the next if the cdf there falls short
            inner = inner.detach().round()
            inner = (inner + (self.cdf(inner) < q)).clamp(*self._range)
        low, high = getattr(self._support, "lower_bound", -math.inf), getattr(self._support, "upper_bound", math.inf)
        return torch.where(q == 0, low, torch.where(q == 1, high, inner))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        given = self._conditional(self.latent.sample(self._draw_count(n, copies=6), generator))
        with seeded(seed_from("generator", generator)):  # torch's distributions take no generator
            return given.sample()


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Evaluate at x `(...)` the piecewise linear functions with rising `knots` and `values` `(..., k)`."""

    def piece(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
        x, knots, values = torch.broadcast_tensors(x, knots, values)
        right = (knots < x).sum(-1, keepdim=True).clamp(1, knots.shape[-1] - 1)
        (x0, x1), (y0, y1) = ([part.gather(-1, i)[..., 0] for i in (right - 1, right)] for part in (knots, values))
        return torch.lerp(y0, y1, (x[..., 0].clamp(x0, x1) - x0) / (x1 - x0).clamp_min(1e-300))

    return linalg.pointwise(piece, x[..., None], knots, values, width=knots.shape[-1], core=1)
