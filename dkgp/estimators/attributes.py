"""From each output's result to an estimator's fitted attributes, and back for a warm start."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from torch import Tensor

from dkgp._warnings import warn
from dkgp.data.kept import KeptRows
from dkgp.estimators.stream import Stream
from dkgp.exceptions import AccuracyWarning
from dkgp.families import COMPLETE, Family, joined
from dkgp.posteriors import IndependentOutputs, Warped, bare, outputs_of
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.gradients import WithGradients
from dkgp.posteriors.levels import OnLevels
from dkgp.predictive.arrays import to_array
from dkgp.solvers import FitResult

# How several outputs' diagnostics become one. Of text the first is kept, and the family decides about the rest.
_RULES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(["jitter", "hidden_jitter"], max),
    **dict.fromkeys(["outliers", "recoveries"], sum),
    **dict.fromkeys(["n_draws", "n_weights", "skipped"], lambda values: values[0]),
    "curvature_share": min,
    "settled": all,
}


@dataclass(frozen=True, eq=False)
class WarmState:
    """What a warm start needs of one output: its `Family.structure`, and these fields of its `FitResult`."""

    structure: list[Any]
    parameters: dict[str, Tensor]
    seen: Tensor | None
    finished: str | None

    @classmethod
    def of(cls, family: Family, result: FitResult) -> Self:
        """Return the state after a family's fit."""
        return cls(family.structure(), result.parameters, result.seen, result.finished)


@dataclass(frozen=True, eq=False)
class Record:
    """What a fitted estimator keeps beside its public attributes and its encoder.

    Attributes:
        warm: The state of each output.
        refit_label: Identifies the rows and options, if a warm start on them would have nothing to do.
        n_rows: The number of rows that the model has seen.
        spreads: The standard deviation of each encoded column, for the summary.
        sketch: Hashes of some training rows, by which calibration knows them again.
        target_label: The name of a single target.
        rows: A GP's encoded rows as its solver saw them, for `leave_one_out`, unless the posterior has them.
        stream: The rows as they came, while `partial_fit` is still to refit the model.
    """

    warm: list[WarmState]
    refit_label: str | None = None
    n_rows: int | None = None
    spreads: list[float] | None = None
    sketch: list[int] = field(default_factory=list)
    target_label: str | None = None
    rows: KeptRows | None = None
    stream: Stream | None = None


def of_results(family: Family, results: list[FitResult]) -> dict[str, Any]:
    """Return the public fitted attributes."""
    history = joined([one.history for one in results])
    first = results[0]
    posteriors = [one.posterior for one in results]
    if history.recoveries and history.stopped != "diverged":  # if it gave up, `dkgp.train` has said so already
        warn(
            f"Training went back to an earlier state {history.recoveries} time(s), because a factorisation failed or "
            "the loss was not finite. It went on with smaller steps; a lower learning_rate may fit better.",
            AccuracyWarning,
        )
    diagnostics = {
        key: _combined(family, key, [one.diagnostics[key] for one in results if key in one.diagnostics])
        for key in dict.fromkeys(key for one in results for key in one.diagnostics)
    }
    diagnostics.setdefault("jitter", max(getattr(posterior, "jitter", 0.0) for posterior in posteriors))
    # Adam has no test of convergence, but natural-gradient passes that follow it do.
    converged = diagnostics.get("settled", True) if history.stopped == "schedule" else history.stopped in COMPLETE
    found: dict[str, Any] = {"posterior_": first.posterior if len(results) == 1 else IndependentOutputs(posteriors)}
    if first.kernel is not None:
        found["kernel_"] = per_output([one.kernel for one in results])
    if all(one.likelihood is not None and one.likelihood.constant_variance is not None for one in results):
        found["noise_variance_"] = per_output([one.likelihood.constant_variance.item() for one in results])
    found |= {name: per_output([one.attributes[name] for one in results]) for name in first.attributes}
    found["log_marginal_likelihood_value_"] = sum(one.log_evidence for one in results)
    found["diagnostics_"] = diagnostics | {"converged": converged, "stopped": history.stopped}
    return found | {"history_": history, "n_iter_": max(len(one.history) for one in results)}


def described(family: type[Family], fitted: dict[str, Any]) -> dict[str, Any]:
    """Return attributes with those that follow from their posterior. The evidence is that of the caller's targets."""
    posterior = fitted["posterior_"]
    fitted = fitted | family.describe(bare(posterior), fitted["diagnostics_"])
    if isinstance(posterior, Warped) and "log_marginal_likelihood_value_" in fitted:
        fitted["log_marginal_likelihood_value_"] += posterior.log_jacobian
    return fitted


def earlier_result(fitted: dict[str, Any], output: int) -> FitResult:
    """Return one output's result from an estimator's attributes, in which the caller may have changed the modules."""
    warm, posterior = fitted["_record"].warm, bare(fitted["posterior_"])
    modules: dict[str, Any] = {name: fitted[name] for name in ("kernel_", "network_", "model_") if name in fitted}
    if len(warm) > 1:
        posterior, modules = outputs_of(posterior)[output], {name: each[output] for name, each in modules.items()}
    state = {name: getattr(warm[output], name) for name in ("parameters", "seen", "finished")}
    return FitResult(posterior, 0.0, {}, modules.pop("kernel_", None), attributes=modules, **state)


def likelihood_of(posterior: Any) -> Any:
    """Return a copy of the likelihood of one output's posterior, behind any network or hidden layers."""
    gp = getattr(posterior, "inner", None) or getattr(posterior, "_given", posterior)
    if posterior.output_shape or isinstance(posterior, OnLevels | WithGradients) or not isinstance(gp, GPPosterior):
        raise AttributeError("This model has no likelihood_. For its noise, see noise_variance_.")
    return (gp.mean_noise if isinstance(gp, AveragedPosterior) else gp._likelihood).copy()


def per_output(values: list[Any]) -> Any:
    """Return the one output's value; or for several, an array or a list of modules. Tensors become arrays."""
    values = [to_array(value)[()] if isinstance(value, Tensor) else value for value in values]
    return values[0] if len(values) == 1 else np.array(values) if isinstance(values[0], float | np.ndarray) else values


def _combined(family: Family, key: str, values: list[Any]) -> Any:
    return values[0] if len(values) == 1 or isinstance(values[0], str) else _RULES.get(key, family.combine)(values)
