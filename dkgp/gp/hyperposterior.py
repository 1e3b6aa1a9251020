"""The posterior density of an exact GP's hyperparameters, at many values at once."""

import math
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.exact import ExactGP
from dkgp.gp.objective import ExactObjective
from dkgp.gp.priors import LogPrior
from dkgp.kernels import Kernel
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.process import LEAST_NOISE
from dkgp.posteriors.sampled import by_parameter, is_plain_radial, noise_variances
from dkgp.posteriors.trend import Trend
from dkgp.predictive.gaussian import gaussian_log_density
from dkgp.training.objective import flatten

_ENTRIES_AT_ONCE = 2**17
# The most squared differences that are kept, one for each pair of rows and each column.
_MOST_DIFFERENCES = 2**23
# Only so many of a kernel's lengthscales vary: the shortest. The priors give almost no mass to a function of a few
# columns among dozens, so an average over all would call it noise.
_MOST_OF_ONE = 8


class Hyperposterior:
    """The posterior over the hyperparameters that have a prior. One without, such as a period, stays as it was fitted.

    Its q coordinates are changes to the raw parameters from their fitted values. A category's lengthscales have one
    coordinate, and a constant column's none. Their order does not depend on that of the columns.

    Args:
        model: The fitted model. It is not changed.
        data: Its rows.
        trend: The prior on changes to the mean's coefficients, which are integrated out; or `None`.

    Attributes:
        basis: The change `(q, p)` in all raw parameters for a unit of each coordinate.
        is_batched: Whether many values cost little more than one.
        n_inputs: The number of distinct inputs.
        n_of_kernel: How many of the coordinates belong to the kernel.
    """

    @torch.no_grad()
    def __init__(self, model: ExactGP, data: Dataset, trend: Trend | None) -> None:
        self.rows, self.learned = model.replicates(data)
        self.model, self.n_inputs, x = model, len(self.rows.x), self.rows.x
        self._parameters = [*model.kernel.parameters(), model.likelihood.raw_variances]
        self.mode, self._residual = flatten(self._parameters), self.rows.y - model.mean(x)
        self._features = x[:, :0] if trend is None else trend.prior_features(x)
        self._given = [found[1:4] for found in model.kernel.named_priors()]
        self._set_coordinates()
        self._differences: Any = None
        if is_plain_radial(model.kernel) and not self._given and len(x) * x.numel() <= _MOST_DIFFERENCES:
            z = model.kernel.select(x) / model.kernel.lengthscale
            self._differences = (z[:, None] - z).square().flatten(0, 1).T.contiguous()
        self.is_batched = self._differences is not None

    def _set_coordinates(self) -> None:
        weak = {prior.parameter: prior for prior in self.model.hints.priors}
        owners = {raw: part for part in self.model.kernel.modules() for raw in part.parameters(recurse=False)}
        self._constraints = {
            raw: module._constraints.get(f"{name}_constraint")
            for module, _, _ in self._given
            for name, raw in module.named_parameters(recurse=False)
            if f"{name.removeprefix('raw_')}_prior" in module._priors and raw.requires_grad
        }
        self._centers, self._precisions, rows, start = self.mode.clone(), torch.zeros_like(self.mode), [], 0
        for raw in self._parameters:
            span, start = slice(start, start + raw.numel()), start + raw.numel()
            is_noise = raw is self.model.likelihood.raw_variances
            if (
                not raw.requires_grad
                or not (raw in weak or raw in self._constraints)
                or (is_noise and not self.learned)
            ):
                continue
            if raw in weak:
                self._centers[span] = weak[raw].center.expand_as(raw).flatten()
                self._precisions[span] = (torch.ones_like(raw) / weak[raw].width ** 2).flatten()
            own = self._directions(owners.get(raw), raw)
            sizes = own @ (self.mode[span] - (self._centers[span] if raw in weak else 0)) / own.sum(1)
            own = own[sizes.argsort(stable=True)[:_MOST_OF_ONE]]
            rows.append(torch.nn.functional.pad(own, (span.start, len(self.mode) - span.stop)))
        basis = torch.cat([self.mode.new_zeros(0, len(self.mode)), *rows])
        offsets = basis @ (self.mode - self._centers) / basis.sum(1)
        self.basis = basis[offsets.round(decimals=4).argsort(stable=True)]
        self.n_of_kernel = int(self.basis[:, : len(self.mode) - len(self._parameters[-1])].any(1).sum())

    def _directions(self, owner: Any, raw: Tensor) -> Tensor:
        """Return the entries `(q, size)` of one parameter that each of its coordinates moves."""
        groups, x = torch.arange(raw.numel(), device=raw.device), self.rows.x
        live = torch.ones_like(groups, dtype=torch.bool)
        if isinstance(owner, Kernel) and raw is owner._parameters.get("raw_lengthscale") and raw.numel() > 1:
            groups = groups if owner.column_groups is None or owner._is_compact else owner.column_groups
            columns = x if owner.column_index is None else x[:, owner.column_index % x.shape[1]]
            if columns.shape[1] == raw.numel():
                live = location_and_scale(columns, torch.ones_like(x[:, 0]))[2]
        return (groups[live].unique()[:, None] == groups).to(self.mode)

    def values(self, points: Tensor) -> Tensor:
        """Return all raw parameters `(k, p)` at coordinates `(k, q)`."""
        return self.mode + points @ self.basis

    def precision(self) -> Tensor:
        """Return the precision `(q, q)` of the Laplace approximation, from the average information and the priors."""
        objective, floor = ExactObjective(self.model, self.rows, self.learned), self._precisions.clamp_min(0.1)
        with torch.enable_grad():
            objective.gradient(objective.loss())
        free = flatten(torch.full_like(raw, raw.requires_grad) for raw in self._parameters) > 0
        basis, curvature = self.basis[:, free], objective.curvature()
        if curvature is None:
            return (self.basis * (floor + 1)) @ self.basis.T
        return basis @ curvature[: basis.shape[1], : basis.shape[1]] @ basis.T

    @torch.no_grad()
    def __call__(self, points: Tensor) -> Tensor:
        """Return the log density `(k,)` at coordinates `(k, q)`, up to a constant. It is −∞ where it has no value."""
        parts = linalg.blocks(len(points), _ENTRIES_AT_ONCE // self.n_inputs**2)
        return torch.cat([self._log_density(self.values(points[part])) for part in parts]).nan_to_num(*[-math.inf] * 3)

    def _log_density(self, values: Tensor) -> Tensor:
        rows, each = self.rows, by_parameter(values, self.model.kernel, self.model.likelihood)
        covariance, total = self._radial(each) if self.is_batched else self._one_by_one(each)
        total = total - (values - self._centers).square() @ self._precisions / 2
        level = noise_variances(self.model.likelihood, each[self._parameters[-1]], rows.x) if self.learned else None
        noise = (1 if level is None else level) / rows.precision
        variances = covariance.diagonal(dim1=1, dim2=2)
        variances += torch.maximum(noise, LEAST_NOISE * variances)
        lower, failed = torch.linalg.cholesky_ex(covariance.add_(self._features @ self._features.T))
        white = torch.linalg.solve_triangular(lower, self._residual[:, None], upper=False)[..., 0]
        total += gaussian_log_density(white, lower.diagonal(dim1=1, dim2=2))
        total -= 0 if level is None else rows.scatter_losses(level).sum(1)
        return total.masked_fill(failed > 0, -math.inf)

    def _radial(self, each: dict[Tensor, Tensor]) -> tuple[Tensor, float]:
        kernel = self.model.kernel
        stretch = (2 * kernel.tied(kernel.raw_lengthscale - each[kernel.raw_lengthscale])).exp()
        squared = stretch.expand(-1, len(self._differences)) @ self._differences
        covariance = kernel.map.scaled(squared, each[kernel.raw_variance].exp())
        return covariance.view(-1, self.n_inputs, self.n_inputs), 0.0

    def _one_by_one(self, each: dict[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each draw's kernel matrix, and the log density of its raw parameters under the caller's priors."""
        kernel, x, matrices, logs = self.model.kernel, self.rows.x, [], []
        before, given = {raw: raw.data for raw in kernel.parameters()}, LogPrior([], [kernel], x)
        try:
            for i in range(len(each[self._parameters[-1]])):
                for raw in before:
                    raw.data = each[raw][i].view_as(raw)
                matrices.append(evaluate(kernel, x, x))
                logs.append(given() if self._given else x.new_zeros(()))
        finally:
            for raw, value in before.items():
                raw.data = value
        total = torch.stack(logs)
        for raw, constraint in self._constraints.items():
            total += _log_jacobian(constraint, each[raw].view(-1, *raw.shape))
        return torch.stack(matrices), total


@torch.enable_grad()
def _log_jacobian(constraint: gpytorch.constraints.Interval | None, raw: Tensor) -> Tensor | float:
    """Return what turns a density of a parameter into one of its `raw` values `(k, ...)`."""
    if constraint is None:
        return 0.0
    raw = raw.clone().requires_grad_()
    return torch.autograd.grad(constraint.transform(raw).sum(), raw)[0].log().reshape(len(raw), -1).sum(1)
