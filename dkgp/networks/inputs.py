"""Calling a network on a batch, which is one tensor or a dict of them."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Inputs = Tensor | dict[str, Tensor]


def each(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    """Apply a function to a batch's one tensor, or to each tensor of its dict."""
    return function(x) if isinstance(x, Tensor) else {key: function(value) for key, value in x.items()}


def tensors(x: Inputs) -> list[Tensor]:
    """A batch's tensors, as a list."""
    return [x] if isinstance(x, Tensor) else list(x.values())


def count(x: Inputs) -> int:
    """The number of rows in a batch."""
    return tensors(x)[0].shape[0]


def take(x: Inputs, index: Any) -> Inputs:
    """Index a batch's rows."""
    return each(lambda part: part[index], x)


def shape(x: Inputs) -> str:
    """A batch's shape as text, for an error message."""
    return str(tuple(x.shape) if isinstance(x, Tensor) else {key: tuple(value.shape) for key, value in x.items()})


def call(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Run the network on a copy of x, with `weights` in place of its own if given. Return outputs `(n, c)`.

    A dict is passed as keywords if `forward` takes them, and otherwise whole. Of a Hugging Face model's
    result, the logits are the output.
    """
    x = each(Tensor.clone, x)
    args, kwargs = ((), x) if isinstance(x, dict) and _takes_keywords(network, x) else ((x,), {})
    output = network(*args, **kwargs) if weights is None else torch.func.functional_call(network, weights, args, kwargs)
    output = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
    rows = count(x)
    if not isinstance(output, Tensor) or not output.numel() or (rows > 1 and output.shape[:1] != (rows,)):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(
            f"network must give one tensor with a row for each row, but turns shape {shape(x)} into {found}. "
            "Wrap it in a module that does."
        )
    return output if output.ndim == 2 and len(output) == rows else output.reshape(rows, -1)


def _takes_keywords(network: nn.Module, x: dict[str, Tensor]) -> bool:
    try:
        inspect.signature(network.forward).bind(**x)
    except TypeError:
        return False
    return True


def refuse_casts_to_half(error: Exception) -> None:
    """Raise a clearer error if a network failed because its half-precision weights have become float32."""
    if isinstance(error, RuntimeError) and any(name in str(error) for name in ("BFloat16", "Half")):
        raise ValueError(
            "network casts to half precision in its forward, but runs here with float32 or float64 weights. Cast to "
            f"the weights' own dtype, as in x.to(self.layer.weight.dtype), or drop the cast. It raised: {error}"
        ) from error


def require_steady(network: nn.Module, x: Inputs, output: Tensor) -> None:
    """Raise `ValueError` unless the network gives each row the same output alone as in a batch."""
    try:
        alone = torch.cat([call(network, take(x, [i])) for i in range(count(x))])
        steady = bool((alone - output.reshape(len(alone), -1)).abs().max() <= 0.01 * output.abs().max())
    except (RuntimeError, ValueError):
        steady = False
    if not steady:
        raise ValueError(
            "In evaluation mode, network does not give a row the same features alone as in a batch. Pass "
            "training=self.training to any dropout function, and let batch norm track running statistics."
        )


def require_finite(features: Tensor, what: str = "features") -> None:
    """Refuse a network's results unless all are finite."""
    if math.isfinite(features.detach().sum()):
        return
    if not (finite := features.detach().reshape(len(features), -1).sum(1).isfinite()).all():
        raise ValueError(
            f"network gives NaN or infinite {what} for {int((~finite).sum())} of {len(finite)} row(s). "
            "Check its weights, and that X is in the range that it expects."
        )
