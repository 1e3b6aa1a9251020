"""The exact GP's loss on one set of rows, and its curvature."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.adaptation import is_logarithm
from dkgp.kernels.evaluation import tile
from dkgp.models.gp.evidence import Evidence, RadialTerm
from dkgp.models.gp.rows import Replicates
from dkgp.training import Objective

if TYPE_CHECKING:
    from dkgp.models.gp.exact import ExactGP

# In nats. Far below anything that the data can tell apart.
_TOLERANCE = 1e-3
_DIFFERENCE = 1e-6
_MOST_DIFFERENCED = 100
_MOST_PARAMETERS = 1000
# Keeps a parameter that neither the data nor a prior pins down from taking over the step.
_LEAST_CURVATURE = 0.02


class ExactObjective(Objective):
    """The negative log evidence, less the log priors.

    Its curvature is the *average information* ½ VᵀC⁻¹V, where column j of V is (∂C/∂θ_j) α (Gilmour,
    Thompson & Cullis 1995). Since the gradient has already paid for C⁻¹, that costs only products with
    vectors. V is in closed form for a radial kernel, and comes from finite differences for any other.

    Attributes:
        evidence: The latest evaluation.
    """

    def __init__(self, model: "ExactGP", data: Replicates, learned_noise: bool) -> None:
        super().__init__(self._loss, model.parameters(), _TOLERANCE, data.weight.sum().item())
        self.model, self.data, self.learned_noise = model, data, learned_noise
        self.evidence: Evidence | None = None
        self._steps_until_refresh = 0

    def _level(self) -> Tensor:
        return self.model.likelihood(self.data.x) if self.learned_noise else torch.ones_like(self.data.y)

    def _loss(self) -> Tensor:
        model, data, level = self.model, self.data, self._level()
        self.evidence = None  # frees its matrix before the next one is made
        self.evidence = Evidence(
            model.kernel, data.x, data.y - model.mean(data.x), level / data.precision, model.precision
        )
        return self.evidence.loss() + data.scatter_loss(level) - model.log_prior()

    def restart(self) -> None:
        """Note that the parameters have jumped, so that the next step gets new curvature."""
        self._steps_until_refresh = 0

    @torch.no_grad()
    def curvature(self) -> Tensor | None:
        evidence, model, x = self.evidence, self.model, self.data.x
        assert evidence is not None
        known = self._closed_forms(evidence)
        of_kernel = {id(p) for p in model.kernel.parameters()}
        costly = [p for p in self.parameters if id(p) in of_kernel and id(p) not in known]
        passes = sum(p.numel() for p in costly)
        too_many = passes > _MOST_DIFFERENCED or sum(p.numel() for p in self.parameters) > _MOST_PARAMETERS
        self._steps_until_refresh -= 1
        if too_many or any(p.dtype != torch.float64 for p in costly) or self._steps_until_refresh > 0:
            return None
        # Each difference is a pass over the kernel, and a step costs about four.
        self._steps_until_refresh = passes // 4

        responses, shifts, levels = [], [], []
        of_mean, level = {id(p) for p in model.mean.parameters()}, self._level()
        k_alpha = self._kernel_times(evidence.alpha) if costly else None
        for p in self.parameters:
            response = shift = log_level = x.new_zeros(len(x), p.numel())
            if id(p) in of_kernel:
                response = (
                    known[id(p)]
                    if id(p) in known
                    else _differences(lambda: self._kernel_times(evidence.alpha), p, k_alpha)
                )
            elif id(p) in of_mean:
                shift = _differences(lambda: model.mean(x), p)
            else:
                log_level = _differences(self._level, p, level) / level[:, None]
                response = log_level * (evidence.noise * evidence.alpha)[:, None]
            responses.append(response)
            shifts.append(shift)
            levels.append(log_level)
        v, j, g = torch.cat(responses, 1), torch.cat(shifts, 1), torch.cat(levels, 1)
        # Covariance and mean parameters are orthogonal, so one product serves both and the cross terms go.
        both, is_mean = v / 2**0.5 + j, j.any(0)
        information = both.T @ (evidence.inverse @ both.to(evidence.inverse)).double()
        information *= is_mean[:, None] == is_mean
        information += g.T @ (g * (self.data.scatter / level / 2)[:, None])
        return information + torch.diag(self._prior_precisions())

    def _closed_forms(self, evidence: Evidence) -> dict[int, Tensor]:
        """Columns of V for the parameters of a fused kernel, by their `id`."""
        term, known = evidence.term, {}
        if isinstance(term, RadialTerm) and term.kernel is self.model.kernel:
            kernel = term.kernel
            if is_logarithm(kernel, "lengthscale") and kernel.raw_lengthscale.requires_grad:
                by_column = term.lengthscale_responses(evidence.alpha)
                known[id(kernel.raw_lengthscale)] = by_column.sum_to_size(
                    len(by_column), kernel.raw_lengthscale.numel()
                )
            if is_logarithm(kernel, "variance"):
                known[id(kernel.raw_variance)] = (evidence.residual - evidence.added * evidence.alpha)[:, None]
        return known

    def _kernel_times(self, vector: Tensor) -> Tensor:
        product, x = torch.zeros_like(vector), self.data.x
        for rows, columns in linalg.lower_tiles(len(x), x.device):
            block = tile(self.model.kernel, x, rows, columns)
            product[rows] += block @ vector[columns]
            if rows != columns:
                product[columns] += vector[rows] @ block
        return product

    def _prior_precisions(self) -> Tensor:
        widths = {id(prior.parameter): prior.width for prior in self.model.hints.priors}
        precisions = (widths[id(p)] ** -2 if id(p) in widths else _LEAST_CURVATURE for p in self.parameters)
        return torch.cat(
            [self.data.y.new_full((p.numel(),), c) for p, c in zip(self.parameters, precisions, strict=True)]
        )


def _differences(function: Callable[[], Tensor], parameter: Tensor, now: Tensor | None = None) -> Tensor:
    """Forward differences `(n, parameter.numel())` of a function, whose present value may be given."""
    now, original = function().clone() if now is None else now, parameter.clone()
    columns = []
    for step in torch.eye(parameter.numel(), dtype=parameter.dtype, device=parameter.device) * _DIFFERENCE:
        parameter.copy_(original + step.view_as(parameter))
        columns.append(function() - now)
    parameter.copy_(original)
    return torch.stack(columns, 1) / _DIFFERENCE
