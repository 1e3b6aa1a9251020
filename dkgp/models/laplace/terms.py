"""The covariance of the linearised network's outputs is a sum of terms Σ_j v_j J_j(x) J_j(x′), in some basis."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.models.laplace.linearization import Linearization, Pieces
from dkgp.networks import Piece

_AT_ONCE = 2**21


class Term(NamedTuple):
    """One term's features at some rows.

    Attributes:
        variances: v. One number, which may be negative, or a value for each weight: `(outputs, inputs)` for a matrix.
    """

    piece: Piece
    variances: Tensor

    def own(self, bias: Tensor | None = None) -> Tensor:
        """Return each output's variance, `(n, c)`. For a matrix, `bias` is v for a bias that has the same gradients."""
        (gradients, inputs), v = self.piece, self.variances
        if inputs is None:
            return _weighted_squares(gradients[:, :, 0], v)
        if self.piece.positions > 1:
            parts = linalg.blocks(len(inputs), _AT_ONCE // (gradients.shape[1] * self.piece.size))
            found = torch.cat([Term(self.piece.take(part).dense(), v).own() for part in parts])
            return found if bias is None else found + _weighted_squares(gradients.sum(2), bias)
        squares = inputs[:, 0].square()
        reach = linalg.times(squares, v.T) if v.ndim else v * squares.sum(1, keepdim=True)
        reach = reach if bias is None else reach.add_(bias)
        if is_shared(gradients):
            return reach.expand(-1, gradients.shape[-1]) @ gradients[0, :, 0].square().T
        return gradients[:, :, 0].square().mul_(reach[:, None]).sum(-1)

    def between(self, other: "Term", batch: int) -> Tensor:
        """Return the float64 covariances `(b, n, c, m, c)` between these rows and others, each in b groups."""
        left, right, v = self.piece.double(), other.piece.double(), self.variances.double()
        if not v.ndim:
            left, right = matched(left, right)
            return v * left.batched((batch, -1)).gram(right.batched((batch, -1)), full=True)
        if left.inputs is None or max(left.positions, right.positions) > 1 or left.gradients.shape[1] == 1:
            left = Piece(left.dense().gradients * v.flatten())
            return left.batched((batch, -1)).gram(right.dense().batched((batch, -1)), full=True)
        (g, a), (h, b) = left.batched((batch, -1)), right.batched((batch, -1))
        assert a is not None
        assert b is not None
        reach = (a * b.transpose(1, 2)) @ v.T
        return torch.einsum("bnco,bnmdo->bncmd", g[..., 0, :], reach[..., None, :] * h[:, None, :, :, 0])


def matched(one: Piece, other: Piece) -> tuple[Piece, Piece]:
    """Return two pieces in the same form: both factored, or both dense."""
    one, other = one.cheapest(), other.cheapest()
    return (one.dense(), other.dense()) if one.inputs is None or other.inputs is None else (one, other)


def is_shared(gradients: Tensor) -> bool:
    """Whether all rows have the same gradients, as at the last layer."""
    return len(gradients) > 1 and gradients.stride(0) == 0


def _weighted_squares(values: Tensor, v: Tensor) -> Tensor:
    if is_shared(values):
        return _weighted_squares(values[:1], v).expand(len(values), -1)
    return values.square() @ v.flatten() if v.ndim else v * values.square().sum(-1)


class Covariance(ABC):
    """The posterior covariance of the weights: the inverse of H / factor + diag(precisions)."""

    @abstractmethod
    def terms(self, pieces: Pieces) -> list[Term]:
        """Return the terms of the outputs' covariance for a chunk of rows."""

    def own(self, pieces: Pieces) -> Iterator[Tensor]:
        """Yield the parts of each output's variance `(n, c)`. Only the last can be negative."""
        return (term.own() for term in self.terms(pieces))

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw changes of the weights, `(count, size)` for each tensor."""


class Curvature(ABC):
    """The generalised Gauss-Newton matrix (GGN) H in some structure.

    Attributes:
        missed: The part of its trace that a subspace leaves out.
    """

    missed: float = 0.0

    @abstractmethod
    def log_det(self, ratios: Tensor) -> Tensor:
        """Return log det(I + H diag(1 / ratios)), differentiably, for one ratio `()` or one for each tensor."""

    @abstractmethod
    def trace(self) -> float:
        """Return the trace of the part of H that this structure holds."""

    @abstractmethod
    def covariance(self, linearization: Linearization, precisions: Tensor, factor: float) -> Covariance:
        """Return the weights' covariance, given a prior precision for each tensor and a factor on the noise."""
