"""A regressor's `warp` option: choosing the warp, and the rows that its family then sees."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_choice
from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.families.base import Family
from dkgp.families.gp import GP
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods import Gaussian, resolve
from dkgp.likelihoods.censored import Censored
from dkgp.posteriors.asinh import Asinh
from dkgp.posteriors.recorded import records_of
from dkgp.posteriors.warp import BaseWarp, Warp
from dkgp.predictive import Posterior
from dkgp.runtime import Budget
from dkgp.solvers import Cholesky, GPPrior
from dkgp.training import FitContext

# The knees that are tried, as quantiles of the targets and multiples of those. The last is all but a straight line.
_KNEES = (1.0, math.inf), (0.9, 1.0), (0.5, 1.0), (0.1, 1.0), (0.0, 0.2)
# For asinh: where its centre is tried, as quantiles of the targets, and its knee, in their standard deviations.
_BENDS = (0.5, 30.0), (0.5, 1.0), (0.5, 0.2), (0.0, 1.0), (0.0, 0.2), (0.0, 0.03), (1.0, 1.0), (1.0, 0.2), (1.0, 0.03)
_ROWS, _STEPS, _BUDGET_SHARE = 300, 25, 0.2


def check(name: Any, family: Family) -> None:
    """Refuse a bad warp, or one with noise that it cannot serve."""
    check_choice("warp", name, [None, "log", "learned", "asinh"])
    likelihood = resolve(family.likelihood)
    if name and not (likelihood.is_gaussian and likelihood.is_learned and family.noise_variance is None):
        raise ValueError("warp needs Gaussian noise that is learned. Leave out likelihood and noise_variance.")
    if name and getattr(family, "prefit", False):
        raise ValueError("warp cannot be combined with prefit=True, since that network gives raw targets. Drop one.")


def choose(name: str | None, data: Dataset, context: FitContext) -> BaseWarp | None:
    """Return the warp, if any. A learned one is that under which a plain GP on some rows has the best evidence."""
    if name is None:
        return None
    log = Warp(data.y.new_full(data.y.shape[1:], math.inf))
    if name != "asinh":
        log.checked(data.y, data.noise)
    if name == "log":
        return log
    sample, count = data.sample(), data.y.shape[1]
    seconds = context.budget.share(_BUDGET_SHARE / (count * len(_BENDS if name == "asinh" else _KNEES))).max_time

    def best() -> list[Any]:
        with quietly():
            return [_best(name, sample.output(i), context, seconds).tolist() for i in range(count)]

    return (Asinh if name == "asinh" else Warp)(data.y.new_tensor(context.decide("warp", best)).movedim(0, -1))


def _best(name: str, every: Dataset, context: FitContext, seconds: float | None) -> Tensor:
    """Return the tensor that defines one output's best warp of that kind."""
    every = every.take(~every.y.isnan())
    rows = every.take(torch.randperm(len(every.x), generator=context.generator())[:_ROWS])
    rows = rows._replace(x=rows.x.flatten(1).double())

    def evidence(warp: BaseWarp) -> float:
        own = FitContext(Budget.of(seconds), _STEPS, columns=context.columns)
        inner = rows._replace(y=warp.inward(rows.y))
        if rows.noise is None:
            fit = Cholesky().fit(GPPrior(), Gaussian(), inner, own)
        else:  # censoring codes
            inner = inner._replace(noise=records_of(rows.x, rows.y, rows.noise, None, torch.Size()))
            fit = GP(likelihood=Censored(Gaussian())).with_solver(inner, own).solve(inner, own)
        return fit.log_evidence + warp.log_jacobian(rows.y, rows.weights, rows.noise)

    if name != "asinh":
        return max((Warp(rows.y.quantile(q) * multiple) for q, multiple in _KNEES), key=evidence).knee
    values, spread = every.y.sort().values, location_and_scale(every.y, every.weights)[1]
    bends = ((values[round(q * (len(values) - 1))], spread * knee) for q, knee in _BENDS)
    return max((Asinh.matching(every.y, every.weights, *bend) for bend in bends), key=evidence).parameters


def warped(warp: BaseWarp | None, data: Dataset) -> Dataset:
    """Return the rows with their targets warped."""
    return data if warp is None else data._replace(y=warp.checked(data.y, data.noise))


def with_warped_gradients(warp: BaseWarp | None, family: Family, data: Dataset) -> Family:
    """Return the family with any gradients as those of the warped targets, by the chain rule."""
    if warp is None or not isinstance(family, GP) or family.gradients is None:
        return family
    return replace(family, gradients=family.gradients * warp.log_slope(data.y).exp()[:, None])


def in_callers_units(warp: BaseWarp | None, posterior: Posterior, data: Dataset) -> Posterior:
    """Return a posterior over warped targets as one over those of `data`, the caller's rows."""
    if warp is None:
        return posterior
    (log_jacobian,) = data.total(warp.log_jacobian(data.y, data.weights, data.noise))
    return warp.before(posterior, log_jacobian)
