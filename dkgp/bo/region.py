"""The points that may be suggested: those that obey the rules, and have the values that are held fixed."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.bo import feasibility
from dkgp.bo.levels import Levels
from dkgp.bo.rules import Rule
from dkgp.bo.space import Point, Space

# A finite region of up to this many points is scored exhaustively.
ENUMERATED = 4096
# If fewer of a sample than this can be repaired, as many more come from an exact solver, with others around them.
_ENOUGH = 8
# A result may miss a linear rule or a fixed value by this share, and still count as meeting it.
_ROUNDING = 0.02


class Region:
    """The part of a space that one call of `ask` searches. The task and the fidelity are the targets, unless fixed.

    Attributes:
        is_fixed: Which columns are held.
        is_tied: Which of the others are in a linear rule, or are counted by one.
    """

    def __init__(self, space: Space, fixed: Point | None = None) -> None:
        self.space, self.fixed = space, space.targets | (fixed or {})
        self.is_fixed = torch.tensor([name in self.fixed for name in space.names])
        values = [self.fixed.get(name, math.nan) for name in space.names]
        held = zip(space.kinds, values, self.is_fixed, strict=True)
        values = [one.index(value) if is_held and isinstance(one, Levels) else value for one, value, is_held in held]
        self.values = torch.tensor(values, dtype=torch.float64)
        ranges = [(0, one.size - 1) if isinstance(one, Levels) else (one.low, one.high) for one in space.kinds]
        self._low, self._high = torch.tensor(ranges, dtype=torch.float64).T
        self.is_tied = space.rules.weights.any(0)
        for _, columns in space.rules.counted:
            self.is_tied[columns] = True
        self.is_tied &= ~self.is_fixed

    def contains(self, numbers: Tensor) -> Tensor:
        """Which rows of masked numbers have the fixed values, and obey the rules."""
        same = torch.isclose(numbers, self.values, rtol=1e-9, atol=0) | ~self.is_fixed
        return same.all(1) & self.space.rules.obeyed(numbers)

    def nearly_contains(self, points: Sequence[Point]) -> Tensor:
        """Which results lie in the region, up to the rounding of what was measured. They need not be on any grid."""
        numbers, margin = self.space.numbers_of(points), _ROUNDING * (self._high - self._low) * ~self.space.is_level
        low, high = self._low.where(~self.is_fixed, self.values), self._high.where(~self.is_fixed, self.values)
        inside = (numbers >= low - margin * self.is_fixed) & (numbers <= high + margin * self.is_fixed)
        inside |= self.space.rules.inactive(numbers) & ~self.is_fixed
        return inside.all(1) & self.space.rules.obeyed(numbers, _ROUNDING)

    def point(self, code: Tensor) -> Point:
        """The point with one row of codes."""
        return self.space.points(code[None])[0] | self.fixed

    @cached_property
    def everything(self) -> Tensor | None:
        """The codes of every point, if there are few enough to score them all."""
        space = self.space
        if math.prod(one.size for one, held in zip(space.kinds, self.is_fixed, strict=True) if not held) > ENUMERATED:
            return None
        axes = [self.values[i, None] if self.is_fixed[i] else one.grid() for i, one in enumerate(space.kinds)]
        numbers = space.rules.masked(torch.cartesian_prod(*axes).reshape(-1, len(axes)))
        return distinct(space.each("codes_of", numbers[self.contains(numbers)]))

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """The codes of up to `count` random points, and of at least one unless the rules cannot be met."""
        uniform = torch.rand(count, len(self.space.kinds), dtype=torch.float64, generator=generator)
        codes, kept = self.repaired(wanted := self.space.spread(uniform))
        codes = codes[kept]
        if len(codes) < min(count, _ENOUGH):
            targets = self.space.each("numbers", wanted[:_ENOUGH])
            solved, low, high = feasibility.nearest_points(self.space, self.values, targets).unbind(1)
            shares = torch.rand(2, count // _ENOUGH, *solved.shape, dtype=torch.float64, generator=generator)
            around = solved.lerp(low.lerp(high, shares[0]), 1e-3 ** shares[1])
            exact, kept = self.repaired(self.space.each("codes_of", torch.cat([solved, around.flatten(0, 1)])))
            codes = torch.cat([codes, exact[kept]])[:count]
        if len(self.space.rules.weights) and len(codes) > 1:  # repairs end on the boundary, and their blends inside
            share = torch.rand(len(codes), 1, dtype=torch.float64, generator=generator)
            others = codes.roll(1, 0)
            blends, kept = self.repaired(codes.lerp(others, share).where(self.is_tied & ~others.isnan(), codes))
            codes = torch.cat([blends[kept][: len(codes) * 3 // 4], codes])[: len(codes)]
        return codes

    def repaired(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Move codes to points nearby that may be suggested. Return them, and for which rows that succeeded."""
        space, rules = self.space, self.space.rules
        codes = codes.nan_to_num(0.5)
        if not rules and not self.fixed and space.is_real.all():
            return codes.clamp(0, 1), torch.ones(len(codes), dtype=torch.bool)
        numbers = space.each("numbers", codes)
        numbers = self._on_grid(numbers).where(~self.is_tied, numbers)
        if self.is_tied.any():
            numbers = self._on_grid(self._balanced(numbers))
        numbers = rules.masked(numbers)
        return space.each("codes_of", numbers), self.contains(numbers)

    def neighbours(self, codes: Tensor) -> Tensor:
        """The rows with one level changed, or with one number moved by a place on its grid. They are not repaired."""
        kinds = {i: one for i, one in enumerate(self.space.kinds) if not (self.is_fixed[i] or self.space.is_real[i])}
        count = len(codes) * sum(int(one.size) - 1 for one in kinds.values() if isinstance(one, Levels))
        what = f"Trying {count:,} changes of a level in {codes.shape[1]:,} dimensions"
        linalg.require_memory(16 * count * codes.shape[1], codes.device, what, "Give space fewer choices.")
        found = [codes[:0]]
        for i, one in kinds.items():
            if isinstance(one, Levels):
                moved = (codes[:, i] + torch.arange(1, one.size)[:, None]) % one.size
                found.append(codes.repeat(len(moved), 1).select_scatter(moved.flatten(), 1, i))
            else:
                found += [codes.select_scatter(one.snap(codes[:, i], move), 1, i) for move in (-1, 1)]
        return torch.cat(found)

    def _on_grid(self, numbers: Tensor) -> Tensor:
        return self.space.each("nearest", numbers).where(~self.is_fixed, self.values)

    def _balanced(self, numbers: Tensor) -> Tensor:
        """Zero the smallest of the counted numbers, and meet the linear rules, rounding one number at a time."""
        rules = self.space.rules
        inactive = rules.inactive(numbers)
        amounts, free = numbers.masked_fill(inactive, 0), self.is_tied & ~inactive
        for count, columns in rules.counted:
            part, stays = amounts[:, columns], ~free[:, columns] | (self._low[columns] > 0)
            sizes = part / self._high[columns].abs().clamp_min(1e-300) + 2 * (stays & (part > 0))
            dropped = (sizes.argsort(dim=1, descending=True, stable=True).argsort(1) >= count) & ~stays
            amounts[:, columns], free[:, columns] = part.where(~dropped, part.clamp_max(0)), free[:, columns] & ~dropped
        amounts = self._projected(amounts, free)
        stepped = (self.is_tied & ~self.space.is_real).nonzero()[:, 0].tolist()
        for i in sorted(stepped, key=lambda i: self.space.kinds[i].size):
            amounts[:, i] = self.space.kinds[i].nearest(amounts[:, i]).where(free[:, i], amounts[:, i])
            free[:, i] = False
            amounts = self._projected(amounts, free)
        return amounts.where(~inactive, numbers)

    def _projected(self, amounts: Tensor, free: Tensor) -> Tensor:
        """Move the free numbers as little as meets the linear rules. One that reaches a bound is held there."""
        weights, (lowest, highest) = self.space.rules.weights, self.space.rules.bounds
        widths = self._high - self._low
        norms = (weights * widths).norm(dim=1).clamp_min(1e-300)
        normals, binding = weights * widths / norms[:, None], (lowest == highest).expand(len(amounts), -1)
        for _ in range(int(self.is_tied.sum()) + 3 if len(weights) else 0):
            sums = amounts @ weights.T
            misses = (sums.clamp(lowest, highest) - sums) / norms
            if not ((misses.abs() > 1e-15) & free.any(1, keepdim=True)).any():
                break
            binding = binding | (misses != 0)
            rows = normals * binding[..., None] * free[:, None]
            gram = rows @ rows.mT + 1e-10 * torch.eye(len(weights), dtype=torch.float64)
            moved = amounts + widths * (torch.linalg.solve(gram, misses)[:, None] @ rows)[:, 0]
            amounts = moved.clamp(self._low, self._high).where(free, amounts)
            free = free & (amounts == moved)
        return amounts


def require_points(region: Region, pool: Tensor | None, where: str) -> None:
    """Refuse rules and fixed values that no point meets, or none of the numbers in `pool`, and name the conflict."""
    space = region.space

    def has_points(rules: Sequence[Rule]) -> bool:
        trial = Region(Space(space.dimensions, rules), region.fixed)
        if pool is not None:
            return bool(trial.contains(trial.space.rules.masked(pool)).any())
        return not rules or len(trial.sample(64, torch.Generator().manual_seed(0))) > 0

    if not has_points(space.rules.rules):
        where = where if pool is None else f"among the candidates {where}"
        raise feasibility.refuse(space.rules.rules, has_points, where)


def distinct(codes: Tensor) -> Tensor:
    """The rows without their repeats."""
    rows = codes.nan_to_num(-math.inf).unique(dim=0) if len(codes) else codes
    return rows.masked_fill(rows.isinf(), math.nan)
