"""The log density of a model's hyperparameters."""

from collections.abc import Sequence

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.adaptation import WeakPrior
from dkgp.training.objective import flatten

# The nats that one parameter may cost: it is then 40 of its prior's widths away.
_ABSURD = 800.0


class LogPrior:
    """The weak priors, up to a constant, plus the caller's GPyTorch priors, gathered once for many steps.

    Args:
        weak: dkgp's own priors. Those on fixed parameters are left out.
        modules: Where the caller's priors are registered.
        like: A tensor with the model's dtype and device.
    """

    def __init__(self, weak: Sequence[WeakPrior], modules: Sequence[gpytorch.Module], like: Tensor) -> None:
        live, self._none = [prior for prior in weak if prior.parameter.requires_grad], like.new_zeros(0)
        self._parameters = [prior.parameter for prior in live]
        self._centers = self._joined([prior.center.expand_as(prior.parameter) for prior in live])
        self._factors = self._joined([torch.full_like(prior.parameter, -0.5) / prior.width**2 for prior in live])
        self._tied = [(*prior[:3], prior.spread) for prior in live if prior.spread is not None]
        self._given = [found[1:4] for module in modules for found in module.named_priors()]

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._none, *(tensor.reshape(-1) for tensor in tensors)])

    def __call__(self) -> Tensor:
        total = (self._joined(self._parameters) - self._centers).square() @ self._factors
        for raw, center, width, spread in self._tied:
            offsets = raw - center
            # The common offset is charged once, not once for each entry.
            total = total + (offsets.mean() / width).square().expand_as(offsets).sum() * (1 - 1 / offsets.numel()) / 2
            total = total - ((offsets - offsets.mean()) / spread).square().sum() / 2
        return self._with_given(total)

    def with_barrier(self) -> Tensor:
        """Return the same, but −∞ if a parameter is absurdly far from its prior, so that Adam turns back."""
        is_absurd = ((self._joined(self._parameters) - self._centers).square() * self._factors < -_ABSURD).any()
        return self().masked_fill(is_absurd, -torch.inf)

    @torch.enable_grad()
    def curvature_of_given(self, parameters: Sequence[Tensor]) -> Tensor | float:
        """Return the curvature of the caller's priors along each entry of the parameters, taken as independent."""
        if not self._given or not (total := self._with_given(self._none.sum())).requires_grad:
            return 0.0
        slopes = flatten(torch.autograd.grad(total, parameters, create_graph=True, materialize_grads=True))
        if not slopes.requires_grad:
            return 0.0
        return flatten(torch.autograd.grad(slopes.sum(), parameters, materialize_grads=True)).detach().abs()

    def _with_given(self, total: Tensor) -> Tensor:
        for module, prior, value_of in self._given:
            try:
                total = total + prior.log_prob(value_of(module)).sum()
            except ValueError:  # how torch says that the prior rules the value out
                return total - torch.inf
        return total
