"""A network with chosen weights, and its Jacobians for the caller's rows, a few at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dkgp import linalg, networks
from dkgp.networks import Piece, inputs
from dkgp.networks.inputs import Inputs
from dkgp.networks.jacobians import Directions, every_output
from dkgp.networks.packed import TokenJacobians, jacobians_for
from dkgp.networks.tokens import Tokens

# In standard deviations. Anything further is as far as a network can express.
_FARTHEST = 1e6
# The numbers that a chunk of rows aims to hold, and the most that it may hold before the outputs are split up too.
_USUAL_NUMBERS, _MOST_NUMBERS = 2**23, 2**26
_MOST_ROWS = 4096
# With channels last and fewer than this, oneDNN's gradient of a strided 1 × 1 filter can write out of bounds (its
# issue 6035).
_CHANNEL_BLOCK = 16

Pieces = dict[str, Piece]
# The rows that a posterior keeps, by which `dkgp.load` checks its network.
PROBES = 2


class Runner:
    """A network in evaluation mode, behind any scaling of its inputs.

    Args:
        network: It is not copied, so nothing else may hold it.
        example: A few of the caller's rows.
        center: What to subtract from a tensor of inputs, if anything.
        scale: What to divide by after that.
    """

    def __init__(
        self, network: nn.Module, example: Inputs, center: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        self.network, self.center, self.scale = network.eval(), center, scale
        self.precision = networks.precision(network)
        self.device = next(network.parameters()).device
        self.example = inputs.each(lambda part: part.detach().to(self.device, copy=True), example)
        example = example.sequences if isinstance(example, Tokens) else example
        self.takes_tokens = isinstance(example, Tensor) and (
            networks.needs_tokens(network, example.shape[1:])
            or (not example.is_floating_point() and networks.reads_codes(network, flat=True))
        )

    def prepared(self, x: Inputs) -> Inputs:
        """Return the caller's rows as the network takes them."""
        if isinstance(x, Tokens):
            return replace(x, sequences=self.prepared(x.sequences))
        if not isinstance(x, Tensor):
            return inputs.each(lambda t: t.to(self.device, self.precision if t.is_floating_point() else None), x)
        x = x.to(self.device)
        if self.center is not None and self.scale is not None:
            x = ((x - self.center) / self.scale).clamp(-_FARTHEST, _FARTHEST)
        return x.to(torch.long if self.takes_tokens else self.precision)

    def run(self, x: Inputs) -> Tensor:
        """Return the network's outputs `(n, c)` for one batch."""
        with torch.autocast(self.device.type, enabled=False):
            return inputs.call(self.network, self.prepared(x))

    @torch.no_grad()
    def every_token(self, sequences: Inputs) -> Tokens:
        """Return all the tokens of some sequences, for a network whose example is of tokens."""
        assert isinstance(self.example, Tokens)
        count, width = inputs.count(sequences), self.example.width
        length = self.run(inputs.take(sequences, slice(1))).shape[1] // width if count else self.example.length
        return Tokens.where(sequences, torch.ones(count, length, dtype=torch.bool), width)


class Linearization(Runner):
    """f(x) + J(x) δ, where δ is a change of the named weights. It freezes the network.

    Attributes:
        sizes: The number of weights in each tensor, by name.
        partners: As for `Jacobians`.
        general: As for `Jacobians`.
        frozen: The names of the weights that were frozen already, unless all were.
        mixes_tokens: Whether rows are tokens, each of which needs its own passes through its sequence.
        is_padded: Whether rows have positions that they do not use, whose number depends on the other rows.
        widest: The most numbers for each output of a row that a product of pieces multiplies out.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        network: nn.Module,
        names: Sequence[str],
        example: Inputs,
        center: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> None:
        free = {name: weight.requires_grad for name, weight in network.named_parameters()}
        self.frozen = [name for name in free if not free[name]] if any(free.values()) else []
        super().__init__(network.requires_grad_(False), example, center, scale)
        self._try_channels_last()
        row = self.prepared(inputs.take(self.example, slice(1)))
        self._jacobians = jacobians = jacobians_for(network, names, row)
        self.n_outputs, self.partners, self.general = jacobians.n_outputs, jacobians.partners, jacobians.general
        self.sizes = {name: weight.numel() for name, weight in jacobians.weights.items()}
        self.n_weights = sum(self.sizes.values())
        self.row = jacobians.with_outputs(row, lambda outputs: torch.ones_like(outputs)[:, None])[1]
        pieces, self._activations = self.row.values(), _activations(network, row)
        self.widest = max(p.size if p.positions > 1 or self.n_outputs == 1 else p.gradients.numel() for p in pieces)
        self._per_output = sum(p.gradients.numel() for p in pieces) + (self._activations if self.general else 0)
        self._per_row = sum(p.inputs.numel() for p in pieces if p.inputs is not None) + self._activations
        self.mixes_tokens = isinstance(jacobians, TokenJacobians) and not jacobians.is_local
        self.is_padded = self.mixes_tokens or (isinstance(row, inputs.Packed) and any(p.positions > 1 for p in pieces))
        if isinstance(row, Tokens) and not self.mixes_tokens:
            self._per_output *= row.length

    @torch.no_grad()
    def _try_channels_last(self) -> None:
        """Put filters in channels-last order, which is faster and saves a copy, unless a `view` refuses it."""
        filters = [weight for weight in self.network.parameters() if weight.ndim == 4 and weight.dtype == torch.float32]
        if any(weight.shape[2:] == (1, 1) and weight.shape[1] < _CHANNEL_BLOCK for weight in filters):
            return
        for weight in filters:
            weight.data = weight.data.to(memory_format=torch.channels_last)
        try:
            if filters:
                self.run(inputs.take(self.example, [0, 0]))
        except RuntimeError:
            for weight in filters:
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The random weight tensors, by name."""
        return self._jacobians.weights

    def rows_at_once(self, x: Inputs, directions: int, by_sequence: bool = False) -> int:
        """Return how many of these rows make a chunk. A large network's factors pay only for a large one."""
        aim = min(_MOST_NUMBERS, max(_USUAL_NUMBERS, 4 * self.n_weights))
        held = self._growth(x) * (self._per_row + directions * self._per_output)
        return min(_MOST_ROWS, max(1, int(aim / held)) * self._sharing(x, by_sequence or not directions))

    def chunks(self, x: Inputs, directions: int) -> Iterator[Inputs]:
        """Split the rows into chunks."""
        return (inputs.take(x, part) for part in linalg.blocks(inputs.count(x), self.rows_at_once(x, directions)))

    def direction_blocks(self, x: Inputs, directions: int, by_sequence: bool = False) -> list[slice]:
        """Split the directions into groups whose pieces fit in memory for a chunk."""
        held = self._growth(x) * inputs.count(x) / self._sharing(x, by_sequence) * self._per_output + self.widest
        return linalg.blocks(directions, int(_MOST_NUMBERS / held))

    def _growth(self, x: Inputs) -> float:
        """How much larger these rows are than the example's, as longer sequences are."""
        return inputs.extent(x) / inputs.extent(self.example)

    def _sharing(self, x: Inputs, by_sequence: bool) -> int:
        """How many rows share a pass through the network, as the tokens of a sequence may."""
        shares = isinstance(x, Tokens) and (by_sequence or not self.mixes_tokens)
        return max(1, inputs.count(x) // (inputs.first_axis(x) or 1)) if shares else 1

    def outputs(self, x: Inputs) -> Tensor:
        """Return the network's float64 outputs `(n, c)` for any number of rows."""
        found = linalg.in_rows((self.run(rows) for rows in self.chunks(x, 0)), inputs.count(x)).double()
        inputs.require_finite(found, "outputs")
        return found

    def pieces(self, x: Inputs) -> Pieces:
        """Return the Jacobian's pieces for a chunk, for all of its outputs."""
        return next(self.in_groups(x, every_output, [slice(None)])[1])

    def in_groups(
        self, x: Inputs, directions: Directions, groups: Sequence[slice], by_sequence: bool = False
    ) -> tuple[Tensor, Iterator[Pieces]]:
        """Return a chunk's float64 outputs and pieces; see `Jacobians.in_groups` and `TokenJacobians.by_sequence`."""

        def checked(outputs: Tensor) -> Tensor:
            inputs.require_finite(outputs, "outputs")
            return directions(outputs.double())

        own: Any = self._jacobians
        outputs, pieces = (own.by_sequence if by_sequence else own.in_groups)(self.prepared(x), checked, groups)
        return outputs.double(), pieces

    def each_output(self, x: Inputs) -> tuple[Tensor, Iterator[Pieces]]:
        """Return the outputs, and the pieces of each output by itself, in as many groups as memory needs."""
        return self.in_groups(x, every_output, self.direction_blocks(x, self.n_outputs))

    def split(self, vectors: Tensor) -> dict[str, Tensor]:
        """Split vectors `(..., weights)` by tensor."""
        return dict(zip(self.sizes, vectors.split(list(self.sizes.values()), -1), strict=True))

    def thawed(self) -> nn.Module:
        """Return the network for a file. If some weights were frozen, it is a view in which only those are."""
        if not self.frozen:
            return self.network
        network = networks.copy_of(self.network, share_tensors=True)
        own = {id(w): nn.Parameter(w.data, name not in self.frozen) for name, w in network.named_parameters()}
        for layer in network.modules():
            layer._parameters.update({name: own[id(w)] for name, w in layer._parameters.items() if w is not None})
        return network

    def _to_state(self) -> dict[str, Any]:
        state = {"network": self.thawed(), "names": list(self.sizes), "example": self.example}
        return state | {"center": self.center, "scale": self.scale}


@torch.no_grad()
def _activations(network: nn.Module, row: Inputs) -> int:
    """About how many numbers the network's layers give for a row."""
    sizes = [sum(part.numel() for part in inputs.tensors(row))]

    def note(_: nn.Module, __: Any, result: Any) -> None:
        sizes.append(result.numel() if isinstance(result, Tensor) else 0)

    layers = [layer for layer in network.modules() if next(layer.children(), None) is None]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        inputs.call(network, row)
    finally:
        for hook in hooks:
            hook.remove()
    return sum(sizes)
