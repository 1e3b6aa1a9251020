"""Observed gradients: each known slope becomes a row of one GP, in the units of the targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import kernels, linalg
from dkgp._warnings import quietly, warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families.observations.base import Lifted, Observations, exact_only, refuse
from dkgp.gp.exact import exact_memory
from dkgp.gp.means import differentiated, is_zero
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.derivative import Derivative, apart
from dkgp.kernels.group import with_labels
from dkgp.kernels.summary import Column, DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.gradients import WithGradients
from dkgp.runtime import Budget
from dkgp.solvers import Cholesky, FitContext, FitResult, GPPrior

# The evidence, in nats, that a Matérn kernel must gain over the RBF.
_ROUGHER = 2.0
# The longest step, in standard deviations of its column.
_LONGEST_STEP = 30.0
# From this many runs, an error above this share of the targets' spread is compared with that of the values alone. It
# may be so many times as large.
_LEAST_TO_COMPARE, _SMALL_ERROR, _WORSE = 10, 0.1, 2.0


@dataclass(frozen=True, eq=False)
class Gradients(Observations):
    """The values and known slopes of one output. A slope's row holds the targets' centre plus the slope times a step.

    After the inputs of a `Derivative` kernel, a lifted row has an indicator for each column that has slopes. Those, and
    the indicator of a value, are marked as gaps, so that the values and each column's slopes have their own noise.

    Attributes:
        columns: The origins of the caller's columns.
        slopes: The gradients `(n, d)`, with NaN where they are unknown.
        steps: For each column, the step over which its typical slope changes the target by a standard deviation.
        mean: The prior mean of the lifted rows.
        likelihood: The noise of the values. If it is fixed, the slopes have none.
        log_jacobian: What turns the log evidence of the lifted rows into that of the caller's.
    """

    columns: Sequence[Column]
    slopes: Tensor
    steps: Tensor
    mean: Any
    likelihood: Gaussian
    log_jacobian: float

    option, inference = "gradients", "exact"

    @classmethod
    def is_asked(cls, family: Any, n_outputs: int) -> bool:
        return family.gradients is not None

    @classmethod
    def of(cls, family: Any, data: Dataset, likelihoods: list[Any], columns: Sequence[Column]) -> Self:
        """`family.gradients` is this output's by now, in the encoded columns."""
        slopes, (likelihood,) = family.gradients, likelihoods
        refuse(cls.option, {"correlated_outputs": family.correlated_outputs} | exact_only(family, likelihood))
        count = len(slopes) + int((seen := ~slopes.isnan()).sum())
        what = f"An exact GP on {len(slopes):,} values and {count - len(slopes):,} slopes"
        linalg.require_memory(
            exact_memory(count, 1), slopes.device, what, "Pass fewer rows, or NaN for some gradients."
        )
        summary = DataSummary.of(*data[:3], columns, family.standardize, not is_zero(family.mean))
        summary, spread = with_labels(family.kernel, summary), location_and_scale(data.y, data.weights)[1]
        size = (data.weights @ slopes.nan_to_num().square() / (data.weights @ seen.double())).sqrt()
        steps = (spread / size).minimum(_LONGEST_STEP * summary.scale).where(seen.any(0), 1.0)
        mean = differentiated(family.mean, summary)
        log_jacobian = (data.weights @ (seen * steps.log()).sum(1)).item()
        return cls(columns, slopes, steps, mean, likelihood, log_jacobian)

    def lift(self, data: Dataset, kernel: Any, inducing_points: Tensor | None) -> Lifted:
        (count, width), seen = data.x.shape, ~self.slopes.isnan()
        run, column = seen.nonzero().unbind(1)
        which = torch.eye(width).to(data.x)[column]
        codes = torch.column_stack([which * self.steps, which.new_zeros(len(run)), which[:, seen.any(0)]])
        of_values = torch.eye(codes.shape[1]).to(codes)[width].expand(count, -1)
        x = torch.cat([torch.cat([data.x, data.x[run]]), torch.cat([of_values, codes])], 1)
        y = torch.cat([data.y, getattr(self.mean, "y_center", 0.0) + self.slopes[seen] * self.steps[column]])
        noise = None
        if not self.likelihood.learned:
            own = self.likelihood.variance.to(y).expand(count) if data.noise is None else data.noise
            noise = torch.nn.functional.pad(own, (0, len(run)))
        bases = [kernels.RBF(), kernels.Matern()] if kernel is None else [kernel]
        return Lifted(
            Dataset(x, y, torch.cat([data.weights, data.weights[run]]), noise),
            [Derivative(base, width) for base in bases],
            self.likelihood,
            [*self.columns, *[Column(0, None, "level")] * width, *[Column(0, None, "gap")] * (x.shape[1] - 2 * width)],
            n_scarce=len(x.unique(dim=0)),
            log_priors=[-_ROUGHER * i for i in range(len(bases))],
            mean=self.mean,
        )

    def lower(self, fits: list[FitResult]) -> FitResult:
        (fit,), width = fits, len(self.columns)
        posterior, has_slopes = WithGradients(fit.posterior, width, self.log_jacobian), ~self.slopes.isnan().all(0)
        each = torch.eye(fit.posterior.input_shape[0]).to(self.steps)[2 * width :]
        of_value, of_slopes = fit.likelihood(each).detach().tensor_split([1])
        errors = torch.full_like(self.steps, torch.nan)
        errors[has_slopes] = self.likelihood.learned * of_slopes.sqrt() / self.steps[has_slopes]
        _check_agreement(posterior, self.columns)
        attributes = {"noise_variance_": of_value[0]}
        if (scales := lengthscales(fit.kernel.base, width)) is not None:
            attributes["lengthscales_"] = scales
        return replace(
            fit,
            posterior=posterior,
            log_evidence=fit.log_evidence + self.log_jacobian,
            diagnostics=fit.diagnostics | {"gradient_noise_std": errors.tolist()},
            attributes=attributes,
        )


def _check_agreement(posterior: WithGradients, columns: Sequence[Column]) -> None:
    """Warn if the values, each left out, are predicted much better without the slopes."""
    rows = posterior.inner._rows
    values = rows.take(apart(rows.x, len(columns))[1] > 0)
    values = Dataset(values.x[:, : len(columns)], values.y, values.weights, None)
    if len(values.y) < _LEAST_TO_COMPARE:
        return
    with torch.no_grad():
        error = (posterior.leave_one_out().mean - values.y).square().mean().sqrt()
    if not error > _SMALL_ERROR * values.y.std() > 0:
        return
    with quietly():
        alone = Cholesky().fit(GPPrior(), Gaussian(), values, FitContext(Budget.of(None), columns=columns)).posterior
    if error > _WORSE * (without := (alone.leave_one_out().mean - values.y).square().mean().sqrt()):
        warn(
            f"gradients disagree with y: runs that are left out are missed by {error:.3g} with them, and by "
            f"{without:.3g} without. Check their signs, their units and the order of their columns. They must be "
            "slopes in X as this model gets it, after any step of a pipeline.",
            AccuracyWarning,
        )
