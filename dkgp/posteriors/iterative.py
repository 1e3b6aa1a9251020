"""The exact GP in linear memory, by preconditioned conjugate gradients.

The preconditioner is a Nyström approximation of K plus the noise. It never exceeds C = K + noise, so
rᵀP⁻¹r bounds the error of each solve, and that bound decides when to stop.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels import matrix_free
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.landmarks import choose_landmarks
from dkgp.linalg.cg import LowRankPlusDiagonal, Solve, conjugate_gradients, log_quadrature
from dkgp.posteriors.cavity import observation_places
from dkgp.posteriors.process import LEAST_NOISE, Dense, Prior, floored
from dkgp.runtime import Budget

_MOST_ITERATIONS = 1000
_PRECONDITIONER_ENTRIES = 1.2e8
# Means are certain to within this share of the targets' spread, and variances to this share of themselves.
_MEAN_ERROR = 3e-4
_VARIANCE_ERROR = 1e-4
_POOR_VARIANCE = 0.05
_PROBES = 8


class Estimate(NamedTuple):
    """The solution for the centred targets r, and stochastic estimates from random probe vectors.

    Attributes:
        alpha: C⁻¹ r, `(n, 1)`.
        log_density: An estimate of log N(r; 0, C).
        standard_error: The standard error of `log_density`.
        probes: C⁻¹z and P⁻¹z for probes z drawn from N(0, P). Their outer product has mean C⁻¹.
        residual: The relative residual ‖r − Cα‖ / ‖r‖.
        mean_error: A bound on the error of any predicted mean, as a share of the targets' spread.
        iterations: The number of conjugate-gradient iterations.
    """

    alpha: Tensor
    log_density: float
    standard_error: float
    probes: tuple[Tensor, Tensor]
    residual: float
    mean_error: float
    iterations: int


class System:
    """The matrix C = k(x, x) + diag(noise), which is never formed, and its preconditioner P.

    Args:
        kernel: The kernel k.
        x: The inputs, `(n, d)`.
        noise: The noise variances `(n,)`. They are raised if need be to a tiny share of the kernel's variance.
        backend: How `kernels.matrix_free` computes products.
    """

    def __init__(self, kernel: gpytorch.kernels.Kernel, x: Tensor, noise: Tensor, backend: str) -> None:
        self.kernel, self.x, self.backend = kernel, x, backend
        with torch.no_grad():
            self._variance = diagonal(kernel, x).max()
        self.noise = noise.detach().clamp_min(LEAST_NOISE * self._variance)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the preconditioner out of pickles. It is far larger than the rest, and is made again on need."""
        return {name: value for name, value in vars(self).items() if name != "preconditioner"}

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def preconditioner(self) -> LowRankPlusDiagonal:
        """The Nyström preconditioner. Its rank grows with the rows, up to a fixed amount of memory."""
        rank = int(min(max(1000, len(self.x) / 20), _PRECONDITIONER_ENTRIES / len(self.x)))
        chosen = choose_landmarks(self.kernel, self.x, rank, torch.Generator().manual_seed(0))
        return LowRankPlusDiagonal(chosen.rows, self.noise)

    def solve(self, rhs: Tensor, goal: Callable[[Tensor], Tensor], budget: Budget, distributed: bool = False) -> Solve:
        """Solve C v = `rhs` `(n, k)` by conjugate gradients, until each column meets its `goal` or `budget` is spent.

        If `distributed`, every rank holds all of x, and they share the products.
        """
        operator = matrix_free(self.kernel, self.x, backend=self.backend, distributed=distributed)
        preconditioner, budget = self.preconditioner, budget.share()

        def keep_going(made: int) -> bool:
            return made < _MOST_ITERATIONS and not budget.expired(within=budget.elapsed / made)

        return conjugate_gradients(
            lambda v: operator @ v + self.noise[:, None] * v, rhs, preconditioner, goal, keep_going
        )

    @torch.no_grad()
    def estimate(self, residual: Tensor, budget: Budget, distributed: bool = False) -> Estimate:
        """Solve for the targets and for random probes together, since they share each pass over K."""
        spread = residual.square().mean().sqrt().clamp_min(torch.finfo(residual.dtype).tiny ** 0.25)
        probes = self.preconditioner.sample(_PROBES, torch.Generator().manual_seed(0))
        goals = probes.new_full((1 + _PROBES,), 1e-5 * len(probes))
        # By Cauchy-Schwarz, a mean's error is at most the prior's standard deviation times √(rᵀP⁻¹r).
        goals[0] = (_MEAN_ERROR * spread).square() / self._variance
        found = self.solve(torch.column_stack([residual, probes]), lambda _: goals, budget, distributed)
        whitened = self.preconditioner.solve(probes)
        logs = torch.stack([log_quadrature(found.steps[:, i], found.ratios[:, i]) for i in range(1, 1 + _PROBES)])
        logs *= (probes * whitened).sum(0)
        total = residual @ found.solution[:, 0] + self.preconditioner.log_determinant + logs.mean()
        return Estimate(
            found.solution[:, :1].clone(),
            -(total.item() + len(residual) * math.log(2 * math.pi)) / 2,
            logs.std().item() / math.sqrt(_PROBES) / 2,
            (found.solution[:, 1:], whitened),
            (found.residual[:, 0].norm() / (spread * math.sqrt(len(residual)))).item(),
            ((found.error[0].clamp_min(0) * self._variance).sqrt() / spread).item(),
            len(found.steps),
        )


class _Solved(torch.autograd.Function):
    """Gives a solution of C v = b its dependence on b. The backward pass is one more solve."""

    @staticmethod
    def forward(ctx: Any, rhs: Tensor, solution: Tensor, process: "Iterative") -> Tensor:
        ctx.process = process
        return solution.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.process.solve(grad), None, None


class Iterative(Dense):
    """A process conditioned by conjugate gradients. Each variance takes a solve, and errs only upwards.

    Args:
        parent: The prior.
        x: The training inputs, `(n, d)`.
        y: Their targets, `(n,)`.
        noise: Their noise variances, `(n,)`.
        backend: How `kernels.matrix_free` computes products.
        alpha: The solution `(n, 1)`, if it is known. Otherwise call `fit`.
    """

    parent: Prior

    def __init__(self, parent: Prior, x: Tensor, y: Tensor, noise: Tensor, backend: str, alpha: Tensor | None = None):
        self.parent, self.points, self.y = parent, x, y
        self.system = System(parent.kernel, x, noise, backend)
        if alpha is not None:
            self.alpha = alpha

    def fit(self, budget: Budget, distributed: bool = False) -> Estimate:
        """Find α, and warn if the means are poor. This ends the construction, unless α was given."""
        estimate = self.system.estimate(self.y - self.parent.mean(self.points), budget, distributed)
        self.alpha = estimate.alpha
        if estimate.mean_error > 10 * _MEAN_ERROR:
            warn(
                f"Conjugate gradients stopped after {estimate.iterations} iterations at a relative residual of "
                f"{estimate.residual:.2g}, so means may be off by up to {estimate.mean_error:.2g} of the targets' "
                "spread. Allow more max_time, raise noise_variance, or use inference='sparse'.",
                AccuracyWarning,
            )
        return estimate

    def _solve(self, rhs: Tensor, goal: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Solve]:
        """Return the solution and the residual, shaped like `rhs` `(..., n, k)`, and the solver's report."""
        columns = rhs.movedim(-2, 0)
        found = self.system.solve(columns.detach().flatten(1), goal, Budget())
        solution, residual = (part.reshape(columns.shape).movedim(0, -2) for part in found[:2])
        return _Solved.apply(rhs, solution, self), residual, found

    def solve(self, rhs: Tensor) -> Tensor:
        return self._solve(rhs, lambda energy: 1e-12 * energy)[0]

    def reduction(self, covariance: Tensor, prior_variance: Tensor) -> list[tuple[Tensor, Tensor]]:
        prior = prior_variance.detach().flatten()
        rounding = 1e-14 * prior
        solution, residual, found = self._solve(
            covariance, lambda energy: _VARIANCE_ERROR * (prior - energy) + rounding
        )
        variance = prior - (covariance.detach() * solution.detach()).sum(-2).flatten()
        excess = torch.where(found.converged, 0, found.error / (variance.clamp_min(0) + rounding))
        if (excess > _POOR_VARIANCE).any():
            warn(
                f"Conjugate gradients did not converge, so these variances are conservative: up to "
                f"{min(1, excess.max()):.0%} of one may be excess. Raise noise_variance, or use inference='sparse'.",
                AccuracyWarning,
            )
        # With the residual's term, this is the covariance of the error of the solve that was made.
        return [(covariance, solution), (solution, residual)]

    def disturbance(self, normal: Tensor, transposed: bool = False) -> Tensor:
        return self.system.noise.sqrt()[:, None] * normal

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Take out each row. This is slow: each takes a solve with all the rows."""
        noises, mean, variance = self.system.noise, torch.empty_like(y), torch.empty_like(y)
        index = observation_places((x, y, noise.clamp_min(noises.min())), (self.points, self.y, noises))
        if (own := index >= 0).any():  # the cavity formula would magnify the errors of the means and variances
            columns = y.new_zeros(self.size, int(own.sum())).scatter_(0, index[own][None], 1)
            solved = self.solve(columns)
            total = 1 / (solved * columns).sum(0)
            mean[own] = y[own] - (self.y - self.parent.mean(self.points)) @ solved * total
            variance[own] = floored(total - noises[index[own]], total)
        if not own.all():
            mean[~own], variance[~own] = super().left_out(x[~own], y[~own], noise[~own])
        return mean, variance

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Iterative":
        rows = (torch.cat(pair) for pair in ((self.points, x), (self.y, y), (self.system.noise, noise)))
        process = Iterative(self.parent, *rows, self.system.backend)  # type: ignore[call-arg,arg-type]
        process.fit(Budget())
        return process

    def solved_again(self) -> "Iterative":
        return self.absorb(self.points[:0], self.y[:0], self.system.noise[:0])

    def _to_state(self) -> dict[str, Any]:
        rows = {"x": self.points, "y": self.y, "noise": self.system.noise, "alpha": self.alpha}
        return {"parent": self.parent, "backend": "auto"} | rows
