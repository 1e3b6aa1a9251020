"""Reading the architecture of a torch network, by tracing its `forward` with `torch.fx`."""

import operator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from dkgp.infinite import activations as act
from dkgp.infinite import layers
from dkgp.infinite.attention import Attention
from dkgp.infinite.base import Finite, Finite1d, Layer
from dkgp.infinite.concat import Concat, FiniteConcat
from dkgp.infinite.counterparts import DROPOUTS, FUNCTIONS, SUPPORTED, counterpart
from dkgp.infinite.dropout import Dropout
from dkgp.infinite.network import Residual, Sequential

_KEEP_POSITIONS = layers.Conv, layers.AvgPool, Attention
_SPATIAL = *_KEEP_POSITIONS, layers.Flatten, layers.GlobalAvgPool
_NEED_IMAGES = nn.Conv2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d
_USUAL_ATTENTION = (
    "divides its scores by √d, with separate queries and keys. They stay random at any width, so its limit has no "
    "closed form. Write the network as an infinite.Sequential with infinite.Attention, which divides by d and ties them"
)


def from_module(module: nn.Module, weight_std: float | None = None, bias_std: float | None = None) -> Sequential:
    """Convert a torch network's architecture to an infinitely wide network, in the NTK parameterisation.

    Its weights are not read, and its widths only set the shares in a concatenation. A `LayerNorm` loses its learned
    scale and shift. Dropout is kept if the module is in training mode, and is left out after `module.eval()`.

    Args:
        module: Any module that `torch.fx` can trace into linear layers, 1D or 2D convolutions, average pooling,
            flattening, layer norm, dropout, pointwise activations, sums of two branches, and concatenations.
        weight_std: The weight scale of every layer. `None` is √2, but a network from `net.finite` keeps its own.
        bias_std: The bias scale of every layer that has a bias. `None` is 0.1, but such a network keeps its own.

    Returns:
        The network, for `kernels.NNGP`, `kernels.NTK` or `predict_trained`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {module!r}.")
    net = _read(module, weight_std, bias_std)
    try:
        net.check()
    except ValueError as error:
        raise ValueError(f"{error} module was read as {net!r}.") from None
    return net


def _read(module: nn.Module, weight_std: float | None, bias_std: float | None) -> Sequential:
    root = nn.Sequential(module)
    try:
        graph = _Tracer().trace(root)
    except Exception as error:
        raise ValueError(
            f"module, a {type(module).__name__}, cannot be traced: {error}. Write it as an infinite.Sequential."
        ) from error
    return _Reader(root, graph, weight_std, bias_std).read()


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Finite) or super().is_leaf_module(module, name)


class _Reader:
    """Turns a traced series-parallel graph into layers."""

    def __init__(self, root: nn.Module, graph: fx.Graph, weight_std: float | None, bias_std: float | None) -> None:
        self.root, self.graph, self.weight_std, self.bias_std = root, graph, weight_std, bias_std
        self._on_sequences = any(isinstance(part, nn.Conv1d | Finite1d) for part in root.modules())
        self._on_images = any(isinstance(self._module(node), _NEED_IMAGES) for node in graph.nodes)
        self._weights: set[int] = set()
        self._spines: dict[fx.Node, list[fx.Node]] = {}
        self._spatial: dict[fx.Node, Layer | None] = {}

    def read(self) -> Sequential:
        first, *steps, last = self.graph.nodes
        if attention := next(filter(self._attends, steps), None):  # first, since transposes often come before it
            raise self._refusal(attention, _USUAL_ATTENTION)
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
            elif _joined(node):
                one, *others = map(self._spine, _joined(node))
                before = [step for step in one if all(step in other for other in others)]
            elif node.args and isinstance(node.args[0], fx.Node):
                before = self._spine(node.args[0])
            else:
                raise self._refusal(next(iter(node.users)) if node.op == "get_attr" else node)
            self._spines[node] = [node, *before]
        return self._spines[node]

    def _between(self, start: fx.Node, end: fx.Node) -> Sequential:
        spine, found = self._spine(end), list[Layer]()
        for i in reversed(range(spine.index(start))):
            node = spine[i]
            branches = [self._between(spine[i + 1], branch) for branch in _joined(node)]
            if _is_sum(node):
                found.append(Residual(*sorted(branches, key=lambda branch: -len(branch.layers))))
            else:
                found = _then(found, self._concat(node, branches) if branches else self._layer(node))
        return Sequential(*found)

    def _concat(self, node: fx.Node, branches: list[Sequential]) -> Layer:
        axis = [*node.args[1:], *node.kwargs.values(), 0][0]
        if axis != 1 and (axis != -1 or self._gets_positions(node)):
            raise self._refusal(node, f"joins along axis {axis}, but only channels have a counterpart. Use dim=1")
        if len(branches) == 1:
            return branches[0]
        widths = [self._width(end, node) for end in _joined(node)]
        return Concat(*branches, widths=widths if len(set(widths)) > 1 else None)

    def _layer(self, node: fx.Node) -> Layer:
        module = self._module(node)
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
            if id(weight) in self._weights:
                raise self._refusal(
                    node, "is used twice, or feeds branches that do not nest. Give each use its own layer"
                )
            self._weights.add(id(weight))
        if isinstance(module, nn.Dropout1d | nn.Dropout2d) and module.training and module.p:
            raise self._refusal(node, "drops whole channels. Use nn.Dropout, or call module.eval() to leave it out")
        if isinstance(module, nn.AvgPool1d | nn.AdaptiveAvgPool1d) and not self._on_sequences:
            raise self._refusal(node, "has no counterpart unless the module takes sequences, with a Conv1d. Remove it")
        if isinstance(module, nn.AvgPool2d | nn.AdaptiveAvgPool2d) and self._on_sequences:
            raise self._refusal(node, "would mix the channels of a sequence. Pool along its length only")
        if (layer := self._translate(module)) is None:
            raise self._refusal(node)
        last = self._last_spatial(node)
        if isinstance(layer, layers.Conv) and isinstance(last, layers.GlobalAvgPool) and layer.kernel_size == 1:
            return layers.Dense(layer.weight_std, layer.bias_std)
        if isinstance(module, nn.Linear | nn.LayerNorm) and self._gets_positions(node):
            raise self._refusal(
                node, "would act along an image's rows or a sequence. Flatten the image or pool it first"
            )
        return layer

    def _translate(self, module: Any) -> Layer | None:
        if isinstance(module, FiniteConcat):
            branches = (_read(branch, self.weight_std, self.bias_std) for branch in module.branches)
            return Concat(*branches, widths=module.layer.widths)
        layer: Any = counterpart(module)
        if not isinstance(layer, layers.Weighted):
            return layer
        weight = layer.weight_std if self.weight_std is None else self.weight_std
        bias = layer.bias_std if self.bias_std is None or not layer.bias_std else self.bias_std
        return replace(layer, weight_std=weight, bias_std=bias)  # type: ignore[type-var]

    def _width(self, end: fx.Node, user: fx.Node) -> int:
        """The channels or units at the `end` of a branch that the node `user` concatenates."""
        module = self._module(end)
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
            return len(weight)
        if _is_cat(end):
            return sum(self._width(part, user) for part in _joined(end))
        layer = self._translate(module)
        grows = isinstance(layer, layers.Flatten) and not isinstance(self._last_spatial(end), layers.GlobalAvgPool)
        if grows or isinstance(layer, layers.Weighted | Concat) or not end.all_input_nodes:
            raise self._refusal(
                user,
                "joins a branch whose width no Linear or convolution gives, such as the raw input or a flattened "
                "image. Flatten after it, or write the network with infinite.Concat",
            )
        return self._width(end.all_input_nodes[0], user)

    def _module(self, node: fx.Node) -> Any:
        """The module that a node calls, or one that does what its function does. `None` if there is none."""
        if node.op == "call_module":
            return self.root.get_submodule(str(node.target))
        try:
            return FUNCTIONS[_name(node).removesuffix("_")](*node.args[1:], **node.kwargs)
        except (KeyError, TypeError):
            return None

    def _last_spatial(self, node: fx.Node) -> Layer | None:
        """The nearest layer before a node that reads pixels or positions. It tells whether the node gets them."""
        if node not in self._spatial and node.all_input_nodes:
            layer = self._translate(self._module(before := node.all_input_nodes[0]))
            spatial = [part for part in layer.parts() if isinstance(part, _SPATIAL)] if layer else []
            self._spatial[node] = spatial[-1] if spatial else self._last_spatial(before)
        return self._spatial.get(node)

    def _gets_positions(self, node: fx.Node) -> bool:
        last = self._last_spatial(node)
        return (self._on_sequences or self._on_images) if last is None else isinstance(last, _KEEP_POSITIONS)

    def _attends(self, node: fx.Node) -> bool:
        if node.op != "call_module":
            return _name(node) in ("scaled_dot_product_attention", "multi_head_attention_forward")
        return any(isinstance(part, nn.MultiheadAttention) for part in self._module(node).modules())

    def _overwrites(self, node: fx.Node) -> bool:
        module = self._module(node)
        named = node.op != "call_module" and module is not None and _name(node).endswith("_")
        return named or (getattr(module, "inplace", False) and not isinstance(module, DROPOUTS))

    def _refusal(self, node: fx.Node, problem: str = "") -> ValueError:
        if node.op == "call_module":
            what = f"Layer {str(node.target).partition('.')[2] or '0'} of module, {_brief(self._module(node))},"
        else:
            what = f"The call of {_name(node)} in module's forward"
        problem = problem or f"has no counterpart of infinite width. Remove or replace it; dkgp reads {SUPPORTED}"
        return ValueError(f"{what} {problem}.")


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _brief(module: nn.Module) -> str:
    return type(module).__name__ if list(module.children()) else repr(module)


def _is_sum(node: fx.Node) -> bool:
    adds = node.op != "call_module" and node.target in (operator.add, operator.iadd, torch.add, "add")
    return adds and not node.kwargs and all(isinstance(part, fx.Node) for part in node.args)


def _is_cat(node: fx.Node) -> bool:
    joins = node.target in (torch.cat, torch.concat, torch.concatenate)
    return joins and bool(node.args) and isinstance(node.args[0], list | tuple)


def _joined(node: fx.Node) -> Any:
    """The ends of the branches that a sum or a concatenation joins. Any other node has none."""
    return node.args if _is_sum(node) else node.args[0] if _is_cat(node) else ()


def _then(before: list[Layer], layer: Layer) -> list[Layer]:
    """Append a layer. An activation moves to where its input is Gaussian, if the function stays the same."""
    last = before[-1] if before else None
    if isinstance(last, Concat) and isinstance(layer, act.Pointwise):
        branches = (_then(list(branch.layers), layer) for branch in last.branches)
        return [*before[:-1], Concat(*branches, widths=last.widths)]
    if isinstance(last, Dropout) and isinstance(layer, act.ReLU | act.LeakyReLU | act.Abs):
        return [*_then(before[:-1], layer), last]
    return [*before, *Sequential(layer).layers]
