"""Watching a network run, to see which weights enter it only through linear maps and convolutions.

Functions are watched, and not modules, so tied weights and a layer that is called twice come out right.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class Use(NamedTuple):
    """One call of a linear map or a convolution. Either applies one matrix at some number of positions."""

    arguments: dict[str, Any]
    output: Tensor
    convolves: bool

    def inputs(self) -> Tensor:
        """What the matrix multiplied, `(n, positions, inputs)`."""
        x, sizes = self.arguments["input"], self.arguments["weight"].shape[2:]
        if not self.convolves:
            return x.reshape(len(x), -1, x.shape[-1])
        strides, gaps, padding = (self._each(*pair) for pair in (("stride", 1), ("dilation", 1), ("padding", 0)))
        for axis, (size, stride, gap, pad) in enumerate(zip(sizes, strides, gaps, padding, strict=True), 2):
            reach = gap * (size - 1)
            total = reach if pad == "same" else 0 if pad == "valid" else 2 * pad
            x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [total // 2, total - total // 2])
            x = x.unfold(axis, reach + 1, stride)[..., ::gap]
        return x.movedim(1, 1 + len(sizes)).flatten(1, len(sizes)).flatten(2)

    def by_position(self, gradients: Tensor) -> Tensor:
        """Gradients `(n, c, ...)` with respect to the output, as `(n, c, positions, outputs)`."""
        if self.convolves:
            return gradients.flatten(3).mT
        return gradients.reshape(*gradients.shape[:2], -1, gradients.shape[-1])

    def _each(self, name: str, default: int) -> list[Any]:
        value = self.arguments.get(name, default)
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * ((self.arguments["weight"].ndim - 2) // len(values))


class Watcher(TorchFunctionMode):
    """Records, while it is entered, how the named weights are used on a batch of `rows`.

    Attributes:
        uses: The calls of linear maps and convolutions on the batch.
        roles: For each weight, its part (`"weight"` or `"bias"`) in each of those that it has one in.
        others: The weights that were also used in some other way.
    """

    def __init__(self, weights: dict[str, Tensor], rows: int) -> None:
        super().__init__()
        self._names, self._rows = {id(weight): name for name, weight in weights.items()}, rows
        self.uses: list[Use] = []
        self.roles: dict[str, list[tuple[str, int]]] = {}
        self.others: set[str] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        seen = [self._names[id(part)] for part in _tensors((args, kwargs)) if id(part) in self._names]
        if not seen or all(id(part) in self._names for part in _tensors(result)):  # such as reading its shape
            return result
        arguments, convolves = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {}), function in _CONVOLUTIONS
        if not (convolves or function is functional.linear) or not self._is_plain(arguments, convolves):
            self.others.update(seen)
            return result
        for role in "weight", "bias":
            if name := self._names.get(id(arguments.get(role))):
                self.roles.setdefault(name, []).append((role, len(self.uses)))
        # Copies go on, since later layers may work in place.
        output = result if result.requires_grad else result.detach().requires_grad_()
        self.uses.append(Use(arguments | {"input": arguments["input"].clone()}, output, convolves))
        return output.clone()

    def _is_plain(self, arguments: dict[str, Any], convolves: bool) -> bool:
        x, weight = arguments["input"], arguments["weight"]
        shaped = x.ndim == weight.ndim if convolves else x.ndim >= weight.ndim == 2
        return shaped and len(x) == self._rows and id(x) not in self._names and arguments.get("groups", 1) == 1


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
