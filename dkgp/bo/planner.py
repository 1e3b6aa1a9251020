"""One call of `ask`: choosing points in turn, first by a design and then by the acquisition function."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dkgp.bo import fidelities, pools
from dkgp.bo.beliefs import Belief
from dkgp.bo.region import Region
from dkgp.bo.space import SAME, Point
from dkgp.exceptions import ExhaustedError

if TYPE_CHECKING:
    from dkgp.bo.acquisition import Acquisition

P = dict(design=16, compared=64, patience=1.0, power=1.0, bias=0.0)
# Within this share of each real range, two points are too close to be pending together.
_ALIKE = 1e-4
_EXPLORED = 1024


class Planner:
    """Adds suggestions to `pending`, one at a time.

    Args:
        region: Where they may lie.
        pool: The caller's candidates, if any.
        tried: The points that must not be suggested again.
        pending: The points that await results.
        chooses_fidelity: Whether a suggestion may have a cheaper level than the region's.
    """

    def __init__(
        self, region: Region, pool: pools.Pool | None, tried: Sequence[Point], pending: Sequence[Point], chooses_fidelity: bool
    ) -> None:
        self._region, self._space, self._pool, self.pending = region, region.space, pool, list(pending)
        self._tried, self._waiting = self._space.codes(tried), self._space.codes(pending)
        self._chooses_fidelity, self._acquisition = chooses_fidelity, None
        self._rows = None if pool is None else region.contains(pool.numbers).nonzero()[:, 0]
        self._choices = region.everything if pool is None else pool.codes[self._rows]

    def require(self, count: int) -> None:
        """Raise `ExhaustedError` if there is a list of choices, and fewer than `count` of them are untried."""
        if self._choices is not None and (left := int(self._is_new(self._choices).sum())) < count:
            raise ExhaustedError(
                f"The {'space' if self._pool is None else 'pool'} is exhausted: {left} of its {len(self._choices)} "
                f"points are untried, with {len(self.pending)} pending, so {count} cannot be suggested. "
                f"{'Ask for fewer.' if left else 'See best for the result.'}"
            )

    def add_from_design(self, seed: int, index: int, generator: torch.Generator) -> None:
        """Add a point of the initial design: that of a Sobol sequence, or else the most remote of a few random ones."""
        region, space = self._region, self._space
        if self._pool is None and not space.rules:
            engine = torch.quasirandom.SobolEngine(len(space.kinds), scramble=True, seed=seed).fast_forward(index)
            code = region.repaired(space.spread(engine.draw(1, dtype=torch.float64)))[0]
            if self._is_new(code) and (self._choices is None or not space.is_level.any()):
                return self._add(code, code[:, 0])
        codes = region.sample(_EXPLORED // 8, generator) if self._choices is None else self._choices
        few = torch.rand(len(codes), generator=generator).where(self._is_new(codes), -1).topk(min(P["design"], len(codes))).indices
        self._add(codes, codes.new_full((len(codes),), -torch.inf).index_copy(0, few, self._room(codes[few])))

    def add_remote(self, generator: torch.Generator) -> None:
        """Add the point that is furthest from all others."""
        codes = self._region.sample(_EXPLORED, generator) if self._choices is None else self._choices
        self._add(codes, self._room(codes))

    def add_best(self, make: Callable[[], "Acquisition"], generator: torch.Generator) -> None:
        """Add the point with the highest score. `make` is called for the acquisition function when it is first needed."""
        from dkgp.bo import search

        if (function := self._acquisition) is None:
            function = self._acquisition = make()
            function.believe(self._waiting)
        else:
            function.believe(self._waiting[-1:])
        if (codes := self._choices) is None:
            codes, values = search.maximize(function, self._region, generator)
        else:
            score = partial(search.scores, function)
            values = pools.scores(score, self._space, codes, self._is_new(codes), function.incumbents, len(self._tried))
        scored = self._is_new(codes) & (values > -torch.inf)  # a shortlist leaves most of a pool out
        if (safe := scored.masked_scatter(scored, function.is_safe(codes[scored]))).any():
            values = values.where(safe, -torch.inf)
        self._add(codes, values, function.beliefs)

    def _room(self, codes: Tensor) -> Tensor:
        taken = torch.cat([self._tried, self._waiting])
        return self._space.distances_to_nearest(codes, taken) if len(taken) else codes.new_zeros(len(codes))

    def _is_new(self, codes: Tensor) -> Tensor:
        alike = _ALIKE if self._pool is None else SAME
        return ~(self._space.has_match(codes, self._tried) | self._space.has_match(codes, self._waiting, alike))

    def _add(self, codes: Tensor, values: Tensor, beliefs: Sequence[Belief] = ()) -> None:
        """Add the new point with the highest value, or one of the best at a cheaper fidelity."""
        if not (allowed := self._is_new(codes)).any():
            raise ExhaustedError("The space is all but exhausted: no untried point was found. See best for the result.")
        values = values.nan_to_num(0).where(allowed, -torch.inf)
        index, level = self._with_fidelity(codes, values, beliefs) if self._chooses_fidelity else (int(values.argmax()), {})
        point = self._region.point(codes[index]) if self._pool is None else self._pool.points[self._rows[index]]
        self.pending.append(point | level)
        self._waiting = torch.cat([self._waiting, self._space.codes(self.pending[-1:])])

    def _with_fidelity(self, codes: Tensor, values: Tensor, beliefs: Sequence[Belief]) -> tuple[int, Point]:
        """The row and the level with the highest score for its cost. Without beliefs, the best row's cheapest level."""
        space, column = self._space, self._space.fidelity
        fidelity, rows = space.kinds[column], values.topk(min(P["compared"] if beliefs else 1, len(values))).indices
        best, found = values[rows[0]].item() * bool(beliefs), (int(rows[0]), {})
        if beliefs and self._spent_since_target() >= P["patience"] * fidelity.costs[fidelity.target]:
            return found
        for index, (level, cost) in enumerate(fidelity.costs.items()):
            if cost >= fidelity.costs[fidelity.target]:
                continue
            cheaper = codes[rows].index_fill(1, torch.tensor(column), index)
            numbers = space.each("numbers", cheaper)
            possible = space.rules.obeyed(numbers) & (space.rules.inactive(numbers) == numbers.isnan()).all(1)
            possible &= self._is_new(cheaper) & (self._pool is None or space.has_match(cheaper, self._pool.codes))
            scores = values[rows] + P["power"] * fidelities.log_shares(beliefs, codes[rows], cheaper) + P["bias"] if beliefs else values.new_zeros(1)
            score, row = (scores + math.log(fidelity.costs[fidelity.target] / cost)).where(possible, -torch.inf).max(0)
            if score > best:
                best, found = score.item(), (int(rows[row]), {space.names[column]: level})
        return found

    def _spent_since_target(self) -> float:
        """The cost of the cheaper evaluations since the last one at full fidelity."""
        fidelity = self._space.kinds[self._space.fidelity]
        levels = fidelity.values(torch.cat([self._tried, self._waiting])[:, self._space.fidelity].flip(0))
        return sum(fidelity.costs.get(level, 0) for level in itertools.takewhile(lambda one: one != fidelity.target, levels))
