"""The full GGN."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.models.laplace.ggn import GGNPass
from dkgp.models.laplace.linearization import Linearization, Pieces
from dkgp.models.laplace.terms import Covariance, Curvature, Term
from dkgp.networks import Piece


@dataclass(frozen=True, eq=False)
class Full(Curvature):
    """The full GGN.

    Attributes:
        matrix: H, `(weights, weights)`.
        sizes: The number of weights in each tensor.
    """

    matrix: Tensor
    sizes: list[int]

    def __post_init__(self) -> None:
        if sum(map(abs, self.sizes)) != len(self.matrix):
            raise ValueError(f"A matrix of side {len(self.matrix)} is not that of tensors of these sizes.")

    @cached_property
    def _spectrum(self) -> Tensor:
        return torch.linalg.eigvalsh(self.matrix).clamp_min(0)

    def _each(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(torch.tensor(self.sizes, device=values.device))

    def _factor(self, ratios: Tensor) -> Tensor:
        """Return the Cholesky factor of H + diag(ratios)."""
        return linalg.cholesky(self.matrix.diagonal_scatter(self.matrix.diagonal() + self._each(ratios)))[0]

    def log_det(self, ratios: Tensor) -> Tensor:
        if not ratios.ndim:
            return (self._spectrum / ratios).log1p().sum()
        return 2 * self._factor(ratios).diagonal().log().sum() - self._each(ratios).log().sum()

    def trace(self) -> float:
        return self.matrix.trace().item()

    def covariance(self, linearization: Linearization, precisions: Tensor, factor: float) -> Covariance:
        lower = self._factor(precisions * factor)
        root = linalg.invert_triangle(lower).mul_(factor**0.5)
        columns = linearization.split(root)
        return _Root({name: part.to(linearization.precision).contiguous() for name, part in columns.items()})


@dataclass(frozen=True, eq=False)
class _Root(Covariance):
    """Rᵀ R, where R is lower triangular, and is held by the columns of each tensor."""

    columns: dict[str, Tensor]

    def terms(self, pieces: Pieces) -> list[Term]:
        first, *others = pieces
        total, done = pieces[first].times(self.columns[first]), pieces[first].size
        for name in others:
            total[..., done:] += pieces[name].times(self.columns[name][done:])
            done += pieces[name].size
        return [Term(Piece(total[:, :, None]), total.new_ones(()))]

    def draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        first = next(iter(self.columns.values()))
        normal = standard_normal(count, len(first), like=first, generator=generator)
        return {name: normal @ part for name, part in self.columns.items()}


def full(ggn: GGNPass) -> Full:
    """Return the full GGN. It is summed in float64, whatever the network's precision."""
    own, sizes = ggn.linearization, list(ggn.linearization.sizes.values())
    matrix = torch.zeros(own.n_weights, own.n_weights, dtype=torch.float64, device=own.device)
    spans = [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    for pieces, _ in ggn:
        flat = [(piece.dense() if piece.positions > 1 else piece).double() for piece in pieces.values()]
        for i, j in itertools.combinations_with_replacement(range(len(flat)), 2):
            flat[i].add_outer(flat[j], matrix[spans[i], spans[j]])
    ggn.data.reduce(matrix)
    return Full(matrix.triu_().add_(matrix.triu(1).T), sizes)
