"""The sparse variational GP (SVGP; Hensman et al. 2013), for any likelihood."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_auto, unless_auto
from dkgp._state import frozen
from dkgp.data import Dataset
from dkgp.data.replicates import for_learning
from dkgp.gp.levels import fit_mean
from dkgp.gp.start import variational_gp
from dkgp.gp.variational import MOST_PASSES, Guess, Latents, VariationalGP, calibration_stride, require_sites
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.inducing import ROWS_AT_ONCE, choose_points
from dkgp.solvers.base import Cost, FitResult, GPPrior, Problem, Solution
from dkgp.solvers.sgpr import Sparse
from dkgp.training import FitContext, History

_MOST_POINTS, _POINTS_FLOPS = 768, 4e11
# Adam's steps and first step size in a warm start.
_WARM_SCHEDULE = 30, 0.02
_WHOLE_BATCH, _MINIBATCH = 1024, 512
_PASSES_FLOPS = 3e12
# The shares of a budget by whose end the starting fit and Adam's steps are done.
_START_SHARE, _TRAINING_SHARE = 0.15, 0.7


@dataclass(frozen=True)
class SVGP(Sparse):
    """The sparse variational GP, with natural gradients and minibatches. It is `inference="variational"`.

    Args:
        n_inducing: The most inducing points. `"auto"` goes by the rows, the likelihood and the budget.
        inducing_points: Encoded inputs `(m, d)`, to use in place of chosen points.
        max_inducing: A limit on the number that `"auto"` chooses.
        batch_size: The rows in a step. `"auto"` is all of up to 1,024, and otherwise 512.
        learning_rate: Adam's first step size.
        schedule: Adam's default number of steps and its default first step size.
    """

    batch_size: int | str = "auto"
    learning_rate: float | str = "auto"
    schedule: tuple[int, float] = (120, 0.1)

    name = "variational"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_auto(self, "batch_size", "learning_rate")
        if not isinstance(self.schedule, tuple | list) or len(self.schedule) != 2:
            raise TypeError(f"schedule must be a pair (steps, step size), not {self.schedule!r}.")

    def cost(self, problem: Problem) -> Cost:
        """Return a cost of 0 for any `problem`: SVGP serves every likelihood, and sizes itself to the budget."""
        return Cost()

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        return solve(self.model(prior, copy.deepcopy(likelihood), data, context), data, context)

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Maximise the ELBO by Adam, and end with natural-gradient passes over all rows.

        Args:
            prior: The kernel and the mean, as the caller gave them.
            likelihood: Any likelihood. It is not changed.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.
        """
        data = data.canonical()
        model, history = self._train(prior, likelihood, for_learning(data, likelihood), context, _TRAINING_SHARE)
        if prior.optimize and context.max_iter != 0:
            fit_mean(model.latents[0], model.likelihood, data, 3, context.budget.share(0.3))
        return FitResult(*solve(model, data, context), model.kernel, model.likelihood, history)

    def model(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> VariationalGP:
        """Return the `VariationalGP` that `condition` solves, before it has seen any targets.

        Args:
            prior: The kernel and the mean, as modules. The model shares them.
            likelihood: The likelihood, which it shares too.
            data: The rows among which inducing points are chosen.
            context: The budget and the seed.
        """
        asked, groups = self._inducing(likelihood, data, context), []
        for kernel, means in (one._modules() for one in (prior, *prior.others)):
            points = asked if isinstance(asked, Tensor) else choose_points(kernel, data, asked, context.generator())[0]
            groups.append(Latents(kernel, means, points))
        return VariationalGP(groups, likelihood, [], data.size())

    def _inducing(self, likelihood: Likelihood, data: Dataset, context: FitContext) -> Tensor | int:
        """Return the caller's points or number, or else so many that neither a step nor a pass takes long."""
        if (asked := self._asked(data)) is not None:
            return asked
        rows, functions = data.size(), likelihood.n_latent
        # A label tells less than a number does, so a classifier can resolve less detail from the same rows.
        resolved = max(200, 3 * math.sqrt(rows)) if likelihood.is_classifier else math.inf
        count = min(resolved, _MOST_POINTS / math.sqrt(functions), math.sqrt(_POINTS_FLOPS / (rows * functions)))
        # A hundred steps of a thousand rows, and three passes, at some ten operations for each entry.
        work = 10 * functions * (100 * min(rows, 1000) + 3 * rows)
        affordable = context.decide("inducing points", lambda: math.sqrt(context.budget.flops(data.x.device) / work))
        most = max(32, int(min(count, affordable)))
        return min(most, self.max_inducing or most)

    def _train(
        self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext, share: float
    ) -> tuple[VariationalGP, History]:
        """Fit the hyperparameters to canonical rows, within that share of the budget."""
        starting = context.share(_START_SHARE)
        training = context.share(share)
        count = data.size()
        sample = data.sample()
        likelihood.check(data.y)
        likelihood.require_memory(count // calibration_stride(count), data.x.device)
        options: dict[str, Any] = {name: getattr(prior, name) for name in ("kernel", "mean", "optimize", "standardize")}
        options |= {"inducing": self._inducing(likelihood, data, context), "max_time": starting.budget.max_time}
        options |= {"likelihood": likelihood, "n_rows": count, "columns": context.columns, "seed": context.seed}
        with context.stage("start"):
            model = data.once(partial(variational_gp, *sample, **options))
        steps, rate = self.schedule if prior.start is None else _WARM_SCHEDULE
        size = unless_auto(self.batch_size, count if count <= _WHOLE_BATCH else _MINIBATCH)
        adam = {"optimizer": "adam", "batch_size": size, "learning_rate": unless_auto(self.learning_rate, rate)}
        varies = location_and_scale(sample.y, sample.weights)[2]  # a constant target would shrink the kernel to nothing
        with frozen(*(() if prior.optimize and varies else (model.kernel,))):
            return model, training.train("hyperparameters", model, data.tensors, steps, **adam)


@torch.no_grad()
def solve(
    model: VariationalGP,
    data: Dataset,
    context: FitContext,
    passes: int | None = None,
    guess: Guess | None = None,
    calibrate: bool = True,
) -> Solution:
    """Take a model on from its present state by natural-gradient passes. The options are those of its `settle`.

    The diagnostics' `unexplained` is the mean prior variance that the points miss, as a share of the prior's.
    """
    model.n_rows, size, sample = data.size(), len(model.latents[0].points), data.sample()
    pass_flops = 5 * model.likelihood.n_latent * model.n_rows * size**2
    passes = passes or min(MOST_PASSES, max(3, int(_PASSES_FLOPS / pass_flops)))
    found = model.settle(data.tensors, passes, context.budget.deadline, guess=guess, calibrate=calibrate)
    missed, variance, jitter = model.shortfall(sample.x, sample.noise)
    diagnostics = {"solver": "natural gradients", "jitter": jitter, "settled": found.converged}
    return Solution(found.posterior, found.bound, diagnostics | {"n_inducing": size, "unexplained": missed / variance})


def require_passes(likelihood: Likelihood, points: int, rows: int, device: torch.device) -> None:
    """Refuse, before a classifier's features are trained, the passes of `solve` if they will not fit in memory."""
    if likelihood.n_shown > 1:
        at_once = rows // math.ceil(max(1, rows) / ROWS_AT_ONCE)
        require_sites(likelihood.n_shown, min(points, rows), at_once, device, copies=2)
