"""The GGN pass: one pass over the data, for the generalised Gauss-Newton matrix H = Σ Jᵀ Sᵀ S J and the likelihood."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data.stream import Batch, Data
from dkgp.models.laplace.heads import Head, Misfit
from dkgp.models.laplace.linearization import Linearization, Pieces

# The most entries of S in a chunk of rows that each have many labels.
_MOST_ROOTS = 2**24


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
        by_sequence: Whether rows are tokens, and each of those sums runs over all the tokens of a sequence.

    Attributes:
        misfit: The log likelihood of the last whole pass.
    """

    def __init__(
        self, linearization: Linearization, head: Head, data: Data, directions: int, by_sequence: bool = False
    ) -> None:
        self.linearization, self.head, self.data, self.by_sequence = linearization, head, data, by_sequence
        self.directions, self.misfit = directions if by_sequence else min(directions, head.rank), Misfit()

    @property
    def n_rows(self) -> int:
        """About how many rows the pieces of a whole pass have."""
        return self.data.n_sequences if self.by_sequence else self.data.n_rows

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks("as fits")

    def chunks(self, grouping: Literal["together", "as fits", "singly"]) -> Iterator[Chunk]:
        """Make one pass, with a chunk's directions grouped that way. Singly they need no copy, so more rows fit."""
        own, total, generator = self.linearization, Misfit(), torch.Generator().manual_seed(0)
        held = 1 if grouping == "singly" else self.directions
        for batch in self._batches(held):
            rows, signs = len(batch.y), None
            self._require_roots(rows)
            y = self.head.targets(batch.y.to(own.device), rows)
            weights = y.new_ones(rows, dtype=torch.float64) if batch.weights is None else batch.weights.to(own.device)
            if self.by_sequence or self.directions < self.head.rank:
                signs = 2.0 * torch.randint(2, (rows, self.directions, self.head.rank), generator=generator) - 1
            fitting = own.direction_blocks(batch.x, self.directions, self.by_sequence)
            groups = fitting if grouping == "as fits" else linalg.blocks(self.directions, held)
            outputs, each = own.in_groups(
                batch.x, partial(self._roots, batch, weights, signs), groups, self.by_sequence
            )
            yield from (Chunk(pieces, None if i else weights) for i, pieces in enumerate(each))
            total += self.head.misfit(outputs, y, batch, weights)
        self.misfit = Misfit(*self.data.total(total.constant, total.count, total.squares))

    def require_room(self, singly: bool) -> None:
        """Refuse now what a pass would refuse, with its directions singly or not."""
        self._require_roots(len(next(self._batches(1 if singly else self.directions)).y))

    def _batches(self, held: int) -> Iterator[Batch]:
        own, has_labels = self.linearization, self.head.is_classifier and not self.head.has_one_label
        most = max(1, _MOST_ROOTS // own.n_outputs**2) if has_labels else sys.maxsize
        return self.data.chunks(lambda x: min(most, own.rows_at_once(x, held, self.by_sequence)))

    def _require_roots(self, rows: int) -> None:
        """Refuse rows whose S cannot fit. It is a square for each row, which for classes is made through one copy."""
        count, classes = self.linearization.n_outputs, self.head.has_one_label
        linalg.require_memory(
            8 * (1 + classes) * rows * count**2,
            self.linearization.device,
            f"The curvature of {count:,} {'classes' if classes else 'outputs'}, on {rows:,} rows at once,",
            "Merge rare classes." if classes else "Fit fewer outputs at a time.",
        )

    def _roots(self, batch: Batch, weights: Tensor, signs: Tensor | None, outputs: Tensor) -> Tensor:
        roots = self.head.ggn_roots(outputs, batch, weights)
        return roots if signs is None else signs.to(roots) @ roots / math.sqrt(self.directions)
