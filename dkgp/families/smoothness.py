"""The default kernel's smoothness: a function with next to no noise, such as a simulator, may show that it has more."""

import copy
import math
from dataclasses import replace
from typing import Any

from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.process import prior_of
from dkgp.solvers import FitContext, FitResult, GPPrior
from dkgp.training.run import COMPLETE

MOST_ROWS = 1000
# Noise below this share of the targets' variance is next to none.
_QUIET = 1e-3
# Above this share, the function must also account for so much of a left-out row's variance, or no kernel can gain much.
_SILENT, _LEAST_EPISTEMIC = 1e-7, 0.85
# The nats that the smoother kernel must gain: in evidence, and for each row that is left out. The second is about a
# third of the error. Below that the Matérn is kept, since its intervals are the safer.
_MARGIN, _GAIN_EACH = 10.0, 1.1
# The smoother kernel's errors have heavy tails, so its most probable variance gives intervals that are too narrow.
_WIDER = 2.0
# Its search starts from this multiple of the lengthscales, which gives about the same correlation between near rows.
_SHORTER = 0.5
_MOST_RESIDUAL = 1e-4
# Its search often ends where the factorisation is about to fail. This share of its variance, as noise, prevents that.
_LEAST_NOISE = 2e-14


def solved(
    gp: Any, data: Dataset, context: FitContext, previous: FitResult | None, is_careful: bool = True
) -> FitResult:
    """Return `gp.solve`. With the default kernel and no noise, try ν = ∞ too, and keep it if it is far better.

    A caller that calibrates the intervals itself need not be careful, and then keeps it if it is better at all.
    """
    if gp.kernel is not None or not gp.optimize:
        return gp.solve(data, context, previous)
    if previous and getattr(previous.kernel, "nu", None) == math.inf:  # new rows may have shown a kink
        previous = _with_smoothness(previous, 2.5, 1 / _SHORTER)
    rough = gp.solve(data, context, previous)
    if not _is_worth_a_trial(rough, data, context):
        return rough
    with context.stage("smoother"), quietly():
        smooth = gp.solve(data, context, _with_smoothness(rough, math.inf, _SHORTER))
    if smooth.history.stopped not in COMPLETE:
        return rough
    smooth = _conditioned(gp, smooth, 1.0, data, context)
    if not (smooth.posterior.residual < _MOST_RESIDUAL and smooth.log_evidence > rough.log_evidence + _MARGIN):
        return rough
    if _left_out(smooth) < _left_out(rough) + _GAIN_EACH * is_careful:
        return rough
    rough.history.follow(smooth.history, "nu=inf")
    return replace(_conditioned(gp, smooth, _WIDER, data, context) if is_careful else smooth, history=rough.history)


def _conditioned(gp: Any, fit: FitResult, multiple: float, data: Dataset, context: FitContext) -> FitResult:
    """Return a fit with a multiple of its variance, and with any learned noise high enough to need no jitter."""
    kernel, noise = fit.kernel, fit.likelihood
    kernel.variance = multiple * kernel.variance
    noise.raw_variances.data[:1].clamp_(min=math.log(_LEAST_NOISE * kernel.variance.item()))
    prior = GPPrior(kernel, prior_of(fit.posterior._processes[0]).mean_function)
    posterior, log_evidence, _ = gp.solver.condition(prior, noise, data, context)
    return replace(fit, posterior=posterior, log_evidence=log_evidence)


def _left_out(fit: FitResult) -> float:
    """Return the mean log density of the distinct rows, each left out."""
    rows, mean = fit.posterior._rows.canonical(), prior_of(fit.posterior._processes[0]).mean_function
    return ExactPosterior(fit.kernel, mean, fit.likelihood, *rows).leave_one_out().log_prob(rows.y).mean().item()


def is_exact_and_complete(fit: FitResult) -> bool:
    """Whether a fit is an exact GP whose search ran to its end, so that its evidence can choose between kernels."""
    is_exact = type(fit.posterior) is ExactPosterior and fit.diagnostics["inference"] == "exact"
    return is_exact and fit.history.stopped in COMPLETE


def _is_worth_a_trial(fit: FitResult, data: Dataset, context: FitContext) -> bool:
    if not is_exact_and_complete(fit):
        return False
    if data.size() > MOST_ROWS or data.n_shards > 1 or context.max_iter is not None:
        return False
    _, spread, varies = location_and_scale(data.y, data.weights)
    noise = fit.posterior._noise.median() / spread**2
    if not (varies and noise < _QUIET) or context.budget.expired():
        return False
    left_out = fit.posterior.leave_one_out()
    return bool(noise < _SILENT or (left_out.epistemic_variance / left_out.variance).median() > _LEAST_EPISTEMIC)


def _with_smoothness(fit: FitResult, nu: float, multiple: float) -> FitResult:
    kernel = copy.deepcopy(fit.kernel)
    kernel.nu, kernel.lengthscale = nu, multiple * kernel.lengthscale
    return replace(fit, kernel=kernel)
