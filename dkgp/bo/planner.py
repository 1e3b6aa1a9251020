"""One call of `ask`: choosing points in turn, first by a design and then by the acquisition function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dkgp.bo import fidelities, pools
from dkgp.bo.beliefs import Belief
from dkgp.bo.levels import Task
from dkgp.bo.region import Region
from dkgp.bo.space import SAME, Point
from dkgp.exceptions import ExhaustedError

if TYPE_CHECKING:
    from dkgp.bo.acquisition import Acquisition

# Within this share of each real range, two points are too close to be pending together.
_ALIKE = 1e-4
# A design point is the most remote of the first number of random points, and an exploring one of the second.
_COMPARED, _EXPLORED = 16, 1024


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
        self,
        region: Region,
        pool: pools.Pool | None,
        tried: Sequence[Point],
        pending: Sequence[Point],
        chooses_fidelity: bool,
    ) -> None:
        self._region, self._space, self._pool, self.pending = region, region.space, pool, list(pending)
        self._tried, self._waiting = self._space.codes(tried), self._space.codes(pending)
        self._chooses_fidelity, self._believed = chooses_fidelity, 0
        self._acquisition: Acquisition | None = None
        self._rows = [] if pool is None else region.contains(pool.numbers).nonzero()[:, 0].tolist()
        self._choices = region.everything if pool is None else pool.codes[self._rows]

    def require(self, count: int) -> None:
        """Raise `ExhaustedError` if there is a list of choices, and fewer than `count` of them are untried."""
        if self._choices is not None and (left := int(self._is_new(self._choices).sum())) < count:
            raise ExhaustedError(
                f"The {'space' if self._pool is None else 'pool'} is exhausted: {left} of its {len(self._choices)} "
                f"points are untried, with {len(self.pending)} pending, so {count} cannot be suggested. "
                f"{'Ask for fewer.' if left else 'See best for the result.'}"
            )

    def tests_transfer(self, n_initial: int) -> bool:
        """Whether the next point is from the design, as every second of a task's first is, in case others mislead."""
        column = next((i for i, one in enumerate(self._space.kinds) if isinstance(one, Task)), None)
        if column is None:
            return False
        count = int((torch.cat([self._tried, self._waiting])[:, column] == self._region.values[column]).sum())
        return count < n_initial and count % 2 == 1

    def add_from_design(self, seed: int, index: int, generator: torch.Generator) -> None:
        """Add a point of the initial design: that of a Sobol sequence, or else the most remote of a few random ones."""
        region, space = self._region, self._space
        if self._pool is None and not space.rules:
            engine = torch.quasirandom.SobolEngine(len(space.kinds), scramble=True, seed=seed).fast_forward(index)
            code = region.repaired(space.spread(engine.draw(1, dtype=torch.float64)))[0]
            if self._is_new(code) and (self._choices is None or not space.is_level.any()):
                return self._add(code, code[:, 0])
        codes = region.sample(_EXPLORED // 8, generator) if self._choices is None else self._choices
        few = (
            torch.rand(len(codes), generator=generator)
            .where(self._is_new(codes), -1)
            .topk(min(_COMPARED, len(codes)))
            .indices
        )
        self._add(codes, codes.new_full((len(codes),), -torch.inf).index_copy(0, few, self._room(codes[few])))

    def add_remote(self, generator: torch.Generator) -> None:
        """Add the point that is furthest from all others."""
        codes = self._region.sample(_EXPLORED, generator) if self._choices is None else self._choices
        self._add(codes, self._room(codes))

    def add_best(self, make: Callable[[torch.Generator], "Acquisition"], generator: torch.Generator) -> None:
        """Add the point with the highest score. `make` gives the acquisition function when that is first needed."""
        from dkgp.bo import search

        function = self._acquisition = self._acquisition or make(generator)
        function.believe(self._waiting[self._believed :])
        self._believed = len(self._waiting)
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
        index, level = int(values.argmax()), Point()
        if self._chooses_fidelity:
            taken = torch.cat([self._tried, self._waiting])
            index, level = fidelities.choose(self._space, codes, values, beliefs, taken, self._may_be_added)
        point = self._region.point(codes[index]) if self._pool is None else self._pool.points[self._rows[index]]
        self.pending.append(point | level)
        self._waiting = torch.cat([self._waiting, self._space.codes(self.pending[-1:])])

    def _may_be_added(self, codes: Tensor) -> Tensor:
        """Which codes are new, obey the rules, and are in any pool."""
        space, numbers = self._space, self._space.each("numbers", codes)
        found = (
            self._is_new(codes)
            & space.rules.obeyed(numbers)
            & (space.rules.inactive(numbers) == numbers.isnan()).all(1)
        )
        return found if self._pool is None else found & space.has_match(codes, self._pool.codes)
