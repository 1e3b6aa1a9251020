"""The exact GP's loss on one set of rows, and its curvature."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.replicates import Replicates
from dkgp.gp.evidence import Evidence, RadialTerm
from dkgp.gp.priors import LogPrior
from dkgp.kernels import Kernel
from dkgp.kernels.adaptation import Hints, is_logarithm
from dkgp.kernels.evaluation import tile
from dkgp.likelihoods import Gaussian
from dkgp.training.objective import Objective, flatten

# In nats. Far below anything that the data can tell apart.
_TOLERANCE = 1e-3
_LARGE_ROWS, _LARGE_TOLERANCE = 2000, 0.05
_DIFFERENCE = 1e-6
_MOST_DIFFERENCED = 100
_MOST_PARAMETERS = 1000
# Keeps a parameter that neither the data nor a prior pins down from taking over the step.
_LEAST_CURVATURE = 0.02


class ExactModel(Protocol):
    """The parts of an `ExactGP` that its objective and its search read."""

    kernel: gpytorch.kernels.Kernel
    mean: gpytorch.means.Mean
    likelihood: Gaussian
    hints: Hints
    precision: torch.dtype
    most_rows: int | None


class ExactObjective(Objective):
    """The negative log evidence, less the log priors.

    Its curvature is the *average information* ½ V C⁻¹ Vᵀ, where row j of V is (∂C/∂θ_j) α (Gilmour,
    Thompson & Cullis 1995). Since the gradient has already paid for C⁻¹, that costs only products with
    vectors. V is in closed form for a radial kernel, and comes from finite differences for any other.

    Attributes:
        evidence: The latest evaluation.
        errors: The leave-one-out errors where the gradient was last taken.
    """

    def __init__(self, model: ExactModel, data: Replicates, learned_noise: bool) -> None:
        of_kernel, of_noise, of_mean = (
            [p for p in part.parameters() if p.requires_grad] for part in (model.kernel, model.likelihood, model.mean)
        )
        tolerance = _TOLERANCE if len(data.x) < _LARGE_ROWS else _LARGE_TOLERANCE
        super().__init__([*of_kernel, *of_noise, *of_mean], tolerance, data.weight.sum().item())
        self.model, self.data, self.learned_noise = model, data, learned_noise
        self.evidence: Evidence | None = None
        self.errors: Tensor | None = None
        self._of_kernel, self._fits_noise, self._of_mean = of_kernel, bool(of_noise), of_mean
        self._log_prior = LogPrior(model.hints.priors, [model.kernel, model.mean], data.y)
        self._scatters = bool((data.weight != 1).any() or data.scatter.any())
        self._steps_until_refresh = 0

    def loss(self) -> Tensor:
        model, data = self.model, self.data
        level = model.likelihood(data.x) if self.learned_noise else torch.ones_like(data.y)
        residual = data.y - model.mean(data.x)
        self.evidence = None  # frees its matrix before the next one is made
        self.evidence = Evidence(model.kernel, data.x, residual, level / data.precision, model.precision)
        scatter = data.scatter_loss(level if self._scatters else level.detach())
        return self.evidence.loss() + scatter - self._log_prior()

    def gradient(self, loss: Tensor) -> Tensor:
        gradient = super().gradient(loss)
        assert self.evidence is not None
        self.errors = self.evidence.alpha / self.evidence.inverse.diagonal()
        return gradient

    def reach(self, point: Tensor) -> Tensor:
        return torch.where(self._is_logarithm, 1.0, super().reach(point))

    def restart(self) -> None:
        """Note that the parameters have jumped, so that the next step gets new curvature."""
        self._steps_until_refresh = 0

    @torch.no_grad()
    def curvature(self) -> Tensor | None:
        evidence, data = self.evidence, self.data
        assert evidence is not None
        self._steps_until_refresh -= 1
        if self._steps_until_refresh > 0 or sum(p.numel() for p in self.parameters) > _MOST_PARAMETERS:
            return None
        if (responses := self._kernel_responses(evidence)) is None:
            return None
        if self._fits_noise:
            level = evidence.noise * data.precision
            relative = self.model.likelihood.sensitivities(data.x) / level * self.learned_noise
            responses.append(relative * (evidence.noise * evidence.alpha))
        rows = torch.cat([*responses, self._mean_slopes])
        information = (rows.to(evidence.inverse) @ evidence.inverse).double() @ rows.T
        split = len(rows) - len(self._mean_slopes)
        of_covariance = information[:split, :split] / 2
        if self._fits_noise and self._scatters:
            of_covariance[-len(relative) :, -len(relative) :] += (relative * data.scatter / level / 2) @ relative.T
        # The mean's parameters are orthogonal to the covariance's.
        return torch.block_diag(of_covariance, information[split:, split:]) + torch.diag(self._prior_curvature())

    def _kernel_responses(self, evidence: Evidence) -> list[Tensor] | None:
        """Return the rows of V for the kernel's parameters, or `None` if they would cost too much."""
        term, known = evidence.term, {}
        if isinstance(term, RadialTerm) and (kernel := term.kernel) is self.model.kernel:
            if is_logarithm(kernel, "lengthscale") and kernel.raw_lengthscale.requires_grad:
                by_column = kernel._by_raw_value(term.lengthscale_responses(evidence.alpha).T).T
                known[kernel.raw_lengthscale] = by_column.sum_to_size(kernel.raw_lengthscale.numel(), len(term.z))
            if is_logarithm(kernel, "variance"):
                known[kernel.raw_variance] = (evidence.residual - evidence.added * evidence.alpha)[None]
        if others := [p for p in self._of_kernel if p not in known]:
            passes = sum(p.numel() for p in others)
            if passes > _MOST_DIFFERENCED or any(p.dtype != torch.float64 for p in self.model.kernel.parameters()):
                return None
            # Each difference is a pass over the kernel, and a step costs about four.
            self._steps_until_refresh = passes // 4
            known |= zip(others, differences(lambda: self._kernel_times(evidence.alpha), others), strict=True)
        return [known[p] for p in self._of_kernel]

    def _kernel_times(self, vector: Tensor) -> Tensor:
        product, x = torch.zeros_like(vector), self.data.x
        for rows, columns in linalg.lower_tiles(len(x), x.device):
            block = tile(self.model.kernel, x, rows, columns)
            product[rows] += block @ vector[columns]
            if rows != columns:
                product[columns] += vector[rows] @ block
        return product

    @cached_property
    def _mean_slopes(self) -> Tensor:
        """The mean's derivatives, taken once: the usual means are linear in their parameters."""
        x = self.data.x
        return torch.cat([x.new_zeros(0, len(x)), *differences(lambda: self.model.mean(x), self._of_mean)])

    def _prior_curvature(self) -> Tensor:
        weak = self._weak_precisions
        least = _LEAST_CURVATURE / self.reach(self.get()).square()
        return torch.where(weak > 0, weak, least) + self._log_prior.curvature_of_given(self.parameters)

    @cached_property
    def _weak_precisions(self) -> Tensor:
        return self._for_each({prior.parameter: prior.width**-2 for prior in self.model.hints.priors})

    @cached_property
    def _is_logarithm(self) -> Tensor:
        kernels = (part for part in self.model.kernel.modules() if isinstance(part, Kernel))
        logs = [getattr(k, f"raw_{name}") for k in kernels for name in k.declared if is_logarithm(k, name)]
        return self._for_each(dict.fromkeys([*logs, self.model.likelihood.raw_variances], 1.0)) > 0

    def _for_each(self, values: dict[Any, Any]) -> Tensor:
        """A vector with a value for all entries of each parameter; 0 for one that is not listed."""
        return flatten(self.data.y.new_ones(p.numel()) * values.get(p, 0.0) for p in self.parameters)


def differences(function: Callable[[], Tensor], parameters: list[Tensor]) -> Iterator[Tensor]:
    """For each parameter, the forward differences `(parameter.numel(), n)` of a function's n values."""
    now = function().clone()
    for parameter in parameters:
        original, rows = parameter.clone(), []
        for step in torch.eye(parameter.numel(), dtype=parameter.dtype, device=parameter.device) * _DIFFERENCE:
            parameter.copy_(original + step.view_as(parameter))
            rows.append(function() - now)
        parameter.copy_(original)
        yield torch.stack(rows) / _DIFFERENCE
