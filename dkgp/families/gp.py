"""The plain GP: select a solver, run it, and check the result."""

from dataclasses import dataclass, replace
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from dkgp._checks import check_auto, check_choice
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families import averaging, monotonic, smoothness, vectors
from dkgp.families.base import Family, Output, form
from dkgp.families.mean_error import with_mean_error
from dkgp.families.observations import Lifted, Observations, fitting, kind_for
from dkgp.families.observations.base import refuse
from dkgp.gp.exact import check_kernel
from dkgp.gp.means import check_mean
from dkgp.gp.structure import Structure
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.operator import BACKENDS
from dkgp.likelihoods import Heteroscedastic, resolve
from dkgp.posteriors import outputs_of
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.independent import with_outputs
from dkgp.posteriors.lowered import Lowered, gps_behind
from dkgp.predictive import Posterior
from dkgp.solvers import SGPR, SVGP, FitResult, GPPrior, Problem, selection, sgpr, two_stage
from dkgp.solvers.automatic import Automatic, as_neighbors, outgrown
from dkgp.solvers.check import BEFORE_CHECK, is_unchecked, left_in_residuals
from dkgp.solvers.grouped import check_groups
from dkgp.solvers.nodes import check_nodes
from dkgp.solvers.outgrown import with_room
from dkgp.training import FitContext

# The options that go on to a solver that has a field of that name.
_SOLVER_OPTIONS = "n_inducing", "inducing_points", "n_neighbors", "batch_size", "learning_rate", "backend"
# Inducing points are too few if they leave this share of the function's variance unexplained.
_POOR_COVERAGE = 0.5
_POOR_RESIDUAL = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class GP(Family):
    """A GP with any kernel, mean, likelihood and solver.

    Attributes:
        fidelity: The caller's option, which the driver replaces by the encoded column.
        monotonic: Likewise. It becomes the sign of each encoded column that has one.
        gradients: The slopes `(n, d, c)` that `fit` was given, in the encoded columns; or `(n, d)` for one output.
        solver: The one that `with_solver` has selected.
        reason: Why it did so.
        outputs_left: Of several outputs, how many are still to be fitted, with this one.
        has_vector_terms: Whether the kernel is the default for columns of vectors.
    """

    mean: Any = "constant"
    optimize: bool = True
    n_neighbors: Any = "auto"
    backend: str = "auto"
    correlated_outputs: bool = False
    hyperparameters: str = "auto"
    fidelity: Any = None
    monotonic: Any = None
    output_rank: Any = None
    gradients: Tensor | None = None
    warp: str | None = None
    solver: Any = None
    reason: str = ""
    outputs_left: int = 0
    has_vector_terms: bool = False

    def check(self) -> None:
        super().check()
        check_kernel(self.kernel)
        check_mean(self.mean)
        selection.check_inference(self.inference)
        check_auto(self, "n_inducing", "n_neighbors")
        check_choice("backend", self.backend, BACKENDS)
        check_choice("hyperparameters", self.hyperparameters, averaging.CHOICES)
        for name in "optimize", "correlated_outputs":
            check_choice(name, getattr(self, name), [True, False])
        if self.reads_nodes:  # each of these would read the nodes' numbers as quantities
            uses = {"mean='linear'": self.mean == "linear", "monotonic": bool(self.monotonic)}
            refuse(
                "A kernel on a graph",
                uses | {"likelihood='heteroscedastic'": isinstance(resolve(self.likelihood), Heteroscedastic)},
            )
        if self.output_rank is not None:
            if isinstance(self.output_rank, float) and self.output_rank < 1:
                raise ValueError(f"output_rank counts components, and cannot be {self.output_rank}. Pass 'auto'.")
            check_auto(self, "output_rank")
            refuse("output_rank", {f"warp={self.warp!r}": self.warp in ("learned", "asinh")})

    def structure(self) -> list[Any]:
        return [form(self.kernel), form(self.mean), type(self.likelihood).__name__, bool(self.standardize)]

    def kernel_on_columns(self) -> Any:
        return self.kernel

    def needs_all_rows(self, count: int) -> bool:
        return self.fidelity is not None or self.output_rank is not None or super().needs_all_rows(count)

    def outputs(self, data: Dataset, context: FitContext) -> list[Output]:
        parts = super().outputs(data, context)
        each, count = [part.family.likelihood for part in parts], len(parts)
        if (kind := kind_for(self, count)) and self.monotonic:
            refuse("monotonic", {kind.option: True})
        if kind and kind.joins_outputs:
            return [_Observing.over(kind, self, data, each, context)]
        if kind:
            slopes = [None] * count if self.gradients is None else self.gradients.unbind(-1)
            own = [replace(self, gradients=one) for one in slopes]
            return [_Observing.over(kind, own[i], part.data, [each[i]], context) for i, part in enumerate(parts)]
        common = replace(self, likelihood=each[0])
        if self.kernel is None and (terms := vectors.default_kernel(context.columns)) is not None:
            common = replace(common, kernel=terms, has_vector_terms=True)
        common = common.with_solver(data, context, count)
        return [
            part._replace(family=replace(common, likelihood=each[i], outputs_left=(count - i) * (count > 1)))
            for i, part in enumerate(parts)
        ]

    def with_solver(self, data: Dataset, context: FitContext, n_outputs: int = 1) -> Self:
        """Return a copy that has selected its solver, for so many outputs on these rows."""
        given = {name: value for name in _SOLVER_OPTIONS if _is_set(value := getattr(self, name))}
        problem = Problem(data.size(), self.likelihood, n_outputs, data.n_shards)
        solver, reason = selection.select(self.inference, problem, self.kernel, given, context)
        if self.monotonic:
            solver, reason = monotonic.smooth_solver(solver, reason, self.likelihood)
        return replace(self, solver=solver.with_options(**given), reason=reason)

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        averaging.check(self, data)
        context = monotonic.with_marked_columns(context, self.monotonic) if self.monotonic else context
        checks = not (two_stage.expensive_parts(self.kernel, context) or self.reads_nodes)
        after = checks and isinstance(self.solver, SGPR | SVGP) and data.size() > sgpr.MOST_POINTS
        solved = vectors.solved if self.has_vector_terms else smoothness.solved
        result = solved(self, data, context.share(BEFORE_CHECK) if after else context, previous)
        if checks:
            _check_residuals(result, data, context)
        if not self.likelihood.is_classifier:
            result = with_mean_error(result, data, context, self.optimize)
            result = averaging.averaged(self, result, data, context)
        if self.has_vector_terms:
            result.attributes["lengthscales_"] = vectors.equivalent_lengthscales(result.kernel, data.sample().x)
        elif (scales := lengthscales(result.kernel, data.x.shape[1])) is not None:
            result.attributes["lengthscales_"] = scales
        return monotonic.constrained(result, self.monotonic, data, context) if self.monotonic else result

    def solve(self, data: Dataset, context: FitContext, previous: FitResult | None = None) -> FitResult:
        """Run the selected solver, and warn if it fell short."""
        solver, in_two_stages = self.solver, bool(two_stage.expensive_parts(self.kernel, context))
        if data.n_shards > 1 and (in_two_stages or not solver.takes_shards):
            whole = data.gather()
            return data.once(lambda: self.solve(whole, context, previous))
        if self.outputs_left and isinstance(solver, SGPR | Automatic):
            solver = sgpr.capped(solver, sgpr.points_that_fit(self.outputs_left, context.device))
        prior = GPPrior(self.kernel, self.mean, self.optimize, self.standardize)
        if previous and self.optimize:
            prior = replace(prior, kernel=previous.kernel, start=previous.parameters)
        solver = two_stage.TwoStage(solver, self.inference == "auto") if in_two_stages else solver
        result = solver.fit(prior, self.likelihood, data, context)
        if not isinstance(result, FitResult) or result.kernel is None:
            raise TypeError(f"{type(self.solver).__name__}.fit must return a FitResult that has the fitted kernel.")
        if (share := result.diagnostics.get("unexplained", 0)) > _POOR_COVERAGE:
            warn(
                f"The {result.diagnostics.get('n_inducing', 0):,} inducing points leave {min(share, 1):.0%} of the "
                "function's variance unexplained, so predictions miss detail. Their intervals allow for that. Raise "
                "n_inducing or max_time, or spread any inducing_points over the data. For a map or a series, use "
                "inference='vecchia'.",
                AccuracyWarning,
            )
        if result.history.stopped == "max_iter" and context.max_iter is None:
            message = "The hyperparameters had not settled at the default limit on steps. Pass a larger max_iter."
            warn(message, ConvergenceWarning)
        choice = {"inference": self.solver.name, "reason": self.reason}
        result.diagnostics.update(check_nodes(result.kernel))
        check_groups(result.kernel, choice | result.diagnostics, data.sample().x)
        return replace(
            result, diagnostics=choice | result.diagnostics | ({} if isinstance(solver, Automatic) else choice)
        )

    @staticmethod
    def combine(values: list[Any]) -> Any:
        """Return the worst of the outputs' numbers."""
        return max(values) if isinstance(values[0], int | float) else values

    @staticmethod
    def for_more_rows(
        posterior: Posterior, diagnostics: dict[str, Any], count: int, inference: Any
    ) -> tuple[Posterior, dict[str, Any]]:
        """Go over to neighbours once an exact GP that `"auto"` chose outgrows it, since its updates take time n²."""
        if isinstance(outputs_of(posterior)[0], Lowered):
            return posterior, diagnostics
        if inference == "auto" and diagnostics.get("inference") == "dense":
            return with_room(posterior, diagnostics, count)
        outputs = exact_outputs(posterior, diagnostics) if inference == "auto" else []
        if not outputs or not (limit := outgrown(outputs[0], count)):
            return posterior, diagnostics
        each = [as_neighbors(output) for output in outputs]
        inner = with_outputs(posterior, [one.posterior for one in each])
        choice = {"inference": "vecchia", "reason": f"partial_fit has taken the rows over {limit:,}"}
        kept = {key: value for key, value in diagnostics.items() if key != "residual"}
        return inner, kept | each[0].diagnostics | choice

    @staticmethod
    def after_more_rows(
        posterior: Posterior, diagnostics: dict[str, Any], x: Tensor
    ) -> tuple[Posterior, dict[str, Any]]:
        posterior, found = monotonic.renewed(posterior, x)
        return posterior, diagnostics | found

    @staticmethod
    def describe(posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        gps: list[Any] = gps_behind(posterior)
        is_averaged = any(isinstance(gp, AveragedPosterior) for gp in gps)
        diagnostics = diagnostics | {"hyperparameters": "averaged" if is_averaged else "point"}
        if diagnostics.get("inference") != "exact" or not all(isinstance(gp, ExactPosterior) for gp in gps):
            return {"diagnostics_": diagnostics}
        jitter, residual = max(gp.jitter for gp in gps), max(gp.residual for gp in gps)
        if residual > _POOR_RESIDUAL:
            warn(
                f"The fit misses its training rows by up to {residual:.1%} of the targets' range more than "
                f"noise_variance allows (jitter added: {jitter:.2g}), so its intervals are too narrow. Equal or "
                "close inputs have different targets: raise noise_variance, or leave it as None to learn it.",
                AccuracyWarning,
            )
        return {
            "log_marginal_likelihood_value_": sum(one.log_marginal_likelihood.item() for one in outputs_of(posterior)),
            "diagnostics_": diagnostics | {"jitter": jitter, "residual": residual},
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class _Observing(GP):
    """The GP that some `Observations` are lifted to. Its options are those of the `lifted` problem."""

    observations: Observations
    lifted: Lifted

    @classmethod
    def over(cls, kind: type[Observations], family: GP, data: Dataset, each: list[Any], context: FitContext) -> Output:
        """Return the part of a fit for these rows, whose outputs have `each` a likelihood."""
        family = replace(family, likelihood=each[0])
        observations = kind.of(family, data, each, context.columns)
        lifted = observations.lift(data, family.kernel, family.inducing_points)
        family = replace(family, kernel=lifted.kernels[0], inducing_points=lifted.inducing_points)
        family = family if lifted.mean is None else replace(family, mean=lifted.mean)
        return Output(cls(**vars(family), observations=observations, lifted=lifted), data, None)

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        return fitting.fit(self, self.observations, self.lifted, context, previous)

    @property
    def checks_intervals(self) -> bool:  # type: ignore[override]
        return self.observations.checks_intervals


def _check_residuals(result: FitResult, data: Dataset, context: FitContext) -> None:
    """Warn if a fit to many rows has taken detail for noise. A solver may have made the test itself."""
    diagnostics = result.diagnostics
    if diagnostics["inference"] == "mixed" and "n_inducing" not in diagnostics:  # it has left nothing out
        return
    if "residual_correlation" not in diagnostics and is_unchecked(result.posterior, data):
        diagnostics["residual_correlation"] = max(
            data.collect(left_in_residuals(result.posterior, data, context.budget).correlation)
        )
    correlation, announced = (
        diagnostics.get("residual_correlation", 0),
        diagnostics.get("unexplained", 0) > _POOR_COVERAGE,
    )
    if not Structure(correlation).matters or announced:
        return
    remedy = "Use inference='vecchia', or 'auto' with no limit on time or steps."
    if diagnostics["inference"] == "mixed":
        remedy = "Raise n_inducing, and start the kernel from a shorter lengthscale."
    if diagnostics["inference"] in ("vecchia", "exact") or "held_out" in diagnostics:
        remedy = (
            "Add a short-range term to the kernel, such as kernels.Matern(nu=1.5), or a Periodic one for a cycle; free "
            "any fixed lengthscale or noise; or allow more max_time or max_iter."
        )
    warn(
        f"The residuals of neighbouring rows have a correlation of {correlation:.2f}, so the fit has taken detail for "
        f"noise. {remedy}",
        AccuracyWarning,
    )


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or value not in (None, "auto")


def exact_outputs(posterior: Posterior, diagnostics: dict[str, Any]) -> list[ExactPosterior]:
    """Return each output's posterior if it is exact on the training rows as they were given, or else none."""
    outputs = outputs_of(posterior) if diagnostics.get("inference") == "exact" else []
    return [output for output in outputs if isinstance(output, ExactPosterior)]
