"""Bounds on what a file may ask for, so that a small one cannot take much memory or time.

The checksum finds damage, but anyone can make it fit an edited file.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEEPEST = 150
MOST_MODULES = 10**6
# Equal tensors are stored once. Together their copies may take this many times the stored bytes, and `_SPARE` more.
MOST_COPIES = 1000
_SPARE = 2**27
# The bytes of an array's cell that are not counted against it, since its text in the file is about as long.
WIDEST_CELL = 256
# The most cells by which a layer may pad its input, or that it may give for each channel.
_WIDEST = 2**20
# For the functions that make a tensor of any size, the sides of that tensor, from the positional arguments.
_SIDES: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys([torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn], lambda args: args),
    **dict.fromkeys([Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.expand], lambda args: args[1:]),
    torch.full: lambda args: args[:1],
    Tensor.new_full: lambda args: args[1:2],
    Tensor.repeat: lambda args: (args[0].shape, *args[1:]),
    torch.eye: lambda args: (args[0], args[-1]),
    torch.arange: lambda args: [max(map(abs, args))],
    torch.linspace: lambda args: args[2:],
}


def check_document(document: Any, tensors: dict[str, Tensor]) -> None:
    """Raise `ValueError` if a document nests too deeply, or multiplies its modules or tensors by repeating them."""
    sizes: dict[int, int] = {}
    copied, allowed = 0, _SPARE + MOST_COPIES * sum(tensor.nbytes for tensor in tensors.values())

    def count_modules(node: Any, depth: int) -> int:
        nonlocal copied
        kind = node.get("type") if isinstance(node, dict) else None
        if depth > 2 * DEEPEST:  # an object takes two levels of JSON
            raise ValueError(f"it nests more than {DEEPEST} objects deep")
        if kind == "tensor" and (copied := copied + tensors[node["key"]].nbytes) > allowed:
            raise ValueError(f"it repeats its tensors more than {MOST_COPIES:,} times")
        if kind == "same module":
            return sizes.get(node["number"], 1)
        count = 0
        for key, part in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(part, dict | list):
                found = count_modules(part, depth + 1)
                # A module's arguments are usually its children too, and a call runs through each only once.
                count = max(count, found) if kind == "module" and key in ("arguments", "children") else count + found
        if kind in ("module", "supplied module"):
            sizes[node["number"]] = count = count + 1
        if count > MOST_MODULES:
            raise ValueError(f"it has more than {MOST_MODULES:,} modules")
        return count

    count_modules(document, 0)


def check_arguments(name: str, arguments: dict[str, Any]) -> None:
    """Raise `ValueError` for a layer that would blow its input up. It has no weights to give that away."""
    for key in arguments.keys() & {"padding", "output_size"}:
        given, sides = arguments[key], 2 if name.endswith("2d") else 1
        sizes = given if isinstance(given, Sequence) else [given] * sides
        if math.prod(max(1, size) for size in sizes if isinstance(size, int)) > _WIDEST:
            raise ValueError(f"{name} has the {key} {given}")


class Allowance(TorchFunctionMode):
    """A budget for the bytes that constructors allocate. It counts the torch calls inside `with`.

    A sound module's weights are in the file, so a constructor needs no more than a few times their size.
    """

    def __init__(self) -> None:
        super().__init__()
        self._left: float = _SPARE

    def earn(self, tensors: Iterable[Tensor]) -> None:
        """Raise the budget in proportion to a module's saved tensors."""
        self._left += 8 * 8 * sum(tensor.numel() for tensor in tensors)

    def spend(self, size: float) -> None:
        """Count bytes that are about to be allocated, and raise `ValueError` if they are too many."""
        self._left -= max(0, size)
        if self._left < 0:
            raise ValueError("it declares far more values than it holds")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SIDES:
            sides = _SIDES[func](args or [kwargs["size"]])
            sides = [side for one in sides for side in (one if isinstance(one, Sequence) else [one])]
            self.spend(8 * math.prod(max(1, side) for side in sides))
        return func(*args, **kwargs)


def brief(error: Exception) -> str:
    """Return an error's type and the start of its message, which may quote much of a file."""
    text = f"{type(error).__name__}: {error}"
    return text if len(text) <= 300 else f"{text[:300]}..."
