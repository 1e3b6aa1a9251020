"""The layer in front of a model with an exposure or censored targets."""

from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_finite
from dkgp.likelihoods import Likelihood, records
from dkgp.likelihoods.exposed import Exposed
from dkgp.posteriors.independent import outputs_of
from dkgp.posteriors.stack import Stack
from dkgp.posteriors.transformed import Adjusted, Observed, layers
from dkgp.predictive import GaussianPredictive, Posterior, Predictive
from dkgp.predictive.ensemble import Ensemble
from dkgp.predictive.independent import Stacked
from dkgp.predictive.limits import for_each


def is_censoring(field: Tensor | None) -> bool:
    """Return whether the fourth field of the caller's rows holds censoring codes. Only those are integers."""
    return field is not None and not field.is_floating_point()


def blanked(x: Tensor, column: int | None) -> Tensor:
    """Return inputs with 0 for the exposure. So no kernel or network learns from it, and no other column moves."""
    return x if column is None else x.index_fill(-1, torch.tensor([column], device=x.device), 0)


def check_exposure(values: Tensor, label: str, whole: bool) -> None:
    """Refuse exposures that are not above 0; or not `whole`, if they count trials. `label` names their column."""
    if (bad := values.isnan()).any():
        raise ValueError(f"The exposure, {label}, is missing (NaN) in {int(bad.sum())} row(s). Fill or drop them.")
    if (bad := ~((values > 0) & values.isfinite())).any():
        raise ValueError(
            f"The exposure, {label}, must be positive and finite, but has {values[bad][0].item():g}. Correct the rows "
            "where it is negative, and drop those where it is zero, in which nothing could be observed."
        )
    if whole and (bad := (values - values.round()).abs() > 1e-9 * values).any():
        raise ValueError(
            f"The exposure, {label}, is a number of trials and must be whole, but has {values[bad][0].item():g}. "
            "Correct it; or, for events in a span of time, pass likelihood='poisson'."
        )


def records_of(x: Tensor, y: Tensor, sides: Tensor | None, column: int | None, outputs: torch.Size) -> Tensor:
    """Return the records of rows whose targets have the shape `(..., k, *outputs)`."""
    exposure = y.new_ones(y.shape[y.ndim - len(outputs) - 1]) if column is None else x[..., column].to(y)
    exposure = exposure[..., None].expand(*exposure.shape, *outputs) if outputs else exposure
    return records.pack(exposure, y.new_zeros(()) if sides is None else sides)


def likelihood_behind(output: Any) -> Likelihood:
    """Return the likelihood of one output's posterior, behind any network or hidden layers."""
    output = output.members[0] if isinstance(output, Stack) else output
    gp = getattr(output, "inner", None) or getattr(output, "_given", output)
    if not hasattr(gp, "_likelihood"):
        raise ValueError(
            f"exposure and censored cannot be used with the {type(gp).__name__} that this model has. Fit it with one "
            "of dkgp's solvers, such as inference='auto'."
        )
    return gp._likelihood


class Recorded(Adjusted):
    """A posterior whose likelihood reads records. It makes those of new rows, and predicts at each row's exposure.

    Args:
        inner: The posterior, whose predictions are for unit exposure.
        column: The column of the inputs that holds the exposure, if there is one.
        label: How messages refer to that column.
    """

    def __init__(self, inner: Posterior, column: int | None, label: str) -> None:
        super().__init__(inner)
        self.column, self.label = column, label

    def _wrappers(self) -> list[list[records.Wrapper]]:
        return [records.wrappers(likelihood_behind(output)) for output in outputs_of(self.inner)]

    @property
    def takes_censored(self) -> bool:
        """Whether its likelihood allows for censored rows."""
        return not isinstance(self._wrappers()[0][0], Exposed)

    def describe(self) -> str:
        parts = ["censored targets"] * self.takes_censored + [f"exposure: {self.label}"] * (self.column is not None)
        return "; ".join(parts)

    def check(self, exposure: Tensor) -> None:
        """Refuse values that cannot be this model's exposure."""
        check_exposure(exposure, self.label, getattr(self._wrappers()[0][-1], "counts_trials", False))

    def _inputs(self, x: Tensor) -> Tensor:
        return blanked(x, self.column)

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        if noise is not None and not is_censoring(noise):
            raise ValueError("noise_variance cannot be given for rows of a model with exposure or censoring. Omit it.")
        if self.column is not None:
            self.check(x[..., self.column])
        return self._inputs(x), y, records_of(x, y, noise, self.column, self.output_shape), weights

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        x, y, own, weights = self._observed(x, y, noise, weights)
        assert own is not None
        for i, (likelihood, *_) in enumerate(self._wrappers()):
            likelihood.check_rows(*(part[..., i] if self.output_shape else part for part in (y, own)))
        return self.around(self.inner._condition_on(x, y, own, weights))

    def _each(self, x: Tensor, joint: bool) -> list[tuple[Likelihood, Predictive[Tensor]]]:
        """Return each output's likelihood, and its distribution at the exposure in x."""
        self.check(exposure := x[..., self.column])
        points = self._inputs(x)

        def predicted(output: Posterior) -> tuple[Likelihood, Predictive[Tensor]]:
            likelihood: Any = records.wrappers(likelihood_behind(output))[-1]
            latent = output._predict(points, joint, True)
            if isinstance(latent, Ensemble):
                return likelihood, latent.through(likelihood.predictive_at, points, exposure)
            assert isinstance(latent, GaussianPredictive)
            return likelihood, likelihood.predictive_at(points, latent, exposure)

        return for_each(predicted, outputs_of(self.inner))

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        if latent or self.column is None:
            return super()._predict(x, joint, latent)
        parts = [predictive for _, predictive in self._each(x, joint)]
        return Stacked(parts, joint) if self.output_shape else parts[0]

    def _mean(self, x: Tensor) -> Tensor:
        if self.column is None:
            return self.inner._mean(x)
        means = [likelihood.point_prediction(predictive) for likelihood, predictive in self._each(x, False)]
        return torch.stack(means, -1) if self.output_shape else means[0]

    def _probe_inputs(self) -> Tensor:
        x = self.inner._probe_inputs()
        return x if self.column is None else x.index_fill(-1, torch.tensor([self.column], device=x.device), 1)


def recorded_layer(posterior: Posterior) -> Recorded | None:
    """Return a model's `Recorded` layer, if it has one."""
    return next((layer for layer in layers(posterior) if isinstance(layer, Recorded)), None)


def as_kernel_sees(posterior: Posterior, x: Tensor) -> Tensor:
    """Return encoded rows as the family's own posterior takes them."""
    return x if (layer := recorded_layer(posterior)) is None else layer._inputs(x)


@linalg.within_memory("Conditioning", "Add fewer rows, or fit again on all rows.")
def with_censored_rows(posterior: Posterior, x: Tensor, y: Tensor, sides: Tensor, weights: Tensor) -> Posterior:
    """Return `condition_on` for rows with censoring codes, which are shaped like y."""
    check_finite("x", x := posterior._points(x))
    with linalg.kernel_cache():
        return posterior._condition_on(x, y, sides, weights)
