"""Improving hyperparameters on all rows in linear memory, from stochastic gradients (Gardner et al. 2018)."""

import math
import time
from typing import Any

import torch

from dkgp.data import Dataset
from dkgp.data.replicates import Replicates
from dkgp.kernels import matrix_free
from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.objective import ExactObjective
from dkgp.posteriors.exact import weighting_constant
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.iterative import Iterative, System
from dkgp.posteriors.process import Prior
from dkgp.runtime import Budget, ranks
from dkgp.training import History, Objective

_DEFAULT_STEPS = 3
_CURVATURE_ROWS = 1500


def refine(
    model: ExactGP, rows: Dataset, backend: str, history: History, most_steps: int | None, deadline: float
) -> None:
    """Take a few Newton steps from parameters that were fitted on a subset, and add them to the history.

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
    steps = _DEFAULT_STEPS if most_steps is None else min(_DEFAULT_STEPS, most_steps - len(history))
    best, lowest, seconds = subset.get(), math.inf, 0.0
    for step in range(steps + 1 if steps > 0 else 0):
        if ranks.decided((began := time.perf_counter()) + seconds > deadline):
            break
        loss, surrogate = stochastic_loss(model, data, learned, backend, deadline)
        if ranks.decided(not loss < lowest or time.perf_counter() > deadline):
            break
        best, lowest = subset.get(), loss
        if step:
            elapsed = time.perf_counter() - began + (history[-1]["seconds"] if history else 0)
            history.append(
                {
                    "step": len(history) + 1,
                    "seconds": elapsed,
                    "stage": "all rows",
                    "loss": loss / data.weight.sum().item(),
                }
            )
        if step == steps:
            break
        gradient = Objective.gradient(subset, surrogate)
        direction = -torch.linalg.solve(curvature * (len(data.x) / len(sample)), gradient)
        if -(gradient @ direction) / 2 < max(1, len(gradient) / 8):  # no more than the probes' own noise
            break
        subset.set(best + direction * (subset.reach(best) / direction.abs()).min().clamp_max(1))
        seconds = time.perf_counter() - began
    subset.set(best)


def stochastic_loss(
    model: ExactGP, data: Replicates, learned: bool, backend: str, deadline: float = math.inf
) -> tuple[float, torch.Tensor]:
    """An estimate of `model.loss`, and a tensor whose gradient is an unbiased estimate of that loss's."""
    level = model.likelihood(data.x) if learned else torch.ones_like(data.y)
    residual, noise = data.y - model.mean(data.x), level / data.precision
    estimate = System(model.kernel, data.x, noise, backend).estimate(
        residual.detach(), Budget(deadline), ranks.active()
    )
    alpha, (solved, whitened) = estimate.alpha, estimate.probes
    left, right = torch.cat([-alpha, solved / solved.shape[1]], 1) / 2, torch.cat([alpha, whitened], 1)
    matrix = matrix_free(model.kernel, data.x, backend=backend, distributed=ranks.active())
    trace = (left * (matrix @ right + noise[:, None] * right)).sum()
    rest = data.scatter_loss(level) - model.log_prior()
    return rest.item() - estimate.log_density, trace + alpha[:, 0] @ residual + rest


@torch.no_grad()
def solve_rows(
    model: ExactGP, rows: Dataset, backend: str, deadline: float
) -> tuple[GPPosterior, float, dict[str, Any]]:
    """The posterior given canonical rows, an estimate of their log evidence, and the accuracy reached."""
    noise = (model.likelihood(rows.x) if rows.noise is None else rows.noise) / rows.weights
    process = Iterative(Prior(model.kernel, model.mean), rows.x, rows.y, noise, backend)
    found, used = process.fit(Budget(deadline), ranks.active()), process.system.noise
    accuracy = {name: getattr(found, name) for name in ("residual", "mean_error", "iterations")}
    accuracy |= {"log_evidence_error": found.standard_error, "jitter": (used - noise).max().item()}
    evidence = found.log_density + weighting_constant(used, rows.weights).item()
    return GPPosterior([process], model.likelihood), evidence, accuracy
