"""A GP's `hyperparameters` option: when predictions average over their posterior, and the draws that they use."""

from dataclasses import replace
from typing import Any

import torch

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning, TooLargeError
from dkgp.gp.coefficients import prior_trend
from dkgp.gp.hyperposterior import Hyperposterior
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.sampled import SampledPriors
from dkgp.solvers import Cholesky, FitContext, FitResult, GPPrior
from dkgp.solvers.base import suited
from dkgp.solvers.selection import has_network
from dkgp.training.sampling import sample

CHOICES = ["auto", "point", "averaged"]
MOST_INPUTS = 1000
# "auto" averages up to the first number of distinct inputs; and up to the second, if each hyperparameter has few.
_FEW_INPUTS, _SOME_INPUTS, _INPUTS_EACH = 50, 100, 10
_DRAWS, _STEPS, _STEPS_ONE_BY_ONE = 32, 48, 18
_MOST_PARAMETERS = 2000
# Under a budget, "auto" averages only if this many seconds are left.
_LEAST_SECONDS = 1.0


def refusal(family: Any, data: Dataset) -> str | None:
    """Return why a family's hyperparameters cannot be averaged, or `None` if they can."""
    if not family.likelihood.is_gaussian:
        return f"it needs Gaussian noise, and not the {type(family.likelihood).__name__} likelihood"
    if data.y.ndim > 1:
        return "it needs independent outputs, and correlated_outputs is set"
    if not isinstance(family.solver, Cholesky):
        return f"it needs inference='exact', and not {family.solver.name!r}"
    if has_network(family.kernel):
        return "the kernel has a network"
    return None


def check(family: Any, data: Dataset) -> None:
    """Refuse `hyperparameters="averaged"` before the fit, if it cannot be done."""
    if family.hyperparameters != "averaged":
        return
    remedy = "Leave hyperparameters as 'auto'."
    if (count := len(data.gather().canonical().distinct()[0]) if data.y.ndim == 1 else 0) > MOST_INPUTS:
        raise TooLargeError(
            f"hyperparameters='averaged' takes at most {MOST_INPUTS:,} distinct rows, and there are {count:,}, which "
            f"are enough to fix them. {remedy}"
        )
    if reason := refusal(family, data):
        raise ValueError(f"hyperparameters='averaged' cannot be used, since {reason}. {remedy}")


def averaged(
    family: Any, result: FitResult, data: Dataset, context: FitContext, n_scarce: int | None = None
) -> FitResult:
    """Return a fit's result, with its posterior and its noise averaged if the family's option says so.

    If some hyperparameters rest on only `n_scarce` of the distinct inputs, `"auto"` goes by that number.
    """
    point, is_auto = result.posterior, family.hyperparameters == "auto"
    if family.hyperparameters == "point" or refusal(family, data) or type(point) is not ExactPosterior:
        return result
    data = data.gather()
    count = len(data.x.unique(dim=0))
    if is_auto and not (family.optimize and (n_scarce or count) <= _SOME_INPUTS):
        return result
    if is_auto and count > MOST_INPUTS:
        if n_scarce and n_scarce <= _FEW_INPUTS:
            warn(
                f"Some hyperparameters rest on only {n_scarce} row(s), but {count:,} distinct rows are too many to "
                f"average over them, so the intervals may be too narrow. Keep at most {MOST_INPUTS:,} rows, or check "
                "the intervals on held-out rows.",
                AccuracyWarning,
            )
        return result
    if not location_and_scale(data.y, data.weights)[2]:  # a constant target says nothing of the hyperparameters
        return result
    if sum(raw.numel() for raw in result.kernel.parameters()) > _MOST_PARAMETERS:
        return result
    prior = GPPrior(result.kernel, family.mean, family.optimize, family.standardize, result.parameters)
    model = suited(family.solver, prior, family.likelihood, data, context)
    model.precision = torch.float64
    if not family.optimize:
        model.kernel.requires_grad_(False)
    trend = prior_trend(model.mean, data)
    density = Hyperposterior(model, data, trend)
    size = len(density.basis)
    is_wanted = density.n_of_kernel and (n_scarce or density.n_inputs) <= max(_FEW_INPUTS, _INPUTS_EACH * size)
    if not size or (is_auto and not (is_wanted and _has_time(context))):
        return result
    steps = _STEPS if density.is_batched else _STEPS_ONE_BY_ONE
    if n_scarce and count <= 2 * _SOME_INPUTS:  # that posterior is far from its Laplace approximation
        steps = 2 * _STEPS_ONE_BY_ONE
    chains = sample(density, density.precision(), _DRAWS, steps if is_auto else 2 * _STEPS, context.generator())
    priors = SampledPriors(model.kernel, model.mean, model.likelihood, trend, density.values(chains.points))
    posterior = AveragedPosterior.of(point, priors, density.learned, family.warp is not None)
    diagnostics = result.diagnostics | {"acceptance": chains.acceptance}
    return replace(result, posterior=posterior, likelihood=posterior.mean_noise, diagnostics=diagnostics)


def _has_time(context: FitContext) -> bool:
    return not context.budget.is_limited or context.decide("averaging", lambda: context.budget.seconds > _LEAST_SECONDS)
