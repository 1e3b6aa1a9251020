"""Calling a network on a batch, which is one tensor, a dict of them, or `Packed` rows."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Packed(ABC):
    """Rows that are not the first axis of their tensors. The methods serve this module's functions of the same names.

    Attributes:
        remedy: What to do about a network that does not give a row for each.
    """

    first_axis: int | None
    remedy = "Wrap it in a module that does."

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def extent(self) -> int:
        """The size of the largest row."""

    @property
    @abstractmethod
    def form(self) -> Any:
        """What batches must share to be joined."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Return the tensors that the network reads."""

    @abstractmethod
    def each(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function that keeps their shapes to those tensors."""

    @abstractmethod
    def take(self, index: Tensor) -> Self:
        """Return the rows of these numbers."""

    @abstractmethod
    def joined(self, others: Sequence[Self]) -> Self:
        """Return these rows and more."""

    @abstractmethod
    def arguments(self, network: nn.Module) -> Arguments:
        """Return what to call the network with."""

    def examples(self, count: int) -> Self:
        """Return a few rows on which to study a network."""
        return self.take(torch.arange(min(count, len(self))))

    def select(self, output: Tensor) -> Tensor:
        """Return the rows' part of the network's output."""
        return output


Inputs = Tensor | dict[str, Tensor] | Packed


def each(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    """Apply a function to a batch's one tensor, or to each of its tensors."""
    if isinstance(x, Packed):
        return x.each(function)
    return function(x) if isinstance(x, Tensor) else {key: function(value) for key, value in x.items()}


def tensors(x: Inputs) -> list[Tensor]:
    """A batch's tensors, as a list."""
    return [x] if isinstance(x, Tensor) else x.tensors() if isinstance(x, Packed) else list(x.values())


def count(x: Inputs) -> int:
    """The number of rows in a batch."""
    return len(x) if isinstance(x, Packed) else tensors(x)[0].shape[0]


def first_axis(x: Inputs) -> int | None:
    """The length of the first axis that a network's layers see, or `None` if that differs between layers."""
    return x.first_axis if isinstance(x, Packed) else count(x)


def extent(x: Inputs) -> int:
    """The size of a batch's largest row, to which the work for each is about proportional."""
    return x.extent if isinstance(x, Packed) else max(part.shape[1:].numel() for part in tensors(x))


def take(x: Inputs, index: Any) -> Inputs:
    """Index a batch's rows."""
    return x.take(torch.arange(len(x))[index]) if isinstance(x, Packed) else each(lambda part: part[index], x)


def examples(x: Inputs, count: int) -> Inputs:
    """A few rows on which to study a network."""
    return x.examples(count) if isinstance(x, Packed) else take(x, slice(count))


def form(x: Inputs) -> Any:
    """What batches must share to be joined."""
    return x.form if isinstance(x, Packed) else [(part.shape[1:], part.dtype) for part in tensors(x)]


def joined(batches: Sequence[Any]) -> Inputs:
    """Concatenate batches of one form."""
    first = batches[0]
    if isinstance(first, Packed):
        return first.joined(batches[1:])
    return (
        torch.cat(list(batches))
        if isinstance(first, Tensor)
        else {k: torch.cat([x[k] for x in batches]) for k in first}
    )


def shape(x: Inputs) -> str:
    """A batch's shape as text, for an error message."""
    if isinstance(x, Packed):
        return f"{[tuple(part.shape) for part in x.tensors()]} ({len(x)} {type(x).__name__.lower()})"
    return str(tuple(x.shape) if isinstance(x, Tensor) else {key: tuple(value.shape) for key, value in x.items()})


def arguments(network: nn.Module, x: Inputs) -> Arguments:
    """What to call the network with. A dict is passed as keywords if `forward` takes them, and otherwise whole."""
    if isinstance(x, Packed):
        return x.arguments(network)
    return ((), x) if isinstance(x, dict) and _takes_keywords(network, x) else ((x,), {})


def output_of(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Run the network on a copy of x, with `weights` in place of its own if given. Return outputs `(n, ...)`.

    Of a Hugging Face model's result, the logits are the output.
    """
    args, kwargs = arguments(network, each(Tensor.clone, x))
    output = network(*args, **kwargs) if weights is None else torch.func.functional_call(network, weights, args, kwargs)
    output = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
    output = x.select(output) if isinstance(x, Packed) and isinstance(output, Tensor) else output
    rows = count(x)
    if not isinstance(output, Tensor) or not output.numel() or (rows > 1 and output.shape[:1] != (rows,)):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(
            f"network must give one tensor with a row for each row, but turns shape {shape(x)} into {found}. "
            + (x.remedy if isinstance(x, Packed) and isinstance(output, Tensor) else Packed.remedy)
        )
    return output


def call(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Return `output_of` the network with each row flattened, `(n, c)`."""
    output, rows = output_of(network, x, weights), count(x)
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
