"""A residual block, and what a module's layers say about its inputs."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """A residual block, `shortcut(x) + main(x)`."""

    def __init__(self, main: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (x if self.shortcut is None else self.shortcut(x)) + self.main(x)


def copy_of(network: nn.Module, share_tensors: bool = False) -> nn.Module:
    """A deep copy, with dense gradients and ordinary tensors in any mode. It may share the parameters and buffers."""
    # Pruning and weight normalisation keep a computed weight, which `deepcopy` refuses, and which each call replaces.
    kept = (value for part in network.modules() for value in vars(part).values() if isinstance(value, Tensor))
    try:
        with torch.inference_mode(False):
            memo = {id(value): value.detach().clone() for value in kept if not value.is_leaf}
            same = (*network.parameters(), *network.buffers()) if share_tensors else ()
            own = copy.deepcopy(network, memo | {id(value): value for value in same})
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"network must allow copy.deepcopy, so that fitting leaves it unchanged: {error}") from error
    use_dense_gradients(own)
    return own


def use_dense_gradients(network: nn.Module) -> None:
    """Switch off `sparse` in a network's embeddings. That changes no value, only the layout of their gradients."""
    for part in network.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False


def _first_layer(network: nn.Module) -> nn.Module:
    return next(layer for layer in network.modules() if next(layer.children(), None) is None)


def reads_codes(network: nn.Module, flat: bool) -> bool:
    """Whether a network may look its inputs up in an embedding. For images, only a first layer counts."""
    layers = network.modules() if flat else [_first_layer(network)]
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)


@torch.no_grad()
def _runs_on_zeros(network: nn.Module, shape: Sequence[int], dtype: torch.dtype | None = None) -> bool:
    modes = {part: part.training for part in network.modules()}
    rows = next(itertools.chain(network.parameters(), network.buffers())).new_zeros(2, *shape, dtype=dtype)
    try:
        network.eval()(rows)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    finally:
        for part, mode in modes.items():
            part.training = mode
    return True


def needs_tokens(network: nn.Module, shape: Sequence[int]) -> bool:
    """Whether a network needs rows of this shape as integers, because it has an embedding and does not cast them."""
    return reads_codes(network, len(shape) == 1) and not _runs_on_zeros(network, shape)


def takes_rows(network: nn.Module, width: int) -> bool:
    """Whether a network's first layer takes flat rows of this width."""
    layer = _first_layer(network)
    weight = getattr(layer, "weight", None)
    return isinstance(layer, nn.Unflatten) or (isinstance(weight, Tensor) and weight.shape[1:] == (width,))


def precision(network: nn.Module) -> torch.dtype:
    """The dtype of a network's first floating-point parameter; float64 if it has none."""
    return next((weight.dtype for weight in network.parameters() if weight.is_floating_point()), torch.float64)


def precisions(network: nn.Module) -> list[torch.dtype]:
    """The floating-point dtypes of a network's parameters and buffers, in the order in which they first occur."""
    tensors = itertools.chain(network.parameters(), network.buffers())
    return list(dict.fromkeys(tensor.dtype for tensor in tensors if tensor.is_floating_point()))


def mixed_row_precision(network: nn.Module, shape: Sequence[int]) -> torch.dtype | None:
    """The first dtype in which a mixed-precision network takes rows of this shape; `None` for any other network."""
    own = precisions(network)
    return next((dtype for dtype in own if len(own) > 1 and _runs_on_zeros(network, shape, dtype)), None)
