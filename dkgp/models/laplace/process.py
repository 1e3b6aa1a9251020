"""The linearised network as a Gaussian process over its c outputs, in the outputs' own units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.linalg.assembly import assemble
from dkgp.models.laplace.linearization import Linearization
from dkgp.models.laplace.terms import Covariance, Term
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs
from dkgp.predictive.limits import require_paths

# A tile of a covariance has at most this side, and multiplies out at most this many numbers.
_TILE_SIDE, _TILE_NUMBERS = 1024, 2**24


class Points(NamedTuple):
    """Points `(*batch, size)`, held as flat rows."""

    rows: Inputs
    batch: tuple[int, ...]
    size: int

    def places(self, batch: tuple[int, ...]) -> Tensor:
        """Return the indices `(entries, size)` of the rows, for each entry of a batch that they broadcast to."""
        index = torch.arange(inputs.count(self.rows)).view(*self.batch, self.size)
        return index.expand(*batch, self.size).reshape(-1, self.size)

    def take(self, part: slice) -> "Points":
        """Return a slice of each entry's points."""
        places = self.places(self.batch)[:, part]
        return Points(inputs.take(self.rows, places.flatten()), self.batch, places.shape[1])

    def flat(self) -> "Points":
        """Return all the points, with no batch."""
        return Points(self.rows, (), inputs.count(self.rows))

    def shaped(self, values: Tensor) -> Tensor:
        """Reshape values for the flat rows to `(*batch, size, ...)`."""
        return values.reshape(*self.batch, self.size, *values.shape[1:])


@dataclass(frozen=True, eq=False)
class Linearized:
    """The linearised network as a GP. Values are `(..., m, c)`, and covariances are indexed by point · c + output."""

    linearization: Linearization
    weights: Covariance

    def mean(self, x: Points) -> Tensor:
        """Return the mean, which is the network's outputs."""
        return x.shaped(self.linearization.outputs(x.rows))

    def moments(self, x: Points) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance."""
        own = self.linearization
        both = x.shaped(linalg.in_rows(map(self._moments, own.chunks(x.rows, own.n_outputs)), inputs.count(x.rows)))
        return both[..., 0], both[..., 1]

    def _moments(self, rows: Inputs) -> Tensor:
        (outputs, groups), variances = self.linearization.each_output(rows), []
        for pieces in groups:
            *others, last = self.weights.own(pieces)
            before = sum(others, torch.zeros_like(last)).double()
            variances.append(torch.maximum(before + last, 1e-15 * before.detach() + 1e-300))
        inputs.require_finite(variance := torch.cat(variances, 1), "gradients")
        return torch.stack([outputs, variance], -1)

    def covariance(self, a: Points, b: Points) -> Tensor:
        """Return the covariance `(..., n · c, m · c)` between two sets of points."""
        own, count = self.linearization, self.linearization.n_outputs
        if b.batch and not a.batch:
            return self.covariance(a, b.flat()).unflatten(1, (*b.batch, -1)).movedim(0, -2)
        batch = linalg.broadcast(a.batch, b.batch)

        def terms_of(x: Points) -> Callable[[slice, slice], tuple[list[Term], int]]:
            def terms(entries: slice, part: slice) -> tuple[list[Term], int]:
                places = x.places(batch)[entries, part]
                return self.weights.terms(own.pieces(inputs.take(x.rows, places.flatten()))), len(places)

            return terms

        def tile(left: tuple[list[Term], int], right: tuple[list[Term], int]) -> list[Tensor]:
            each = (one.between(other, left[1]) for one, other in zip(left[0], right[0], strict=True))
            return [sum(each, next(each)).flatten(3).flatten(1, 2)]

        fitting = _TILE_NUMBERS // count // own.widest
        rows = min(own.rows_at_once(a.rows, count), own.rows_at_once(b.rows, count), fitting)
        side = max(1, min(rows, _TILE_SIDE // count))
        most = min(rows // max(a.size, b.size), side**2 // (a.size * b.size)), side, side
        (found,) = assemble(terms_of(a), terms_of(b), tile, (batch.numel(), a.size, b.size), most, a is b, count)
        return found.reshape(*batch, *found.shape[1:])

    def paths(self, count: int, generator: torch.Generator) -> Callable[[Points], Tensor]:
        """Draw random functions, with values `(..., m, c, count)`. Each is the linear model with its weights drawn."""
        own = self.linearization
        kept = own.precision.itemsize * own.n_weights
        require_paths(count, kept, 16 * own.n_weights - kept, own.device)
        draws = {name: draw.to(own.precision) for name, draw in self.weights.draw(count, generator).items()}

        def chunk(rows: Inputs) -> Tensor:
            (outputs, groups), changes = own.each_output(rows), []
            for pieces in groups:
                each = (piece.times(draws[name]).double() for name, piece in pieces.items())
                changes.append(sum(each, next(each)))
            return outputs[..., None] + torch.cat(changes, 1)

        return lambda x: x.shaped(linalg.in_rows(map(chunk, own.chunks(x.rows, own.n_outputs)), inputs.count(x.rows)))
