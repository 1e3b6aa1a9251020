"""The default kernel's smoothness: a function with next to no noise, such as a simulator, may show that it has more."""

import copy
import math
from dataclasses import replace
from typing import Any

from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.exact import ExactPosterior
from dkgp.solvers import FitContext, FitResult
from dkgp.training.run import COMPLETE

MOST_ROWS = 1000
# Noise below this share of the targets' variance is next to none.
_QUIET = 1e-3
# The evidence, in nats, that the smoother kernel must gain. It is the more confident, so a mistake would cost more.
_MARGIN = 10.0
# Its search starts from this multiple of the lengthscales, which gives about the same correlation between near rows.
_SHORTER = 0.5
_MOST_RESIDUAL = 1e-4


def solved(gp: Any, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
    """Return `gp.solve`. With the default kernel and no noise, try ν = ∞ too, and keep it if the evidence is clear."""
    if gp.kernel is not None or not gp.optimize:
        return gp.solve(data, context, previous)
    if previous and getattr(previous.kernel, "nu", None) == math.inf:  # new rows may have shown a kink
        previous = _with_smoothness(previous, 2.5, 1 / _SHORTER)
    rough = gp.solve(data, context, previous)
    if not _is_worth_a_trial(rough, data, context):
        return rough
    with context.stage("smoother"), quietly():
        smooth = gp.solve(data, context, _with_smoothness(rough, math.inf, _SHORTER))
    is_sound = smooth.history.stopped in COMPLETE and smooth.posterior.residual < _MOST_RESIDUAL
    if not (is_sound and smooth.log_evidence > rough.log_evidence + _MARGIN):
        return rough
    rough.history.follow(smooth.history, "nu=inf")
    return replace(smooth, history=rough.history)


def _is_worth_a_trial(fit: FitResult, data: Dataset, context: FitContext) -> bool:
    if type(fit.posterior) is not ExactPosterior or fit.diagnostics["inference"] != "exact":
        return False
    if data.size() > MOST_ROWS or data.n_shards > 1 or context.max_iter is not None:
        return False
    _, spread, varies = location_and_scale(data.y, data.weights)
    is_quiet = bool(varies and fit.posterior._rows.noise.median() < _QUIET * spread**2)
    return is_quiet and fit.history.stopped in COMPLETE and not context.budget.expired()


def _with_smoothness(fit: FitResult, nu: float, multiple: float) -> FitResult:
    kernel = copy.deepcopy(fit.kernel)
    kernel.nu, kernel.lengthscale = nu, multiple * kernel.lengthscale
    return replace(fit, kernel=kernel)
