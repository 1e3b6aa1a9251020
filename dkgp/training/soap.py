"""SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradients.

Adam scales each weight by itself, but a layer's inputs, and the gradients at its outputs, are strongly correlated.
In bases where they are not, it needs fewer steps.
"""

from typing import Any

import torch
from torch import Tensor

from dkgp.runtime import ranks

# Larger matrices would spend too long in their eigendecompositions.
_LARGEST_SIDE = 512
_STEPS_BETWEEN_SAMPLES, _MEMORY = 4, 0.95
_MEAN_MEMORY, _SQUARE_MEMORY = 0.95, 0.99


def suits_soap(parameter: Tensor) -> bool:
    """Return whether the parameter is a matrix small enough for SOAP."""
    return parameter.ndim == 2 and max(parameter.shape) <= _LARGEST_SIDE


class SOAP:
    """The SOAP update of matrices of one group, shape, precision and device, which take their steps as a batch."""

    def __init__(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        self.parameters, self.pace, self.decay = parameters, group.get("pace", 1), group.get("weight_decay", 0.0)
        self.mean, self.square = (torch.zeros_like(torch.stack(parameters)) for _ in range(2))
        count, *sides = self.mean.shape
        self.grams = [self.mean.new_zeros(count, side, side) for side in sides]
        self.bases = [torch.eye(side).to(self.mean).expand(count, -1, -1) for side in sides]
        self.count, self._due = 0, 8

    def state(self) -> list[Any]:
        """Return the step counts, the moments, the gradients' Gram matrices and their eigenbases, for a checkpoint."""
        return [self.count, self._due, self.mean, self.square, *self.grams, *self.bases]

    def restore(self, state: list[Any]) -> None:
        """Take up a result of `state`."""
        self.count, self._due = state[:2]
        self.mean, self.square, *others = (tensor.to(self.mean, copy=True) for tensor in state[2:])
        self.grams, self.bases = others[:2], others[2:]

    def step(self, rate: float) -> None:
        """Update the matrices in place, with the learning rate `rate`."""
        gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        if self.count % _STEPS_BETWEEN_SAMPLES == 0:
            for gram, side in zip(self.grams, (gradient, gradient.mT), strict=True):
                gram.baddbmm_(side, side.mT, beta=_MEMORY)
        if self.count >= self._due:
            self._update_bases()
        self.count += 1
        left, right = self.bases
        gradient = left.mT @ gradient @ right
        self.mean.lerp_(gradient, 1 - _MEAN_MEMORY)
        self.square.lerp_(gradient.square_(), 1 - _SQUARE_MEMORY)
        change = left @ self.square.add(1e-16).rsqrt_().mul_(self.mean) @ right.mT
        unbiased = (1 - _SQUARE_MEMORY**self.count) ** 0.5 / (1 - _MEAN_MEMORY**self.count)
        for parameter, own in zip(self.parameters, change, strict=True):
            parameter.mul_(1 - rate * self.pace * self.decay).add_(own, alpha=-rate * self.pace * unbiased)

    def _update_bases(self) -> None:
        """Move to the present eigenbases, which change ever more slowly, and take the moments along."""
        self._due = self.count + min(100, 8 + self.count // 8)
        if not all(gram.isfinite().all() for gram in self.grams):
            return
        bases = [torch.zeros_like(gram) for gram in self.grams]
        pairs = [pair for side in zip(self.grams, bases, strict=True) for pair in zip(*side, strict=True)]
        shared = len(self.parameters) > 1  # all ranks have the same matrices, so several are worth dividing
        for gram, basis in pairs[ranks.rank() :: ranks.size()] if shared else pairs:
            basis.copy_(torch.linalg.eigh(gram.double())[1])
        if shared:
            ranks.add_up(*bases)
        left, right = (old.mT @ new for old, new in zip(self.bases, bases, strict=True))
        self.mean, self.square = left.mT @ self.mean @ right, left.square().mT @ self.square @ right.square()
        self.bases = bases
