"""The predictive distribution of a generalised linear model's response, whose own distribution function is known.

That function is averaged over f directly. It stays accurate where a table of the density does not: under a pole at an
end of the range, and with an atom at zero.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.integrated import Conditional, IntegratedPredictive
from dkgp.predictive.quadrature import normal_rule, normal_rule_around, rising_root

# The Gauss-Hermite rule for each ratio, up to these, of f's standard deviation to the width of the noise in f.
_PLAIN_RULES = (0.1, 5), (0.3, 8), (0.5, 12), (0.8, 20), (1.25, 40)
_MOST_NODES, _MOMENT_NODES = 96, 20
_LARGEST_COUNT = 1e15
# The logarithms of the least and the greatest quantile, and the logit of the greatest share below 1.
_LEAST_LOG, _MOST_LOG, _MOST_LOGIT = -700.0, 700.0, 36.0


class LinkedPredictive(IntegratedPredictive):
    """The predictive distribution of an observation whose mean is exp(f), or for shares the logistic function of f.

    Args:
        latent: The distribution of f.
        conditional: Maps values of f to the distribution of y at each, which has a `cdf`.
        shares: Whether the link is the logit.
        has_atom: Whether y is continuous, but exactly zero with some probability.
    """

    def __init__(
        self, latent: GaussianPredictive, conditional: Conditional, shares: bool = False, has_atom: bool = False
    ) -> None:
        self._shares, self.has_atom = shares, has_atom
        super().__init__(latent, conditional)

    def _moments(self, mean: Tensor, std: Tensor) -> Tensor:
        if self._shares:
            nodes, weights = normal_rule_around(-mean.detach() / std.detach(), 1 / std.detach())
            given = self._conditional(mean[..., None] + std[..., None] * nodes)
            center = (given.mean * weights).sum(-1)
            epistemic = ((given.mean - center[..., None]).square() * weights).sum(-1)
            return torch.stack([center, epistemic, epistemic + (given.variance * weights).sum(-1)], -1)
        # The noise grows as a power of the mean from 1 to 2. With a factor of the mean^1.5 taken out, few nodes serve.
        variance, (nodes, weights) = std.square(), normal_rule(_MOMENT_NODES, mean)
        f = ((mean + 1.5 * variance)[..., None] + std[..., None] * nodes).clamp(-300, 300)
        noise = (self._conditional(f).variance * (-1.5 * f).exp()) @ weights * (1.5 * mean + 1.125 * variance).exp()
        center = (mean + variance / 2).exp()
        epistemic = center.square() * variance.expm1()
        return torch.stack([center, epistemic, epistemic + noise], -1)

    @property
    def covariance(self) -> Tensor:
        if self._shares:
            return super().covariance
        between = self._mean[..., :, None] * self._mean[..., None, :] * self.latent.covariance.expm1()
        return between.diagonal_scatter(self._variance, 0, -2, -1)

    def _link(self, y: Tensor) -> Tensor:
        """Return the f at which the mean is y, or for a count half more."""
        return (y.logit() if self._shares else (y + 0.5 * self.whole).log()).clamp(_LEAST_LOG, _MOST_LOG)

    def _unlink(self, f: Tensor) -> Tensor:
        return f.sigmoid() if self._shares else (f.exp() - 0.5).round() if self.whole else f.exp()

    def _width(self, f: Tensor) -> Tensor:
        """Return the change in f that moves the mean by the noise's standard deviation, or 1 if that is less."""
        given = self._conditional(f.clamp(-300, 300))
        slope = f.sigmoid() * (-f).sigmoid() if self._shares else given.mean
        return (given.variance.sqrt() / slope).nan_to_num(1.0).clamp(1e-12, 1)

    def cdf(self, y: Any) -> Tensor:
        moments = self.latent.mean, self.latent.std
        return linalg.pointwise(self._cdf, self._aligned("y", y), *moments, width=4 * _MOST_NODES)

    def _cdf(self, y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Average the conditional cdf, which falls from 1 to 0 as f passes the link of y."""
        y, mean, std = torch.broadcast_tensors(y.floor() if self.whole else y, mean, std)
        left = (y >= 0) & (y < (1 if self._shares else math.inf))
        total = (y > 0).to(y).masked_fill(y.isnan(), math.nan)
        with torch.no_grad():
            middle = self._link(y.where(left, 0.5))
            ratio = std / self._width(middle)
        for most, count in (*_PLAIN_RULES, (math.inf, 0)):
            if (rows := left & ~(ratio > most)).any():
                center, spread = mean[rows], std[rows]
                place = ((middle[rows] - center) / spread).detach()
                nodes, weights = normal_rule(count, y) if count else normal_rule_around(place, 1 / ratio[rows])
                given = self._conditional((center[:, None] + spread[:, None] * nodes).clamp(_LEAST_LOG, _MOST_LOG))
                total = total.masked_scatter(rows, (given.cdf(y[rows][:, None]) * weights).sum(-1).clamp(0, 1))
                left = left & ~rows
        return total

    def quantile(self, q: Any) -> Tensor:
        q = self._levels(q)
        moments = self.latent.mean, self.latent.std
        inner = linalg.pointwise(self._quantile, q.clamp(1e-15, 1 - 1e-15), *moments, width=4 * _MOST_NODES)
        return torch.where(q == 0, 0.0, torch.where(q == 1, 1.0 if self._shares else math.inf, inner))

    def _quantile(self, q: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        q, mean, std = torch.broadcast_tensors(q, mean, std)
        root = torch.zeros_like(q)
        with torch.no_grad():
            rows = self._cdf(root, mean, std) < q
            root[rows] = self._search(q[rows], mean[rows], std[rows])
        if self.whole or not (torch.is_grad_enabled() and (mean.requires_grad or std.requires_grad)):
            return root
        # A Newton step of length zero carries the gradient.
        miss, density = self._cdf(root, mean, std), self._log_density(root, mean, std).detach().exp()
        return root - (miss - miss.detach()) / density.where(rows & (density > 0), math.inf)

    def _search(self, q: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Return quantiles `(n,)` above zero. On the scale of f, their normal scores are nearly a straight line."""
        target, spread = torch.special.ndtri(q), torch.hypot(std, self._width(mean))

        def excess(f: Tensor, rows: Tensor) -> Tensor:
            reached = self._cdf(self._unlink(f), mean[rows], std[rows])
            gap = (torch.special.ndtri(reached).clamp(-40, 40) - target[rows]).abs().clamp_min(1e-300)
            return gap.where(reached >= q[rows], -gap)

        def is_tight(low: Tensor, high: Tensor) -> Tensor:
            return self._unlink(high) - self._unlink(low) <= 1

        least = self._link(q.new_zeros(())).item()
        most = _MOST_LOGIT if self._shares else math.log(_LARGEST_COUNT) if self.whole else _MOST_LOG
        root = rising_root(excess, mean + spread * target, spread, (least, most), is_tight if self.whole else None)
        return self._unlink(root)
