"""Tokens as rows, for a network that gives `(sequences, length, outputs)`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp.networks import inputs
from dkgp.networks.inputs import Arguments, Inputs, Packed


@dataclass(frozen=True, eq=False)
class Tokens(Packed):
    """Some places in some sequences. A sequence is held, and run, once for all of its tokens.

    Attributes:
        sequences: What the network is called on.
        owners: The sequence of each token, on the CPU.
        places: Its place there.
        length: The number of places in a sequence.
        width: The number of outputs at each.
    """

    sequences: Inputs
    owners: Tensor
    places: Tensor
    length: int
    width: int

    @classmethod
    def where(cls, sequences: Inputs, chosen: Tensor, width: int) -> Self:
        """Return the tokens at which a mask `(sequences, length)` is true, in its order."""
        owners, places = chosen.cpu().nonzero().unbind(1)
        return cls(sequences, owners, places, chosen.shape[1], width).take(slice(None))

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def first_axis(self) -> int:  # type: ignore[override]
        return inputs.count(self.sequences)

    @property
    def extent(self) -> int:
        return inputs.extent(self.sequences)

    @property
    def form(self) -> Any:
        return inputs.form(self.sequences), self.length

    def tensors(self) -> list[Tensor]:
        return inputs.tensors(self.sequences)

    def each(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, sequences=inputs.each(function, self.sequences))

    def take(self, index: Tensor | slice) -> Self:
        used, owners = self.owners[index].unique(return_inverse=True)
        return replace(self, sequences=inputs.take(self.sequences, used), owners=owners, places=self.places[index])

    def joined(self, others: Sequence[Self]) -> Self:
        parts, owners, done = (self, *others), [], 0
        for part in parts:
            owners.append(part.owners + done)
            done += part.first_axis
        sequences, places = inputs.joined([part.sequences for part in parts]), torch.cat([p.places for p in parts])
        return replace(self, sequences=sequences, owners=torch.cat(owners), places=places)

    def examples(self, count: int) -> Self:
        """Return tokens of the sequence that has the most, since a short one may not show which layers mix them."""
        return self.take((self.owners == self.owners.bincount().argmax()).nonzero()[:count, 0])

    def apart(self) -> Self:
        """Return the same tokens, each with its own copy of its sequence."""
        return replace(self, sequences=inputs.take(self.sequences, self.owners), owners=torch.arange(len(self)))

    def arguments(self, network: nn.Module) -> Arguments:
        return inputs.arguments(network, self.sequences)

    def select(self, output: Tensor) -> Tensor:
        if output.numel() != self.first_axis * self.length * self.width:
            raise ValueError(
                f"y has {self.length} labels for each sequence, but network gives "
                f"{output[0].numel() / self.width:g} tokens of {self.width} logit(s). Pad the labels with -100, to the "
                "length of the inputs."
            )
        return output.reshape(-1, self.length, self.width)[self.owners, self.places]

    def spread(self, values: Tensor) -> Tensor:
        """Place the tokens' values `(n or 1, k, width)` among zeros, as `(sequences, k, length · width)`."""
        whole = values.new_zeros(self.first_axis, self.length, *values.shape[1:])
        whole[self.owners, self.places] = values
        return whole.transpose(1, 2).flatten(2)
