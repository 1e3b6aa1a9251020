"""Running anybody's network: checking it, keeping its frozen parts still, and applying it to many rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import listing
from dkgp.kernels import DeepKernel
from dkgp.kernels.summary import DataSummary
from dkgp.networks.inputs import refuse_casts_to_half, require_finite, require_steady
from dkgp.networks.pooled import Pooled

_NUMBERS_AT_ONCE, _MOST_ROWS = 2**17, 2048
_SCALING_ROWS = 4096


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function to a few rows at a time, so that its activations stay small."""
    size = min(_MOST_ROWS, max(8, _NUMBERS_AT_ONCE // math.prod(x.shape[1:])))
    return linalg.in_rows((function(x[part]) for part in linalg.blocks(len(x), size)), len(x))


def is_frozen(network: nn.Module) -> bool:
    """Whether training could change nothing in it."""
    return not any(parameter.requires_grad for parameter in network.parameters())


def set_mode(network: nn.Module, training: bool) -> None:
    """Switch dropout and batch statistics on or off. Parts whose weights are all frozen stay off."""
    network.train(training)
    for part in network.modules():
        if next(part.parameters(), None) is not None and is_frozen(part):
            part.eval()


def frozen_layers(network: nn.Module) -> int:
    """Count a `Sequential`'s first layers up to its last frozen weights. They need running only once."""
    count = 0
    for i, layer in enumerate(network if type(network) is nn.Sequential else []):
        if not is_frozen(layer):
            break
        count = count if next(layer.parameters(), None) is None else i + 1
    return count


def place(kernel: DeepKernel, x: Tensor, summary: DataSummary | None, standardize: bool) -> None:
    """Fix the scaling of a network's inputs: by column for a table's summary, and for images by channel."""
    if summary is not None:
        kernel.place(summary.center, summary.scale, standardize)
        return
    sample = x[:: 1 + len(x) // _SCALING_ROWS]
    sample = sample.flatten(2) if x.ndim > 3 else sample.flatten(1)[:, None]
    center = in_chunks(lambda rows: rows.double().mean(2), sample).mean(0)
    scale = in_chunks(lambda rows: (rows - center[:, None]).square().mean(2), sample).mean(0).sqrt()
    center, scale = (v.repeat_interleave(sample.shape[2]) for v in (center, scale.where(scale > 0, 1)))
    kernel.place(center, scale, standardize)


@torch.no_grad()
def try_out(kernel: DeepKernel, x: Tensor) -> None:
    """Refuse a network that does not turn these rows into a row of finite features each."""
    inputs = kernel.inputs(x[torch.arange(3) % len(x)].flatten(1))
    shape = tuple(inputs.shape)
    try:
        output = kernel.network.eval()(inputs)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
        refuse_casts_to_half(error)
        if isinstance(kernel.network, Pooled):
            raise ValueError(
                f"network gives no features for X's {listing(kernel.network.names)}: {error}. Use the model's own "
                "tokenizer or processor, with truncation=True; or wrap it in a module that returns the features."
            ) from error
        raise ValueError(
            f"network cannot take X's rows, which have shape {shape[1:]} once encoded{_first_layer(kernel.network)}. "
            f"Change its input size, or reshape X. On a batch of shape {shape} it raised: {error}"
        ) from error
    if not isinstance(output, Tensor):
        raise TypeError(
            f"network must return one tensor of features, not a {type(output).__name__}. "
            "Wrap it in a module whose forward picks that tensor out."
        )
    if output.shape[:1] != shape[:1] or not output.numel():
        raise ValueError(
            f"network turns a batch of shape {shape} into shape {tuple(output.shape)}, but must give "
            f"({shape[0]}, features): a row of features for each row."
        )
    require_finite(output)
    if kernel.takes_tokens and x.is_floating_point() and (x != x.round()).any():
        raise ValueError(
            "network takes only integer tokens, but X has fractions. To use numbers beside codes, let its forward "
            "cast the codes itself, as in self.embedding(x[:, 0].long())."
        )
    require_steady(kernel.network, inputs, output)


def _first_layer(network: nn.Module) -> str:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            return f", while its first Linear takes shape ({layer.in_features},)"
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            sides = ", ".join(["depth", "height", "width"][-len(layer.kernel_size) :])
            return f", while its first {type(layer).__name__} takes shape ({layer.in_channels}, {sides})"
        if isinstance(layer, nn.Embedding):
            return f", while its Embedding takes tokens below {layer.num_embeddings}"
    return ""
