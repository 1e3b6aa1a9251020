"""The two-stage fit, for a kernel whose entries are too expensive to compute again at every step.

The scales inside the kernel are fitted on a subset and then held, so its entries for all rows are computed once.
Its variance, the noise, the mean and any other terms are then fitted on all rows, from the kernel cache.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.gp.means import is_zero
from dkgp.gp.start import function_size
from dkgp.kernels.adaptation import adapt
from dkgp.kernels.network import cached_parts
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Bernoulli, Likelihood, Softmax
from dkgp.solvers.base import FitResult, GPPrior, Solution, Solver
from dkgp.solvers.cholesky import Cholesky
from dkgp.solvers.labels import LabelRegression
from dkgp.solvers.sgpr import capped
from dkgp.solvers.svgp import SVGP
from dkgp.training import FitContext, History

# Work is counted in entries of an infinite network's ReLU, each of which takes as long as this many operations.
_WORK, _FLOPS_PER_WORK = 6e10, 400
FEWEST_POINTS = 32
# The subset's pairs may take this share of the work that a whole fit can afford; each is computed some hundred times.
_SUBSET_WORK = 2.5e-4
_FEWEST_ROWS = 24
_SUBSET_SHARE = 0.3
# With a handful of parameters, Adam can take few and large steps.
SCHEDULE = 40, 0.2


def expensive_parts(kernel: Any, context: FitContext) -> dict[Any, float]:
    """Return the parts of a kernel that call for two stages on the context's columns, with the work of an entry."""
    return {} if kernel is None else cached_parts(kernel, _shape(context))


def affordable_entries(kernel: Any, context: FitContext) -> float:
    """Return how many entries of a kernel a fit can afford: some minutes' worth, or half of a budget."""
    if not (work := sum(expensive_parts(kernel, context).values())):
        return math.inf
    return (context.budget.flops(context.device) / 2 / _FLOPS_PER_WORK if context.budget.is_limited else _WORK) / work


@dataclass(frozen=True)
class TwoStage(Solver):
    """Another solver, run in two stages.

    Args:
        inner: The solver of the second stage.
        may_regress: Whether a classifier of images may end with regression on its labels, which makes the most of
            the entries that it has paid for.
    """

    inner: Solver
    may_regress: bool

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        return self.inner.condition(prior, likelihood, data, context)

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        entries = affordable_entries(prior.kernel, context)
        solver = capped(self.inner, max(FEWEST_POINTS, int(entries / len(data.x))))
        images = any(len(part.input_shape or _shape(context)) > 1 for part in expensive_parts(prior.kernel, context))
        if self.may_regress and images and isinstance(likelihood, Bernoulli | Softmax):
            solver = LabelRegression(**vars(solver))
        if not prior.optimize or not _scales(prior.kernel, context):
            return solver.fit(prior, likelihood, data, context)

        size = max(_FEWEST_ROWS, math.isqrt(int(_SUBSET_WORK * entries)))
        with context.stage("scales"):
            first = self._fit_subset(prior, likelihood, data.canonical(), context, size)
        names = _scales(first.kernel, context)
        for name in names:
            first.kernel.get_parameter(name).requires_grad_(False)
        rest = replace(context, max_iter=context.max_iter and context.max_iter - len(first.history))
        fit = solver.with_options(schedule=SCHEDULE).fit(replace(prior, kernel=first.kernel), likelihood, data, rest)
        for name in names:
            fit.kernel.get_parameter(name).requires_grad_(True)
        history, size = History(), min(size, len(data.x))
        history.follow(first.history, f"scales, {size} rows")
        history.follow(fit.history, "main")
        return replace(fit, history=history, diagnostics=fit.diagnostics | {"rows_for_scales": size})

    def _fit_subset(
        self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext, size: int
    ) -> FitResult:
        likelihood.check(data.y)
        summary = DataSummary.of(*data[:3], context.columns, prior.standardize, not is_zero(prior.mean))
        variance = data.y.new_tensor(function_size(likelihood, data.y, data.weights, data.noise) ** 2)
        prior = replace(prior, kernel=adapt(prior.kernel, summary, variance)[0])  # all rows set the inputs' scaling
        some = data.take(torch.randperm(len(data.x), generator=context.generator())[:size])
        context = replace(context.share(_SUBSET_SHARE), max_iter=context.max_iter and context.max_iter // 2)
        adam = {name: getattr(self.inner, name, "auto") for name in ("batch_size", "learning_rate")}
        variational = SVGP(max_inducing=max(_FEWEST_ROWS, size // 2), schedule=SCHEDULE).with_options(**adam)
        with quietly():  # only its scales are kept, and the fit on all rows speaks for itself
            return (Cholesky() if likelihood.is_gaussian else variational).fit(prior, likelihood, some, context)


def _shape(context: FitContext) -> tuple[int, ...]:
    return context.columns[0].image or (len(context.columns),)


def _scales(kernel: Any, context: FitContext) -> list[str]:
    """Return the names of the trainable parameters that change the expensive entries."""
    inner = {parameter for part in expensive_parts(kernel, context) for parameter in part.inner_parameters()}
    return [name for name, parameter in kernel.named_parameters() if parameter in inner and parameter.requires_grad]
