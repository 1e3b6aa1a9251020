"""Choosing inducing points, or Nyström landmarks, by randomly pivoted Cholesky."""

from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.evaluation import cross, diagonal

_BLOCK = 192
# A point counts as explained once its residual variance is below this share of its prior variance.
_EXPLAINED = 1e-11
# A pivot is rejected if earlier pivots of its block leave less than this share of its residual variance.
_STILL_NEW = 0.25


class Landmarks(NamedTuple):
    """The chosen candidates' positions `(m,)`, and rows F `(m, n)` with FᵀF ⪯ k(candidates, candidates)."""

    index: Tensor  # type: ignore[assignment]
    rows: Tensor

    @property
    def lower(self) -> Tensor:
        """The Cholesky factor of the chosen points' kernel matrix."""
        return self.rows[:, self.index].triu_().T


@torch.no_grad()
def choose_landmarks(
    kernel: gpytorch.kernels.Kernel, candidates: Tensor, count: int, generator: torch.Generator, enough: float = 0.0
) -> Landmarks:
    """Up to `count` of the candidates, by randomly pivoted Cholesky (Chen, Epperly, Tropp & Webber 2022).

    Each is drawn in proportion to the variance that those before it leave unexplained. That follows the data's
    density and its gaps, is not led astray by outliers, and never takes a point twice. It ends early once
    everything is explained, or the mean variance left is below `enough`.
    """
    prior = diagonal(kernel, candidates)
    left, count = prior.clone(), min(count, len(candidates))
    rows, chosen = candidates.new_empty(count, len(candidates)), [candidates.new_zeros(0, dtype=torch.long)]
    done = 0
    while done < count:
        odds = left * (left > _EXPLAINED * prior)
        if not odds.any() or (done and odds.mean() < enough):
            break
        draws = min(_BLOCK, int(odds.count_nonzero()))
        picks = torch.multinomial(odds.to(generator.device), draws, generator=generator).to(odds.device)
        known = rows[:done, picks]
        block = cross(kernel, candidates[picks], candidates[picks]) - known.T @ known
        left[picks] = torch.minimum(left[picks], block.diagonal())
        kept, lower = _thin(block, _EXPLAINED * prior[picks], count - done)
        if not kept:
            continue
        fresh = cross(kernel, candidates[picks[kept]], candidates).addmm_(known[:, kept].T, rows[:done], alpha=-1)
        fresh = torch.linalg.solve_triangular(lower, fresh, upper=False)
        rows[done : done + len(kept)] = fresh
        left -= fresh.square().sum(0)
        left[picks[kept]] = 0
        chosen.append(picks[kept])
        done += len(kept)
    return Landmarks(torch.cat(chosen), rows[:done])


def _thin(block: Tensor, least: Tensor, most: int) -> tuple[list[int], Tensor]:
    """Cholesky-factorise a small block in order, skipping redundant rows. Return the kept rows and their factor."""
    thresholds = torch.maximum(_STILL_NEW * block.diagonal(), least).tolist()
    kept: list[int] = []
    columns = torch.zeros_like(block)
    for i, threshold in enumerate(thresholds):
        if len(kept) < most and block[i, i] > threshold:
            columns[i] = block[i] / block[i, i].sqrt()
            block.addr_(columns[i], columns[i], alpha=-1)
            kept.append(i)
    return kept, columns[kept][:, kept].T
