"""Reading the architecture of a torch network, by tracing its `forward` with `torch.fx`."""

import copy
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from dkgp.infinite import activations as act
from dkgp.infinite import layers
from dkgp.infinite.base import Finite, Layer
from dkgp.infinite.network import Residual, Sequential

_WEIGHT_STD, _BIAS_STD = math.sqrt(2), 0.1
_SMOOTH = (nn.Sigmoid, nn.ELU, nn.CELU, nn.SELU, nn.Softplus, nn.Softsign, nn.Mish, nn.Hardtanh, nn.ReLU6, nn.Hardswish)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
_SUPPORTED = (
    "Linear, Conv2d with no groups or dilation, average pooling, Flatten, "
    "LayerNorm, pointwise activations and sums of two branches"
)

# Functions and tensor methods by name, as the module or layer that each makes of its other arguments.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "abs": act.Abs,
    "erf": act.Erf,
    "sin": act.Sin,
    "contiguous": nn.Identity,
    "squeeze": nn.Identity,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "dropout": lambda p=0.5, training=True, inplace=False: nn.Dropout(p).train(training),
    "mean": lambda dim, keepdim=False: layers.GlobalAvgPool() if sorted(axis % 4 for axis in dim) == [2, 3] else None,
    "view": lambda *shape: _reshaping(shape),
    "reshape": lambda *shape: _reshaping(shape),
}


def from_module(module: nn.Module, weight_std: float | None = None, bias_std: float | None = None) -> Sequential:
    """Convert a torch network's architecture to an infinitely wide network, in the NTK parameterisation.

    Its widths and weights are not read. A `LayerNorm` loses its learned scale and shift.

    Args:
        module: Any module that `torch.fx` can trace into linear layers, 2D convolutions, average pooling, flattening,
            layer norm, pointwise activations, and sums of two branches.
        weight_std: The weight scale of every layer. `None` is √2, but a network from `net.finite` keeps its own.
        bias_std: The bias scale of every layer that has a bias. `None` is 0.1, but such a network keeps its own.

    Returns:
        The network, for `kernels.NNGP`, `kernels.NTK` or `predict_trained`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {module!r}.")
    root = nn.Sequential(module)
    try:
        graph = _Tracer().trace(root)
    except Exception as error:
        raise ValueError(
            f"module, a {type(module).__name__}, cannot be traced: {error}. Write it as an infinite.Sequential."
        ) from error
    net = _Reader(root, weight_std, bias_std).read(graph)
    try:
        net.check()
    except ValueError as error:
        raise ValueError(f"{error} module was read as {net!r}.") from None
    return net


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Finite) or super().is_leaf_module(module, name)


class _Reader:
    """Turns a traced series-parallel graph into layers."""

    def __init__(self, root: nn.Module, weight_std: float | None, bias_std: float | None) -> None:
        self.root, self.weight_std, self.bias_std = root, weight_std, bias_std
        self._weights: set[int] = set()
        self._spines: dict[fx.Node, list[fx.Node]] = {}
        self._spatial: dict[fx.Node, Layer | None] = {}

    def read(self, graph: fx.Graph) -> Sequential:
        first, *steps, last = graph.nodes
        for node in steps:
            with suppress(ValueError):  # in order, so that no recursion is deep; only a node that matters is refused
                self._spine(node)
            if self._overwrites(node) and len(node.all_input_nodes[0].users) > 1:
                raise self._refusal(node, "overwrites a value that is also used elsewhere. Make it inplace=False")
            if not node.users and node.op.startswith("call") and _name(node) not in ("size", "getattr", "getitem"):
                raise self._refusal(node, "gives a value that is never used. If it works in place, assign its result")
        if not isinstance(last.args[0], fx.Node):
            raise ValueError("module must return one tensor. Wrap it in a module that picks that one out.")
        return self._between(first, last.args[0])

    def _spine(self, node: fx.Node) -> list[fx.Node]:
        """The node's dominators: those on every path from the input to it, from the last to the first."""
        if node not in self._spines:
            if node.op == "placeholder":
                before = []
            elif _is_sum(node):
                one, other = map(self._spine, node.args)  # type: ignore[arg-type]
                before = [step for step in one if step in other]
            elif node.args and isinstance(node.args[0], fx.Node):
                before = self._spine(node.args[0])
            else:
                raise self._refusal(next(iter(node.users)) if node.op == "get_attr" else node)
            self._spines[node] = [node, *before]
        return self._spines[node]

    def _between(self, start: fx.Node, end: fx.Node) -> Sequential:
        spine, found = self._spine(end), list[Layer]()
        for i in reversed(range(spine.index(start))):
            if _is_sum(node := spine[i]):
                branches = (self._between(spine[i + 1], branch) for branch in node.args)  # type: ignore[arg-type]
                found.append(Residual(*sorted(branches, key=lambda branch: -len(branch.layers))))
            else:
                found.append(self._layer(node))
        return Sequential(*found)

    def _layer(self, node: fx.Node) -> Layer:
        module = self._module(node)
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
            if id(weight) in self._weights:
                raise self._refusal(
                    node, "is used twice, or feeds branches that do not nest. Give each use its own layer"
                )
            self._weights.add(id(weight))
        if isinstance(module, _DROPOUTS) and module.training and module.p:
            raise self._refusal(node, "is random while training. Call module.eval() first to leave it out")
        if (layer := self._translate(module)) is None:
            raise self._refusal(node)
        last = self._last_spatial(node)
        if isinstance(layer, layers.Conv) and isinstance(last, layers.GlobalAvgPool) and layer.kernel_size == 1:
            return layers.Dense(layer.weight_std, layer.bias_std)
        if isinstance(module, nn.Linear | nn.LayerNorm) and isinstance(last, layers.Conv | layers.AvgPool):
            raise self._refusal(node, "would act along an image's rows. Flatten the image first")
        return layer

    def _translate(self, module: Any) -> Layer | None:
        match module:
            case Layer():
                return module
            case Finite(layer=layers.Weighted() as layer):
                return self._scaled(layer, module.bias is not None)
            case Finite():
                return module.layer
            case nn.Linear():
                return self._scaled(layers.Dense(_WEIGHT_STD, _BIAS_STD), module.bias is not None)
            case nn.Conv2d(groups=1, dilation=(1, 1), padding_mode="zeros"):
                window: tuple[Any, Any, Any] = module.kernel_size, module.stride, _padding(module)
                return self._scaled(layers.Conv(*window, _WEIGHT_STD, _BIAS_STD), module.bias is not None)
            case nn.AvgPool2d(ceil_mode=False, divisor_override=None):
                if module.count_include_pad or _padding(module) == "valid":
                    return layers.AvgPool(module.kernel_size, module.stride, _padding(module))
            case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
                return layers.GlobalAvgPool()
            case nn.Flatten(start_dim=1, end_dim=-1):
                return layers.Flatten()
            case nn.LayerNorm(normalized_shape=(_,)):
                return layers.LayerNorm(module.eps)
            case nn.LeakyReLU():
                return act.LeakyReLU(module.negative_slope)
            case nn.GELU(approximate="none"):
                return act.GELU()
        if type(module) in (*_SMOOTH, nn.GELU):
            function = copy.deepcopy(module)
            function.inplace = False
            return act.Activation(function)
        plain: dict[type, Any] = {nn.ReLU: act.ReLU, nn.Tanh: act.Tanh, nn.SiLU: act.SiLU}
        plain |= dict.fromkeys([nn.Identity, *_DROPOUTS], Sequential)
        return plain[type(module)]() if type(module) in plain else None

    def _scaled(self, layer: Any, biased: bool) -> Layer:
        weight = layer.weight_std if self.weight_std is None else self.weight_std
        bias = layer.bias_std if self.bias_std is None else self.bias_std
        return replace(layer, weight_std=weight, bias_std=bias if biased else 0.0)

    def _module(self, node: fx.Node) -> Any:
        """The module that a node calls, or one that does what its function does. `None` if there is none."""
        if node.op == "call_module":
            return self.root.get_submodule(str(node.target))
        try:
            return _FUNCTIONS[_name(node).removesuffix("_")](*node.args[1:], **node.kwargs)
        except (KeyError, TypeError):
            return None

    def _last_spatial(self, node: fx.Node) -> Layer | None:
        """The nearest convolution, pooling or flattening before a node, which tells whether the node gets images."""
        if node not in self._spatial and node.all_input_nodes:
            layer = self._translate(self._module(before := node.all_input_nodes[0]))
            kinds = layers.Conv | layers.AvgPool | layers.Flatten | layers.GlobalAvgPool
            self._spatial[node] = layer if isinstance(layer, kinds) else self._last_spatial(before)
        return self._spatial.get(node)

    def _overwrites(self, node: fx.Node) -> bool:
        module = self._module(node)
        named = node.op != "call_module" and module is not None and _name(node).endswith("_")
        return named or (getattr(module, "inplace", False) and not isinstance(module, _DROPOUTS))

    def _refusal(self, node: fx.Node, problem: str = "") -> ValueError:
        if node.op == "call_module":
            what = f"Layer {str(node.target).partition('.')[2] or '0'} of module, {self._module(node)!r},"
        else:
            what = f"The call of {_name(node)} in module's forward"
        problem = problem or f"has no counterpart of infinite width. Remove or replace it; dkgp reads {_SUPPORTED}"
        return ValueError(f"{what} {problem}.")


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_sum(node: fx.Node) -> bool:
    adds = node.op != "call_module" and node.target in (operator.add, operator.iadd, torch.add, "add")
    return adds and not node.kwargs and all(isinstance(part, fx.Node) for part in node.args)


def _reshaping(shape: tuple[Any, ...]) -> Layer | None:
    """`Flatten`, if the new shape is (rows, anything)."""
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    return layers.Flatten() if len(sizes) == 2 and (sizes[0] == -1 or isinstance(sizes[0], fx.Node)) else None


def _padding(module: Any) -> Any:
    """torch's padding, by name where it has one. With a stride, torch's zeros lie differently from `"same"`."""
    if module.padding in (0, (0, 0)):
        return "valid"
    halves = isinstance(module, nn.Conv2d) and module.stride == (1, 1) and not isinstance(module.padding, str)
    return "same" if halves and module.kernel_size == tuple(2 * pad + 1 for pad in module.padding) else module.padding
