"""The exact GP in linear memory, by conjugate gradients and stochastic trace estimates (Gardner et al. 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from dkgp._checks import check_choice
from dkgp.data import Dataset
from dkgp.data.replicates import Replicates
from dkgp.gp.exact import ExactGP
from dkgp.gp.objective import ExactObjective
from dkgp.kernels import matrix_free
from dkgp.kernels.operator import BACKENDS
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.posteriors.exact import weighting_constant
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.iterative import Iterative, System
from dkgp.posteriors.process import Prior
from dkgp.runtime import Budget
from dkgp.solvers.base import FitResult, GPPrior, Solution, Solver, exact_result, gaussian, held_as_asked
from dkgp.training import FitContext, History, Objective

_DEFAULT_STEPS = 3
_CURVATURE_ROWS = 1500
# The share of a budget by whose end the hyperparameters are fixed.
_TRAINING_SHARE = 0.6
# A step on all rows takes two solves of 30 products, at 100 operations an entry.
_STEP_FLOPS = 6000


@dataclass(frozen=True)
class CG(Solver):
    """The exact GP by preconditioned conjugate gradients, in memory n. It is `inference="iterative"`.

    Args:
        backend: How it multiplies by the kernel; see `kernels.matrix_free`.
    """

    backend: str = "auto"

    name = "iterative"
    search_rows = 2400
    takes_shards = True

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        kernel, (mean,) = prior._modules()
        return self._solve(Prior(kernel, mean), gaussian(self, likelihood), data.gather().canonical(), context.budget)

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit the hyperparameters to a subset, improve them by a few Newton steps on all rows, and condition.

        Args:
            prior: The kernel and the mean, as the caller gave them.
            likelihood: Gaussian noise.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.
        """
        training, whole = context.share(_TRAINING_SHARE), data.gather()
        model, history = data.once(lambda: self._search(prior, likelihood, whole, context))
        rows = whole.canonical()
        step = _STEP_FLOPS * len(rows.x) ** 2 / data.n_shards
        if len(rows.x) > self.search_rows and data.once(lambda: step < training.budget.flops(rows.x.device)):
            with held_as_asked(model, prior):
                _newton_steps(model, rows, self.backend, history, training)
        solution = self._solve(Prior(model.kernel, model.mean), model.likelihood, rows, context.budget)
        return exact_result(model, history, solution)

    @torch.no_grad()
    def _solve(self, prior: Prior, likelihood: Gaussian, rows: Dataset, budget: Budget) -> Solution:
        """Condition on canonical rows, all of which every process holds."""
        noise = (likelihood(rows.x) if rows.noise is None else rows.noise) / rows.weights
        process = Iterative(prior, rows.x, rows.y, noise, self.backend)
        found, used = process.fit(budget, rows.n_shards > 1), process.system.noise
        diagnostics: dict[str, Any] = {"solver": "conjugate gradients"}
        diagnostics |= {name: getattr(found, name) for name in ("residual", "mean_error", "iterations")}
        diagnostics |= {"log_evidence_error": found.standard_error, "jitter": (used - noise).max().item()}
        evidence = found.log_density + weighting_constant(used, rows.weights).item()
        return Solution(GPPosterior([process], likelihood), evidence, diagnostics)


def _newton_steps(model: ExactGP, rows: Dataset, backend: str, history: History, context: FitContext) -> None:
    """Take a few steps from parameters that were fitted on a subset, and add them to the history.

    A gradient costs a whole solve, so each step must count: its curvature is that of a subset, scaled up.
    """
    data, learned = model.replicates(rows)
    sample = torch.randperm(len(data.x), generator=torch.Generator().manual_seed(0))[:_CURVATURE_ROWS]
    subset = ExactObjective(model, data.take(sample), learned)
    if not subset.parameters:
        return
    subset.gradient(subset.loss())
    curvature, subset.evidence = subset.curvature(), None
    if curvature is None:
        return
    steps = _DEFAULT_STEPS if context.max_iter is None else min(_DEFAULT_STEPS, context.max_iter - len(history))
    best, lowest, seconds = subset.get(), math.inf, 0.0
    for step in range(steps + 1 if steps > 0 else 0):
        if (budget := context.budget.share()).expired(within=seconds):
            break
        loss, surrogate = stochastic_loss(model, data, learned, backend, budget, rows.n_shards > 1)
        if not rows.collect(loss < lowest)[0] or budget.expired():
            break
        best, lowest = subset.get(), loss
        if step:
            elapsed = budget.elapsed + (history[-1]["seconds"] if history else 0)
            record = {"step": len(history) + 1, "seconds": elapsed, "stage": "all rows"}
            history.append(record | {"loss": loss / data.weight.sum().item()})
        if step == steps:
            break
        gradient = Objective.gradient(subset, surrogate)
        direction = -torch.linalg.solve(curvature * (len(data.x) / len(sample)), gradient)
        if -(gradient @ direction) / 2 < max(1, len(gradient) / 8):  # no more than the probes' own noise
            break
        subset.set(best + direction * (subset.reach(best) / direction.abs()).min().clamp_max(1))
        seconds = budget.elapsed
    subset.set(best)


def stochastic_loss(
    model: ExactGP, data: Replicates, learned: bool, backend: str, budget: Budget, distributed: bool = False
) -> tuple[float, torch.Tensor]:
    """Return an estimate of `model.loss`, and a tensor whose gradient is an unbiased estimate of that loss's."""
    level = model.likelihood(data.x) if learned else torch.ones_like(data.y)
    residual, noise = data.y - model.mean(data.x), level / data.precision
    estimate = System(model.kernel, data.x, noise, backend).estimate(residual.detach(), budget, distributed)
    alpha, (solved, whitened) = estimate.alpha, estimate.probes
    left, right = torch.cat([-alpha, solved / solved.shape[1]], 1) / 2, torch.cat([alpha, whitened], 1)
    matrix = matrix_free(model.kernel, data.x, backend=backend, distributed=distributed)
    trace = (left * (matrix @ right + noise[:, None] * right)).sum()
    rest = data.scatter_loss(level) - model.log_prior()
    return rest.item() - estimate.log_density, trace + alpha[:, 0] @ residual + rest
