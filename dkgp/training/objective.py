"""A loss as a function of one vector of parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Objective(ABC):
    """What a full-batch optimiser minimises. A family's subclass may also offer curvature.

    Args:
        parameters: Candidates for fitting. Those that need no gradient are left alone.
        tolerance: A gain in the loss that is too small to matter.
        rows: What the loss is divided by in the history.
    """

    def __init__(self, parameters: Iterable[Tensor], tolerance: float = 1e-10, rows: float = 1) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.tolerance, self.rows, self._lowest = tolerance, rows, torch.inf

    @abstractmethod
    def loss(self) -> Tensor:
        """Return the loss at the parameters' current values."""

    def get(self) -> Tensor:
        """Return the parameters as a new float64 vector."""
        return flatten(parameter.detach() for parameter in self.parameters)

    @torch.no_grad()
    def set(self, point: Tensor) -> None:
        """Write a vector into the parameters."""
        for parameter, part in zip(self.parameters, point.split([p.numel() for p in self.parameters]), strict=True):
            parameter.copy_(part.view_as(parameter))

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of a value of `loss()`, as a vector."""
        return flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))

    def note(self, loss: float) -> float:
        """Take note of a loss that a step reached, and give the lowest so far for the history."""
        self._lowest = min(self._lowest, loss)
        return self._lowest / self.rows

    def reach(self, point: Tensor) -> Tensor:
        """Return how far each parameter may move in one step. Long jumps land in poor optima."""
        return 1 + point.abs()

    def curvature(self) -> Tensor | None:
        """Return a positive definite estimate of the Hessian where `gradient` was last taken, if there is a new one."""
        return None


class ModelLoss(Objective):
    """The objective `model.loss(*data)`, in all of a model's parameters."""

    def __init__(self, model: Any, data: Sequence[Tensor]) -> None:
        super().__init__(model.parameters())
        self.model, self.data = model, data

    def loss(self) -> Tensor:
        return self.model.loss(*self.data)


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Return tensors as one float64 vector."""
    return torch.cat([tensor.to_dense().reshape(-1).double() for tensor in tensors])
