"""The GGN's structures with a block for each tensor: diagonal, and KFAC (Martens & Grosse 2015)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.models.laplace.ggn import GGNPass
from dkgp.models.laplace.linearization import Linearization, Pieces
from dkgp.models.laplace.terms import Covariance, Curvature, Term, is_shared
from dkgp.networks import Piece

# A tensor that is not a matrix gets a whole block up to this size, and a diagonal beyond it.
_SMALL = 1024
# Larger factors of a float32 network stay in float32. Narrower ones are summed two rows abreast, which is faster.
_PRECISE_SIDE, _NARROW_SIDE = 256, 12


@dataclass(frozen=True, eq=False)
class Blockwise(Curvature):
    """A GGN that is diagonal once each tensor's outputs and inputs are rotated.

    Attributes:
        values: That diagonal: `(outputs, inputs)` for a matrix, and otherwise flat.
        left: The rotations of the outputs, or of a whole flat tensor, for those that have one.
        right: The rotations of the inputs.
    """

    values: dict[str, Tensor]
    left: dict[str, Tensor]
    right: dict[str, Tensor]

    def log_det(self, ratios: Tensor) -> Tensor:
        pairs = zip(self.values.values(), ratios.expand(len(self.values)), strict=True)
        return torch.stack([(values / ratio).log1p().sum() for values, ratio in pairs]).sum()

    def trace(self) -> float:
        return sum(values.sum().item() for values in self.values.values())

    def covariance(self, linearization: Linearization, precisions: Tensor, factor: float) -> Covariance:
        pairs = zip(self.values.items(), precisions, strict=True)
        variances = {name: (1 / (values / factor + p)).to(linearization.precision) for (name, values), p in pairs}
        return _Rotated(self, linearization.partners if self.right else {}, variances)

    def turn(self, name: str, piece: Piece) -> Piece:
        """Return a tensor's piece in the rotated basis."""
        inputs = None if piece.inputs is None else _turned(piece.inputs, self.right.get(name))
        return Piece(_turned(piece.gradients, self.left.get(name)), inputs)

    def turn_all(self, pieces: Pieces, partners: dict[str, str]) -> Pieces:
        """Return all the pieces in the rotated basis. A bias that has a partner shares its gradients."""
        turned = {name: self.turn(name, piece) for name, piece in pieces.items() if name not in partners}
        for name, matrix in partners.items():
            gradients = turned[matrix].gradients
            turned[name] = Piece(gradients if gradients.shape[2] == 1 else gradients.sum(2, keepdim=True))
        return turned


@dataclass(frozen=True, eq=False)
class _Rotated(Covariance):
    curvature: Blockwise
    partners: dict[str, str]
    variances: dict[str, Tensor]

    def terms(self, pieces: Pieces) -> list[Term]:
        turned = self.curvature.turn_all(pieces, self.partners)
        return [Term(turned[name], variances) for name, variances in self.variances.items()]

    def own(self, pieces: Pieces) -> Iterator[Tensor]:
        """Yield the variance of a layer at a time with its bias, so that each reuses the last one's temporaries."""
        biases = {matrix: self.variances[name] for name, matrix in self.partners.items()}
        for name, variances in self.variances.items():
            if name not in self.partners:
                yield Term(self.curvature.turn(name, pieces[name]), variances).own(biases.get(name))

    def draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        draws = {}
        for name, variances in self.variances.items():
            draw = variances.sqrt() * standard_normal(count, *variances.shape, like=variances, generator=generator)
            if name in self.curvature.right:
                draw = self.curvature.left[name] @ draw @ self.curvature.right[name].T
            elif name in self.curvature.left:
                draw = draw @ self.curvature.left[name].T
            draws[name] = draw.flatten(1)
        return draws


def _turned(values: Tensor, basis: Tensor | None) -> Tensor:
    if basis is None:
        return values
    return (values[:1] @ basis).expand_as(values) if is_shared(values) else linalg.times(values, basis)


def diagonal(ggn: GGNPass, basis: Blockwise | None = None) -> Blockwise:
    """Return the exact diagonal of the GGN, after the rotations of any `basis`."""
    own = ggn.linearization
    totals = own.split(torch.zeros(own.n_weights, dtype=torch.float64, device=own.device))
    for pieces, _ in ggn:
        for name, piece in (pieces if basis is None else basis.turn_all(pieces, own.partners)).items():
            totals[name] += piece.squares()
    ggn.data.reduce(*totals.values())
    shapes = {name: -1 if p.inputs is None else (-1, p.inputs.shape[-1]) for name, p in own.row.items()}
    values = {name: total.view(shapes[name]) for name, total in totals.items()}
    return Blockwise(values, {}, {}) if basis is None else replace(basis, values=values)


def kfac_sides(linearization: Linearization) -> list[int]:
    """Return the sides of all the KFAC factors."""
    pieces = [piece for name, piece in linearization.row.items() if name not in linearization.partners]
    matrices = [part.shape[-1] for piece in pieces if piece.inputs is not None for part in piece if part is not None]
    return matrices + [piece.size for piece in pieces if piece.inputs is None and piece.size <= _SMALL]


def kfac(ggn: GGNPass) -> Blockwise:
    """Return KFAC: B ⊗ A for each matrix, and B for its bias.

    A is the mean of a aᵀ over rows and positions, and B is the sum of g gᵀ.
    """
    own = ggn.linearization
    of_inputs: dict[str, Tensor] = {}
    of_outputs: dict[str, Tensor] = {}
    values: dict[str, Tensor] = {}
    counts = dict.fromkeys(own.sizes, 0.0)
    # The general path runs the network again for each group of directions.
    for pieces, weights in ggn.chunks("as fits" if own.general or own.is_padded else "singly"):
        for name, piece in pieces.items():
            if piece.inputs is None and piece.size > _SMALL and name not in own.partners:
                values[name] = values.get(name, 0) + piece.squares().double()
            elif name not in own.partners:
                _add_moment(of_outputs, name, piece.gradients)
            if piece.inputs is not None and weights is not None and own.is_padded:
                used = piece.gradients.any(3).any(1)
                _add_moment(of_inputs, name, piece.inputs[used])
                counts[name] += max(1, int(used.sum()))
            elif piece.inputs is not None and weights is not None:
                plain = bool((weights == 1).all())
                weighted = piece.inputs if plain else piece.inputs * weights.sqrt().to(piece.inputs)[:, None, None]
                _add_moment(of_inputs, name, weighted)
                counts[name] += weights.sum().item() * piece.positions
    ggn.data.reduce(*of_inputs.values(), *of_outputs.values(), *values.values())
    each = ggn.data.collect(counts)
    counts = {name: sum(one[name] for one in each) for name in counts}
    left, right = {}, {}
    for name in list(of_outputs):
        values[name], left[name] = _eigen(of_outputs.pop(name), own.precision)
    for name, matrix in own.partners.items():
        values[name], left[name] = values[matrix], left[matrix]
    for name in list(of_inputs):
        spectrum, right[name] = _eigen(of_inputs.pop(name), own.precision)
        values[name] = values[name].outer(spectrum / counts[name])
    return Blockwise({name: values[name] for name in own.sizes}, left, right)


def corrected_kfac(ggn: GGNPass) -> Blockwise:
    """Return KFAC's eigenvectors, with the GGN's exact diagonal in their basis (EKFAC; George et al. 2018).

    KFAC takes a row's positions to be unrelated. A graph's are so alike that it would miss much of the curvature.
    """
    return diagonal(ggn, kfac(ggn))


def _add_moment(totals: dict[str, Tensor], name: str, values: Tensor) -> None:
    rows = values.reshape(-1, side := values.shape[-1])
    if name not in totals:
        totals[name] = rows.new_zeros(side, side, dtype=torch.float64 if side <= _PRECISE_SIDE else None)
    if (abreast := math.gcd(len(rows), 2) if side <= _NARROW_SIDE else 1) > 1:
        wide = rows.reshape(-1, abreast * side)
        totals[name] += (wide.T @ wide).view(abreast, side, abreast, side).diagonal(0, 0, 2).sum(-1)
    elif totals[name].dtype == rows.dtype:
        totals[name].addmm_(rows.T, rows)
    else:
        totals[name] += rows.T @ rows


def _eigen(moment: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and vectors. Units that never fire are taken out first, or float32 would fail."""
    if not moment.isfinite().all():
        raise ValueError("network's gradients are NaN or infinite on some rows. Check its weights and the inputs.")
    live = moment.diagonal() > 0
    if live.all():
        values, vectors = torch.linalg.eigh(moment)
    else:
        values, vectors, index = moment.new_zeros(len(moment)), torch.eye(len(moment)).to(moment), live.nonzero()
        values[live], vectors[index, index.T] = torch.linalg.eigh(moment[index, index.T])
    return values.double().clamp_min(0), vectors.to(dtype)
