"""Networks: layers in series (`Sequential`) and in parallel (`Residual`)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp import linalg, networks
from dkgp._checks import as_float64, check_count, check_finite, check_shape, looks_channels_last
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.infinite.aggregate import on_graph
from dkgp.infinite.attention import Attention
from dkgp.infinite.base import Covariance, Draw, Layer, Signal, Walk
from dkgp.infinite.evaluation import Limit
from dkgp.infinite.layers import AvgPool, Conv, Conv1d, Flatten, GlobalAvgPool, Weighted
from dkgp.infinite.windows import Windowed, describe

_NO_OUTPUTS = "has no set number of outputs. Add a Dense after it."


class Sequential(Layer):
    """An infinitely wide network, or a branch of one: layers that are applied one after another.

    Args:
        *layers: Layers of `dkgp.infinite`, in order. A `Sequential` among them is unpacked.

    Example:
        >>> from dkgp.infinite import Dense, ReLU, Sequential
        >>> net = Sequential(Dense(weight_std=2.0), ReLU(), Dense())
        >>> nngp, ntk = net.kernels([[1.0], [-1.0]])
        >>> ntk.round(decimals=6).tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """

    def __init__(self, *layers: Layer) -> None:
        for i, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                hints = {type: "Call the class to make one.", nn.Module: "Convert torch layers with from_module."}
                hint = next((text for kind, text in hints.items() if isinstance(layer, kind)), "Pass them one by one.")
                raise TypeError(f"Layer {i} must be one of dkgp.infinite's layers, not {layer!r}. {hint}")
        self._layers: tuple[Layer, ...] = tuple(
            part for layer in layers for part in (layer.layers if isinstance(layer, Sequential) else [layer])
        )

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers in order, with any nested `Sequential` unpacked."""
        return self._layers

    def kernels(self, x1: Any, x2: Any = None) -> tuple[Tensor, Tensor]:
        """Compute the NNGP kernel and the NTK of one output. Both are differentiable in the inputs.

        Args:
            x1: Vectors `(n, d)` or images `(n, [channels,] height, width)`. With a `Conv1d`, or with `Attention` and no
                `Conv`, three dimensions are sequences `(n, channels, length)`. Nothing is standardised.
            x2: m more inputs of the same shape. `None` means `x1`, and halves the work.

        Returns:
            The NNGP kernel and the NTK, both `(n, m)`. They are float32 for float32 tensors or arrays, and otherwise
                float64.
        """
        first, second = read_inputs("x1", x1), None if x2 is None else read_inputs("x2", x2)
        limit = self.limit(first.shape[1:], tangent=True)
        if second is not None:
            require_alike(self, ("x1", first), ("x2", second))
            dtype = torch.promote_types(first.dtype, second.dtype)
            first, second = first.to(dtype), second.to(first.device, dtype).flatten(1)[None]
        nngp, ntk = limit(first.flatten(1)[None], second)
        return nngp[0], ntk[0]

    def finite(
        self,
        input_shape: Sequence[int] | int,
        width: int,
        n_outputs: int = 1,
        generator: torch.Generator | None = None,
        *,
        graph: Any = None,
    ) -> nn.Sequential:
        """Draw a finite torch network, whose kernels tend to this network's as its width grows.

        An activation or a `LayerNorm` after the last weights acts on `n_outputs` units only, so end with a `Dense`.

        Args:
            input_shape: The shape of one input: `d`, `(channels, length)` or `(channels, height, width)`.
            width: The units or channels of each hidden layer.
            n_outputs: The units or channels of the last layer that has weights.
            generator: Draws the weights. `None` gives new ones at every call, whatever torch's global seed.
            graph: The `dkgp.Graph` of any `Aggregate`. The module then takes the features of all its nodes at once.

        Returns:
            A module from n inputs to outputs `(n, n_outputs)`. Its parameters are standard normal and float64, and it
                computes in the precision of its inputs.
        """
        if graph is not None:
            return on_graph(self, graph).finite(input_shape, width, n_outputs, generator)
        shape, source = check_shape("input_shape", input_shape), generator_or_fresh(generator)
        self.check(shape)
        width, n_outputs = check_count("width", width), check_count("n_outputs", n_outputs)
        shape = (1, *shape) if len(shape) == 2 and not self.takes_sequences(shape) else shape
        x = torch.zeros(0, *shape, dtype=torch.float64, device=source.device)
        what, remedy = f"A network of width {width:,} with {n_outputs:,} output(s)", "Lower width or n_outputs."
        squares = len(self.weighted) - 3  # all but the first, its shortcut and the last
        linalg.require_memory(8 * squares * width**2, x.device, what, remedy)

        def draw(*size: int) -> Tensor:
            linalg.require_memory(8 * math.prod(size), x.device, what, remedy)
            return standard_normal(*size, like=x, generator=source)

        if not isinstance(last := self.layers[self._last_weighted], Weighted):
            raise last.refusal(str(self._last_weighted), _NO_OUTPUTS)
        network, x = self._build(x, width, draw, n_outputs)
        if x.shape[1] != n_outputs:
            raise self.layers[-1].refusal(str(len(self.layers) - 1), _NO_OUTPUTS)
        return network

    def check(self, shape: Sequence[int] | None = None) -> None:
        """Raise `ValueError` if the layers have no Gaussian limit, or cannot take inputs of this `shape`."""
        if not self.weighted:
            raise ValueError(f"{self!r} has no weights, so it has no infinite width. Add a Dense or a Conv.")
        image: tuple[int, ...] | None = () if self.takes_images else None
        if shape is not None:
            if len(shape) > 3:
                raise self.layers[0].refusal(
                    "0", f"takes vectors, sequences or 2D images, not inputs of shape {tuple(shape)}."
                )
            if looks_channels_last(shape) and not isinstance(self.layers[0], Flatten):
                raise self.layers[0].refusal(
                    "0",
                    f"takes (channels, height, width), but {tuple(shape)} looks channels-last. Move that axis first.",
                )
            image = tuple(shape[-1 if self.takes_sequences(shape) else -2 :]) if len(shape) > 1 else None
        if self.output(Signal(image), "").image is not None:
            raise self.layers[-1].refusal(
                str(len(self.layers) - 1),
                "ends the network with an image or a sequence. Add a Flatten or a GlobalAvgPool, or pass inputs of "
                "shape (n, d).",
            )

    def limit(self, shape: Sequence[int], tangent: bool) -> Limit:
        """Return the object that computes the NNGP kernel, and with `tangent` the NTK, for inputs of this `shape`."""
        self.check(shape)
        net = self
        if self.takes_sequences(shape):
            net = self.replacing(lambda layer: layer._on_one_row() if isinstance(layer, AvgPool) else layer)
            shape = shape[0], 1, shape[1]
        elif len(shape) == 1 or isinstance(self.layers[0], Flatten):
            shape = torch.Size(shape).numel(), 1, 1
        scales = tuple((layer.weight_std**2, layer.bias_std**2) for layer in self.weighted)
        return Limit(net, (1, *shape)[-3:], scales, tangent)

    @property
    def weighted(self) -> list[Weighted]:
        """Its layers that have weights, in order. A residual's main branch comes before its shortcut."""
        return [layer for layer in self.parts() if isinstance(layer, Weighted)]

    @property
    def takes_images(self) -> bool:
        """Whether any layer reads pixels, or the positions of a sequence."""
        return any(isinstance(layer, Windowed | Attention | GlobalAvgPool | Flatten) for layer in self.parts())

    def takes_sequences(self, shape: Sequence[int]) -> bool:
        """Whether an input of this `shape` is `(channels, length)`, as opposed to an image of one channel."""
        kinds = {kind for layer in self.parts() for kind in type(layer).__mro__}
        return len(shape) == 2 and (Conv1d in kinds or (Attention in kinds and Conv not in kinds))

    def output(self, signal: Signal, place: str) -> Signal:
        for i, layer in enumerate(self.layers):
            signal = layer.output(signal, f"{place}{i}")
        return signal

    def needs_crossed(self, later: bool) -> bool:
        return self._needs(later)[0]

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        first, *needs = self._needs(later)
        state = state if first else state.matched()
        for layer, crossed in zip(self.layers, needs, strict=True):
            state = layer.propagate(state, walk, crossed)
            state = state if crossed else state.matched()
        return state

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return self._build(x, width, draw)[0]

    def parts(self) -> Iterator[Layer]:
        return (part for layer in self.layers for part in layer.parts())

    def replacing(self, change: Callable[[Layer], Layer]) -> "Sequential":
        return Sequential(*(layer.replacing(change) for layer in self.layers))

    def _needs(self, later: bool) -> list[bool]:
        """Whether covariances between pixels are needed before each layer, and after the last."""
        needs = [later]
        for layer in reversed(self.layers):
            needs.append(layer.needs_crossed(needs[-1]))
        return needs[::-1]

    @property
    def _last_weighted(self) -> int:
        """The position of the last layer that has weights or holds some, or -1."""
        return max((i for i, layer in enumerate(self.layers) if Sequential(layer).weighted), default=-1)

    def _build(self, x: Tensor, width: int, draw: Draw, outputs: int = 0) -> tuple[nn.Sequential, Tensor]:
        """The module, and its result for `x`. With `outputs`, its last weights give that many units."""
        network, last = nn.Sequential(), self._last_weighted if outputs else -1
        for i, layer in enumerate(self.layers):
            module = layer._build_last(x, width, outputs, draw) if i == last else layer.build(x, width, draw)
            x = network.append(module)[-1](x)
        return network, x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequential) and self.layers == other.layers

    def __hash__(self) -> int:
        return hash(self.layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self.layers))})"

    def _to_state(self) -> dict[str, Any]:
        return {"layers": self.layers}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(*state["layers"])


@dataclass(frozen=True)
class Residual(Layer):
    """A residual block, `main(x) + shortcut(x)`, with no rescaling. The branches' kernels add.

    Args:
        main: The main branch: a layer, a `Sequential` or a list of layers.
        shortcut: The skip connection, in any of those forms. `None` is the identity.
    """

    main: Any
    shortcut: Any = None

    def __post_init__(self) -> None:
        for name in "main", "shortcut":
            object.__setattr__(self, name, as_branch(getattr(self, name)))

    def output(self, signal: Signal, place: str) -> Signal:
        start = signal._replace(mixed=False)
        main, other = self.main.output(start, f"{place}.main."), self.shortcut.output(start, f"{place}.shortcut.")
        image = common_image(self, [main, other], place, "adds")
        if not (main.wide and other.wide):
            raise self.refusal(place, "adds the raw input to an infinitely wide branch. Put a Dense or Conv before it.")
        if not ((main.mixed or other.mixed) and (main.centered or other.centered)):
            raise self.refusal(
                place, "has correlated branches, whose kernels do not add. End the main branch with a Dense or Conv."
            )
        centered, gaussian = main.centered and other.centered, main.gaussian and other.gaussian
        return Signal(image, True, centered, gaussian, signal.mixed or (main.mixed and other.mixed))

    def needs_crossed(self, later: bool) -> bool:
        return self.main.needs_crossed(later) or self.shortcut.needs_crossed(later)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        main = self.main.propagate(state.map(Tensor.clone) if walk.overwrite else state, walk, later)
        other = self.shortcut.propagate(state, walk, later)
        return Covariance(main.nngp + other.nngp, main.ntk + other.ntk if walk.tangent else None, main.crossed)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        branches = [self.main, self.shortcut]
        modules, ends = map(list, zip(*(branch._build(x, width, draw) for branch in branches), strict=True))
        if ends[0].shape != ends[1].shape:  # as after a Concat or a Flatten, which give more units than `width`
            side = int(bool(self.shortcut.weighted) and (ends[1].shape[1] == width or not self.main.weighted))
            modules[side], ends[side] = branches[side]._build(x, width, draw, ends[1 - side].shape[1])
        if ends[0].shape != ends[1].shape:
            raise ValueError(f"{self!r} adds unlike numbers of units at finite width. End a branch with a Dense.")
        return networks.Residual(*modules)

    def parts(self) -> Iterator[Layer]:
        yield from self.main.parts()
        yield from self.shortcut.parts()

    def replacing(self, change: Callable[[Layer], Layer]) -> Layer:
        return Residual(self.main.replacing(change), self.shortcut.replacing(change))


def as_branch(given: Any) -> Sequential:
    """A layer, a list of layers, or `None` for the identity, as a `Sequential`."""
    return Sequential(*([] if given is None else given if isinstance(given, list | tuple) else [given]))


def common_image(layer: Layer, ends: Sequence[Signal], place: str, verb: str) -> tuple[int, ...] | None:
    """The height and width, or the length, of the `ends` of a layer's branches, which must agree."""
    if len({end.image for end in ends}) > 1:
        shapes = " and ".join(describe(end.image) for end in ends)
        raise layer.refusal(
            place, f"{verb} unlike shapes: {shapes}. Give the branches the same strides, padding and pooling."
        )
    return ends[0].image


def as_network(net: Any) -> Sequential:
    """Check the argument `net`, and return it as a `Sequential` that has a Gaussian limit."""
    if not isinstance(net, Layer):
        hint = " Convert a torch network with infinite.from_module." if isinstance(net, nn.Module) else ""
        raise TypeError(f"net must be an infinite.Sequential, not a {type(net).__module__}.{type(net).__name__}.{hint}")
    net = Sequential(net)
    net.check()
    return net


def read_inputs(name: str, x: Any) -> Tensor:
    """Check a network's inputs, and return them as a tensor. float32 stays, and any other numbers become float64."""
    if x is None:
        raise TypeError(f"{name} is None, but must hold inputs.")
    single = str(getattr(x, "dtype", "")).endswith("float32")
    x = x if single and isinstance(x, Tensor) else as_float64(name, x).to(torch.float32 if single else torch.float64)
    if x.ndim < 2 or not x.shape[1:].numel():
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but the first layer takes (n, d) or (n, channels, height, width). "
            f"For one column, pass {name}[:, None]."
        )
    check_finite(name, x)
    return x


def require_alike(net: Sequential, *inputs: tuple[str, Tensor]) -> None:
    """Refuse two named inputs whose rows differ in shape."""
    (first, x1), (second, x2) = inputs
    if x1.shape[1:] != x2.shape[1:]:
        raise net.layers[0].refusal(
            "0",
            f"gets rows of shape {tuple(x1.shape[1:])} from {first} and {tuple(x2.shape[1:])} from {second}. "
            "Make them alike.",
        )
