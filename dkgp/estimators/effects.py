"""What a GP says of each effect: the slopes of its mean, and the variance that each term of its kernel has."""

from typing import Any

import torch

from dkgp.posteriors import outputs_of
from dkgp.posteriors.components import coefficients, variance_components
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.gradients import WithGradients
from dkgp.tables import Encoder

Estimate = tuple[float, float]


def slopes(estimator: Any) -> list[tuple[Estimate, dict[str, Estimate]]]:
    """Return each output's intercept and its slopes by encoded column, each as an estimate and its standard error.

    A category's levels are compared with its first, which has no entry and belongs to the intercept.
    """
    each = [one.inner if isinstance(one, WithGradients) else one for one in outputs_of(estimator.posterior_)]
    found = [coefficients(one) if isinstance(one, GPPosterior) else None for one in each]
    if any(one is None or not len(one[0]) for one in found) or not isinstance(estimator._encoder, Encoder):
        return []
    labels, origins = estimator._encoder.layout()
    return [_named(*one, labels, origins) for one in found if one]


def _named(
    columns: torch.Tensor, values: torch.Tensor, root: torch.Tensor, labels: list[str], origins: list[Any]
) -> tuple[Estimate, dict[str, Estimate]]:
    table, named = torch.column_stack([values, root]), {}
    intercept, firsts = table[0], {}
    for row, i in zip(table[1:], columns.tolist(), strict=True):
        if origins[i].kind == "level" and origins[i].position not in firsts:
            firsts[origins[i].position], intercept = row, intercept + row
        else:
            named[labels[i]] = _estimate(row - firsts[origins[i].position] if origins[i].kind == "level" else row)
    return _estimate(intercept), named


def _estimate(row: torch.Tensor) -> Estimate:
    return row[0].item(), row[1:].norm().item()


def variances(estimator: Any) -> list[dict[str, float]]:
    """Return each output's variance components: each term's prior variance over the rows, and any constant noise's."""
    return [variance_components(one) for one in outputs_of(estimator.posterior_) if isinstance(one, GPPosterior)]
