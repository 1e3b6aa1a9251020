"""The two kinds of member: a tabular kernel that is cross-fitted, and any other family's fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.families.auto.plan import SMALL, Plan
from dkgp.families.auto.stacking import argmin
from dkgp.families.base import Family
from dkgp.families.gp import GP
from dkgp.families.warping import warped
from dkgp.kernels import Mahalanobis, Sum
from dkgp.likelihoods.base import Beliefs
from dkgp.models.tabular.classes import TabularClassifier
from dkgp.models.tabular.folds import STEPS, CrossFit, Fold, FoldModel
from dkgp.models.tabular.labels import LabelRegression
from dkgp.models.tabular.regression import TabularRegression
from dkgp.posteriors.asinh import Asinh
from dkgp.posteriors.collapsed import Collapsed
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import prior_of
from dkgp.posteriors.stack import OnCoordinates
from dkgp.predictive import GaussianPredictive
from dkgp.solvers import SGPR, SVGP, Cholesky, FitResult, GPPrior, Solver
from dkgp.training import FitContext, History

# The share of a member's time that goes to its hyperparameters, and the fewest rows that a budget cuts a fold to.
_TRAINING_SHARE, _FEWEST_TRAINING = 0.8, 200
_MOST_POINTS = 1500
# A fit to all rows starts from a fold's, and takes at most this many steps.
_LAST_STEPS = 12
# A fold has no more rows than make a step cost this many operations, however wide the table is.
_MOST_FLOPS = 4e9
# Averaging a logistic curve over a variance v flattens it by about √(1 + v π/8) (MacKay 1992).
_PROBIT = math.pi / 8


class Trial(NamedTuple):
    """A member that is ready to be scored.

    Attributes:
        held_out: For each of `Plan.scored`, the predictions at those rows, and the warp that they are behind.
        finish: Returns the fit to all rows. Only a member that gets some weight needs it.
        warp: The warp that this fit is behind.
    """

    held_out: list[tuple[Any, Asinh | None]]
    finish: Callable[[FitContext], FitResult]
    warp: Asinh | None = None


@dataclass(frozen=True, eq=False)
class Member(ABC):
    """A candidate for the mixture.

    Attributes:
        name: What `members_` calls it.
        effort: Its claim on a time budget, relative to the other members'.
    """

    name: str
    effort: float

    @abstractmethod
    def trial(self, plan: Plan, context: FitContext) -> Trial:
        """Fit it as far as scoring needs."""


@dataclass(frozen=True, eq=False)
class CrossFitted(Member):
    """A GP whose many hyperparameters are trained on each fold, and then averaged.

    Attributes:
        kernel: A sum of an `Additive` kernel and `Embedded` ones.
        warps: Whether it learns a warp of a regression's targets.
        regresses_labels: Whether it fits classes by regression on their labels, and not by their likelihood.
    """

    kernel: Sum
    warps: bool = False
    regresses_labels: bool = False

    def trial(self, plan: Plan, context: FitContext) -> Trial:
        dtype = context.dtype or (torch.float64 if len(plan.rows.x) <= SMALL else torch.float32)
        model: FoldModel
        if plan.likelihood.is_classifier:
            kind = LabelRegression if self.regresses_labels else TabularClassifier
            model = kind(self.kernel, plan.summary, plan.likelihood, dtype)  # type: ignore[arg-type]
        else:
            model = TabularRegression(
                self.kernel, plan.summary, not plan.is_plain, self.warps and not plan.is_plain, dtype
            )
        training = context.share(_TRAINING_SHARE * (0.7 if plan.is_large else 1))
        most = context.decide(
            "rows", lambda: _affordable_rows(plan, 1 if self.regresses_labels else plan.likelihood.n_latent, training)
        )
        fit = CrossFit(model, [Fold(fold.training[:most], fold.held) for fold in plan.folds])
        history = training.train("hyperparameters", fit, plan.learning.tensors)
        with torch.no_grad():
            return (_of_classes if plan.likelihood.is_classifier else _of_regression)(fit, history, plan, context)


def _affordable_rows(plan: Plan, factors: int, context: FitContext) -> int:
    """Return the rows of a fold on which there is time for half the usual steps, each with so many factors."""
    count, width = max(len(fold.training) for fold in plan.folds), plan.rows.x.shape[1]
    flops = min(_MOST_FLOPS, context.budget.flops(context.device) / (len(plan.folds) * STEPS / 2))
    while count > _FEWEST_TRAINING and count**2 * (factors * count + 20 * width + 1000) > flops:
        count = int(0.9 * count)
    return count


def _of_regression(fit: CrossFit, history: History, plan: Plan, context: FitContext) -> Trial:
    model = fit.averaged().requires_grad_(False)

    def finish(context: FitContext, solver: Solver | None = None, rows: Dataset = plan.rows) -> FitResult:
        prior = model.prior
        solution = (solver or Cholesky()).condition(prior, model.noise, warped(model.warp, rows), context)
        return FitResult(*solution, prior.kernel, model.noise, history)

    if plan.is_large:  # it is solved again with as many points as it was scored with, however little time is left
        first = finish(context, SGPR(max_inducing=_MOST_POINTS), plan.known).posterior
        again = SGPR(inducing_points=first._processes[0].points)
        return Trial([(first(plan.scored[0].x), model.warp)], partial(finish, solver=again), model.warp)
    copies = zip(fit.models.requires_grad_(False), plan.folds, strict=True)
    each = [
        (_left_out(one.prior, one.noise, warped(one.warp, plan.rows), fold, context), one.warp) for one, fold in copies
    ]
    return Trial(each, finish, model.warp)


@torch.no_grad()
def _left_out(prior: GPPrior, noise: Any, rows: Dataset, fold: Fold, context: FitContext) -> GaussianPredictive:
    """Predict each of a fold's held-out rows from all other rows, under hyperparameters that never saw it."""
    (process,) = Cholesky().condition(prior, noise, rows, context).posterior._processes
    return GaussianPredictive(*process.without(fold.held)[:2]).plus_noise(noise(rows.x[fold.held]))


def _of_classes(fit: CrossFit, history: History, plan: Plan, context: FitContext) -> Trial:
    model = fit.averaged().requires_grad_(False)
    likelihood = model.likelihood
    if plan.is_large:
        solution = SVGP().condition(model.prior, likelihood, plan.known, context)
        return _scored_as_it_is(FitResult(*solution, model.kernel, likelihood, history), plan)
    copies, weights = zip(fit.models, fit.folds, plan.scored, strict=True), plan.scored_weights
    each = [one.beliefs(plan.rows.take(fold.training), held) for one, fold, held in copies]
    if isinstance(model, LabelRegression):
        _size_logits(model, _pooled(each), weights)
        each = [model.as_logits(one) for one in each]
    likelihood.recalibrate(_pooled(each), weights)

    def predicted(beliefs: Beliefs) -> Any:
        return likelihood.predictive(beliefs.mean, list(map(GaussianPredictive, beliefs.mean.T, beliefs.variance.T)))

    def finish(context: FitContext) -> FitResult:
        processes, evidence = model.solved(plan.rows)
        return FitResult(GPPosterior(processes, likelihood), evidence, {}, model.prior.kernel, likelihood, history)

    return Trial([(predicted(one), None) for one in each], finish)


def _pooled(each: list[Beliefs]) -> Beliefs:
    return Beliefs(*(torch.cat(parts) for parts in zip(*(one[:3] for one in each), strict=True)))


def _size_logits(model: LabelRegression, held_out: Beliefs, weights: Tensor) -> None:
    """Give a regression on the labels the size and the levels under which held-out rows are most probable."""
    levels = model.levels

    def loss(raw: Tensor) -> Tensor:
        size = raw[0].exp()
        logits = (levels + raw[1:] + size * held_out.mean) / (1 + _PROBIT * size**2 * held_out.variance).sqrt()
        probs = model.likelihood.link(logits.squeeze(1)).gather(1, held_out.y.long()[:, None])[:, 0]
        return (raw.square().sum() / 2 - weights @ probs.clamp_min(1e-300).log()) / weights.sum()

    best = argmin(loss, levels.new_zeros(1 + len(levels)))
    model.size, model.levels = best[0].exp(), levels + best[1:]


@torch.no_grad()
def _scored_as_it_is(result: FitResult, plan: Plan) -> Trial:
    """Return the trial of a fit to a large table's known rows, which takes the held-out ones when it is finished."""

    @torch.no_grad()
    def finish(_: FitContext) -> FitResult:
        if _is_collapsed(result.posterior):  # on nearly exact targets, added rows would make SGPR far too sure
            return result
        held = plan.rows.take(plan.folds[0].held)
        return replace(result, posterior=result.posterior.condition_on(held.x, held.y, weights=held.weights))

    return Trial([(result.posterior(plan.scored[0].x), None)], finish)


def _is_collapsed(posterior: Any) -> bool:
    if hasattr(posterior, "inner"):
        return _is_collapsed(posterior.inner)
    return isinstance(posterior._processes[0], Collapsed)


def fitted(family: Family, rows: Dataset, context: FitContext, previous: FitResult | None = None) -> FitResult:
    """Return a family's fit to rows of one output."""
    noise = None if rows.noise is None else rows.noise[:, None]
    ((own, data, _),) = family.outputs(rows._replace(y=rows.y[:, None], noise=noise), context)
    return own.fit(data, context, previous)


@dataclass(frozen=True, eq=False)
class Refitted(Member):
    """Another family's model, fitted to each fold for its scores and then to all rows. On a large table, fitted once.

    Attributes:
        family: An exact GP regression, or on a large table any family.
        result: Its fit to all rows, if that has been made.
    """

    family: Family
    result: FitResult | None = None

    def trial(self, plan: Plan, context: FitContext) -> Trial:
        if plan.is_large:
            return _scored_as_it_is(fitted(self.family, plan.known, context), plan)
        assert isinstance(self.family, GP)
        each, point = [], replace(self.family, hyperparameters="point")
        most = context.decide("rows", lambda: _affordable_rows(plan, 1, context))
        for k, fold in enumerate(plan.folds):
            with context.stage(f"fold {k}"):
                last = fitted(point, plan.rows.take(fold.training[:most]), context.share(0.9 / (len(plan.folds) - k)))
            prior = prior_of(last.posterior._processes[0])
            each.append(
                _left_out(GPPrior(prior.kernel, prior.mean_function), last.likelihood, plan.rows, fold, context)
            )

        def finish(context: FitContext) -> FitResult:
            steps = _LAST_STEPS if context.max_iter is None else min(_LAST_STEPS, context.max_iter)
            result = fitted(replace(self.family, inference="exact"), plan.rows, replace(context, max_iter=steps), last)
            if result.history.stopped == "max_iter" and steps != context.max_iter:
                result.history.stopped = "schedule"
            return result

        return Trial([(one, None) for one in each], lambda own: self.result or finish(own))


@dataclass(frozen=True, eq=False)
class Whitened(Member):
    """For a large table, the plain GP on principal components, in which nearest neighbours are truly near."""

    def trial(self, plan: Plan, context: FitContext) -> Trial:
        kernel, rows = Mahalanobis().to(context.device), plan.known
        kernel.place(plan.summary)
        kernel.requires_grad_(False)
        result = fitted(
            GP(likelihood=plan.likelihood), rows._replace(x=kernel.embed(rows.x)), replace(context, columns=())
        )
        posterior, probes = result.posterior, _probes(rows.x)
        kernel.base = result.kernel
        return _scored_as_it_is(
            replace(result, posterior=OnCoordinates(posterior, kernel, probes), kernel=kernel), plan
        )


def _probes(x: Tensor) -> Tensor:
    return torch.cat([x[:2], (x[2:6] + x[6:10]) / 2])
