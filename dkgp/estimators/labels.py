"""What a classifier's `ordered` and `class_weight` mean for the classes of one fit."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp.estimators.attributes import likelihood_of
from dkgp.estimators.reading import Given
from dkgp.likelihoods import Likelihood, Ordinal
from dkgp.likelihoods.classes import for_classes
from dkgp.posteriors import bare
from dkgp.posteriors.class_weights import ClassWeighted
from dkgp.runtime import ranks
from dkgp.tables.classes import declared_order, read_class_weights, read_order


@dataclass(frozen=True, eq=False)
class Labels:
    """The classes of a fit.

    Attributes:
        counts: The total weight of each class's rows, on all ranks.
        order: The class indices from the lowest class to the highest, if they are ordered.
        weights: The weight of each class, `"balanced"`, or `None`.
    """

    counts: Tensor
    order: list[int] | None
    weights: Tensor | str | None

    @classmethod
    def of(cls, estimator: Any, y: Any, given: Given | None, classes: np.ndarray, goes_on: bool) -> Self:
        """Read the options, and this rank's labels: `y` as the caller gave it, and its rows.

        A fit that `goes_on` from a fitted model's stream has plain labels, whose order is the one that it had.
        """
        counts = torch.zeros(len(classes), dtype=torch.float64)
        if given is not None:
            counts.index_add_(0, given.y[:, 0].long(), given.weights)
        each = ranks.gathered((counts, declared_order(y))) if ranks.active() else [(counts, declared_order(y))]
        declared = next((levels for _, levels in each if levels is not None), None)
        if declared is None and goes_on and hasattr(estimator, "class_order_"):
            declared = estimator.class_order_.tolist()
        order = read_order(getattr(estimator, "ordered", False), declared, classes)
        total = torch.stack([own for own, _ in each]).sum(0)
        return cls(total, order, read_class_weights(estimator.class_weight, classes))

    def likelihood(self) -> Likelihood:
        """Return the likelihood to fit."""
        return for_classes(len(self.counts)) if self.order is None else Ordinal(self.order, self.counts)

    def reweighted(self, fitted: dict[str, Any]) -> dict[str, Any]:
        """Return fitted attributes with any class weights in front of their posterior."""
        if self.weights is None:
            return fitted
        posterior, values = fitted["posterior_"], self.weights if isinstance(self.weights, Tensor) else self.counts
        return fitted | {"posterior_": ClassWeighted(posterior, values.to(posterior.device), values is self.counts)}


def ordinal_of(estimator: Any, attribute: str) -> Ordinal:
    """Return the likelihood of a classifier that was fitted to ordered classes, or else refuse its `attribute`."""
    try:
        likelihood = likelihood_of(bare(estimator.posterior_))
    except AttributeError:
        likelihood = None
    if not isinstance(likelihood, Ordinal):
        raise AttributeError(f"Only a classifier that was fitted to ordered classes has {attribute}. Set ordered.")
    return likelihood
