"""Fitting a GP whose kernel is too costly to compute again at every step.

The scales inside the kernel are fitted on a subset and then held, so its entries for all rows are computed once.
Its variance, the noise, the mean and any other terms are then fitted on all rows, by looking those entries up.
Having paid for the entries, a classifier of images makes the most of them by regression on its labels.
"""

import copy
import math
import time
from dataclasses import replace
from typing import Any

import torch

from dkgp._warnings import quietly
from dkgp.estimators import plan
from dkgp.estimators.solvers import Fitted, Job
from dkgp.kernels.adaptation import adapt
from dkgp.kernels.network import costly_parts
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian
from dkgp.likelihoods.classes import Classes
from dkgp.models.gp.means import is_zero
from dkgp.models.gp.start import function_size
from dkgp.training import History

# The subset's pairs may take this share of the work that a whole fit can afford; each is computed some hundred times.
_SUBSET_WORK = 2.5e-4
_FEWEST_ROWS = 24
_SUBSET_SHARE = 0.3
# With a handful of parameters, Adam can take few and large steps.
_SCHEDULE = 40, 0.2


def run(job: Job, inference: str, cost: float) -> Fitted:
    """`job.run`, for a kernel whose entries have that cost."""
    began, x, estimator = time.perf_counter(), job.rows.x, copy.copy(job.estimator)
    entries, shape = plan.costly_entries(cost, job.seconds, x.device), job.columns[0].image or x.shape[1:]
    job = replace(job, estimator=estimator, most_points=max(plan.FEWEST_COSTLY_POINTS, int(entries / len(x))))
    images = any(len(part.input_shape or shape) > 1 for part in costly_parts(job.kernel, shape))
    job.regress = images and isinstance(job.likelihood, Classes) and estimator.inference == "auto"
    size = max(_FEWEST_ROWS, math.isqrt(int(_SUBSET_WORK * entries)))
    if not estimator.optimize or not _scales(job.kernel, shape):
        return job.run(inference)

    first = _on_subset(job, size)
    names = _scales(first.kernel, shape)
    for name in names:
        first.kernel.get_parameter(name).requires_grad_(False)
    if estimator.max_iter is not None:
        estimator.max_iter -= len(first.history)
    seconds = None if job.seconds is None else max(1e-9, job.seconds - (time.perf_counter() - began))
    fit = replace(job, kernel=first.kernel, seconds=seconds, schedule=_SCHEDULE).run(inference)
    for name in names:
        fit.kernel.get_parameter(name).requires_grad_(True)
    history = History()
    history.follow(first.history, f"scales, {min(size, len(x))} rows")
    history.follow(fit.history, "main")
    return fit._replace(history=history, diagnostics=fit.diagnostics | {"rows_for_scales": min(size, len(x))})


def _scales(kernel: Any, shape: tuple[int, ...]) -> list[str]:
    """The names of the trainable parameters that change costly entries."""
    inner = {parameter for part in costly_parts(kernel, shape) for parameter in part.inner_parameters()}
    return [name for name, parameter in kernel.named_parameters() if parameter in inner and parameter.requires_grad]


def _on_subset(job: Job, size: int) -> Fitted:
    rows, estimator = job.rows.canonical(), copy.copy(job.estimator)
    job.likelihood.check(rows.y)
    everything = DataSummary.of(*rows[:3], job.columns, estimator.standardize, not is_zero(estimator.mean))
    variance = rows.y.new_tensor(function_size(job.likelihood, rows.y, rows.weights) ** 2)
    job = replace(job, kernel=adapt(job.kernel, everything, variance)[0])  # all rows set the inputs' scaling
    some = torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(job.options.seed))[:size]
    rows = rows.take(some)
    estimator.max_iter = estimator.max_iter and estimator.max_iter // 2
    seconds = job.seconds and _SUBSET_SHARE * job.seconds
    job = replace(job, estimator=estimator, rows=rows, inducing=None, seconds=seconds)
    job = replace(job, most_points=max(_FEWEST_ROWS, size // 2), schedule=_SCHEDULE, regress=False)
    with quietly():  # only its scales are kept, and the fit on all rows speaks for itself
        return job.run("exact" if isinstance(job.likelihood, Gaussian) else "variational")
