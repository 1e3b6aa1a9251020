"""The GGN pass: one pass over the data, for the generalised Gauss-Newton matrix H = Σ Jᵀ Sᵀ S J and the likelihood."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.stream import Batch, Data
from dkgp.models.laplace.heads import Head, Misfit
from dkgp.models.laplace.linearization import Linearization, Pieces


class Chunk(NamedTuple):
    """The pieces of S J for some rows.

    Attributes:
        pieces: The piece of each weight tensor.
        weights: The rows' weights, which S has already taken in. They are `None` where the same rows came before, with
            other directions.
    """

    pieces: Pieces
    weights: Tensor | None


class GGNPass:
    """The pieces of the GGN, a chunk of rows at a time. Iterating makes one pass over the data.

    Args:
        linearization: The network and its weight subset.
        head: The likelihood, which gives S.
        data: The rows.
        directions: If fewer than the rows of S, S gives way to this many random sums of its rows. H is then unbiased.

    Attributes:
        misfit: The log likelihood of the last whole pass.
    """

    def __init__(self, linearization: Linearization, head: Head, data: Data, directions: int) -> None:
        self.linearization, self.head, self.data = linearization, head, data
        self._rank = head.n_classes - 1 if head.is_classifier else linearization.n_outputs
        self.directions, self.misfit = min(directions, self._rank), Misfit()

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks("as fits")

    def chunks(self, grouping: Literal["together", "as fits", "singly"]) -> Iterator[Chunk]:
        """Make one pass, with a chunk's directions grouped that way. Singly they need no copy, so more rows fit."""
        own, total, generator = self.linearization, Misfit(), torch.Generator().manual_seed(0)
        held = 1 if grouping == "singly" else self.directions
        for batch in self.data.chunks(lambda x: own.rows_at_once(x, held)):
            rows, signs = len(batch.y), None
            self._require_roots(rows)
            y = self.head.targets(batch.y.to(own.device), rows)
            weights = y.new_ones(rows, dtype=torch.float64) if batch.weights is None else batch.weights.to(own.device)
            if self.directions < self._rank:
                signs = 2.0 * torch.randint(2, (rows, self.directions, self._rank), generator=generator) - 1
            fitting = own.direction_blocks(batch.x, self.directions)
            groups = fitting if grouping == "as fits" else linalg.blocks(self.directions, held)
            outputs, each = own.in_groups(batch.x, partial(self._roots, batch, weights, signs), groups)
            yield from (Chunk(pieces, None if i else weights) for i, pieces in enumerate(each))
            total += self.head.misfit(outputs, y, batch, weights)
        self.misfit = Misfit(*self.data.total(total.constant, total.count, total.squares))

    def require_room(self, singly: bool) -> None:
        """Refuse now what a pass would refuse, with its directions singly or not."""
        own, held = self.linearization, 1 if singly else self.directions
        self._require_roots(len(next(iter(self.data.chunks(lambda x: own.rows_at_once(x, held)))).y))

    def _require_roots(self, rows: int) -> None:
        """Refuse rows whose S cannot fit. It is a square for each row, which for classes is made through one copy."""
        count, classes = self.linearization.n_outputs, self.head.is_classifier
        linalg.require_memory(
            8 * (1 + classes) * rows * count**2,
            self.linearization.device,
            f"The curvature of {count:,} {'classes' if classes else 'outputs'}, on {rows:,} rows at once,",
            "Merge rare classes." if classes else "Fit fewer outputs at a time.",
        )

    def _roots(self, batch: Batch, weights: Tensor, signs: Tensor | None, outputs: Tensor) -> Tensor:
        roots = self.head.ggn_roots(outputs, batch, weights)
        return roots if signs is None else signs.to(roots) @ roots / math.sqrt(self.directions)
