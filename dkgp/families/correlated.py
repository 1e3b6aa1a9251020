"""Correlated outputs (the intrinsic coregionalisation model): their observed values become the rows of one GP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import kernels
from dkgp.data import Dataset
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.correlated import CorrelatedOutputs, pairs, require_pairs
from dkgp.solvers import FitResult


def kernel_for(base: Any, mean: Any, likelihoods: list[Any]) -> Coregional:
    """Return the kernel on pairs of a point and an output, or refuse options that it cannot serve."""
    if not likelihoods[0].is_gaussian or mean != "constant":
        raise ValueError(
            "correlated_outputs needs likelihood='gaussian' and mean='constant'. Change those, or unset it."
        )
    return Coregional(base or kernels.Matern(), len(likelihoods))


@dataclass(frozen=True, eq=False)
class Stack:
    """The observed values of c outputs, standardised, with a row for each.

    Attributes:
        rows: Their inputs are a point and an output's indicator.
        center: The outputs' means `(c,)`.
        scale: Their standard deviations.
        noise: Their noise variances, if those are fixed.
        log_jacobian: What turns the log evidence of these rows into that of the caller's.
    """

    rows: Dataset
    center: Tensor
    scale: Tensor
    noise: Tensor | None
    log_jacobian: float

    @classmethod
    def of(cls, data: Dataset, likelihoods: list[Gaussian]) -> Self:
        """Stack rows whose targets `(n, c)` are NaN where they were not observed."""
        count, seen = len(likelihoods), ~data.y.isnan()
        require_pairs(data.x, count)
        observed = [data.output(i).take(seen[:, i]).sample() for i in range(count)]
        if empty := [i for i, rows in enumerate(observed) if not len(rows.y)]:
            raise ValueError(f"Column {empty[0]} of y has no observed value. Drop it.")
        each = [location_and_scale(rows.y, rows.weights) for rows in observed]
        center, scale = (torch.stack([one[i] for one in each]) for i in (0, 1))
        fixed = None if likelihoods[0].learned else torch.stack([noise.variance for noise in likelihoods]).to(scale)
        known = fixed if data.noise is None else data.noise
        rows = Dataset(
            pairs(data.x, count)[seen.flatten()],
            ((data.y - center) / scale)[seen],
            data.weights[:, None].expand_as(seen)[seen],
            None if known is None else (known / scale.square()).expand_as(seen)[seen],
        )
        return cls(rows, center, scale, fixed, -data.total((data.weights @ (seen * scale.log()).sum(1)).item())[0])

    @property
    def likelihood(self) -> Gaussian:
        """The noise of the stacked rows. A fixed one is in the rows themselves."""
        return Gaussian() if self.noise is None else Gaussian(0.0)

    def pairs(self, x: Tensor) -> Tensor:
        """Return each point with each output's indicator."""
        return pairs(x, len(self.scale))

    def columns(self, given: Sequence[Column]) -> list[Column]:
        """Return the origins of the stacked columns. Marking the indicators as gaps gives each output its own noise."""
        return [*given, *[Column(0, None, "gap")] * len(self.scale)]

    def unstacked(self, fit: FitResult) -> FitResult:
        """Return a fit to the stacked rows as one of c outputs, in the caller's units."""
        mixing = torch.nn.functional.normalize(fit.kernel.mixing.detach(), dim=1)
        origin = self.rows.x.new_zeros(1, self.rows.x.shape[1] - len(self.scale))
        learned = self.scale.square() * fit.likelihood(self.pairs(origin))
        attributes = {"noise_variance_": learned if self.noise is None else self.noise}
        attributes["output_correlation_"] = mixing @ mixing.T
        if (scales := lengthscales(fit.kernel.base, origin.shape[1])) is not None:
            attributes["lengthscales_"] = scales
        posterior = CorrelatedOutputs(fit.posterior, self.center, self.scale, self.noise)
        return replace(
            fit, posterior=posterior, log_evidence=fit.log_evidence + self.log_jacobian, attributes=attributes
        )
