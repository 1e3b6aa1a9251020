"""Branches whose channels are put side by side."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp._checks import check_positive
from dkgp.infinite.base import Covariance, Draw, Finite, Layer, Signal, Walk
from dkgp.infinite.network import Sequential, as_branch, common_image


@dataclass(frozen=True, init=False, repr=False)
class Concat(Layer):
    """Applies each branch to the input, and concatenates their channels. Its kernels are the mean of the branches'.

    The channels then differ in variance, so an activation goes at the end of each branch, and not after the `Concat`.

    Args:
        *branches: Two or more, each a layer, a `Sequential`, a list of layers, or `None` for the identity.
        widths: The branches' relative numbers of units, which weight the mean. `None` makes them equal.

    Example:
        >>> from dkgp.infinite import Concat, Dense, Sequential
        >>> net = Sequential(Concat(Dense(1.0), Dense(3.0)), Dense())
        >>> net.kernels([[1.0]])[0].tolist()
        [[5.0]]
    """

    branches: tuple[Sequential, ...]
    widths: tuple[float, ...]

    def __init__(self, *branches: Any, widths: Sequence[float] | None = None) -> None:
        if len(branches) < 2:
            raise ValueError(f"Concat needs two branches or more, not {len(branches)}. Pass each as an argument.")
        widths = [1.0] * len(branches) if widths is None else widths
        if not isinstance(widths, list | tuple) or len(widths) != len(branches):
            raise ValueError(f"Concat's widths must be a list of {len(branches)}, one for each branch, not {widths!r}.")
        object.__setattr__(self, "branches", tuple(map(as_branch, branches)))
        object.__setattr__(self, "widths", tuple(check_positive("Each of Concat's widths", one) for one in widths))

    @property
    def shares(self) -> list[float]:
        """Each branch's share of the units."""
        return [width / sum(self.widths) for width in self.widths]

    def output(self, signal: Signal, place: str) -> Signal:
        ends = [branch.output(signal, f"{place}.branches.{i}.") for i, branch in enumerate(self.branches)]
        return Signal(
            common_image(self, ends, place, "joins"),
            wide=all(end.wide for end in ends),
            centered=all(end.centered for end in ends),
            mixed=all(end.mixed for end in ends),
        )

    def needs_crossed(self, later: bool) -> bool:
        return any(branch.needs_crossed(later) for branch in self.branches)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        nngp: Any = 0
        ntk = None
        for branch, share in zip(self.branches, self.shares, strict=True):
            end = branch.propagate(state.map(Tensor.clone) if walk.overwrite else state, walk, later)
            nngp = nngp + share * end.nngp
            if end.ntk is not None:
                ntk = share * end.ntk if ntk is None else ntk + share * end.ntk
        return Covariance(nngp, ntk, end.crossed)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return FiniteConcat(self, [branch.build(x, width, draw) for branch in self.branches], x.ndim == 3)

    def _build_last(self, x: Tensor, width: int, outputs: int, draw: Draw) -> nn.Module:
        sizes = (len(range(i, outputs, len(self.branches))) for i in range(len(self.branches)))
        modules = [branch._build(x, width, draw, size)[0] for branch, size in zip(self.branches, sizes, strict=True)]
        return FiniteConcat(self, modules, x.ndim == 3)

    def parts(self) -> Iterator[Layer]:
        return (part for branch in self.branches for part in branch.parts())

    def replacing(self, change: Callable[[Layer], Layer]) -> Layer:
        return Concat(*(branch.replacing(change) for branch in self.branches), widths=self.widths)

    def __repr__(self) -> str:
        widths = "" if set(self.widths) == {1} else f", widths={self.widths}"
        return f"Concat({', '.join(map(repr, self.branches))}{widths})"

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(*state["branches"], widths=state["widths"])


class FiniteConcat(Finite):
    """`Concat` at finite width. A branch with more or fewer units than its share is rescaled to make up for it."""

    layer: Concat

    def __init__(self, layer: Concat, branches: Iterable[nn.Module], takes_sequences: bool) -> None:
        super().__init__(layer)
        self.branches, self.takes_sequences = nn.ModuleList(branches), takes_sequences

    def forward(self, x: Tensor) -> Tensor:
        ends = [branch(self._read(x)) for branch in self.branches]
        total, shares = sum(end.shape[1] for end in ends), zip(ends, self.layer.shares, strict=True)
        return torch.cat([end * math.sqrt(share * total / end.shape[1]) for end, share in shares], 1)
