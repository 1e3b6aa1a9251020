"""What the GP regressor and classifier share: their options, a job for each output, and the fitted attributes."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from dkgp._checks import check_choice, check_count, check_positive
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.estimators import costly, limits, plan
from dkgp.estimators.options import Options
from dkgp.estimators.solvers import Fitted, Job
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.network import costly_parts
from dkgp.likelihoods import Likelihood
from dkgp.models.gp.exact import check_kernel, require_exact_memory
from dkgp.models.gp.means import check_mean
from dkgp.posteriors import IndependentOutputs
from dkgp.predictive.arrays import to_array
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.tables import Encoder, Table
from dkgp.tables.images import read_inputs
from dkgp.training import History

_SETTLED = ("converged", "stalled", "schedule", "early")


def check_options(estimator: Any) -> None:
    """Refuse bad values of the options that both estimators take."""
    check_kernel(estimator.kernel)
    check_mean(estimator.mean)
    check_choice("optimize", estimator.optimize, [True, False])
    check_choice("inference", estimator.inference, plan.INFERENCE)
    check_training_options(estimator)


def check_training_options(estimator: Any, n_inducing: bool = True) -> None:
    """Refuse bad values of the options that are `"auto"` or a number."""
    checks = ("n_inducing", check_count), ("batch_size", check_count), ("learning_rate", check_positive)
    for name, check in checks[not n_inducing :]:
        if isinstance(value := getattr(estimator, name), str):
            check_choice(name, value, ["auto"])
        else:
            check(name, value)


def inducing(estimator: Any, encoder: Encoder, options: Options) -> Tensor | int | None:
    """The caller's distinct inducing points, or their number, or `None` if dkgp is to choose."""
    if estimator.inducing_points is None:
        return None if estimator.n_inducing == "auto" else int(estimator.n_inducing)
    try:
        table: Any = read_inputs(estimator.inducing_points)
        if isinstance(table, Table) and any(cells.missing.any() for cells in table.columns):
            raise ValueError("some cells are missing. Fill them, or drop those rows.")
        points = encoder.transform(table, type(estimator).__name__)
    except (ValueError, TypeError) as error:
        raise type(error)(f"inducing_points must be rows like those of X: {error}") from None
    if not len(points):
        raise ValueError("inducing_points has no rows. Give at least one, or leave it as None.")
    return points.unique(dim=0).to(options.device)


def fit_outputs(
    estimator: Any,
    options: Options,
    outputs: Sequence[tuple[Dataset, Likelihood]],
    kernel: gpytorch.kernels.Kernel | None,
    layout: tuple[list[str], list[Any]],
    points: Tensor | int | None,
) -> tuple[dict[str, Any], list[Fitted]]:
    """Fit each output by itself, and give the estimator's fitted attributes and each output's result."""
    (labels, columns), (first, likelihood), count = layout, outputs[0], len(outputs)
    cost, seconds = sum(costly_parts(kernel, columns[0].image or first.x.shape[1:]).values()), options.seconds_for(1)
    problem = likelihood, ranks.count(len(first.x)), count, points is not None, seconds, options.device, cost
    chosen = plan.Plan(*remembered(lambda: plan.choose(estimator.inference, *problem)))
    if ranks.active() and (cost or chosen.inference == "exact"):
        whole = [(rows.gather(), likelihood) for rows, likelihood in outputs]
        return ranks.first(lambda: fit_outputs(estimator, options, whole, kernel, layout, points))
    if chosen.inference == "exact":
        require_exact_memory(len(first.x), options.device, count)
    shrinks = chosen.inference == "sparse" and points is None  # dkgp then picks as many points as fit
    recipe = [labels, count, form(kernel), form(estimator.mean), type(likelihood).__name__, bool(estimator.standardize)]
    warm = estimator.warm_start and estimator.optimize and recipe == getattr(estimator, "_recipe", None)
    fits: list[Fitted] = []
    for i, (rows, likelihood) in enumerate(outputs):
        start = (estimator.kernel_[i] if count > 1 else estimator.kernel_) if warm else kernel
        earlier = estimator._other_parameters[i] if warm else None
        job = Job(estimator, options, rows, start, likelihood, columns, points, earlier, options.seconds_for(count - i))
        if shrinks and count > 1:
            job.most_points = limits.most_sparse_points(count - i, options.device)
        elif chosen.inference != "exact":
            limits.require_other_outputs(fits, count, rows.x)
        fits.append(costly.run(job, chosen.inference, cost) if cost else job.run(chosen.inference))

    history = joined([fit.history for fit in fits])
    if history.stopped == "max_iter" and estimator.max_iter is None:
        message = "The hyperparameters had not settled at the default limit on steps. Pass a larger max_iter."
        warn(message, ConvergenceWarning)
    worst = {
        key: (min if key == "settled" else max)(fit.diagnostics[key] for fit in fits) for key in fits[0].diagnostics
    }
    progress = {"converged": history.stopped in ("converged", "stalled"), "stopped": history.stopped}
    if history.stopped == "schedule":  # Adam has no test of convergence, but the passes that follow it do
        progress["converged"] = worst["settled"]
    attributes = {
        "posterior_": fits[0].posterior if count == 1 else IndependentOutputs([fit.posterior for fit in fits]),
        "kernel_": fits[0].kernel if count == 1 else [fit.kernel for fit in fits],
        "log_marginal_likelihood_value_": sum(fit.log_evidence for fit in fits),
        "history_": history,
        "n_iter_": max(len(fit.history) for fit in fits),
        "diagnostics_": chosen._asdict() | worst | progress,
        "_recipe": recipe,
        "_other_parameters": [fit.others for fit in fits],
    }
    scales = [lengthscales(fit.kernel, len(labels)) for fit in fits]
    if scales[0] is not None:
        attributes["lengthscales_"] = per_output([to_array(scale) for scale in scales if scale is not None])
    return attributes, fits


def per_output(values: list[Any]) -> Any:
    """The one value, or an array with a row for each output."""
    return values[0] if len(values) == 1 else np.array(values)


def form(part: Any) -> Any:
    """What kind of kernel or mean this is, whatever the values of its parameters."""
    if not isinstance(part, torch.nn.Module):
        return part
    pieces = {name: piece for name, piece in part.named_modules() if isinstance(piece, gpytorch.Module)}
    forms = {
        name: [type(p).__name__, getattr(p, "nu", None), getattr(p, "columns", None)] for name, p in pieces.items()
    }
    return forms | {f"{name}.net": [repr(p.architecture)] for name, p in pieces.items() if hasattr(p, "architecture")}


def joined(histories: list[History]) -> History:
    """One history for all outputs. It reports the first that did not converge."""
    if len(histories) == 1:
        return histories[0]
    records = (record | {"output": i} for i, history in enumerate(histories) for record in history)
    reasons = sorted((history.stopped for history in histories), key=lambda why: why in _SETTLED)
    return History(records, reasons[0], sum(h.evaluations for h in histories), sum(h.recoveries for h in histories))
