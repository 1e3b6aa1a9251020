"""The evidence of a mixed model, with its gradient and its curvature, from Henderson's equations."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.replicates import Replicates
from dkgp.gp.objective import differences
from dkgp.gp.priors import LogPrior
from dkgp.kernels import Kernel
from dkgp.kernels.adaptation import WeakPrior, is_logarithm
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.design import Design, Rows
from dkgp.posteriors.equations import LEAST_NOISE, Equations, require_equations
from dkgp.posteriors.inducing import ROWS_AT_ONCE
from dkgp.training.objective import Objective, flatten

# In nats. With smooth terms a step costs far more, and the points' error is above this anyway.
_TOLERANCE, _SMOOTH_TOLERANCE = 1e-3, 0.05
# Keeps a parameter that neither the data nor a prior pins down from taking over the step.
_LEAST_CURVATURE = 0.02


class MixedModel(torch.nn.Module):
    """The hyperparameters of c latent functions that share a kernel with `Group` terms.

    Args:
        kernel: Their kernel, in the data's units.
        means: The mean of each.
        likelihood: The likelihood.
        priors: Weak priors on the parameters of all those.
    """

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel,
        means: Sequence[gpytorch.means.Mean],
        likelihood: Likelihood,
        priors: Sequence[WeakPrior] = (),
    ) -> None:
        super().__init__()
        self.kernel, self.means, self.likelihood, self.priors = kernel, torch.nn.ModuleList(means), likelihood, priors

    def prior_means(self, x: Tensor) -> Tensor:
        """Return the functions' prior means `(n, c)`."""
        return torch.stack([mean(x) for mean in self.means], 1)


class Solved(NamedTuple):
    """One evaluation: the features, each function's equations, its weights `(q, c)`, and tables `(n, c)`."""

    rows: Rows
    equations: list[Equations]
    weights: Tensor
    precision: Tensor
    fitted: Tensor
    alpha: Tensor


class MixedObjective(Objective):
    """The negative log evidence of Gaussian observations of each function, less the log priors.

    With smooth terms it is Titsias's bound. Its gradient in the features is Λ Φ P⁻¹ − α wᵀ, which is needed only where
    they are not zero. Its curvature is the average information, as for the exact GP.

    Args:
        model: The hyperparameters.
        x: The rows' inputs `(n, d)`.
        points: The inducing points of any smooth terms.
        of_noise: Parameters that `observed` depends on.
        weight: The rows' total weight.
    """

    solved: Solved

    def __init__(self, model: MixedModel, x: Tensor, points: Tensor, of_noise: list[Tensor], weight: float) -> None:
        groups = model.kernel.parameters(), of_noise, model.means.parameters()
        self._of_kernel, self._of_noise, self._of_means = ([p for p in one if p.requires_grad] for one in groups)
        tolerance = _SMOOTH_TOLERANCE if len(points) else _TOLERANCE
        super().__init__([*self._of_kernel, *self._of_noise, *self._of_means], tolerance, weight)
        self.model, self.x, self.design = model, x, Design(model.kernel, x, points)
        require_equations(self.design, len(x), len(model.means), x.device)
        self.least_noise = LEAST_NOISE * diagonal(model.kernel, x).mean().detach()
        self.log_prior, self._steps_until_refresh = LogPrior(model.priors, [model.kernel, *model.means], x), 0

    @abstractmethod
    def observed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values `(n, c)`, their noise variances, and any further loss."""

    @torch.no_grad()
    def loss(self) -> Tensor:
        vars(self).pop("solved", None)  # frees its matrices before the next ones are made
        design, (values, noise, further) = self.design, self.observed()
        rows, precision, residual = design.rows(self.x, design.lower()), 1 / noise, values - self._means()
        equations = [Equations(design, rows, one) for one in precision.T]
        shifts = design.transposed(rows, precision * residual).split(1, 1)
        weights = torch.cat([one.solve(shift) for one, shift in zip(equations, shifts, strict=True)], 1)
        fitted = design.times(rows, weights)
        self.solved = Solved(rows, equations, weights, precision, fitted, precision * (residual - fitted))
        each = precision * ((residual - fitted).square() + rows.missed[:, None]) + (2 * math.pi * noise).log()
        total = each.sum() + weights.square().sum() + sum(one.log_determinant for one in equations)
        return total / 2 + further - self.log_prior()

    def _means(self) -> Tensor:
        return self.model.prior_means(self.x)

    @torch.enable_grad()
    def gradient(self, loss: Tensor) -> Tensor:
        design, (rows, equations, weights, precision, _, alpha) = self.design, self.solved
        (main, sparse, dense), unknown = design.apart(weights), torch.empty_like(alpha)
        total = torch.zeros_like(self.get())
        for part in linalg.blocks(len(self.x), ROWS_AT_ONCE * (1 if design.n_dense > 16 else 32)):
            some, traced = rows.take(part), design.rows(self.x[part], design.lower())
            stand_in = precision[part].sum(1) @ traced.missed / 2
            for i, one in enumerate(equations):
                pulled = one.pulled(some)
                unknown[part, i] = some.dot(*pulled)
                own = traced.dot(main[some.level, :, i], sparse[some.index, i], dense[:, i])
                stand_in = stand_in + precision[part, i] @ traced.dot(*pulled) - alpha[part, i] @ own
            total += self._slopes(stand_in)
        _, noise, further = self.observed()
        by_noise = (precision - precision.square() * (unknown + rows.missed[:, None]) - alpha.square()) / 2
        return total + self._slopes((by_noise * noise - alpha * self._means()).sum() + further - self.log_prior())

    def _slopes(self, value: Tensor) -> Tensor | float:
        return super().gradient(value) if value.requires_grad else 0.0

    def reach(self, point: Tensor) -> Tensor:
        kernels = (part for part in self.model.kernel.modules() if isinstance(part, Kernel))
        logs = [getattr(one, f"raw_{name}") for one in kernels for name in one.declared if is_logarithm(one, name)]
        return super().reach(point).where(self._for_each(dict.fromkeys([*logs, *self._of_noise], 1.0)) == 0, 1.0)

    @torch.no_grad()
    def curvature(self) -> Tensor | None:
        self._steps_until_refresh -= 1
        if self._steps_until_refresh > 0:
            return None
        design, (rows, equations, _, precision, _, alpha) = self.design, self.solved
        if len(design.points):  # each difference is a pass over the kernel, and a step costs about eight
            self._steps_until_refresh = sum(p.numel() for p in self._of_kernel) // 4
        responses = [
            *differences(lambda: design.kernel_times(self.x, alpha), self._of_kernel),
            *differences(lambda: self.observed()[1] * alpha, self._of_noise),
            *differences(self._means, self._of_means),
        ]
        information = alpha.new_zeros(())
        for one, scale, columns in zip(equations, precision.T, torch.cat(responses).permute(2, 1, 0), strict=True):
            weights = one.solve(design.transposed(rows, scale[:, None] * columns))
            misfit = columns - design.times(rows, weights)
            information = information + (misfit.T * scale) @ misfit + weights.T @ weights
        split = sum(p.numel() for p in (*self._of_kernel, *self._of_noise))
        weak = self._for_each({prior.parameter: prior.width**-2 for prior in self.model.priors})
        own = weak.where(weak > 0, _LEAST_CURVATURE / self.reach(self.get()).square())
        own = own + self.log_prior.curvature_of_given(self.parameters) + self._further_curvature()
        return torch.block_diag(information[:split, :split] / 2, information[split:, split:]) + torch.diag(own)

    @torch.enable_grad()
    def _further_curvature(self) -> Tensor | float:
        """Return the curvature of the further loss along each parameter."""
        if not (further := self.observed()[2]).requires_grad:
            return 0.0
        slopes = flatten(torch.autograd.grad(further, self.parameters, create_graph=True, materialize_grads=True))
        return flatten(torch.autograd.grad(slopes.sum(), self.parameters, materialize_grads=True)).abs()

    def _for_each(self, values: dict[Tensor, Tensor | float]) -> Tensor:
        """Return a vector with a value for all entries of each parameter; 0 for one that is not listed."""
        return flatten(self.x.new_ones(p.numel()) * values.get(p, 0.0) for p in self.parameters)


class GaussianObjective(MixedObjective):
    """The objective under Gaussian noise, which is the exact GP's if the kernel has no smooth term."""

    def __init__(self, model: MixedModel, data: Replicates, learned_noise: bool, points: Tensor) -> None:
        of_noise: list[Tensor] = list(model.likelihood.parameters()) if learned_noise else []
        super().__init__(model, data.x, points, of_noise, data.weight.sum().item())
        self.data, self.learned_noise = data, learned_noise

    def observed(self) -> tuple[Tensor, Tensor, Tensor]:
        data = self.data
        level = self.model.likelihood(data.x) if self.learned_noise else torch.ones_like(data.y)
        return data.y[:, None], (level / data.precision + self.least_noise)[:, None], data.scatter_loss(level)
