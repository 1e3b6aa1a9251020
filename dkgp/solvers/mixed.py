"""Mixed models in weight space, for kernels with `Group` terms on many rows."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_auto, unless_auto
from dkgp._state import frozen
from dkgp.data import Dataset
from dkgp.data.replicates import for_learning
from dkgp.gp.means import Plane, is_zero
from dkgp.gp.mixed import GaussianObjective, MixedModel
from dkgp.gp.mixed_sites import SiteObjective, Sites
from dkgp.gp.start import variational_gp
from dkgp.kernels import Matern
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.design import UNSUITED, parts_of
from dkgp.posteriors.effects import Effects
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE, choose_points
from dkgp.posteriors.process import Prior
from dkgp.predictive.gaussian import weighting_constant
from dkgp.solvers.base import Cost, FitResult, GPPrior, Problem, Solution, Solver, exact_result, gaussian, suited
from dkgp.training import FitContext, History, Run, minimize
from dkgp.training.run import Stop

# The most inducing points while hyperparameters or sites are fitted, and for Gaussian noise afterwards.
_TRAINING_POINTS, _MOST_POINTS = 384, 2048
# All rows' features are held at once, so many rows get fewer points, down to the second number.
_ROWS_TIMES_POINTS, _FEWEST_POINTS = 3e7, 128
# More points are of no use once what they miss is below this share of the noise.
_NEGLIGIBLE = 1e-4
# An exact fit to so many rows starts the smooth terms, since it has a guard against poor optima.
_WARM_UP_ROWS = 800
# The shares of a time budget that go to that start, and then to the search.
_START_SHARE, _SEARCH_SHARE = 0.2, 0.7


@dataclass(frozen=True)
class Mixed(Solver):
    """Henderson's mixed-model equations, for a sum with `Group` terms. It is `inference="mixed"`.

    Random effects, random slopes and `Linear` terms are exact under Gaussian noise. Any other terms share inducing
    points, and other likelihoods get variational inference. Time is linear in the rows and in the levels of the largest
    grouping, and cubic in the levels of all the others together.

    Args:
        n_inducing: The most inducing points for the smooth terms. `"auto"` goes by the rows.
    """

    n_inducing: int | str = "auto"

    name = "mixed"
    search_rows = _WARM_UP_ROWS

    def __post_init__(self) -> None:
        check_auto(self, "n_inducing")

    def cost(self, problem: Problem) -> Cost | None:
        """Return a cost of 0, or `None` for a `problem` whose latent functions do not all share the kernel."""
        return Cost() if problem.likelihood.n_latent == problem.likelihood.n_shown else None

    @torch.no_grad()
    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        (kernel, means), rows = prior._modules(), Dataset.of(*data).canonical()
        if not likelihood.is_gaussian:
            model = MixedModel(kernel, means, copy.deepcopy(likelihood))
            return _settled(model, rows, self._points(model, rows, context), None, context)
        given = gaussian(self, likelihood)(rows.x) if rows.noise is None else rows.noise
        points = self._points(MixedModel(kernel, means, likelihood), rows, context, _MOST_POINTS)
        process = Effects(Prior(kernel, means[0]), rows.x, rows.y, given / rows.weights, points)
        noise = process.noise.clamp_min(process.least_noise)
        evidence = process.log_evidence + weighting_constant(noise, rows.weights)
        report = _report(process, location_and_scale(rows.y, rows.weights)[1].square())
        jitter = (noise - process.noise).max().item()
        return Solution(GPPosterior([process], likelihood), evidence.item(), report | {"jitter": jitter})

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Maximise the evidence of all rows, or under other noise than Gaussian the ELBO.

        Args:
            prior: The kernel and the mean, as the caller gave them.
            likelihood: The likelihood. It is not changed.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.
        """
        if (parts := parts_of(Matern() if prior.kernel is None else prior.kernel)) is None:
            raise ValueError(UNSUITED)
        rows, start = data.canonical(), context.share(_START_SHARE)
        warms_up = bool(parts.smooth) and prior.start is None
        if not likelihood.is_gaussian:
            model = _latent_model(prior, likelihood, for_learning(rows, likelihood), start, warms_up)
            return self._fit_latent(prior, model, rows, context)
        exact = suited(self, prior, likelihood, rows, context)
        model = MixedModel(exact.kernel, [exact.mean], exact.likelihood, exact.hints.priors)
        replicates, learned = exact.replicates(rows)

        def search(run: Run, points: Tensor) -> Stop:
            objective = GaussianObjective(model, replicates, learned, points)
            return minimize(objective, run).stopped if objective.parameters else "converged"

        with frozen(*_held(prior, model, rows)):
            if warms_up:
                start.train("start", exact, rows.tensors)
            history = self._train(model, search, rows, context)
        return exact_result(
            exact, history, self.condition(GPPrior(exact.kernel, exact.mean), exact.likelihood, rows, context)
        )

    def _fit_latent(self, prior: GPPrior, model: MixedModel, rows: Dataset, context: FitContext) -> FitResult:
        sites: Sites | None = None

        def search(run: Run, points: Tensor) -> Stop:
            nonlocal sites
            objective = SiteObjective(model, for_learning(rows, model.likelihood), points, sites)
            stopped, sites = objective.ascend(run, learn=True), objective.sites
            return stopped

        with frozen(*_held(prior, model, rows)):
            history = self._train(model, search, rows, context)
        solution = _settled(model, rows, self._points(model, rows, context), sites, context)
        return FitResult(*solution, model.kernel, model.likelihood, history)

    def _train(
        self, model: MixedModel, search: Callable[[Run, Tensor], Stop], rows: Dataset, context: FitContext
    ) -> History:
        """Run a search. With smooth terms it runs again, on points that suit the lengthscales that it has found."""

        def rounds(run: Run) -> Stop:
            stopped = search(run, points := self._points(model, rows, context))
            return search(run, self._points(model, rows, context)) if len(points) and not run.spent() else stopped

        return context.share(_SEARCH_SHARE).train("hyperparameters", _Search(model, rounds), rows.tensors)

    @torch.no_grad()
    def _points(self, model: MixedModel, rows: Dataset, context: FitContext, most: int = _TRAINING_POINTS) -> Tensor:
        """Choose the smooth terms' inducing points, if there are such terms."""
        if (parts := parts_of(model.kernel)) is None or not parts.smooth:
            return rows.x[:0]
        kernel, count, some = parts.smooth_sum, len(rows.x), rows.x[:: 1 + len(rows.x) // ROWS_AT_ONCE]
        flops = context.decide(f"flops for {most} points", lambda: min(context.budget.flops(some.device), 1e18))
        affordable = max(32, int(math.sqrt(flops / (count * (8 if most == _MOST_POINTS else 200)))))
        size = min(most, max(_FEWEST_POINTS, int(_ROWS_TIMES_POINTS / count)), affordable)
        noise = diagonal(kernel, some)
        if model.likelihood.is_gaussian:
            noise = model.likelihood(some) if rows.noise is None else rows.noise
        enough = _NEGLIGIBLE * noise.mean().item() / rows.weights.mean().item()
        return choose_points(kernel, rows, unless_auto(self.n_inducing, size), context.generator(), enough)[0]


class _Search(torch.nn.Module):
    """A model and its own way to fit it, as `dkgp.train` takes them."""

    def __init__(self, model: MixedModel, rounds: Callable[[Run], Stop]) -> None:
        super().__init__()
        self.model, self._rounds = model, rounds

    def search(self, run: Run, *_: Tensor) -> Stop:
        return self._rounds(run)

    def loss(self, *_: Tensor) -> Tensor:
        raise TypeError("A mixed model has no loss for autograd to differentiate. Use its search.")


def _held(prior: GPPrior, model: MixedModel, rows: Dataset) -> list[torch.nn.Module]:
    """Return what a fit must not change. A constant target would shrink the kernel to nothing."""
    return [] if prior.optimize and location_and_scale(rows.y, rows.weights)[2] else [model.kernel, model.means]


def _latent_model(
    prior: GPPrior, likelihood: Likelihood, rows: Dataset, context: FitContext, warms_up: bool
) -> MixedModel:
    """Return the start that SVGP would take, but with means that are trained."""
    options: dict[str, Any] = {name: getattr(prior, name) for name in ("kernel", "mean", "optimize", "standardize")}
    options |= {"max_iter": None if warms_up else 0, "max_time": context.budget.max_time, "seed": context.seed}
    with context.stage("start"):
        first = variational_gp(*rows, likelihood=likelihood, inducing=rows.x[:1], columns=context.columns, **options)
    means: list[Any] = list(first.latents[0].means)
    for mean in () if is_zero(prior.mean) else means:
        is_own = any(isinstance(part, Plane) for part in mean.modules())
        flags = (
            [p.numel() > 0 for p in mean.parameters()] if is_own else [p.requires_grad for p in prior.mean.parameters()]
        )
        for parameter, flag in zip(mean.parameters(), flags, strict=True):
            parameter.requires_grad_(flag)
    return MixedModel(first.kernel, means, first.likelihood, first.priors)


@torch.no_grad()
def _settled(model: MixedModel, rows: Dataset, points: Tensor, sites: Sites | None, context: FitContext) -> Solution:
    """Bring the sites to their best, with the hyperparameters fixed, and condition on them."""
    objective, likelihood = SiteObjective(model, rows, points, sites), model.likelihood
    stopped = objective.ascend(Run(None, context.budget.max_time, False, context.seed), learn=False)
    if likelihood.is_classifier:
        likelihood.calibrate(
            objective.beliefs, rows.weights, objective.design.rows(rows.x, objective.design.lower()).missed
        )
    (values, noises, _), bound = objective.observed(), objective.bound
    del objective
    each = zip(model.means, values.T, noises.T, strict=True)
    processes = [Effects(Prior(model.kernel, mean), rows.x, y, noise, points) for mean, y, noise in each]
    report = _report(processes[0], diagonal(model.kernel, rows.x).mean())
    return Solution(
        GPPosterior(processes, likelihood), bound, report | {"settled": stopped in ("converged", "stalled")}
    )


def _report(process: Effects, variance: Tensor) -> dict[str, Any]:
    """Return the diagnostics. `unexplained` is what the inducing points miss, as a share of that variance."""
    report, count = (
        {"solver": "mixed-model equations", "n_levels": process.design.all_levels},
        len(process.design.points),
    )
    return report | ({"n_inducing": count, "unexplained": (process.missed / variance).item()} if count else {})
