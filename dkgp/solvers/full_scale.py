"""How many neighbours a prediction takes, and whether inducing points join them. Held-out rows decide."""

import math
from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.evaluation import diagonal, terms
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.posteriors.inducing import Inducing, choose_points, factor_at
from dkgp.posteriors.innovations import innovations
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Prior
from dkgp.solvers.effort import entries_left, pass_entries
from dkgp.solvers.held_out import SCORED_ROWS, HeldOut, Observations, Score
from dkgp.training import FitContext

_COUNTS = 32, 64, 128, 256
# A map's real gaps are often wider than the held-out ones, and a wide gap gains by more of its rim.
_MAP_COUNTS = 160, 256
# Twice the neighbours take four times as long. They must narrow the function's standard deviation by this share.
_WORTH_DOUBLING = 0.015
# With fewer rows, none are held out.
_FEW_ROWS = 1000
# The inducing points' factors then take 3 MB. On many rows there are fewer, for a pass of about so many operations.
_POINTS, _PASS_FLOPS = 640, 2e12
_FEWEST_POINTS = 16
# A term is global if the points leave less than the first share of its variance, and has local detail above the second.
_GLOBAL, _LOCAL = 0.2, 0.01
# The points stop at this share of the variance, as in what is left their features would be mostly rounding.
_ENOUGH = 1e-8
# Points for a single term are tried if they leave no more than this multiple of what the neighbours leave unknown.
_PROMISING = 4.0
# By this share of the CRPS, and by two standard errors, must a costlier model win.
_MARGIN = 0.005


class Candidates:
    """The forms that a nearest-neighbour GP can take. Each is built and scored when it is first needed.

    Args:
        process: The GP on all rows, with any number of neighbours.
        count: The caller's number of neighbours, if any.
        points: The caller's inducing points or their number, if any.
        most_points: A limit on the number that is chosen.
        context: The fit's.
    """

    def __init__(
        self,
        process: Neighbors,
        count: int | None,
        points: Tensor | int | None,
        most_points: int | None,
        context: FitContext,
    ) -> None:
        self.process, self.context, self._count, self._points = process, context, count, points
        self.rows = Observations(process.points, process.y, process.noise)
        self._most_points, self._scores = most_points or _POINTS, dict[str, Score]()
        self.has_rows_to_spare = len(process.points) >= _FEW_ROWS

    @cached_property
    def split(self) -> HeldOut:
        """The held-out rows."""
        return HeldOut.of(self.process, self.context.generator())

    @cached_property
    def _trial(self) -> Neighbors:
        return self.split.process(self.process.parent, self.rows, 1)

    def _unknown(self, count: int) -> float:
        """Return the geometric mean, over some held-out rows, of the function's variance under so many neighbours."""
        some = self.split.fewer(8)
        logs = some.split(some.moments(self._trial.but(count=count), self.rows)[2].log())
        return math.exp((logs.scattered.mean() + logs.gaps.mean()) / 2)

    @cached_property
    def _ladder(self) -> tuple[int, float, bool]:
        """The number of neighbours, the variance that they leave, and whether more would help."""
        width = self.process.metrics[0](self.rows.x[:1]).shape[1]
        counts = _COUNTS[2 * (width > 1) :]
        # In a map or a series, inducing points leave the neighbours only what is near.
        is_local = width <= 3 and self._carried
        if self._count or is_local or not (self.has_rows_to_spare and self._affords_scores(counts[-1], 0.25)):
            return self._count or max(counts[0], _COUNTS[1]), math.inf, False
        counts = _MAP_COUNTS if 1 < width <= 3 else counts
        count, unknown = counts[0], self._unknown(counts[0])
        for more in counts[1:]:
            if math.log(unknown / (less := self._unknown(more))) / 2 < _WORTH_DOUBLING * math.log2(more / count):
                return count, unknown, False
            count, unknown = more, less
        return count, unknown, True

    def _affords_scores(self, count: int, scores: float) -> bool:
        return scores * SCORED_ROWS * count**2 + pass_entries(len(self.rows.x), 0) < entries_left(self.context)

    @property
    def affords_rivals(self) -> bool:
        """Whether there is time to score other models beside the neighbours."""
        return self._affords_scores(self.count, 1.5)

    @property
    def count(self) -> int:
        """The number of neighbours."""
        return self._ladder[0]

    @property
    def unknown(self) -> float:
        """The typical variance of the function at a new row, under those neighbours."""
        return self._ladder[1]

    @property
    def falls_short(self) -> bool:
        """Whether rows beyond those neighbours still have something to tell."""
        return self._ladder[2]

    def scored(self, name: str, process: Any) -> Score:
        """Score a process of the rows that are kept, under a `name`."""
        if name not in self._scores:
            self._scores[name] = self.split.fewer(1 + (self.count > _COUNTS[2])).score(process, self.rows)
        return self._scores[name]

    @property
    def plain_score(self) -> Score:
        """The score of the neighbours alone."""
        return self.scored("neighbours", self._trial.but(count=self.count))

    def report(self) -> dict[str, Any]:
        """Return the diagnostics: the held-out CRPS of each model that was tried."""
        scores = ", ".join(f"{name} {one.mean:.4g}" for name, one in self._scores.items())
        return {"held_out": f"CRPS: {scores}"} if scores else {}

    def affordable_points(self, wanted: int) -> int:
        """Return so many points, or fewer if two passes over the rows would take too long."""
        budget, rows = self.context.budget, len(self.rows.x)
        flops = self.context.decide("points", lambda: min(_PASS_FLOPS, budget.flops(self.context.device) / 3))
        return min(wanted, int(math.sqrt(flops / (5 * rows))))

    def unobserved(self, prior: Prior, points: Tensor | int) -> tuple[Inducing, float]:
        """Return inducing points for a prior, and the mean variance that they miss."""
        x = self.rows.x
        if isinstance(points, int):
            count, remedy = min(points, len(x)), "Lower n_inducing."
            linalg.require_memory(48 * count**2, x.device, f"A GP on {count:,} inducing points", remedy)
            enough = _ENOUGH * diagonal(prior.kernel, x[:: 1 + len(x) // 256]).mean().item()
            data = Dataset(x, self.rows.y, torch.ones_like(self.rows.y), None)
            basis = Inducing.unobserved(
                prior, *choose_points(prior.kernel, data, count, self.context.generator(), enough)
            )
        else:
            basis = Inducing.unobserved(prior, points, factor_at(prior.kernel, points))
        return basis, basis.unexplained(x[:: 1 + len(x) // 512]).mean().item()

    @cached_property
    def _size(self) -> Tensor | int:
        """The caller's inducing points or their number, or else the number that is affordable."""
        return self.affordable_points(min(_POINTS, self._most_points)) if self._points is None else self._points

    @cached_property
    def _shares(self) -> list[float]:
        """The share of each term's variance that inducing points would miss, if the kernel is a sum that needs them."""
        every, mean, x = terms(self.process.parent.kernel), self.process.parent.mean_function, self.process.origin
        count = len(self._size) if isinstance(self._size, Tensor) else self._size
        if self._points is None and (count < _FEWEST_POINTS or (self._count or _COUNTS[1]) >= len(self.rows.x) - 1):
            return []
        if len(every) == 1:  # each of several correlated outputs has a level, which is global
            return [_LOCAL] * isinstance(every[0], Coregional)
        return [self.unobserved(Prior(one, mean), count)[1] / diagonal(one, x).mean().item() for one in every]

    @property
    def _carried(self) -> list[int]:
        """The positions of a sum's global terms."""
        return [i for i, share in enumerate(self._shares) if share < _GLOBAL]

    @property
    def is_global(self) -> bool:
        """Whether the kernel is a sum, and inducing points can carry all of every term."""
        return max(self._shares, default=1) < _LOCAL

    @cached_property
    def _basis(self) -> tuple[Inducing, list[int]] | None:
        """The inducing points to use, before any rows, and the terms that they carry."""
        whole, asked, points = self.process.parent, self._points, self._size
        every = terms(whole.kernel)
        if self._carried:
            prior = Prior(AdditiveKernel(*(every[i] for i in self._carried)), whole.mean_function)
            return self.unobserved(prior, points)[0], self._carried
        if asked is None and not (self.falls_short and points >= _FEWEST_POINTS and self.affords_rivals):
            return None
        basis, missed = self.unobserved(whole, points)
        found = basis, list(range(len(every)))
        return found if asked is not None or (missed < _PROMISING * self.unknown and self._gains_by(*found)) else None

    def _gains_by(self, basis: Inducing, carried: list[int]) -> bool:
        trial = self._with(self._trial, basis, carried)[0]
        lead, error = self.scored("neighbours and inducing points", trial).lead(self.plain_score)
        return lead > max(_MARGIN, 2 * error)

    @torch.no_grad()
    def _with(self, process: Neighbors, basis: Inducing, carried: list[int]) -> tuple[Neighbors, float]:
        neighbors = min(self.count, _COUNTS[1]) if self._count is None else self._count
        blocks = ordered_blocks(process.metrics, process.points, 2 * neighbors, self.context.seed)
        found = innovations(process.parent.kernel, process.points, process.residual, process.noise, blocks, basis)
        return process.but(count=self.count, basis=found.basis, carried=carried), found.log_density

    def best(self) -> tuple[Neighbors, float | None]:
        """Return the process on all rows; and their log density, if inducing points have changed it."""
        return (
            (self.process.but(count=self.count), None)
            if self._basis is None
            else self._with(self.process, *self._basis)
        )

    def like_best(self, process: Neighbors) -> Neighbors:
        """Return another latent function's process in the same form. It has inducing points if it shares the kernel."""
        if self._basis is None or process.search is not self.process.search:
            return process.but(count=self.count)
        return self._with(process, *self._basis)[0]
