"""Exact inference by a Cholesky factorisation."""

from dataclasses import dataclass

import torch

from dkgp._checks import check_choice
from dkgp.data import Dataset
from dkgp.gp.exact import exact_memory, require_exact_memory
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.process import LEAST_NOISE
from dkgp.solvers.base import Cost, GPPrior, Problem, Solution, Solver, gaussian
from dkgp.training import FitContext


@dataclass(frozen=True)
class Cholesky(Solver):
    """The exact GP, in time n³ and memory n². It is `inference="exact"`.

    Args:
        interpolate: Let the noise be zero, with jitter only where the factorisation fails. `False` keeps the noise
            above 1e-11 of the prior variance, as the other solvers do.
    """

    interpolate: bool = True

    name = "exact"
    search_rows = None
    search_share = 1.0

    def __post_init__(self) -> None:
        check_choice("interpolate", self.interpolate, [True, False])

    def cost(self, problem: Problem) -> Cost | None:
        rows, outputs = problem.n_rows, problem.n_outputs
        return super().cost(problem) and Cost(outputs * rows**3, exact_memory(rows, outputs))

    @torch.no_grad()
    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        kernel, (mean,) = prior._modules()
        noise = gaussian(self, likelihood)
        data = Dataset.of(*data)
        require_exact_memory(len(data.x), data.x.device)
        jitter = None
        if not self.interpolate:
            variances = (noise(data.x) if data.noise is None else data.noise) / data.weights
            jitter = (LEAST_NOISE * diagonal(kernel, data.x).mean() - variances).clamp_min(0)
        posterior = ExactPosterior(kernel, mean, noise, *data, jitter)
        diagnostics = {"solver": "cholesky", "jitter": posterior.jitter}
        return Solution(posterior, posterior.log_marginal_likelihood.item(), diagnostics)
