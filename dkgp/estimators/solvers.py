"""Fitting one GP with each solver, within a budget, and saying how good the result is."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp._state import frozen
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.estimators import limits, plan
from dkgp.estimators.options import Options
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.classes import Classes
from dkgp.models import ExactGP, VariationalGP, variational_gp
from dkgp.models.gp.labels import regress_labels
from dkgp.models.gp.means import least_squares
from dkgp.models.gp.refine import refine, solve_rows
from dkgp.models.gp.sparse import collapse
from dkgp.posteriors.gp import GPPosterior
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.training import History, train

# The share of a budget that goes to hyperparameters, where a costly solve follows.
_SEARCH_SHARE = 0.3
# Adam's steps and first step size.
_COLD_SCHEDULE, _WARM_SCHEDULE = (120, 0.1), (30, 0.02)
_WHOLE_BATCH, _MINIBATCH = 1024, 512
_PASS_FLOPS = 3e12
# Inducing points are too few if they leave this share of the function's variance unexplained.
_POOR_COVERAGE = 0.5


class Fitted(NamedTuple):
    """One output's result."""

    posterior: GPPosterior
    kernel: gpytorch.kernels.Kernel
    likelihood: Likelihood
    history: History
    log_evidence: float
    diagnostics: dict[str, Any]
    # The parameters of the mean and the noise, for a warm start.
    others: dict[str, Tensor]


@dataclass
class Job:
    """One output's fit.

    Attributes:
        estimator: Where the remaining options come from.
        inducing: The caller's points or their number, or `None` to choose.
        earlier: `Fitted.others` of a fit to go on from.
        seconds: This job's budget.
        most_points: A limit on the inducing points that dkgp chooses.
        schedule: Adam's default steps and first step size, if not the usual ones.
        regress: Whether a classifier's posterior comes from regression on its labels.
    """

    estimator: Any
    options: Options
    rows: Dataset
    kernel: gpytorch.kernels.Kernel | None
    likelihood: Likelihood
    columns: Sequence[Column]
    inducing: Tensor | int | None
    earlier: dict[str, Tensor] | None
    seconds: float | None
    most_points: int = sys.maxsize
    schedule: tuple[int, float] | None = None
    regress: bool = False

    def run(self, inference: str) -> Fitted:
        """Fit with the named solver."""
        self._began = time.perf_counter()
        return {"exact": self._exact, "sparse": self._sparse, "iterative": self._iterative}.get(
            inference, self._variational
        )()

    def _deadline(self, share: float = 1.0) -> float:
        return math.inf if self.seconds is None else self._began + share * self.seconds

    def _left(self, share: float = 1.0) -> float | None:
        """The seconds until that share of the budget is spent."""
        return None if self.seconds is None else max(1e-9, self._deadline(share) - time.perf_counter())

    def _search(self, inference: str, share: float, rows: Dataset) -> tuple[ExactGP, History]:
        """Fit hyperparameters by the exact evidence: of all rows, or of a subset if the solver is not exact."""
        estimator, likelihood = self.estimator, self.likelihood
        assert isinstance(likelihood, Gaussian)
        model = ExactGP.for_data(
            *rows[:3],
            kernel=self.kernel,
            mean=estimator.mean,
            noise_variance=None if likelihood.learned else likelihood.variance.item(),
            standardize=estimator.standardize,
            columns=self.columns,
            dtype=self.options.dtype,
        )
        model.most_rows = plan.SEARCH_ROWS[inference]
        for name, value in _beside_kernel(model).items():
            if self.earlier and name in self.earlier and self.earlier[name].shape == value.shape:
                value.copy_(self.earlier[name])
        with frozen(*(() if estimator.optimize else (model.kernel, model.mean))):
            budget: dict[str, Any] = {"max_iter": estimator.max_iter, "max_time": self._left(share)}
            history = train(model, rows.tensors, **budget, random_state=self.options.seed, verbose=estimator.verbose)
        return model, history

    def _exact(self) -> Fitted:
        model, history = self._search("exact", 1.0, self.rows)
        posterior = model.posterior(*self.rows)
        return _fitted(model, posterior, history, posterior.log_marginal_likelihood.item(), solver="cholesky")

    def _sparse(self) -> Fitted:
        sample, count, inducing = self.rows.sample(), ranks.count(len(self.rows.x)), self.inducing
        model, history = ranks.first(lambda: self._search("sparse", _SEARCH_SHARE, sample))
        if count > len(sample.x) and not self.estimator.optimize:
            least_squares(model.mean, self.rows)
        deadline = self._deadline() if inducing is None else math.inf
        if inducing is None:
            seconds = (left := self._left()) and left * ranks.size()
            inducing = min(self.most_points, remembered(lambda: plan.sparse_points(count, seconds, sample.x.device)))
        found = collapse(model, self.rows, inducing, torch.Generator().manual_seed(self.options.seed), deadline)
        coverage = _coverage(found.n_inducing, found.unexplained, location_and_scale(*sample[1:3])[1].item() ** 2)
        return _fitted(
            model, found.posterior, history, found.bound, solver="collapsed", jitter=found.jitter, **coverage
        )

    def _iterative(self) -> Fitted:
        estimator, whole = self.estimator, self.rows.gather()
        model, history = ranks.first(lambda: self._search("iterative", _SEARCH_SHARE, whole))
        rows, seconds = whole.canonical(), (left := self._left(0.6)) and left * ranks.size()
        if len(rows.x) > (model.most_rows or 0) and ranks.decided(plan.can_refine(len(rows.x), seconds, rows.x.device)):
            with frozen(*(() if estimator.optimize else (model.kernel, model.mean))):
                refine(model, rows, estimator.backend, history, estimator.max_iter, self._deadline(0.6))
        posterior, evidence, accuracy = solve_rows(model, rows, estimator.backend, self._deadline())
        return _fitted(model, posterior, history, evidence, solver="conjugate gradients", **accuracy)

    def _variational(self) -> Fitted:
        estimator, rows, functions = self.estimator, self.rows.canonical(), self.likelihood.n_latent
        count, inducing, sample = ranks.count(len(rows.x)), self.inducing, rows.sample()
        self.likelihood.check(rows.y)
        limits.require_calibration(self.likelihood, count, rows.x.device)
        if inducing is None:
            affordable = remembered(
                lambda: plan.variational_points(count, self.likelihood, self.seconds, rows.x.device)
            )
            inducing = min(self.most_points, affordable)
        start = partial(
            variational_gp,
            *sample,
            likelihood=self.likelihood,
            kernel=self.kernel,
            mean=estimator.mean,
            inducing=inducing,
            n_rows=count,
            optimize=estimator.optimize,
            standardize=estimator.standardize,
            columns=self.columns,
            max_time=self._left(0.15),
            seed=self.options.seed,
        )
        model = ranks.first(start)
        steps, rate = (self.schedule or _COLD_SCHEDULE) if self.earlier is None else _WARM_SCHEDULE
        automatic = count if count <= _WHOLE_BATCH else _MINIBATCH
        constant = not location_and_scale(sample.y, sample.weights)[2]  # see `ExactGP.search`
        with frozen(*(() if estimator.optimize and not constant else (model.kernel,))):
            history = train(
                model,
                rows.tensors,
                optimizer="adam",
                max_iter=steps if estimator.max_iter is None else estimator.max_iter,
                max_time=self._left(0.3 if self.regress else 0.7),
                batch_size=automatic if estimator.batch_size == "auto" else estimator.batch_size,
                learning_rate=rate if estimator.learning_rate == "auto" else estimator.learning_rate,
                random_state=self.options.seed,
                verbose=estimator.verbose,
            )
        if history.stopped == "max_iter" and estimator.max_iter is None:
            history.stopped = "schedule"
        if self.regress:
            return self._regress(model, rows, history)
        size = len(model.latents[0].points)
        passes = min(60, max(3, int(_PASS_FLOPS / (5 * functions * count * size**2))))
        posterior, bound, settled = model.settle(rows.tensors, passes, self._deadline())
        missed, variance, jitter = model.shortfall(sample.x, sample.noise)
        coverage = _coverage(size, missed, variance)
        diagnostics = {"solver": "natural gradients", "jitter": jitter, "settled": settled, **coverage}
        return Fitted(posterior, model.kernel, model.likelihood, history, bound, diagnostics, {})

    def _regress(self, model: VariationalGP, rows: Dataset, history: History) -> Fitted:
        likelihood, inducing = model.likelihood, self.inducing
        assert isinstance(likelihood, Classes)
        if inducing is None:
            inducing = min(self.most_points, plan.label_points(len(rows.x), self._left(), rows.x.device))
        generator = torch.Generator().manual_seed(self.options.seed)
        found = regress_labels(model.kernel, list(model.latents[0].means), likelihood, rows, inducing, generator)
        diagnostics = {"solver": "regression on the labels", "jitter": 0.0, "settled": True}
        diagnostics |= _coverage(found.n_inducing, found.unexplained, 1.0)
        return Fitted(found.posterior, model.kernel, likelihood, history, found.bound, diagnostics, {})


def _fitted(model: ExactGP, posterior: GPPosterior, history: History, evidence: float, **diagnostics: Any) -> Fitted:
    return Fitted(posterior, model.kernel, model.likelihood, history, evidence, diagnostics, _beside_kernel(model))


def _beside_kernel(model: ExactGP) -> dict[str, Tensor]:
    """The parameters of the mean and the noise. They share the model's memory."""
    return {name: value.detach() for name, value in model.named_parameters() if not name.startswith("kernel.")}


def _coverage(count: int, unexplained: float, variance: float) -> dict[str, Any]:
    """How well the inducing points cover the rows."""
    share = unexplained / variance
    if share > _POOR_COVERAGE:
        warn(
            f"The {count:,} inducing points leave {min(share, 1):.0%} of the function's variance unexplained, so "
            "predictions miss detail. Their intervals allow for that. Raise n_inducing or max_time, or spread any"
            " inducing_points over the data.",
            AccuracyWarning,
        )
    return {"n_inducing": count, "unexplained": share}
