"""Correlated outputs (the intrinsic coregionalisation model): their observed values become the rows of one GP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import kernels
from dkgp.data import Dataset
from dkgp.families import averaging
from dkgp.families.observations.base import Lifted, Observations
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.correlated import CorrelatedOutputs, pairs, require_pairs
from dkgp.solvers import FitResult


@dataclass(frozen=True, eq=False)
class Tasks(Observations):
    """The observed values of c outputs, standardised. Each is a row whose inputs are a point and an output's indicator.

    Attributes:
        columns: The origins of the points' columns.
        center: The outputs' means `(c,)`.
        scale: Their standard deviations.
        noise: Their noise variances, if those are fixed.
        log_jacobian: What turns the log evidence of the lifted rows into that of the caller's.
    """

    columns: Sequence[Column]
    center: Tensor
    scale: Tensor
    noise: Tensor | None
    log_jacobian: float

    option, joins_outputs = "correlated_outputs", True

    @classmethod
    def is_asked(cls, family: Any, n_outputs: int) -> bool:
        return family.correlated_outputs and n_outputs > 1

    @classmethod
    def of(cls, family: Any, data: Dataset, likelihoods: list[Any], columns: Sequence[Column]) -> Self:
        """The targets `(n, c)` are NaN where they were not observed."""
        averaging.check(family, data)
        if not likelihoods[0].is_gaussian or family.mean != "constant":
            raise ValueError(
                "correlated_outputs needs likelihood='gaussian' and mean='constant'. Change those, or unset it."
            )
        count, seen = len(likelihoods), ~data.y.isnan()
        require_pairs(data.x, count)
        observed = [data.output(i).take(seen[:, i]).sample() for i in range(count)]
        if empty := [i for i, rows in enumerate(observed) if not len(rows.y)]:
            raise ValueError(f"Column {empty[0]} of y has no observed value. Drop it.")
        each = [location_and_scale(rows.y, rows.weights) for rows in observed]
        center, scale = (torch.stack([one[i] for one in each]) for i in (0, 1))
        fixed = None if likelihoods[0].learned else torch.stack([noise.variance for noise in likelihoods]).to(scale)
        return cls(columns, center, scale, fixed, -data.total((data.weights @ (seen * scale.log()).sum(1)).item())[0])

    def lift(self, data: Dataset, kernel: Any, inducing_points: Tensor | None) -> Lifted:
        """Marking the indicators as gaps gives each output its own noise. A fixed one is in the rows themselves."""
        count, seen = len(self.scale), ~data.y.isnan()
        known = self.noise if data.noise is None else data.noise
        rows = Dataset(
            pairs(data.x, count)[seen.flatten()],
            ((data.y - self.center) / self.scale)[seen],
            data.weights[:, None].expand_as(seen)[seen],
            None if known is None else (known / self.scale.square()).expand_as(seen)[seen],
        )
        return Lifted(
            rows,
            [Coregional(kernel or kernels.Matern(), count)],
            Gaussian() if self.noise is None else Gaussian(0.0),
            [*self.columns, *[Column(0, None, "gap")] * count],
            None if inducing_points is None else pairs(inducing_points, count),
        )

    def lower(self, fits: list[FitResult]) -> FitResult:
        (fit,) = fits
        posterior = CorrelatedOutputs(fit.posterior, self.center, self.scale, self.noise)
        mixing = torch.nn.functional.normalize(fit.kernel.mixing.detach(), dim=1)
        origin = self.scale.new_zeros(1, *posterior.input_shape)
        learned = self.scale.square() * fit.likelihood(pairs(origin, len(self.scale)))
        attributes = {"noise_variance_": learned if self.noise is None else self.noise}
        attributes["output_correlation_"] = mixing @ mixing.T
        if (scales := lengthscales(fit.kernel.base, origin.shape[1])) is not None:
            attributes["lengthscales_"] = scales
        return replace(
            fit, posterior=posterior, log_evidence=fit.log_evidence + self.log_jacobian, attributes=attributes
        )
