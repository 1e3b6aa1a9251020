"""A plain network with a loss, for `dkgp.train`."""

from typing import Any

import torch
from torch import Tensor, nn

from dkgp.models.deep import backbone
from dkgp.models.laplace.heads import ClassHead, Head
from dkgp.models.laplace.linearization import Runner

_WEIGHT_DECAY = 0.1
_SHARPNESSES = 0.5, 0.7, 1.0, 1.4, 2.0


class Supervised(nn.Module):
    """Trains a runner's network. A batch is the caller's x, the head's `targets`, and weights whose mean is about 1.

    Args:
        rotate: Whether Adam steps in the eigenbases of each matrix's gradients.
    """

    optimizer, warm_up, recoveries = "adam", 20, 3

    def __init__(self, runner: Runner, head: Head, rotate: bool = False) -> None:
        super().__init__()
        self.network, self._runner, self._head, self._rotate = runner.network, runner, head, rotate
        self.train()

    def train(self, mode: bool = True) -> "Supervised":
        """Frozen parts stay in evaluation mode."""
        self.training = mode
        backbone.set_mode(self.network, mode)
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        """One group, whose weights decay."""
        return [{"params": list(self.network.parameters()), "weight_decay": _WEIGHT_DECAY, "rotate": self._rotate}]

    def loss(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """The mean squared error, or the log loss."""
        outputs = self._runner.run(x)
        if isinstance(self._head, ClassHead):
            return self._log_loss(outputs, y, weights)
        return (weights.to(outputs) * (outputs - y.to(outputs)).square()).mean()

    def _log_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        assert isinstance(self._head, ClassHead)
        return -(weights.to(logits) * self._head.log_probs(logits).gather(1, labels[:, None])).mean()

    def validation_loss(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """The absolute error, which a few rows cannot decide; or the log loss at the best of a few temperatures."""
        outputs = backbone.in_chunks(self._runner.run, x)
        if isinstance(self._head, ClassHead):
            return torch.stack([self._log_loss(factor * outputs, y, weights) for factor in _SHARPNESSES]).min()
        return (weights * (outputs - y).abs()).mean()
