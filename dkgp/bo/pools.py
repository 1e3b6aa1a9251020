"""Scoring a pool of candidates: all of it, or a shortlist where pool and history are both very large."""

from collections.abc import Callable

import torch
from torch import Tensor

from dkgp.bo.space import Space

# A pool is scored exhaustively while its rows times the number of results are at most this many.
_MOST_PAIRS = 2**28
_RANDOM, _NEAR, _CENTERS, _ROUNDS = 768, 48, 4, 3
# Beyond that, the default surrogate's hyperparameters come from this many results, and noisy improvement is measured
# against this many of the best.
FITTED_RESULTS, BASELINE_RESULTS = 300, 32


def needs_shortlist(pool: Tensor | None, results: int) -> bool:
    """Whether the pool and the history are so large that scoring all of the pool would take minutes."""
    return pool is not None and len(pool) * results > _MOST_PAIRS


def scores(
    score: Callable[[Tensor], Tensor], space: Space, pool: Tensor, untried: Tensor, incumbents: Tensor, results: int
) -> Tensor:
    """A score for each of the pool's codes; −∞ for those that a shortlist leaves out.

    The shortlist starts with evenly spaced untried rows and with those nearest to the best results. Each round then
    adds the rows nearest to the best scores so far.

    Args:
        score: From codes `(n, dimensions)` to scores `(n,)`.
        space: The dimensions.
        pool: The codes of the candidates.
        untried: Which of them may be suggested.
        incumbents: The codes of the best results.
        results: How many results there are.
    """
    if not needs_shortlist(pool, results):
        return score(pool)
    values, left, centers = pool.new_full((len(pool),), -torch.inf), untried.clone(), incumbents[:_CENTERS]

    def add(rows: Tensor) -> None:
        if len(rows):
            values[rows], left[rows] = score(pool[rows]).to(values), False

    rows, stride = left.nonzero()[:, 0], max(1, int(left.sum()) // _RANDOM)
    add(rows[results % stride :: stride])
    for _ in range(_ROUNDS):
        for center in centers:
            distances = space.distances_to_nearest(pool, center[None]).where(left, torch.inf)
            add(distances.topk(min(_NEAR, int(left.sum())), largest=False).indices)
        centers = pool[values.topk(min(_CENTERS, len(pool))).indices]
    return values
