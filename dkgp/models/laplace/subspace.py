"""The GGN's structures H ≈ Bᵀ B with few rows in B, which are solved through B Bᵀ as a GP is.

For all the rows, B is the data's own S J, and this is the GP with the empirical tangent kernel (Khan et al. 2019).
On inducing points, H is projected onto the span of their Jacobians (Deng, Zhou & Zhu 2022). At low rank, B is a
randomised Nyström approximation (Tropp, Yurtsever, Udell & Cevher 2017). Kernel algebra is in float64.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.models.laplace.ggn import GGNPass
from dkgp.models.laplace.linearization import Linearization, Pieces
from dkgp.models.laplace.terms import Covariance, Curvature, Term
from dkgp.networks import Piece
from dkgp.networks.inputs import Inputs
from dkgp.networks.pieces import stacked

_AT_ONCE = 2**22
_SKETCH_PASSES = 3


@dataclass(frozen=True, eq=False)
class Subspace(Curvature):
    """A GGN Bᵀ B, where B is `mix` times the rows of some pieces.

    Attributes:
        rows: Each tensor's piece, in float64.
        mix: `None` stands for the identity.
    """

    rows: dict[str, tuple[Tensor, Tensor | None]]
    mix: Tensor | None = None
    missed: float = 0.0

    def products(self, pieces: Pieces, scales: Iterable[Tensor | float]) -> Tensor:
        """Return J diag(scales) Bᵀ, `(n, c, rank)`."""
        total = None
        for (name, own), scale in zip(self.rows.items(), scales, strict=True):
            gradients, inputs = pieces[name].double()
            part = _products(Piece(gradients * scale, inputs), Piece(*own))
            total = part if total is None else total.add_(part)
        assert total is not None
        return total if self.mix is None else total @ self.mix.T

    def _gram(self, name: str) -> Tensor:
        gram = _products(piece := Piece(*self.rows[name]), piece).flatten(0, 1)
        return gram if self.mix is None else self.mix @ gram @ self.mix.T

    @cached_property
    def _whole(self) -> Tensor:
        first, *others = self.rows
        return sum(map(self._gram, others), self._gram(first))

    @cached_property
    def _spectrum(self) -> Tensor:
        return torch.linalg.eigvalsh(self._whole).clamp_min(0)

    def _factor(self, ratios: Tensor) -> Tensor:
        """The Cholesky factor of I + B diag(1 / ratios) Bᵀ."""
        if not ratios.requires_grad and (ratios == ratios[0]).all():
            gram = self._whole / ratios[0]
        else:
            gram = sum((self._gram(name) / r for name, r in zip(self.rows, ratios, strict=True)), ratios.new_zeros(()))
        return linalg.cholesky(gram.diagonal_scatter(gram.diagonal() + 1))[0]

    def log_det(self, ratios: Tensor) -> Tensor:
        if not ratios.ndim:
            return (self._spectrum / ratios).log1p().sum()
        return 2 * self._factor(ratios).diagonal().log().sum()

    def trace(self) -> float:
        return self._whole.trace().item()

    def covariance(self, linearization: Linearization, precisions: Tensor, factor: float) -> Covariance:
        return _Reduced(self, 1 / precisions, linalg.Factor(self._factor(precisions * factor) * factor**0.5), factor)


@dataclass(frozen=True, eq=False)
class _Reduced(Covariance):
    """V − V Bᵀ (L Lᵀ)⁻¹ B V, where V is the prior's and L Lᵀ = B V Bᵀ + noise · I."""

    curvature: Subspace
    variances: Tensor
    lower: linalg.Factor
    noise: float

    def terms(self, pieces: Pieces) -> list[Term]:
        whole = {name for name, piece in pieces.items() if piece.positions > 1 and self.curvature.rows[name][1] is None}
        pieces = {name: (piece.dense() if name in whole else piece).double() for name, piece in pieces.items()}
        products = self.curvature.products(pieces, self.variances)
        whitened = self.lower.solve(products.flatten(0, 1).T).T.reshape(products.shape)
        prior = [Term(*pair) for pair in zip(pieces.values(), self.variances, strict=True)]
        return [*prior, Term(Piece(whitened[:, :, None]), whitened.new_tensor(-1.0))]

    def draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw from the prior, and correct the draws by Matheron's rule."""
        rows, mix = {name: Piece(*own) for name, own in self.curvature.rows.items()}, self.curvature.mix
        variances = dict(zip(rows, self.variances, strict=True))
        normal = partial(standard_normal, like=self.variances, generator=generator)
        prior = {name: variances[name].sqrt() * normal(count, piece.size) for name, piece in rows.items()}
        seen = torch.stack([piece.times(prior[name]) for name, piece in rows.items()]).sum(0)
        values = seen.flatten(0, 1) if mix is None else mix @ seen.flatten(0, 1)
        values = values + self.noise**0.5 * normal(*values.shape, like=values)
        amounts = self.lower.solve_transposed(self.lower.solve(values))
        amounts = (amounts if mix is None else mix.T @ amounts).reshape(seen.shape)
        return {name: prior[name] - variances[name] * piece.combined(amounts) for name, piece in rows.items()}


def _products(piece: Piece, known: Piece) -> Tensor:
    """Return the products J J′ᵀ `(n, c, m · k)` of a piece's Jacobian with that of the known rows."""
    if known.inputs is None:
        return piece.times(known.gradients.flatten(0, 2))
    per_row = piece.gradients.shape[1:3].numel() * known.gradients.shape[:3].numel()
    parts, whole = linalg.blocks(len(piece.gradients), _AT_ONCE // per_row), known.batched((1, -1))
    each = (piece.take(part).batched((1, -1)).gram(whole, full=True)[0].flatten(2) for part in parts)
    return linalg.in_rows(each, len(piece.gradients))


def _gathered(chunks: Iterable[Pieces]) -> dict[str, tuple[Tensor, Tensor | None]]:
    kept = [{name: piece.cheapest().double() for name, piece in pieces.items()} for pieces in chunks]
    return {name: (*stacked([pieces.pop(name) for pieces in kept]),) for name in list(kept[0])}


def held_for_each_row(linearization: Linearization, directions: int) -> int:
    """Return how many numbers the functional structure keeps for each row."""
    pieces = [Piece(g.expand(-1, directions, -1, -1), a) for g, a in linearization.row.values()]
    return sum(piece.held if piece.is_cheaper_apart else directions * piece.size for piece in pieces)


def functional(ggn: GGNPass) -> Subspace:
    """Return the exact GGN in function space, as the rows of S J."""
    rows = _gathered(chunk.pieces for chunk in ggn.chunks("together"))
    if ggn.data.n_shards > 1:
        rows = _gathered({name: Piece(*own) for name, own in shard.items()} for shard in ggn.data.collect(rows))
    return Subspace(rows)


def inducing(ggn: GGNPass, points: list[Inputs]) -> Subspace:
    """Return the GGN of all rows, projected onto the span of the inducing points' Jacobians."""
    own = ggn.linearization
    span = Subspace(_gathered(own.pieces(x) for rows in points for x in own.chunks(rows, own.n_outputs)))
    basis = ggn.data.once(lambda: _inverse_root(span._whole, 1e-11))
    span, trace = Subspace(span.rows, basis.T), 0.0
    projected = basis.new_zeros(basis.shape[1], basis.shape[1])
    for pieces, _ in ggn:
        features = span.products(pieces, [1.0] * len(pieces)).flatten(0, 1)
        projected.addmm_(features.T, features)
        trace += _trace(pieces)
    ggn.data.reduce(projected)
    (trace,), (values, vectors) = ggn.data.total(trace), torch.linalg.eigh(projected)
    mix = values.clamp_min(0).sqrt()[:, None] * (basis @ vectors).T
    return Subspace(span.rows, mix, max(0.0, trace - projected.trace().item()))


def low_rank(ggn: GGNPass, rank: int) -> Subspace:
    """Return a low-rank GGN with nearly its largest eigenvalues, from a few passes of subspace iteration."""
    own, like = ggn.linearization, torch.zeros((), dtype=torch.float64, device=ggn.linearization.device)
    generator = torch.Generator().manual_seed(0)
    image = standard_normal(min(rank, own.n_weights), own.n_weights, like=like, generator=generator)
    for _ in range(_SKETCH_PASSES):
        basis, trace = torch.linalg.qr(image.T)[0].T, 0.0
        vectors = {name: part.contiguous() for name, part in own.split(basis).items()}
        totals = own.split(image.zero_())
        for pieces, _ in ggn:
            pieces = {name: piece.double() for name, piece in pieces.items()}
            seen = torch.stack([piece.times(vectors[name]) for name, piece in pieces.items()]).sum(0)
            for name, piece in pieces.items():
                totals[name] += piece.combined(seen)
            trace += _trace(pieces)
        ggn.data.reduce(image)
    (trace,) = ggn.data.total(trace)
    rows = _inverse_root(basis @ image.T, 1e-14).T @ image
    held = {name: (part[:, None, None].contiguous(), None) for name, part in own.split(rows).items()}
    return Subspace(held, None, max(0.0, trace - rows.square().sum().item()))  # type: ignore[arg-type]


def _trace(pieces: Pieces) -> float:
    return sum(Term(piece, piece.gradients.new_ones(())).own().double().sum().item() for piece in pieces.values())


def _inverse_root(gram: Tensor, least: float) -> Tensor:
    """Columns R with Rᵀ G R = I, leaving out directions below a share of the largest. There is always one."""
    values, vectors = torch.linalg.eigh((gram + gram.T) / 2)
    kept = values >= least * values[-1]
    return vectors[:, kept] * values[kept].clamp_min(1e-300).rsqrt() if kept.any() else 0 * vectors[:, :1]
