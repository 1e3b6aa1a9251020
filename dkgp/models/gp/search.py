"""Where L-BFGS starts: the guard against poor optima, and the warm-up on subsets of large data."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dkgp import gram, linalg
from dkgp.kernels.adaptation import Lengthscale
from dkgp.kernels.summary import location_and_scale
from dkgp.models.gp.objective import ExactObjective
from dkgp.models.gp.rows import Replicates
from dkgp.training import Minimum, Run, minimize
from dkgp.training.run import Stop

if TYPE_CHECKING:
    from dkgp.models.gp.exact import ExactGP

# Further starts, as (multiple of the typical lengthscales, multiple of the first start's noise, most rows).
_RESTARTS = [(0.2, 0.2, math.inf), (3.0, 0.1, 400)]
# A later start must win by this many nats, so that rounding never decides between equal optima.
_MARGIN = 0.05
_FIRST_SUBSET = 800
_GROWTH = 3
# Measured: a step's time grows a little more slowly than n³, and the final factorisation is under half a step.
_TIME_EXPONENT = 2.7
_FACTORISATION_SHARE = 0.45


def search(model: "ExactGP", data: Replicates, make: Callable[[Replicates], ExactObjective], run: Run) -> Stop:
    """Fit the model's parameters, and say why the best descent ended.

    Every start is tried on the smallest subset. The winner then moves up through larger ones, so that
    all rows are needed for the last few steps only.
    """
    total = len(data.x)
    order = torch.randperm(total, generator=torch.Generator().manual_seed(run.seed)).to(data.x.device)
    lengthscales = [one for one in model.hints.lengthscales if one.kernel.raw_lengthscale.requires_grad]
    best, previous = None, 0
    for size in _sizes(total):
        if best is not None and (limit := run.spent(2 * best.step_seconds * (size / previous) ** _TIME_EXPONENT)):
            return limit
        objective = make(data if size == total else data.take(order[:size].sort().values))
        if best is None:
            origin = objective.get()
            _reserve_time(objective, total / size, run)
        starts = _Starts(objective, origin, run, "" if size == total else f", {size} rows")
        unchosen = [one for one in lengthscales if not one.given]
        for multiple, noise, most_rows in _RESTARTS if best is None and unchosen else []:
            if total <= most_rows:
                starts.attempt(unchosen, multiple, noise)
        if size == total and lengthscales and not run.spent(starts.best.step_seconds):
            spacing = _unresolved_spacing(objective, starts.residuals)
            if spacing is not None:
                starts.attempt(lengthscales, 3 * spacing, 0.2)
        best, previous = starts.best, size
        if run.max_time is not None:
            run.reserve = _FACTORISATION_SHARE * best.step_seconds * (total / size) ** _TIME_EXPONENT
    assert best is not None
    return best.stopped


class _Starts:
    """Descents on one objective: the first from where the parameters are, the others from near `origin`."""

    def __init__(self, objective: ExactObjective, origin: Tensor, run: Run, label: str) -> None:
        self.objective, self.origin, self.run, self.label, self.count = objective, origin, run, label, 0
        self.best, self.residuals = self._descend(math.inf)

    def attempt(self, lengthscales: Sequence[Lengthscale], multiple: float, noise: float) -> None:
        if self.run.spent(2 * self.best.step_seconds):
            return
        try:
            self.objective.set(self.origin)
            with torch.no_grad():
                for lengthscale in lengthscales:
                    lengthscale.restart(multiple)
                if (raw := self.objective.model.likelihood.raw_variances).requires_grad:
                    raw.add_(math.log(noise))
            found, residuals = self._descend(self.best.loss)
            if found.loss < self.best.loss - _MARGIN:
                self.best, self.residuals = found, residuals
        finally:
            self.objective.set(self.best.point)

    def _descend(self, rival: float) -> tuple[Minimum, Tensor | None]:
        self.count += 1
        self.run.stage = f"start {self.count}{self.label}"
        self.objective.restart()
        found = minimize(self.objective, self.run, rival)
        return found, getattr(self.objective.evidence, "alpha", None)


def _sizes(total: int) -> list[int]:
    """Growing subset sizes that end with all rows."""
    sizes, size = [], _FIRST_SUBSET
    while 1.5 * size < total:
        sizes.append(size)
        size *= _GROWTH
    return [*sizes, total]


def _reserve_time(objective: ExactObjective, growth: float, run: Run) -> None:
    """Under a time budget, time one factorisation to know what the final one, on all rows, will take."""
    if run.max_time is not None and not run.spent():
        began = run.seconds
        with torch.no_grad():
            objective.loss()
        run.reserve = (run.seconds - began) * growth**_TIME_EXPONENT


def _unresolved_spacing(objective: ExactObjective, residuals: Tensor | None) -> float | None:
    """If neighbouring rows have like residuals, their distance as a multiple of the typical lengthscale.

    Residuals that agree with their neighbours' are detail which the fit has taken for noise.
    """
    x = objective.data.x
    if residuals is None or len(x) < 10:
        return None
    center, scale, varies = location_and_scale(x, torch.ones_like(residuals))
    z = (x - center) / scale
    gaps, neighbours = [], []
    for part in linalg.blocks(len(z), 2**18 // len(z)):
        distances = gram.distance(z[part], z)
        distances.diagonal(part.start).fill_(math.inf)
        gap, neighbour = distances.min(1)
        gaps.append(gap)
        neighbours.append(neighbour)
    signs = residuals.sign()
    # Under a good fit this is about standard normal, or below zero.
    agreement = (signs @ signs[torch.cat(neighbours)]).item() / math.sqrt(2 * len(z))
    return torch.cat(gaps).mean().item() / math.sqrt(varies.sum()) if agreement > 1.5 else None
