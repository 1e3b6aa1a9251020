"""A residual block, and what a module's layers say about its inputs."""

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """`shortcut(x) + main(x)`."""

    def __init__(self, main: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (x if self.shortcut is None else self.shortcut(x)) + self.main(x)


def _first_layer(network: nn.Module) -> nn.Module:
    return next(layer for layer in network.modules() if next(layer.children(), None) is None)


def takes_tokens(network: nn.Module) -> bool:
    """Whether it starts by looking up whole numbers."""
    return isinstance(_first_layer(network), nn.Embedding | nn.EmbeddingBag)


def takes_rows(network: nn.Module, width: int) -> bool:
    """Whether it starts with a layer for flat rows of that width."""
    layer = _first_layer(network)
    weight = getattr(layer, "weight", None)
    return isinstance(layer, nn.Unflatten) or (isinstance(weight, Tensor) and weight.shape[1:] == (width,))


def precision(network: nn.Module) -> torch.dtype:
    """The dtype of its inputs."""
    if takes_tokens(network):
        return torch.long
    return next((weight.dtype for weight in network.parameters() if weight.is_floating_point()), torch.float64)
