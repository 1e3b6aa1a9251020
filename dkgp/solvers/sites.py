"""The nearest-neighbour GP under any likelihood, by variational inference with a Gaussian site for each row.

A row's site is the pseudo-observation that a natural-gradient step gives it (Khan & Lin 2017), and its marginal comes
from the sites around it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from dkgp.data import Dataset
from dkgp.gp.structure import Structure, slope_structure
from dkgp.gp.variational import calibration_stride
from dkgp.kernels.adaptation import Hints
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.neighbors.conditionals import among, batches, factorize
from dkgp.neighbors.metric import metrics
from dkgp.neighbors.ordering import Blocks, ordered_blocks, surrounded_blocks
from dkgp.posteriors.innovations import innovations
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Prior, floored
from dkgp.solvers.base import GPPrior
from dkgp.solvers.effort import block_neighbors
from dkgp.training import FitContext

_MOST_SWEEPS = 40
# The sites have settled once no mean moves by more than this share of its standard deviation, as a root mean square.
_SETTLED = 0.01
# A site's least precision, as a share of the prior's or of the mean site's, whichever is less.
_LEAST_PRECISION = 1e-6
LIKELIHOOD_ROWS = 4096
_MOST_NEIGHBORS = 96


@dataclass(eq=False)
class Group:
    """Latent functions that share a kernel, with their sites' precisions and precision-weighted values `(n, c)`."""

    kernel: Kernel
    means: list[Mean]
    x: Tensor
    hints: Hints = field(default_factory=Hints)
    blocks: Blocks | None = None

    def __post_init__(self) -> None:
        with torch.no_grad():
            self.level = torch.stack([mean(self.x) for mean in self.means], 1)
        self.precision, self.shift = torch.zeros_like(self.level), torch.zeros_like(self.level)

    @property
    def values(self) -> Tensor:
        """The sites' values, less the prior means."""
        return self.shift / self.precision

    def marginals(self, neighbors: int) -> tuple[Tensor, Tensor]:
        """Return the means and variances `(n, c)` at the rows, each block's given its own sites and its neighbours'."""
        self.blocks = self.blocks or surrounded_blocks(metrics(self.kernel, self.x), self.x, neighbors)
        (index, own, _), filled, values = self.blocks, self.blocks.filled, self.values
        mean, variance = (self.x.new_empty(len(self.x) + 1, len(self.means)) for _ in range(2))
        identity = torch.eye(own, dtype=self.x.dtype, device=self.x.device)
        for part in batches(index.shape, self.x.device):
            rows, covariance = filled[part], among(self.kernel, self.x[filled[part]])
            for i in range(len(self.means)):
                noise, value = 1 / self.precision[rows, i], values[rows, i]
                lower = factorize(covariance.clone(), noise, index[part] >= 0)
                white = torch.linalg.solve_triangular(lower, value[..., None], upper=False)[:, -own:]
                inverse = torch.linalg.solve_triangular(lower[:, -own:, -own:], identity, upper=False)
                noise, left_out = noise[:, -own:], 1 / inverse.square().sum(1)
                mean[index[part, -own:], i] = value[:, -own:] - noise * (inverse * white).sum(1)
                variance[index[part, -own:], i] = floored(left_out - noise, left_out) * noise / left_out
        return self.level + mean[:-1], variance[:-1]


class Sites:
    """The variational posterior of all the likelihood's latent functions.

    Args:
        groups: The functions, in the likelihood's order.
        likelihood: It is changed in place.
        data: Canonical rows.
        place: Each row's position among the distinct inputs.
        neighbors: The number around a block.
    """

    def __init__(
        self, groups: list[Group], likelihood: Likelihood, data: Dataset, place: Tensor, neighbors: int | None
    ) -> None:
        self.groups, self.likelihood, self.data, self.place = groups, likelihood, data, place
        self.kernel, self.x = groups[0].kernel, groups[0].x
        self.neighbors = neighbors or min(_MOST_NEIGHBORS, block_neighbors(self.kernel, self.x))
        # Under the prior's whole variance a likelihood looks flat, and a first step would overshoot.
        self.mean = torch.cat([group.level for group in groups], 1)
        self.variance = torch.zeros_like(self.mean)
        self._has_sites = False

    @classmethod
    def of(cls, prior: GPPrior, likelihood: Likelihood, data: Dataset, neighbors: int | None) -> Self:
        """Start from priors that are modules."""
        likelihood.check(data.y)
        data = data.canonical()
        x, place = data.distinct()
        return cls([Group(*one._modules(), x) for one in (prior, *prior.others)], likelihood, data, place, neighbors)

    @property
    def beliefs(self) -> Beliefs:
        """The rows with their present marginals."""
        return Beliefs(self.data.y, self.mean[self.place], self.variance[self.place], self.data.noise)

    def _in_parts(self, function: Callable[[Beliefs], Tensor]) -> Tensor:
        beliefs, starts = self.beliefs, range(0, len(self.place), LIKELIHOOD_ROWS)
        return torch.cat([function(beliefs.take(slice(start, start + LIKELIHOOD_ROWS))) for start in starts])

    def _newton(self) -> tuple[Tensor, ...]:
        """Return the slope and the curvature `(n, c)` of the expected log likelihood, at each distinct input."""
        both = self._in_parts(lambda some: torch.stack(torch.broadcast_tensors(*self.likelihood.newton(some)), 2))
        total = both.new_zeros(len(self.x), *both.shape[1:])
        return total.index_add_(0, self.place, both * self.data.weights[:, None, None]).unbind(2)

    @torch.no_grad()
    def move_sites(self, share: float) -> None:
        """Take that share of a natural-gradient step. The first is always whole."""
        share, sizes = share if self._has_sites else 1.0, [len(group.means) for group in self.groups]
        columns = (part.split(sizes, 1) for part in (self.mean, *self._newton()))
        for group, mean, slope, curvature in zip(self.groups, *columns, strict=True):
            prior, usual = 1 / diagonal(group.kernel, self.x[:64]).mean(), curvature.mean()
            curvature = curvature.clamp_min(_LEAST_PRECISION * prior.minimum(usual).where(usual > 0, prior))
            group.precision = group.precision.lerp(curvature, share)
            group.shift = group.shift.lerp(slope + curvature * (mean - group.level), share)
        self._has_sites = True

    @torch.no_grad()
    def sweep(self, share: float) -> float:
        """Move the sites, and find the marginals again. Return how far the means moved, in standard deviations."""
        self.move_sites(share)
        before, each = self.mean, [group.marginals(self.neighbors) for group in self.groups]
        self.mean, self.variance = (torch.cat(parts, 1) for parts in zip(*each, strict=True))
        return ((self.mean - before).square() / self.variance).mean().sqrt().item()

    def settle(self, context: FitContext) -> bool:
        """Sweep until the sites settle, and say whether they did. A classifier then calibrates its spread."""
        budget, share, last = context.budget.share(), self.likelihood.damping, math.inf
        for made in range(1, _MOST_SWEEPS + 1):
            moved = self.sweep(share) * self.likelihood.damping / share
            share, last = share / 2 if moved > last and share > 0.1 else share, moved
            if moved < _SETTLED or budget.expired(within=3 * budget.elapsed / made):
                break
        some = slice(None, None, calibration_stride(len(self.place)))
        beliefs, weights = self.beliefs.take(some), self.data.weights[some]
        with torch.no_grad():
            self.likelihood.calibrate(beliefs, weights, torch.zeros_like(weights))
        return moved < _SETTLED

    @torch.no_grad()
    def processes(self) -> list[Neighbors]:
        """Return each latent function's process. Those of one kernel share a search."""
        found = []
        for group in self.groups:
            rows = zip(group.means, (group.level + group.values).T, 1 / group.precision.T, strict=True)
            first, *others = (Neighbors(Prior(group.kernel, m), self.x, y.clone(), v, 1) for m, y, v in rows)
            found += [first, *(other.but(metrics=first.metrics, search=first.search) for other in others)]
        return found

    @torch.no_grad()
    def bound(self) -> float:
        """Return the ELBO: the sites' evidence, with their expected log densities exchanged for the likelihood's."""
        total = (self.data.weights @ self._in_parts(self.likelihood.expected_log_prob)).item()
        for group in self.groups:
            blocks = ordered_blocks(metrics(group.kernel, self.x), self.x, self.neighbors)
            for values, precision in zip(group.values.T, group.precision.T, strict=True):
                total += innovations(group.kernel, self.x, values, 1 / precision, blocks).log_density
        values = torch.cat([group.level + group.values for group in self.groups], 1)
        precision = torch.cat([group.precision for group in self.groups], 1)
        squares = (values - self.mean).square() + self.variance
        return total + (precision * squares + (2 * math.pi / precision).log()).sum().item() / 2

    @torch.no_grad()
    def structure(self) -> Structure:
        """Test the residuals for detail that was missed."""
        slopes = self._in_parts(lambda some: self.likelihood.newton(some)[0][:, : self.likelihood.n_shown])
        return slope_structure(self.likelihood, self.data, slopes)
