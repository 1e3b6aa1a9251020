"""A regressor's `exposure`, `censored`, `fidelity` and `monotonic`: the options and rows that its family sees."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families.base import Family
from dkgp.families.gp import GP
from dkgp.kernels.summary import check_unread
from dkgp.likelihoods import Likelihood, resolve
from dkgp.likelihoods.censored import Censored
from dkgp.likelihoods.exposed import Exposed
from dkgp.likelihoods.records import Wrapper, unwrapped
from dkgp.posteriors import IndependentOutputs, bare, layers, outputs_of
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.mixture import Reweighted
from dkgp.posteriors.recorded import (
    Recorded,
    blanked,
    check_exposure,
    is_censoring,
    likelihood_behind,
    recorded_layer,
    records_of,
)
from dkgp.predictive import Posterior


@dataclass(frozen=True)
class Scheme:
    """How the rows of a fit were observed. With neither an exposure nor censoring it is false, and changes no row.

    Attributes:
        column: The encoded column that holds the exposure.
        label: How messages refer to that column.
        censored: Whether any row is censored.
        fidelity: The encoded column that holds the fidelity.
        monotonic: The direction, 1 or −1, of each encoded column in which the function is monotone.
    """

    column: int | None = None
    label: str = ""
    censored: bool = False
    fidelity: int | None = None
    monotonic: dict[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.column is not None or self.censored

    def likelihood(self, option: Any) -> Any:
        """Return the caller's likelihood inside the wrappers that read the rows' records."""
        found: Likelihood = resolve(option) if self else option
        found = found if self.column is None else Exposed(found)
        return Censored(found) if self.censored else found

    def family(self, family: Family, columns: list[Any]) -> Family:
        """Return the family with that likelihood, or refuse a kernel that asks for the exposure's column."""
        if self.column in self.monotonic:
            raise ValueError(f"monotonic names the exposure, {self.label}, which no kernel sees. Leave it out.")
        if isinstance(family, GP):
            family = replace(family, monotonic=self.monotonic)
            asked = (name for name in ("fidelity", "gradients", "output_rank") if getattr(family, name) is not None)
            if self and (name := next(asked, None)):
                raise ValueError(f"{name} cannot be combined with exposure or censored. Leave one of them out.")
        if self.fidelity is not None:
            return replace(family, fidelity=self.fidelity)  # type: ignore[call-arg]
        if not self:
            return family
        if getattr(family, "correlated_outputs", False):
            raise ValueError("correlated_outputs cannot be combined with exposure or censored. Unset it.")
        points = family.inducing_points
        if self.column is not None:
            # A deep family's kernel counts features, and not the caller's columns.
            check_unread(family.kernel if isinstance(family, GP) else None, columns, self.column, "exposure")
            points = None if points is None else blanked(points, self.column).unique(dim=0)
        return replace(family, likelihood=self.likelihood(family.likelihood), inducing_points=points)

    def rows(self, data: Dataset, likelihood: Wrapper) -> Dataset:
        """Return the caller's rows with their records as the fourth field, and with no exposure among the inputs."""
        if not self:
            return data
        if data.noise is not None and not is_censoring(data.noise):
            raise ValueError("noise_variance applies to Gaussian noise, and cannot be combined with exposure. Omit it.")
        if self.column is not None:
            exposed = likelihood.likelihood if self.censored else likelihood
            check_exposure(data.x[:, self.column], self.label, isinstance(exposed, Exposed) and exposed.counts_trials)
        records = records_of(data.x, data.y, data.noise, self.column, data.y.shape[1:])
        likelihood.copy().to(data.y).check_rows(data.y, records)
        return data._replace(x=blanked(data.x, self.column), noise=records)

    def check_some_exact(self, data: Dataset) -> None:
        """Refuse an output whose rows are all censored."""
        if self.censored and not all(data.total(*(data.noise == 0).sum(0).tolist())):  # type: ignore[union-attr]
            raise ValueError(
                "censored marks all rows of a target as censored, so nothing says where its values lie. It is 0 where "
                "y is exact: if you passed an indicator of events, pass censored=1 - event. A first partial_fit "
                "needs some exact rows too."
            )

    def attributes(self, fitted: dict[str, Any]) -> dict[str, Any]:
        """Return a family's fitted attributes as those of the caller's rows."""
        if not self:
            return fitted
        likelihood = likelihood_behind(outputs_of(fitted["posterior_"])[0])
        fitted = fitted | {"posterior_": Recorded(fitted["posterior_"], self.column, self.label)}
        if self.column is not None and "lengthscales_" in fitted:
            fitted["lengthscales_"] = scales = np.array(fitted["lengthscales_"])
            scales[..., self.column] = np.inf
        if not self.censored and isinstance(reason := fitted["diagnostics_"].get("reason"), str):
            reason = reason.replace(Exposed.__name__, type(unwrapped(likelihood)).__name__)
            fitted["diagnostics_"] = fitted["diagnostics_"] | {"reason": reason}
        return fitted


def ready_for_censored(posterior: Posterior) -> Posterior:
    """Return a posterior that predicts as this one does, and whose likelihood allows for censored rows."""
    if (layer := recorded_layer(posterior)) and layer.takes_censored:
        return posterior
    if isinstance(outputs_of(posterior)[0], Lowered):
        raise ValueError(
            "gradients, output_rank and fidelity cannot be combined with censored, and monotonic only in fit. Leave "
            "those rows out."
        )
    if bare(posterior).output_shape and not isinstance(bare(posterior), IndependentOutputs):
        raise ValueError("censored cannot be combined with correlated_outputs. Unset that, and fit again.")
    each = [_censorable(output) for output in outputs_of(posterior)]
    inner = IndependentOutputs(each) if posterior.output_shape else each[0]
    inner = inner if layer else Recorded(inner, None, "")
    for outer in reversed(layers(posterior)):
        inner = outer.around(inner)
    return inner


@torch.inference_mode(False)
def _censorable(output: Any) -> Posterior:
    for name in "inner", "_given":  # behind a network, or behind hidden layers
        if hasattr(output, name):
            other = copy.copy(output)
            setattr(other, name, _censorable(getattr(output, name)))
            return other
    if not isinstance(output, GPPosterior):
        raise ValueError(
            f"partial_fit cannot add censored rows to a {type(output).__name__} that was fitted without any. "
            "Call fit on all the rows."
        )
    arguments = GPPosterior._arguments(output)
    arguments["likelihood"] = Censored(output._likelihood)
    if isinstance(output, Reweighted):
        warn(
            "With censored rows the model no longer averages over its hyperparameters, so its intervals may be too "
            "narrow until it has more rows. Fit again on all of them once it has.",
            AccuracyWarning,
        )
    return GPPosterior(**arguments)
