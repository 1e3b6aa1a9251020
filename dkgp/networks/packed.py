"""Jacobians for rows that are not the first axis of each layer's input: graphs, and tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._state import differentiating
from dkgp.networks import inputs
from dkgp.networks.graphs import Graphs, starts
from dkgp.networks.inputs import Inputs
from dkgp.networks.jacobians import Directions, Jacobians, Regrouping, unchanged
from dkgp.networks.pieces import Piece
from dkgp.networks.tokens import Tokens
from dkgp.networks.uses import Use

# Gradients are marked by powers of two below 2 ** _BASE, which leaves float32 half of its range.
_BASE = 64
_PROBED_PLACES = 8


def jacobians_for(network: nn.Module, names: Sequence[str], example: Inputs) -> Jacobians:
    """Return the `Jacobians` that suit this kind of rows."""
    if isinstance(example, Tokens):
        return TokenJacobians(network, names, example)
    return (GraphJacobians if isinstance(example, Graphs) else Jacobians)(network, names, example)


class GraphJacobians(Jacobians):
    """Each graph's Jacobian. Its nodes or edges are the positions of a layer, padded with zeros to the most of any.

    A layer may see nodes, edges with self-loops, or what pooling has left, in any order. So the graph of each of its
    rows is traced. Scaling a graph's cotangent by a power of two scales the gradients of just its rows, and exactly.
    """

    def _regroupings(self, uses: list[Use], output: Tensor) -> list[Regrouping]:
        count, inner = len(output), [use.output for use in uses if not use.gives(output)]
        seed = 1 + torch.rand(output.shape, generator=torch.Generator().manual_seed(0)).to(output)

        def sizes(powers: Tensor) -> list[Tensor]:
            marked = seed * (2.0**powers).to(seed)[:, None]
            found = torch.autograd.grad(output, inner, marked, retain_graph=True, materialize_grads=True)
            return [one.flatten(1).abs().amax(1).double() for one in found]

        owners = [torch.zeros(len(one), dtype=torch.long, device=one.device) for one in inner]
        plain, unit = sizes(torch.zeros(count)) if inner and count > 1 else [], 1
        while plain and unit < count:
            for owner, before, after in zip(owners, plain, sizes(torch.arange(count) // unit % _BASE), strict=True):
                owner += unit * (after / before).log2().nan_to_num(0, 0, 0).round().clamp(0, _BASE - 1).long()
            unit *= _BASE
        for owner, before in zip(owners, plain, strict=False):
            owner.clamp_max_(count - 1).masked_fill_(before == 0, count)  # no output depends on these
        each = (_padding(owner, count) for owner in owners)
        return [unchanged if use.gives(output) else next(each) for use in uses]


def _padding(owners: Tensor, count: int) -> Regrouping:
    """Return the regrouping that makes a layer's rows the positions of their owners. Owner `count` is nobody."""
    sizes, order = owners.bincount(minlength=count + 1), owners.argsort(stable=True)
    slots = torch.arange(max(1, int(sizes[:count].max())), device=owners.device)
    places = (starts(sizes)[:count, None] + slots).masked_fill(slots >= sizes[:count, None], len(owners))
    index = nn.functional.pad(order, (0, 1), value=len(owners))[places]

    def regroup(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[index].transpose(1, 2).flatten(2, 3)

    return regroup


class TokenJacobians(Jacobians):
    """Each token's Jacobian. In general that takes a backward pass through its whole sequence for each direction.

    Attributes:
        is_local: Whether the weights come after all that mixes the tokens, as a last layer's do. One pass then serves
            every token of a sequence.
    """

    def __init__(self, network: nn.Module, names: Sequence[str], example: Tokens) -> None:
        super().__init__(network, names, example.sequences)
        self.n_outputs, self.is_local = example.width, not self.general and self._acts_by_token(example)

    @differentiating()
    def _acts_by_token(self, example: Tokens) -> bool:
        """Whether a NaN in one token's cotangent, which no weight of zero can stop, reaches no other token."""
        watcher, output = self._watched(inputs.each(Tensor.detach, example.sequences))
        if any(use.output.shape[1:-1] != (example.length,) or not use.is_channels_last for use in watcher.uses):
            return False
        for place in torch.linspace(0, example.length - 1, min(example.length, _PROBED_PLACES)).long().tolist():
            seed = torch.zeros_like(output)
            seed.view(len(seed), example.length, -1)[:, place] = torch.nan
            outputs = [use.output for use in watcher.uses]
            found = torch.autograd.grad(output, outputs, seed, retain_graph=True, materialize_grads=True)
            if any(one[:, :place].any() or one[:, place + 1 :].any() for one in found):
                return False
        return example.length > 1

    def in_groups(
        self, x: Any, directions: Directions, groups: Sequence[slice]
    ) -> tuple[Tensor, Iterator[dict[str, Piece]]]:
        """Return the tokens' outputs, and their Jacobians as for `Jacobians.in_groups`."""
        repeats = len((x.owners * x.length + x.places).unique()) < len(x)
        x = x if self.is_local and not repeats else x.apart()
        return self.by_sequence(x, directions, groups, partial(_at_places, x) if self.is_local else None)

    def by_sequence(
        self, x: Tokens, directions: Directions, groups: Sequence[slice], regrouping: Regrouping | None = None
    ) -> tuple[Tensor, Iterator[dict[str, Piece]]]:
        """Return the tokens' outputs, and for each sequence the sum of its tokens' Jacobians along their directions."""

        def spread(outputs: Tensor) -> Tensor:
            return x.spread(directions(x.select(outputs)).to(outputs))

        outputs, pieces = self._in_groups(x.sequences, spread, groups, regrouping)
        return x.select(outputs), pieces


def _at_places(x: Tokens, values: Tensor) -> Tensor:
    return values.transpose(1, 2)[x.owners, x.places][:, :, None]
