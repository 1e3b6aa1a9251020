"""The hyperparameters of the nearest-neighbour GP under any likelihood.

With the sites held, they are Gaussian rows of known noise, and their evidence fits the kernel (Adam et al. 2021).
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from dkgp import kernels
from dkgp._state import differentiating
from dkgp.data import Dataset
from dkgp.data.replicates import Replicates, for_learning
from dkgp.gp.block_search import BlockSearch
from dkgp.gp.exact import ExactGP
from dkgp.gp.levels import shift_mean
from dkgp.gp.means import constant
from dkgp.gp.start import class_prior, stand_in
from dkgp.kernels.adaptation import adapt
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.neighbors.ordering import Blocks
from dkgp.solvers.base import GPPrior
from dkgp.solvers.effort import affordable_neighbors
from dkgp.solvers.sites import LIKELIHOOD_ROWS, Group, Sites
from dkgp.solvers.vecchia_pass import Checked
from dkgp.training import FitContext, History, Objective, Run, minimize

_ROUNDS, _SWEEPS_A_ROUND, _STEPS_A_ROUND = 8, 3, 4
# The rounds end once no logarithm of a hyperparameter moves by this much.
_STILL = 0.03
_ENTRIES = 2e6
_TRAINING_SHARE = 0.45


class _SiteSearch(BlockSearch):
    """The search for a kernel that several functions share. Their sites are stacked, and each has the same blocks."""

    functions = 1

    def blocks(self, x: Tensor, seed: int) -> Blocks:
        rows = len(x) // self.functions
        index, own, weight = super().blocks(x[:rows], seed)
        each = [index.where(index < 0, index + i * rows) for i in range(self.functions)]
        return Blocks(torch.cat(each), own, weight.repeat(self.functions))


class _Expected(Objective):
    """The negative expected log likelihood of some rows, in the likelihood's own parameters."""

    def __init__(self, sites: Sites) -> None:
        super().__init__(sites.likelihood.parameters(), 0.01)
        some = slice(None, None, 1 + len(sites.place) // LIKELIHOOD_ROWS)
        self._likelihood, self._weights = sites.likelihood, sites.data.weights[some]
        self._beliefs = sites.beliefs.take(some)

    def loss(self) -> Tensor:
        return -self._weights @ self._likelihood.expected_log_prob(self._beliefs)


GaussianFit = Callable[[GPPrior, Likelihood, Dataset, FitContext], tuple[Checked, History]]


@differentiating()
def fit_sites(
    prior: GPPrior,
    likelihood: Likelihood,
    data: Dataset,
    context: FitContext,
    neighbors: int | None,
    gaussian_fit: GaussianFit,
) -> tuple[Sites, History]:
    """Fit the kernels and the likelihood, by turns with the sites. For regression `gaussian_fit` gives the start."""
    training, history = context.share(_TRAINING_SHARE), History()
    data = data.canonical()
    with context.stage("start"):
        sites = _start(prior, likelihood, for_learning(data, likelihood), training.share(0.4), neighbors, gaussian_fit)
    sites.neighbors = neighbors or affordable_neighbors(sites.neighbors, 4 * sites.mean.numel(), context)
    trained = [group for group in sites.groups if prior.optimize or group is not sites.groups[0]]
    free = [
        p for part in (*(one.kernel for one in trained), sites.likelihood) for p in part.parameters() if p.requires_grad
    ]
    for turn in range(_ROUNDS if free else 0):
        budget, before = training.budget.share(), torch.cat([p.detach().flatten() for p in free])
        # A classifier has had no start. The sites of its first step are regression on the labels, and give one.
        scan = not turn and likelihood.is_classifier and prior.start is None
        if scan:
            sites.move_sites(1.0)
        for _ in range(0 if scan else _SWEEPS_A_ROUND):
            if prior.optimize:
                shift = shift_mean(sites.groups[0].means[0], sites.likelihood, sites.data, *sites.beliefs[1:3])
                sites.groups[0].level, sites.mean = sites.groups[0].level + shift, sites.mean + shift
            sites.sweep(likelihood.damping)
        for group in trained:
            steps = _STEPS_A_ROUND * (3 if scan else 1)
            steps = steps if context.max_iter is None else min(steps, context.max_iter - len(history))
            history.follow(_train(group, sites.neighbors, replace(training, max_iter=steps), scan), f"round {turn + 1}")
        if not scan and (objective := _Expected(sites)).parameters:
            with Run(10, None, False, context.seed) as run:
                minimize(objective, run)
        moved = (torch.cat([p.detach().flatten() for p in free]) - before).abs().max()
        if context.max_iter is not None and len(history) >= context.max_iter:
            history.stopped = "max_iter"
        elif context.decide("rounds", lambda budget=budget: budget.seconds < budget.elapsed):  # type: ignore[misc]
            history.stopped = "max_time"
        else:
            history.stopped = "converged" if turn and moved < _STILL else "schedule"
        if history.stopped != "schedule":
            break
    sites.data = data
    return sites, history


def _train(group: Group, neighbors: int, context: FitContext, scan: bool) -> History:
    """Take a few steps on a group's kernel, with the sites as Gaussian rows of known noise."""
    count, model = len(group.means), ExactGP(group.kernel, ZeroMean(), Gaussian(0.0).to(group.x.device), group.hints)
    values, precision = group.values.T.flatten(), group.precision.T.flatten()
    zeros = torch.zeros_like(values)
    search = _SiteSearch(model, False, neighbors, _ENTRIES / count, scan)
    search.functions, group.blocks = count, None
    rows = Replicates(group.x.repeat(count, 1), values, precision, zeros, zeros + 1, zeros)
    return context.train("hyperparameters", search, rows)


def _start(
    prior: GPPrior,
    likelihood: Likelihood,
    data: Dataset,
    context: FitContext,
    neighbors: int | None,
    gaussian_fit: GaussianFit,
) -> Sites:
    likelihood = likelihood.copy().to(data.x.device, torch.float64)
    likelihood.check(data.y)
    likelihood.require_memory(min(len(data.x), 2 * LIKELIHOOD_ROWS), data.x.device)
    x, place = data.distinct()
    summary = DataSummary.of(*data[:3], context.columns, prior.standardize)
    if likelihood.is_classifier:
        kernel, hints, means = class_prior(prior.kernel, prior.mean, likelihood, summary)
        return Sites([Group(kernel, means, x, hints)], likelihood, data, place, neighbors)

    rows = stand_in(likelihood, data)
    noise = Gaussian() if rows.noise is None else Gaussian(rows.noise.mean().item())
    first = gaussian_fit(prior, noise, rows, context)[0]
    model, variance = first.model, first.model.likelihood.variance.detach()
    likelihood.start(variance)
    own = set(model.kernel.parameters())
    groups = [
        Group(
            model.kernel,
            [model.mean],
            x,
            replace(model.hints, priors=[p for p in model.hints.priors if p.parameter in own]),
        )
    ]
    for level, size in likelihood.further_latents(variance):
        kernel, hints = adapt(kernels.Matern(), summary, data.y.new_tensor(size))
        groups.append(Group(kernel, [constant(level)], x, hints))
    sites = Sites(groups, likelihood, data, place, neighbors)
    with torch.no_grad():  # the first function's marginals start as those of the Gaussian fit
        groups[0].precision = 1 / first.process.noise[:, None]
        groups[0].shift = groups[0].precision * first.process.residual[:, None]
        sites.mean[:, :1], sites.variance[:, :1] = groups[0].marginals(sites.neighbors)
    return sites
