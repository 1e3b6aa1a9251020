"""Rules applied to a space. They read *numbers*: raw values, a level's index, and NaN for an inactive dimension."""

import graphlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp.bo.levels import Levels, Source
from dkgp.bo.ranges import Real, is_number
from dkgp.bo.rules import AtMost, Forbid, Linear, OnlyIf, Rule

# A sum may miss its bounds by this much, or by the rounding of its terms if that is more.
_SLACK, _ROUNDING = 1e-10, 1e-15


class Condition(NamedTuple):
    """The number in one column lies in any of some closed intervals `(k, 2)`."""

    column: int
    intervals: Tensor

    def holds(self, numbers: Tensor) -> Tensor:
        """Which of that column's numbers match."""
        low, high = self.intervals.T
        return (
            (numbers[..., None] >= low - 1e-12 * low.abs()) & (numbers[..., None] <= high + 1e-12 * high.abs())
        ).any(-1)


def _all_hold(conditions: list[Condition], numbers: Tensor) -> Tensor:
    return torch.stack([one.holds(numbers[:, one.column]) for one in conditions]).all(0)


class Rulebook:
    """Rules that have been checked against the dimensions.

    Attributes:
        weights: The coefficients `(m, d)` of the linear rules.
        bounds: Their lower and upper bounds `(2, m)`.
        forbidden: The conditions of each `Forbid`.
        counted: The count and the columns of each `AtMost`.
        active_if: For each conditional column, its conditions. A column comes after those that it depends on.
    """

    def __init__(self, rules: Sequence[Rule], dimensions: Mapping[str, Real | Levels]) -> None:
        self.rules, self._dimensions = list(rules), dimensions
        linear = [rule for rule in rules if isinstance(rule, Linear)]
        self.weights = torch.zeros(len(linear), len(dimensions), dtype=torch.float64)
        for row, rule in zip(self.weights, linear, strict=True):
            row[self._numeric(rule, rule.coefficients)] = row.new_tensor(list(rule.coefficients.values()))
        self.bounds = self.weights.new_tensor([rule.bounds for rule in linear]).reshape(-1, 2).T
        self.forbidden = [self._conditions(rule, rule.conditions) for rule in rules if isinstance(rule, Forbid)]
        self.counted = [(rule.count, self._numeric(rule, rule.of)) for rule in rules if isinstance(rule, AtMost)]
        self.active_if = self._dependencies([rule for rule in rules if isinstance(rule, OnlyIf)])

    def __bool__(self) -> bool:
        return bool(self.rules)

    def inactive(self, numbers: Tensor) -> Tensor:
        """Which entries of `(n, d)` belong to a dimension whose conditions are not met."""
        found = torch.zeros_like(numbers, dtype=torch.bool)
        for column, conditions in self.active_if.items():
            found[:, column] = ~_all_hold(conditions, numbers.masked_fill(found, math.nan))
        return found

    def masked(self, numbers: Tensor) -> Tensor:
        """The numbers with NaN where a dimension is inactive."""
        return numbers.masked_fill(self.inactive(numbers), math.nan) if self.active_if else numbers

    def obeyed(self, numbers: Tensor, rounding: float = _ROUNDING) -> Tensor:
        """Which masked rows obey every rule, if each term of a sum may be out by the share `rounding`."""
        amounts = numbers.nan_to_num(0)
        sums, slack = amounts @ self.weights.T, (rounding * amounts.abs() @ self.weights.abs().T).clamp_min(_SLACK)
        found = ((sums >= self.bounds[0] - slack) & (sums <= self.bounds[1] + slack)).all(1)
        for conditions in self.forbidden:
            found &= ~_all_hold(conditions, numbers)
        for count, columns in self.counted:
            found &= (amounts[:, columns] > 0).sum(1) <= count
        return found

    def _column(self, rule: Rule, name: Any) -> int:
        names = list(self._dimensions)
        if name not in names:
            raise ValueError(
                f"The rule {rule} names the unknown dimension {name!r}. The space has {listing(names)}."
                + suggestion(name, names)
            )
        return names.index(name)

    def _numeric(self, rule: Rule, names: Any) -> list[int]:
        columns = [self._column(rule, name) for name in names]
        if levels := [name for name in names if isinstance(self._dimensions[name], Levels)]:
            raise ValueError(f"The rule {rule} needs numbers, but {levels[0]!r} is a category. Use Forbid for that.")
        return columns

    def _conditions(self, rule: Rule, given: Mapping[str, Any]) -> list[Condition]:
        found = []
        for name, wanted in given.items():
            column = self._column(rule, name)
            try:
                intervals = _intervals(self._dimensions[name], wanted)
            except ValueError as error:
                raise ValueError(f"The rule {rule} has {wanted!r} for {name!r}, which {error}.") from None
            found.append(Condition(column, torch.tensor(intervals, dtype=torch.float64)))
        return found

    def _dependencies(self, rules: list[OnlyIf]) -> dict[int, list[Condition]]:
        found: dict[int, list[Condition]] = {}
        for rule in rules:
            found.setdefault(self._column(rule, rule.name), []).extend(self._conditions(rule, rule.when))
            if isinstance(self._dimensions[rule.name], Source):
                raise ValueError(f"The rule {rule} cannot be met, since every result has a task or a fidelity.")
        parents = {column: [one.column for one in conditions] for column, conditions in found.items()}
        try:
            return {
                column: found[column]
                for column in graphlib.TopologicalSorter(parents).static_order()
                if column in found
            }
        except graphlib.CycleError as error:
            circle = [rule for rule in rules if self._column(rule, rule.name) in error.args[1]]
            raise ValueError(f"In the rules {listing(circle)}, a dimension depends on itself. Drop one.") from None


def _intervals(dimension: Real | Levels, wanted: Any) -> list[tuple[float, float]]:
    if isinstance(dimension, Real) and isinstance(wanted, tuple):
        ends = (
            [-math.inf if wanted[0] is None else wanted[0], math.inf if wanted[1] is None else wanted[1]]
            if len(wanted) == 2
            else []
        )
        if not ends or not all(is_number(end) or end in (-math.inf, math.inf) for end in ends) or ends[0] > ends[1]:
            raise ValueError("must be a range (low, high), a number or a list of numbers")
        return [(ends[0], ends[1])]
    several = isinstance(wanted, list | tuple) and wanted not in getattr(dimension, "levels", ())
    if several and not wanted:
        raise ValueError("must have at least one value")
    if (
        isinstance(dimension, Real)
        and math.isinf(dimension.size)
        and several
        and len(wanted) == 2
        and not set(wanted) <= {0, dimension.low, dimension.high}
    ):
        raise ValueError("names two exact numbers of a continuous dimension. For a range, give a tuple (low, high)")
    read = dimension.index if isinstance(dimension, Levels) else dimension.read_any
    return [(number, number) for number in map(read, wanted if several else [wanted])]
