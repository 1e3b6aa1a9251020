"""The factored Jacobian of one tensor of weights, and products with it that avoid forming it.

A matrix that is applied at some positions has the Jacobian Σ_p g_p a_pᵀ, where a is its input and g the gradient
at its output (Novak, Sohl-Dickstein & Schoenholz 2022). Holding a and g is usually far cheaper than their product.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dkgp import linalg

# The most numbers in a product's temporaries.
_AT_ONCE, _IN_CACHE = 2**22, 2**18


class Piece(NamedTuple):
    """The Jacobian of c outputs at n rows, for one tensor of weights.

    Attributes:
        gradients: `(..., n, c, positions, outputs)`.
        inputs: `(..., n, positions, inputs)`, or `None` if `gradients` is the Jacobian itself, at one position.
    """

    gradients: Tensor
    inputs: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.gradients.shape[-1] * (1 if self.inputs is None else self.inputs.shape[-1])

    @property
    def held(self) -> int:
        """The number of entries that its factors hold."""
        return sum(part.numel() for part in self if part is not None)

    @property
    def positions(self) -> int:
        """How many times the matrix was applied to a row."""
        return self.gradients.shape[-2]

    def double(self) -> "Piece":
        """Cast the factors to float64."""
        return Piece(self.gradients.double(), None if self.inputs is None else self.inputs.double())

    def take(self, rows: slice) -> "Piece":
        """Select some rows."""
        return Piece(self.gradients[rows], None if self.inputs is None else self.inputs[rows])

    def dense(self) -> "Piece":
        """Multiply the factors out, into the explicit Jacobian."""
        if self.inputs is None:
            return self
        if self.positions > self.inputs.shape[-1]:  # then copying the gradients would cost more than the results
            product = torch.stack([one.mT @ self.inputs for one in self.gradients.unbind(-3)], -3)
        else:
            product = self.gradients.mT.flatten(-3, -2) @ self.inputs
        return Piece(product.reshape(*self.gradients.shape[:-2], 1, self.size))

    @property
    def is_cheaper_apart(self) -> bool:
        """Whether `gram` takes fewer operations on the factors than on the explicit Jacobian."""
        (_, count, positions, outputs), inputs = self.gradients.shape, self.inputs
        return inputs is not None and positions**2 * (count * outputs + inputs.shape[-1]) <= count * self.size

    def cheapest(self) -> "Piece":
        """Return the factored or the explicit form, whichever makes `gram` cheaper."""
        return self if self.is_cheaper_apart else self.dense()

    def batched(self, shape: Sequence[int]) -> "Piece":
        """Reshape the rows to `(b, n)`."""
        inputs = None if self.inputs is None else self.inputs.unflatten(0, shape)
        return Piece(self.gradients.unflatten(0, shape), inputs)

    def gram(self, other: "Piece", full: bool) -> Tensor:
        """The NTK term J J′ᵀ of batched pieces: `(b, n, c, m, c)` if `full`, or else traced over the outputs."""
        pattern = "bncpo,bmdqo->bncmdpq" if full else "bncpo,bmcqo->bnmpq"
        products = torch.einsum(pattern, self.gradients, other.gradients)
        if self.inputs is not None:
            overlaps = torch.einsum("bnpi,bmqi->bnmpq", self.inputs, other.inputs)
            overlaps = overlaps[:, :, None, :, None] if full else overlaps
            products = products.mul_(overlaps)
        return products[..., 0, 0] if products.shape[-2:] == (1, 1) else products.sum((-2, -1))

    def times(self, vectors: Tensor) -> Tensor:
        """Jacobian-vector products J v, `(n, c, r)`, for vectors `(r, size)`."""
        (rows, count, positions, outputs), vectors = self.gradients.shape, vectors.to(self.gradients)
        if self.inputs is None or positions > 1 or count == 1:
            parts = linalg.blocks(rows, max(64 // count, _AT_ONCE // (count * self.size)))
            return joined([linalg.times(self.take(part).dense().gradients[:, :, 0], vectors.T) for part in parts])
        results = []
        for part in linalg.blocks(len(vectors), _AT_ONCE // (rows * outputs)):
            changes = linalg.times(self.inputs[:, 0], vectors[part].reshape(-1, self.inputs.shape[-1]).T)
            results.append(self.gradients[:, :, 0] @ changes.view(rows, -1, outputs).mT)
        return joined(results, 2)

    def combined(self, amounts: Tensor) -> Tensor:
        """Vector-Jacobian products uᵀ J, `(r, size)`, for vectors u `(n, c, r)`."""
        (rows, count, positions, outputs), amounts = self.gradients.shape, amounts.to(self.gradients)
        if self.inputs is None or positions > 1:
            parts = linalg.blocks(rows, max(64 // count, _AT_ONCE // (count * self.size)))
            each = (amounts[part].flatten(0, 1).T @ self.take(part).dense().gradients.flatten(0, 2) for part in parts)
            return sum(each, amounts.new_zeros(()))
        parts = linalg.blocks(amounts.shape[2], _AT_ONCE // (rows * outputs))
        pulls = ((amounts[:, :, part].mT @ self.gradients[:, :, 0]).flatten(1) for part in parts)
        return joined([(pull.T @ self.inputs[:, 0]).view(-1, self.size) for pull in pulls])

    def squares(self) -> Tensor:
        """The diagonal of Jᵀ J, `(size,)`."""
        if self.inputs is not None and self.positions == 1:
            return (self.gradients.square().sum((1, 2)).T @ self.inputs[:, 0].square()).flatten()
        parts = linalg.blocks(len(self.gradients), _AT_ONCE // (self.gradients.shape[1] * self.size))
        each = (self.take(part).dense().gradients.square().sum((0, 1, 2)) for part in parts)
        return sum(each, self.gradients.new_zeros(()))

    def add_outer(self, other: "Piece", out: Tensor) -> None:
        """Add Jᵀ J′ for the same rows, each at one position, to `out`. Its cost does not grow with the outputs.

        If the two are one piece, what is added below the diagonal is incomplete.
        """
        if self.inputs is None:
            if other.inputs is None:
                out.addmm_(self.gradients.flatten(0, 2).T, other.gradients.flatten(0, 2))
            else:
                other.add_outer(self, out.T)
            return
        width = self.inputs.shape[-1]
        for rows in linalg.blocks(len(self.inputs), max(128, _IN_CACHE // other.size)):
            paired = self.gradients[rows, :, 0].mT @ other.gradients[rows, :, 0]
            for unit, block in enumerate(out.split(width)):
                first = unit if other is self else 0
                own = paired[:, unit, first:]
                own = own if other.inputs is None else (own[..., None] * other.inputs[rows]).flatten(1)
                block[:, first * width :].addmm_(self.inputs[rows, 0].T, own)


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """Merge each bias into its matrix's piece, as a constant input. J Jᵀ is unchanged."""
    found: list[Piece] = []
    for piece in pieces:
        last = found[-1] if found else None
        if last and last.inputs is not None and piece.inputs is None and piece.gradients is last.gradients:
            found[-1] = Piece(last.gradients, nn.functional.pad(last.inputs, (0, 1), value=1))
        else:
            found.append(piece)
    return found


def stacked(pieces: Sequence[Piece]) -> Piece:
    """Concatenate pieces along their rows. Shorter sequences are padded with zeros, which add nothing."""
    if any(piece.inputs is None for piece in pieces):
        return Piece(torch.cat([piece.dense().gradients for piece in pieces]))
    most = max(piece.positions for piece in pieces)
    sides = zip(*pieces, strict=True)
    return Piece(*(torch.cat([nn.functional.pad(t, (0, 0, 0, most - t.shape[-2])) for t in side]) for side in sides))


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
