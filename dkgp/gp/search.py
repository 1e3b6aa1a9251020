"""Where L-BFGS starts: the guard against poor optima, and the warm-up on subsets of large data."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dkgp.data.replicates import Replicates
from dkgp.gp import residuals
from dkgp.gp.objective import ExactModel, ExactObjective
from dkgp.kernels.summary import location_and_scale
from dkgp.training import Minimum, Run, minimize
from dkgp.training.run import Stop

# A later start must win by this many nats, so that neither rounding nor chance picks a rougher fit.
_MARGIN = 1.0
# A restart has this share of the typical lengthscales at most, and of the noise variance.
_SHORTER, _QUIETER = 0.2, 0.2
_MOST_COLUMNS_RESTARTED = 3
_FIRST_SUBSET = 800
_GROWTH = 3
# Measured: a step's time grows a little more slowly than n³, and the last factorisation is under a step.
_TIME_EXPONENT = 2.7
_FACTORISATION_SHARE = 0.65


def search(model: ExactModel, data: Replicates, make: Callable[[Replicates], ExactObjective], run: Run) -> Stop:
    """Fit the model's parameters, and say why the best descent ended.

    Large data is fitted through growing random subsets, so that only the last few steps need all rows.
    """
    total = min(len(data.x), model.most_rows or len(data.x))
    order = torch.randperm(len(data.x), generator=torch.Generator().manual_seed(run.seed)).to(data.x.device)
    last = 0 if model.most_rows else total  # only an exact posterior ends with a factorisation
    best, previous, origin = None, 0, None
    for size in _sizes(total):
        if best is not None and (limit := run.spent(3 * best.step_seconds * (size / previous) ** _TIME_EXPONENT)):
            return limit
        objective = make(data if size == len(data.x) else data.take(order[:size].sort().values))
        if origin is None:
            origin = objective.get()
            _reserve_time(objective, last / size, run)
        guard = _Guard(objective, origin, run, "" if size == len(data.x) else f", {size} rows")
        guard.look_for_better(first=best is None)
        best, previous = guard.best, size
        run.reserve = _FACTORISATION_SHARE * best.step_seconds * (last / size) ** _TIME_EXPONENT
    assert best is not None
    return best.stopped


class _Guard:
    """One descent from where the parameters are, and more only if its residuals look suspect."""

    def __init__(self, objective: ExactObjective, origin: Tensor, run: Run, label: str) -> None:
        self.objective, self.origin, self.run, self.label, self.count = objective, origin, run, label, 0
        hints = objective.model.hints
        self.lengthscales = [one for one in hints.lengthscales if one.kernel.raw_lengthscale.requires_grad]
        self.best, self.errors = self._descend(math.inf)

    def look_for_better(self, first: bool) -> None:
        """Restart with shorter lengthscales: on single columns that hold missed detail, and then on all."""
        data = self.objective.data
        if self.errors is None or not self.lengthscales or len(data.x) < 5 or self._out_of_budget:
            return
        center, scale, varies = location_and_scale(data.x, torch.ones_like(data.y))
        z, reach = (data.x - center) / scale, math.sqrt(varies.sum())
        for _ in range(_MOST_COLUMNS_RESTARTED):
            detail = residuals.along_columns(z, self.errors)
            if detail is None:
                break
            if not self._attempt(self.best.point, partial(self._shorten, 2 * detail.distance / reach, detail.column)):
                break
        spacing = residuals.between_neighbours(z, self.errors)
        explains_little = first and self.errors.var() > data.y.var() / 3
        if spacing is not None or explains_little:
            multiple = min(_SHORTER, 3 * (spacing or math.inf) / reach)
            self._attempt(self.origin, partial(self._shorten, multiple, None))

    def _shorten(self, multiple: float, column: int | None) -> None:
        """Restart one column's lengthscale if there is just that one, or else all that the caller left open."""
        one, *others = self.lengthscales
        if column is not None and not others and one.per_input_column:
            one.restart(multiple, column)
            return
        for lengthscale in [each for each in self.lengthscales if not each.given] or self.lengthscales:
            lengthscale.restart(multiple)

    @property
    def _out_of_budget(self) -> bool:
        return self.run.spent(2 * self.best.step_seconds) is not None

    def _attempt(self, start: Tensor, change: Callable[[], None]) -> bool:
        """Descend from a changed start, keep the better of the two optima, and say whether it is the new one."""
        if self._out_of_budget:
            return False
        try:
            self.objective.set(start)
            with torch.no_grad():
                change()
                self.objective.model.likelihood.raw_variances.add_(math.log(_QUIETER) * self.objective.learned_noise)
            found, errors = self._descend(self.best.loss - _MARGIN)
            if won := found.loss < self.best.loss - _MARGIN:
                self.best, self.errors = found, errors
            return won
        finally:
            self.objective.set(self.best.point)

    def _descend(self, rival: float) -> tuple[Minimum, Tensor | None]:
        """Run L-BFGS from the present parameters. Return its minimum, and the leave-one-out errors there."""
        self.count += 1
        self.run.stage = f"start {self.count}{self.label}"
        self.objective.restart()
        found = minimize(self.objective, self.run, rival)
        return found, self.objective.errors


def _sizes(total: int) -> list[int]:
    """Growing subset sizes that end with all rows."""
    sizes, size = [], _FIRST_SUBSET
    while 1.5 * size < total:
        sizes.append(size)
        size *= _GROWTH
    return [*sizes, total]


def _reserve_time(objective: ExactObjective, growth: float, run: Run) -> None:
    """Under a time budget, time one factorisation to know what the last one, on all rows, will take."""
    if run.max_time is not None and not run.spent():
        began = run.seconds
        with torch.no_grad():
            objective.loss()
        # This first timing is rough, so it may not take all the time from the first subset.
        run.reserve = min((run.seconds - began) * growth**_TIME_EXPONENT, 0.8 * run.max_time)
