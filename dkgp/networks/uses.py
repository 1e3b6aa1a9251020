"""Recording a forward pass, to find the weights that enter only linear maps, convolutions and normalisations.

Functions are watched, and not modules, so tied weights and a layer that is called twice come out right.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MATRICES = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_MATRIX_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_NORM_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    functional.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    functional.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    functional.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
}
# Graph layers add their biases by hand, and multiply by their vectors of attention. Each is that argument of a layer.
_ENTRYWISE = {Tensor.add: "bias", torch.add: "bias", Tensor.mul: "weight", torch.mul: "weight"}
# For graphs, a table of up to this many kinds of node or edge counts as a linear map of one-hot rows.
_MOST_CODES = 1024


class Use(NamedTuple):
    """One recorded call of a linear map, a convolution, a normalisation, an embedding or an entrywise operation.

    Attributes:
        output: The call's result.
        passed_on: The tensor that the network received, which may be a copy of that.
    """

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    output: Tensor
    passed_on: Tensor

    def gives(self, output: Tensor) -> bool:
        """Whether the call's result is the network's output itself."""
        return self.passed_on is output and not output._version

    @property
    def is_channels_last(self) -> bool:
        """Whether the weights act on the last axis, so that all between that and the first are positions."""
        return self.function is functional.linear or (
            self.function is functional.layer_norm and len(self.arguments["normalized_shape"]) == 1
        )

    def inputs(self) -> Tensor:
        """The inputs that the weight multiplied, `(n, positions, inputs)`. A convolution's are its patches."""
        if self.function in _NORM_ARGUMENTS:
            return self.by_position(self.function(**self.arguments | {"weight": None, "bias": None})[:, None])[:, 0]
        x, sizes = self.arguments["input"], self.arguments["weight"].shape[2:]
        if self.function in _ENTRYWISE:
            return self.by_position(x[:, None])[:, 0]
        if self.function is functional.embedding:
            table, blank = self.arguments["weight"], self.arguments.get("padding_idx")
            codes = x.reshape(len(x), x.shape[1:].numel(), 1)
            chosen = codes == torch.arange(len(table), device=x.device)
            return (chosen if blank is None else chosen & (codes != blank % len(table))).to(table.dtype)
        if self.function is functional.linear:
            return x.reshape(len(x), x.shape[1:-1].numel(), x.shape[-1])
        strides, gaps, padding = (self._each(*pair) for pair in (("stride", 1), ("dilation", 1), ("padding", 0)))
        # Patches are cut from the places of one row, since gathering is much faster than copying such a view.
        places = torch.arange(1, 1 + x[0].numel(), device=x.device).view(x.shape[1:])
        for axis, (size, stride, gap, pad) in enumerate(zip(sizes, strides, gaps, padding, strict=True), 1):
            reach = gap * (size - 1)
            total = reach if pad == "same" else 0 if pad == "valid" else 2 * pad
            places = functional.pad(places, [0, 0] * (places.ndim - 1 - axis) + [total // 2, total - total // 2])
            places = places.unfold(axis, reach + 1, stride)[..., ::gap]
        patches = functional.pad(x.flatten(1), (1, 0)).index_select(1, places.movedim(0, len(sizes)).flatten())
        return patches.view(len(x), -1, self.arguments["weight"].shape[1:].numel())

    def by_position(self, gradients: Tensor) -> Tensor:
        """Gradients `(n, c, ...)` with respect to the output, as `(n, c, positions, outputs)`."""
        if self.function in (functional.linear, functional.embedding):
            width = gradients.shape[-1]
        elif self.function is functional.layer_norm:
            width = math.prod(self.arguments["normalized_shape"])
        elif self.function in _ENTRYWISE:
            width = self.arguments[_ENTRYWISE[self.function]].numel()
        else:
            return gradients.reshape(*gradients.shape[:3], gradients.shape[3:].numel()).mT
        return gradients.reshape(*gradients.shape[:2], gradients.shape[2:].numel() // width, width)

    def _each(self, name: str, default: int) -> list[Any]:
        value = self.arguments.get(name, default)
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * ((self.arguments["weight"].ndim - 2) // len(values))


class Watcher(TorchFunctionMode):
    """Records, while it is entered, how the named weights are used on a batch of `rows`.

    Args:
        rows: The length of the first axis of the calls to record. For graphs it is `None`, and any length will do.
        copies: Whether to copy each call's input and output, in case later layers work in place.

    Attributes:
        uses: The calls on the batch whose Jacobians have a factored rule.
        roles: For each weight, its role (`"matrix"`, `"table"`, `"factor"` or `"bias"`) in each call, by its index.
        others: The weights that were also used in some other way.
    """

    def __init__(self, weights: dict[str, Tensor], rows: int | None, copies: bool = True) -> None:
        super().__init__()
        self._names, self._rows = {id(weight): name for name, weight in weights.items()}, rows
        self.uses: list[Use] = []
        self.roles: dict[str, list[tuple[str, int]]] = {}
        self.others: set[str] = set()
        self._last_relu: tuple[Any, Any, int] = None, None, 0
        self._copies = copies
        self._exposed: list[tuple[Tensor, int]] = []

    @property
    def spoiled(self) -> bool:
        """Whether the network has overwritten a recorded tensor that was not copied."""
        return any(tensor._version != version for tensor, version in self._exposed)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (self._pool if function is functional.max_pool2d else function)(*args, **(kwargs or {}))
        if function is functional.relu and result.requires_grad and result is not args[0]:
            self._last_relu = result, args[0], args[0]._version
        given = _tensors([*args, *(kwargs or {}).values()])
        seen = [self._names[id(part)] for part in given if id(part) in self._names]
        if not seen or all(id(part) in self._names for part in _tensors([result])):  # such as reading its shape
            return result
        arguments = dict(zip(_NORM_ARGUMENTS.get(function, _MATRIX_ARGUMENTS), args, strict=False)) | (kwargs or {})
        if self._rows is None and function in _ENTRYWISE and len(given) == len(args) == 2 and not kwargs:
            x, weight = reversed(args) if id(args[0]) in self._names else args
            arguments = {"input": x, _ENTRYWISE[function]: weight}
        if not self._has_rule(function, arguments):
            self.others.update(seen)
            return result
        kind = "matrix" if function in _MATRICES else "table" if function is functional.embedding else "factor"
        for key, role in ("weight", kind), ("bias", "bias"):
            if name := self._names.get(id(arguments.get(key))):
                self.roles.setdefault(name, []).append((role, len(self.uses)))
        output = result if result.requires_grad else result.detach().requires_grad_()
        passed_on = output.clone() if output.is_leaf else self._kept(output)
        self.uses.append(Use(function, arguments | {"input": self._kept(arguments["input"])}, output, passed_on))
        return passed_on

    def _kept(self, tensor: Tensor) -> Tensor:
        if self._copies or tensor.is_inference():
            return tensor.clone()
        self._exposed.append((tensor, tensor._version))
        return tensor

    def _pool(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Max pooling with a cheaper backward pass: it is swapped with a ReLU before it, with which it commutes."""
        rectified, before, version = self._last_relu
        swap = x is rectified and not x._version and before._version == version
        result = functional.max_pool2d(before if swap else x, *args, **kwargs)
        result = result.relu() if swap else result
        if result.requires_grad and result.stride(1) == 1:
            # After a `Flatten` its gradient has the other layout, and pooling would convert a larger tensor twice.
            result.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return result

    def _has_rule(self, function: Callable[..., Any], arguments: dict[str, Any]) -> bool:
        x, weight = arguments.get("input"), arguments.get("weight")
        if self._rows is None and isinstance(x, Tensor) and function in _ENTRYWISE and len(arguments) == 2:
            own = getattr(arguments.get(_ENTRYWISE[function]), "shape", None)
            fits = own is not None and own in (x.shape[1:], x.shape[-1:], (1, *x.shape[1:]))
            return fits and x.ndim > 1 and id(x) not in self._names
        if self._rows is None and function is functional.embedding and x is not None and weight is not None:
            plain = not (arguments.get("max_norm") or arguments.get("scale_grad_by_freq") or "bias" in arguments)
            return plain and x.ndim > 0 and len(weight) <= _MOST_CODES
        if x is None or weight is None or not (function in _NORM_ARGUMENTS or function in _MATRICES):
            return False
        if function in _NORM_ARGUMENTS:
            plain = x.ndim > weight.ndim and not arguments.get("training")
        elif function is functional.linear:
            plain = x.ndim >= weight.ndim == 2
        else:
            plain = x.ndim == weight.ndim and arguments.get("groups", 1) == 1
        return plain and self._rows in (None, x.shape[0]) and id(x) not in self._names


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found
