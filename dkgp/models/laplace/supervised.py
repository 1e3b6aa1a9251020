"""A plain network with a loss, for `dkgp.train`."""

from typing import Any

from torch import Tensor, nn

from dkgp.models.deep import backbone
from dkgp.models.laplace.heads import Head
from dkgp.models.laplace.linearization import Runner

_WEIGHT_DECAY = 0.1


class Supervised(nn.Module):
    """Trains a runner's network. A batch is the caller's x, the head's `targets`, and weights whose mean is about 1.

    Args:
        runner: The network, behind any scaling of its inputs.
        head: Gives the losses.
        rotate: Whether to train with SOAP, which is Adam in the eigenbases of each matrix's gradients.
    """

    optimizer, warm_up, recoveries = "adam", 20, 3

    def __init__(self, runner: Runner, head: Head, rotate: bool = False) -> None:
        super().__init__()
        self.network, self._runner, self._head, self._rotate = runner.network, runner, head, rotate
        self.train()

    def train(self, mode: bool = True) -> "Supervised":
        """Set the training mode. Frozen parts stay in evaluation mode."""
        self.training = mode
        backbone.set_mode(self.network, mode)
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return one group of parameters, whose weights decay."""
        return [{"params": list(self.network.parameters()), "weight_decay": _WEIGHT_DECAY, "rotate": self._rotate}]

    def loss(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return the head's training loss on a batch."""
        return self._head.loss(self._runner.run(x), y, weights)

    def validation_loss(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return the head's loss on validation rows."""
        return self._head.validation_loss(backbone.in_chunks(self._runner.run, x), y, weights)
