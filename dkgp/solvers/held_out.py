"""Rows that are held out to choose among models of large data: some scattered, and some in gaps.

What predicts a row from its neighbours need not predict across a cloud or an outage, so both kinds count.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Prior, Updated
from dkgp.predictive.gaussian import gaussian_crps

_SCATTERED, _GAPS, _ROWS_IN_A_GAP = 1024, 64, 8
SCORED_ROWS = _SCATTERED + _GAPS * _ROWS_IN_A_GAP
# A gap has between this many rows and this share of all of them.
_SMALLEST, _LARGEST = 8, 1 / 200


class Observations(NamedTuple):
    """Distinct inputs `(n, d)`, with their Gaussian targets and noise variances `(n,)`."""

    x: Tensor
    y: Tensor
    noise: Tensor

    def take(self, index: Tensor) -> "Observations":
        """Return some of them."""
        return Observations(self.x[index], self.y[index], self.noise[index])


class Score(NamedTuple):
    """Positive losses at the held-out rows, `(k,)` for each kind."""

    scattered: Tensor
    gaps: Tensor

    @property
    def mean(self) -> float:
        """The geometric mean of the two kinds' means, in which the larger errors of the gaps do not count for more."""
        return (self.scattered.mean() * self.gaps.mean()).sqrt().item()

    def lead(self, other: "Score") -> tuple[float, float]:
        """Return the share by which its losses are below another's, and the standard error of that."""
        errors = (
            (a / a.mean() - b / b.mean()).std().item() / math.sqrt(len(a)) for a, b in zip(self, other, strict=True)
        )
        return math.log(other.mean / self.mean), math.hypot(*errors) / 2


class HeldOut(NamedTuple):
    """The indices of the rows to keep, and of those to score. The rest of each gap is in neither."""

    kept: Tensor
    scattered: Tensor
    gaps: Tensor

    @classmethod
    def of(cls, process: Neighbors, generator: torch.Generator, multiple: int = 1) -> Self:
        """Choose among a process's rows, that `multiple` of the usual number. A gap is all the rows around one."""
        x, total = process.points, len(process.points)
        order = torch.randperm(total, generator=generator).to(x.device)
        largest = max(_SMALLEST, _LARGEST * total / multiple)
        count = min(multiple * _GAPS, total // (16 * _SMALLEST))
        sizes = [round(_SMALLEST * (largest / _SMALLEST) ** (i / count)) for i in range(count)]
        z, out, scored = process.metrics[0](x), torch.zeros_like(order, dtype=torch.bool), []
        for center, size in zip(order.tolist(), sizes, strict=False):
            gap = torch.cdist(z[None, center], z)[0].topk(size, largest=False).indices
            out[gap] = True
            scored.append(gap[:: math.ceil(size / _ROWS_IN_A_GAP)])
        scattered = order[~out[order]][: min(multiple * _SCATTERED, total // (16 if multiple == 1 else 8))]
        out[scattered] = True
        return cls((~out).nonzero()[:, 0], scattered, torch.cat(scored))

    def fewer(self, step: int) -> "HeldOut":
        """Return the same split, with every `step`-th row to score."""
        return HeldOut(self.kept, self.scattered[::step], self.gaps[::step])

    def process(self, prior: Prior, rows: Observations, count: int) -> Neighbors:
        """Return the nearest-neighbour GP of the rows that are kept."""
        return Neighbors(prior, *rows.take(self.kept), count)

    @torch.no_grad()
    def moments(self, process: Updated, rows: Observations) -> tuple[Observations, Tensor, Tensor]:
        """Return the rows to score, and a process's means and variances there."""
        scored = rows.take(torch.cat([self.scattered, self.gaps]))
        return scored, *process.moments(scored.x)

    def split(self, values: Tensor) -> Score:
        """Part values at the rows to score by their kind."""
        return Score(*values.tensor_split([len(self.scattered)]))

    def score(self, process: Updated, rows: Observations) -> Score:
        """Return each held-out row's CRPS. A mean log density would be decided by a few wild rows."""
        (_, y, noise), mean, variance = self.moments(process, rows)
        return self.split(gaussian_crps(y, mean, (variance + noise).sqrt()))
