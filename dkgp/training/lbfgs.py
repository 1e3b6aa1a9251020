"""L-BFGS (Nocedal & Wright 2006, algorithm 7.4) that starts each step from the objective's own curvature.

Neither torch's nor SciPy's L-BFGS accepts such a matrix, which about halves the steps of a GP fit
(`benchmarks/optimizer.py`). This one also backs away from points where the loss cannot be computed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.runtime import clock
from dkgp.training.objective import Objective
from dkgp.training.run import Run, Stop

DEFAULT_STEPS = 200
_MEMORY = 20
# Pairs from further back would undo what a new curvature matrix knows. But a descent that drags on shows
# that the matrix is a poor model, so from then on all pairs are kept.
_MEMORY_WITH_NEW_CURVATURE = 2
_STEPS_OF_TRUST = 30
_BACKTRACKS = 8
# A descent that is within this many tolerances of its end, and no better than its rival, is given up.
_NEAR = 400


class Minimum(NamedTuple):
    """Where a descent ended, and why."""

    point: Tensor
    loss: float
    stopped: Stop
    step_seconds: float


class InverseHessian:
    """The two-loop recursion over recent steps, around a factorised curvature matrix or a multiple of I."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.factor: Tensor | None = None

    def refresh(self, curvature: Tensor | None, trusted: bool) -> bool:
        if curvature is None:
            return False
        factor, info = torch.linalg.cholesky_ex(curvature)
        if info or not factor.isfinite().all():
            return False
        self.factor, self.pairs = factor, self.pairs[-_MEMORY_WITH_NEW_CURVATURE:] if trusted else self.pairs
        return True

    def learn(self, step: Tensor, change: Tensor) -> None:
        if step @ change > 1e-10 * step.norm() * change.norm():
            self.pairs = [*self.pairs[1 - _MEMORY :], (step, change)]

    def __matmul__(self, vector: Tensor) -> Tensor:
        shares = []
        for step, change in reversed(self.pairs):
            shares.append(step @ vector / (step @ change))
            vector = vector - shares[-1] * change
        if self.factor is not None:
            vector = torch.cholesky_solve(vector[:, None], self.factor)[:, 0]
        elif self.pairs:
            step, change = self.pairs[-1]
            vector = vector * (step @ change / (change @ change))
        for (step, change), share in zip(self.pairs, reversed(shares), strict=True):
            vector = vector + step * (share - change @ vector / (step @ change))
        return vector


def minimize(objective: Objective, run: Run, rival: float = math.inf) -> Minimum:
    """Descend from the parameters' current values, and leave them at the best point, also on an interrupt.

    Args:
        objective: What to minimise.
        run: The budget and the history.
        rival: A loss reached from another start. The descent ends early once it clearly will not beat it.
    """
    descent = _Descent(objective, run)
    try:
        stopped = descent.descend(rival)
    finally:
        objective.set(descent.point)
    return Minimum(descent.point, descent.loss, stopped, descent.step_seconds)


class _Descent:
    def __init__(self, objective: Objective, run: Run) -> None:
        self.objective, self.run = objective, run
        self.point, self.loss, self.step_seconds = objective.get(), math.inf, 0.0
        self.gradient = torch.zeros_like(self.point)

    def descend(self, rival: float) -> Stop:
        if limit := self.run.spent():
            return limit
        if not self.move_to(self.point, math.inf):
            return "diverged"
        inverse, small_gains = InverseHessian(), 0
        for step in range(self.run.max_iter or DEFAULT_STEPS):
            informed = inverse.refresh(self.objective.curvature(), trusted=step < _STEPS_OF_TRUST)
            direction = -(inverse @ self.gradient)
            gain = -(self.gradient @ direction).item() / 2
            near = _NEAR * self.objective.tolerance
            hopeless = gain < near and self.loss - 2 * gain > rival - near
            small_gains = small_gains + 1 if gain < self.objective.tolerance or hopeless else 0
            if gain == 0 or small_gains >= (1 if informed else 3):
                return "converged"
            if limit := self.run.spent(self.step_seconds):
                return limit
            point, gradient = self.point, self.gradient
            if self.search(direction):
                inverse.learn(self.point - point, self.gradient - gradient)
                self.run.record(self.objective.note(self.loss))
            elif inverse.pairs:
                inverse.pairs.clear()
            else:
                return self.run.spent(self.step_seconds) or ("converged" if small_gains else "stalled")
        return "max_iter"

    def search(self, direction: Tensor) -> bool:
        """Backtrack along a direction until the loss falls by enough."""
        slope = (self.gradient @ direction).item()
        length = min(1.0, (self.objective.reach(self.point) / direction.abs()).min().item())
        for _ in range(_BACKTRACKS):
            if self.move_to(self.point + length * direction, self.loss + 1e-4 * length * slope):
                return True
            if self.run.seconds_left < self.step_seconds:
                break
            length *= 0.3
        return False

    def move_to(self, point: Tensor, below: float) -> bool:
        """Accept a point if its loss is below a bound. A rejected point costs no gradient."""
        began = clock.now()
        self.objective.set(point)
        self.run.history.evaluations += 1
        try:
            loss = self.objective.loss()
        except torch.linalg.LinAlgError:
            return False
        if not -math.inf < loss.item() < below:
            return False
        gradient = self.objective.gradient(loss)
        if not gradient.isfinite().all():
            return False
        self.point, self.loss, self.gradient = point, loss.item(), gradient
        self.step_seconds = clock.now() - began
        return True
