"""The interface of an infinitely wide layer, and the state that passes from one layer to the next."""

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from dkgp._checks import check_positive
from dkgp._native.infinite_width import Loops


class Signal(NamedTuple):
    """What is known of a layer's units without any data, from which an architecture is checked.

    Attributes:
        image: Their height and width, or a sequence's length. `()` if that is not known yet, and `None` for a vector.
        wide: Whether there are infinitely many channels, as there are after any weights.
        centered: Whether their mean over the channels is zero.
        gaussian: Whether their law over the channels is a centred Gaussian.
        mixed: Whether weights lie between them and the start of the residual branch that they are in.
    """

    image: tuple[int, ...] | None
    wide: bool = False
    centered: bool = False
    gaussian: bool = False
    mixed: bool = False


class Covariance(NamedTuple):
    """The NNGP kernel and the NTK for a tile of input pairs, each `(h, h′, w, w′, batch, rows, columns)`.

    The pairs come last, so that shifting pixels moves long runs of memory. A vector is one pixel, and a sequence
    is an image of height 1.

    Attributes:
        nngp: The NNGP kernel.
        ntk: The tangent kernel. `None` while it is zero, or if it is not wanted.
        crossed: Whether each pixel is compared with every other. If not, h′ and w′ are 1.
    """

    nngp: Tensor
    ntk: Tensor | None
    crossed: bool

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply one function to both kernels."""
        return self._replace(nngp=function(self.nngp), ntk=None if self.ntk is None else function(self.ntk))

    def matched(self) -> Self:
        """Keep only the covariances between pixels at the same position."""
        return self.map(_same_pixels)._replace(crossed=False) if self.crossed else self


def _same_pixels(values: Tensor) -> Tensor:
    return values.diagonal(0, 0, 1).diagonal(0, 0, 1).permute(3, 4, 0, 1, 2)[:, None, :, None].contiguous()


class Walk:
    """The state of one tile's pass through the layers.

    A nonlinear layer needs each input's own variance. So the inputs first pass through paired with themselves, and each
    such layer appends a function of those variances, a *side*, to `records`. Passes over other pairs read them back.

    Args:
        scales: The weight and bias variances of each layer that has them, as numbers or tensors.
        tangent: Whether the NTK is wanted.
        overwrite: Whether layers may use their inputs as scratch space, which rules out gradients.
        sides: The recorded sides of the rows and of the columns. `None` records them.

    Attributes:
        work: The nonlinear entries of one pair so far, weighted by their cost.
        loops: Compiled forms of some layers, if the problem is large enough to repay compiling.
        inputs: While recording, the inputs `(channels, h, 1, w, 1, batch, rows, 1)`, by which equal rows are known.
            `None` means that all the recorded rows are distinct.
    """

    loops: Loops | None = None
    inputs: Tensor | None = None

    def __init__(
        self, scales: Iterable[Any], tangent: bool, overwrite: bool, sides: Iterable[tuple[Tensor, Tensor]] | None
    ) -> None:
        self.scales, self.tangent, self.overwrite = iter(scales), tangent, overwrite
        self._sides = None if sides is None else iter(sides)
        self.records: list[Tensor] = []
        self.work = 0.0

    def sides(self, state: Covariance, side: Callable[[Tensor], Tensor], cost: float = 1) -> tuple[Tensor, Tensor]:
        """Return `side` of the rows' variances and of the columns'. Both broadcast against the covariance."""
        self.work += cost * state.nngp.shape[:4].numel()
        left, right = self.recorded(lambda: side(state._replace(ntk=None).matched().nngp))
        return left, across(right) if state.crossed else right

    def recorded(self, compute: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """Return the rows' record and the columns'. While recording, `compute` gives it, with the axes of a side."""
        if self._sides is not None:
            return next(self._sides)
        self.records.append(compute())
        return self.records[-1], self.records[-1]


def across(side: Tensor) -> Tensor:
    """Move the pixels of a side `(k, h, 1, w, 1, ...)` to the second input's axes."""
    return side.transpose(1, 2).transpose(3, 4)


Draw = Callable[..., Tensor]


class Layer:
    """A layer of infinite width. It is a description, which holds no weights and never changes."""

    def output(self, signal: Signal, place: str) -> Signal:
        """Describe the output, given the input's `signal`, or raise an error that names the position `place`."""
        raise NotImplementedError

    def needs_crossed(self, later: bool) -> bool:
        """Whether the input needs covariances between different pixels, given whether the output does (`later`)."""
        return later

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        """Map the input's NNGP kernel and NTK to the output's.

        Args:
            state: The input's kernels, for a tile of pairs.
            walk: The pass that the tile is in, which has the layers' scales and each input's own variances.
            later: Whether later layers need covariances between different pixels.
        """
        raise NotImplementedError

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        """Apply the layer at finite width to a batch `x`, with its `weights` if it has any."""
        raise NotImplementedError

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        """Build the layer's torch module at finite width.

        Args:
            x: A batch that has the shape of its inputs.
            width: The number of output units or channels, if it has weights.
            draw: `draw(*shape)` gives standard normal weights.
        """
        return finite_type(x)(self)

    def _build_last(self, x: Tensor, width: int, outputs: int, draw: Draw) -> nn.Module:
        """Build it as `build` does, but if it can, with `outputs` units or channels. Those within it have `width`."""
        return self.build(x, width, draw)

    def parts(self) -> Iterator["Layer"]:
        """Yield the single layers within this one, in the order in which they are evaluated."""
        yield self

    def replacing(self, change: Callable[["Layer"], "Layer"]) -> "Layer":
        """Return a copy in which each single layer is replaced by `change(layer)`."""
        return change(self)

    def refusal(self, place: str, problem: str) -> ValueError:
        """Make the error for a `problem` with this layer, at the position `place`."""
        return ValueError(f"Layer {place}, {self!r}, {problem}")


class Finite(nn.Module):
    """A `Layer` at finite width. It computes in the precision of its inputs."""

    weight: Tensor | None
    bias: Tensor | None
    takes_sequences = False

    def __init__(self, layer: Layer, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__()
        self.layer = layer
        for name, value in ("weight", weight), ("bias", bias):
            self.register_parameter(name, None if value is None else nn.Parameter(value))

    def forward(self, x: Tensor) -> Tensor:
        x = self._read(x)
        weights = (part.to(x.dtype) for part in (self.weight, self.bias) if part is not None)
        return self.layer.apply(x, *weights)

    def _read(self, x: Any) -> Tensor:
        x = torch.as_tensor(x)
        x = x if x.is_floating_point() else x.double()
        return x[:, None] if x.ndim == 3 and not self.takes_sequences else x

    def extra_repr(self) -> str:
        return repr(self.layer) + ("" if self.weight is None else f", {self.weight.shape[1]} to {len(self.weight)}")


class Finite1d(Finite):
    """A `Finite` for which three dimensions are `(n, channels, length)`, and not images of one channel."""

    takes_sequences = True


def finite_type(x: Tensor) -> type[Finite]:
    """The module for a layer that is built on the batch `x`, in which images have all four dimensions."""
    return Finite1d if x.ndim == 3 else Finite


def keep_number(layer: Layer, name: str, sign: str = "any") -> None:
    """Check a frozen layer's argument, and store it as a float. `sign` may be `"positive"` or `"not negative"`."""
    label, value = f"{type(layer).__name__}'s {name}", getattr(layer, name)
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if sign == "positive":
        check_positive(label, value)
    elif isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{label} must be a number, not {value!r}.")
    elif not math.isfinite(value) or (sign == "not negative" and value < 0):
        raise ValueError(f"{label} must be finite{'' if sign == 'any' else ' and at least 0'}, not {value}.")
    object.__setattr__(layer, name, float(value))
