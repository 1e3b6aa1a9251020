"""Fidelities (Kennedy & O'Hagan 2000): the levels' rows, at one centre and scale, become those of one GP."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import kernels
from dkgp._checks import listing
from dkgp.data import Dataset
from dkgp.families.observations.base import Lifted, Observations, exact_only, refuse
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.autoregressive import Autoregressive
from dkgp.kernels.summary import Column, check_unread, column_label, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.levels import Levels, OnLevels
from dkgp.solvers import FitResult

MOST_LEVELS = 8
# The evidence, in nats, that a rougher kernel must gain; and that links between the levels must, since a few costly
# rows always resemble a useless level a little.
_ROUGHER, _UNRELATED = 2.0, 2.0
# With fewer rows at a level, no evidence could show a link, so one is assumed.
_LEAST_TO_UNLINK = 3


@dataclass(frozen=True, eq=False)
class Fidelities(Observations):
    """The rows of one output at several levels. A lifted row has 0 for its level's value, and then an indicator.

    Attributes:
        columns: The origins of the caller's columns.
        levels: The levels, and their units.
        is_flat: Which levels have too few values to show their scale.
        log_jacobian: What turns the log evidence of the lifted rows into that of the caller's.
    """

    columns: Sequence[Column]
    levels: Levels
    is_flat: list[bool]
    log_jacobian: float

    option, inference = "fidelity", "exact"

    @classmethod
    def is_asked(cls, family: Any, n_outputs: int) -> bool:
        return family.fidelity is not None

    @classmethod
    def of(cls, family: Any, data: Dataset, likelihoods: list[Any], columns: Sequence[Column]) -> Self:
        """`family.fidelity` is the encoded column by now."""
        column, (likelihood,) = family.fidelity, likelihoods
        _check_options(family, likelihood)
        check_unread(family.kernel, columns, column, "fidelity")
        values, index = data.x[:, column].unique(return_inverse=True)
        _check_levels(values, label := column_label(columns[column]), len(columns))
        each = [data.take(index == i) for i in range(len(values))]
        center, scale, varies = map(torch.stack, zip(*(location_and_scale(*one[1:3]) for one in each), strict=True))
        # A level with one value borrows the scale of the nearest that has more, from below if it can.
        known = varies.nonzero()[:, 0].tolist()
        scale = scale[[min(known or [0], key=lambda j: (j > i, abs(j - i))) for i in range(len(values))]]
        scale = scale / scale[-1]  # so the caller's kernel is in the units of the highest level
        noise = None if likelihood.learned else likelihood.variance.to(scale).repeat(len(values))
        if data.noise is not None:
            noise = torch.stack([one.weights @ one.noise / one.weights.sum() for one in each])  # type: ignore[operator]
        levels = Levels(column, label, values, center, scale, noise)
        return cls(columns, levels, (~varies).tolist(), -(data.weights @ scale.log()[index]).item())

    def lift(self, data: Dataset, kernel: Any, inducing_points: Tensor | None) -> Lifted:
        """Marking the indicators as gaps gives each level its own noise. A fixed one is in the rows themselves."""
        x, y, noise = self.levels.inward(data.x, data.y, data.noise)
        count = len(self.levels.values)
        if kernel is None:  # a simulator is often smoother than the usual Matérn, but few rows cannot show that
            choices = [[one, *(kernels.Matern() for _ in range(1, count))] for one in (kernels.RBF(), kernels.Matern())]
        else:
            choices = [[copy.deepcopy(kernel) for _ in range(count)]]
        n_scarce = int(x.unique(dim=0)[:, -count:].sum(0).min())
        each = [Autoregressive(terms, not _chooses_columns(kernel), self.is_flat) for terms in choices]
        log_priors = [-_ROUGHER * i for i in range(len(choices))]
        if n_scarce >= _LEAST_TO_UNLINK:
            each += [Autoregressive.unrelated(copy.deepcopy(terms)) for terms in choices]
            log_priors += [one + _UNRELATED for one in log_priors]
        return Lifted(
            Dataset(x, y, data.weights, noise),
            each,
            Gaussian() if noise is None else Gaussian(0.0),
            [*self.columns, *[Column(0, None, "gap")] * count],
            n_scarce=n_scarce,
            log_priors=log_priors,
        )

    def lower(self, fits: list[FitResult]) -> FitResult:
        (fit,), levels, width = fits, self.levels, len(self.columns)
        noise = levels.noise
        if noise is None:
            each = torch.nn.functional.pad(torch.eye(len(levels.values)).to(levels.scale), (width, 0))
            noise = levels.scale.square() * fit.likelihood(each).detach()
        attributes = {"noise_variance_": noise[-1]}
        if (scales := lengthscales(fit.kernel.terms[0], width)) is not None:
            attributes["lengthscales_"] = scales.index_fill(0, scales.new_tensor([levels.column]).long(), torch.inf)
        found = {
            "fidelity_levels": levels.values,
            "fidelity_factors": fit.kernel.factors.detach() * levels.scale[1:] / levels.scale[:-1],
            "fidelity_noise_variances": noise,
        }
        return replace(
            fit,
            posterior=OnLevels(fit.posterior, levels),
            log_evidence=fit.log_evidence + self.log_jacobian,
            diagnostics=fit.diagnostics | {name: values.tolist() for name, values in found.items()},
            attributes=attributes,
        )


def _chooses_columns(kernel: Any) -> bool:
    """Return whether any part of a kernel reads only some columns. A trend in all would undo that choice."""
    parts = () if kernel is None else kernel.modules()
    return any(getattr(part, name, None) is not None for part in parts for name in ("columns", "active_dims"))


def _check_options(family: Any, likelihood: Any) -> None:
    """Refuse options by name. Approximate solvers learn from random subsets, which would miss the few costly rows."""
    refused = {
        "correlated_outputs": family.correlated_outputs,
        "a mean other than 'constant'": family.mean != "constant",
        "optimize=False": not family.optimize,
    }
    refuse("fidelity", refused | exact_only(family, likelihood))


def _check_levels(values: Tensor, label: str, width: int) -> None:
    if width == 1:
        raise ValueError(f"The fidelity, {label}, is the only column of X. Add the inputs that the function takes.")
    if len(values) == 1:
        raise ValueError(
            f"The fidelity, {label}, has only one level, {values.item():g}. Add rows of another level, or leave "
            "fidelity as None."
        )
    if len(values) > MOST_LEVELS:
        raise ValueError(
            f"The fidelity, {label}, has {len(values):,} levels ({listing(values.tolist())}), but at most "
            f"{MOST_LEVELS} can be told apart. Round it to a few, or leave fidelity as None to use it as an input."
        )
