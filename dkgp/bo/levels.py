"""Dimensions of unordered levels. A level's code is its index."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import listing
from dkgp.bo.descriptors import read_descriptors
from dkgp.bo.ranges import SIMPLE, is_missing, is_number, plain
from dkgp.tables.text import is_blank


class Levels:
    """What every dimension of unordered levels can do. Its methods mirror those of `Real`."""

    levels: Any

    def _keep(self, given: Any) -> None:
        if isinstance(given, str | bytes | set | frozenset) or not isinstance(given, Iterable):
            raise TypeError(f"levels must be a list of choices, not {given!r}.")
        levels = [plain(level) for level in given]
        if not levels:
            raise ValueError("The list is empty. Give it at least one choice.")
        if len({(type(level), repr(level)) for level in levels}) < len(levels):
            raise ValueError(f"The list {listing(levels)} repeats a choice. Give each once.")
        object.__setattr__(self, "levels", levels)

    @property
    def size(self) -> float:
        """The number of levels."""
        return len(self.levels)

    @cached_property
    def _places(self) -> dict[tuple[type, Any], int]:
        places = reversed(list(enumerate(self.levels)))  # of equal levels, such as 0.0 and -0.0, the first counts
        return {(type(level), level): i for i, level in places if type(level) in SIMPLE and level == level}

    def index(self, value: Any) -> int:
        """Find the index of `value`. After a file it may be text, in another case, or another type of number."""
        if type(value) in SIMPLE and (known := self._places.get((type(value), value))) is not None:
            return known
        value = None if is_missing(value) else value
        text = str(value).strip()
        if value is None and sum(map(is_blank, self.levels)) > 1 and not any(level is None for level in self.levels):
            raise ValueError(f"must be one of {listing(self.levels)}, several of which a reader may have left empty")
        tests = (
            lambda level: level is value or (type(level) is type(value) and level == value),
            lambda level: level == value,
            lambda level: str(level) in (text, text.removeprefix("'")),  # a spreadsheet's guard against formulas
            lambda level: is_number(value) and _is_near(level, value),
            lambda level: [level] == [one for one in self.levels if str(one).lower() == text.lower()],
        )
        for test, (index, level) in itertools.product(tests, enumerate(self.levels)):
            if test(level) is True:
                return index
        raise ValueError(f"must be one of {listing(self.levels)}")

    def read(self, value: Any) -> Any:
        """Return the level that `value` stands for, or raise `ValueError`."""
        return self.levels[self.index(value)]

    read_any = read

    def stands_for(self, told: Any, asked: Any) -> bool:
        """Whether `told` and `asked`, as `read` gives them, are the same level."""
        return told is asked or (type(told) is type(asked) and (told == asked) is True)

    def values(self, codes: Tensor) -> list[Any]:
        """The levels with the indices `codes`, with `None` for NaN."""
        return [None if index != index else self.levels[round(index)] for index in codes.tolist()]

    def snap(self, codes: Tensor) -> Tensor:
        """The indices that are nearest to `codes`."""
        return codes.round().clamp(0, self.size - 1)

    def numbers(self, codes: Tensor) -> Tensor:
        """Return `codes`, since a level's number is its code."""
        return codes

    codes_of, nearest = numbers, snap

    def spread(self, uniform: Tensor) -> Tensor:
        """Map numbers that are `uniform` on [0, 1] to indices that are as even."""
        return (uniform * self.size).floor().clamp_max(self.size - 1)

    def grid(self) -> Tensor:
        """Every index."""
        return torch.arange(self.size, dtype=torch.float64)


def _is_near(level: Any, number: float) -> bool:
    """Whether a level is that number up to rounding, or is text that a file's reader would turn into it."""
    try:
        return math.isclose(float(level), number, rel_tol=1e-9)
    except (TypeError, ValueError):
        return False


@dataclass(frozen=True, repr=False)
class Categorical(Levels):
    """A choice among unordered levels. A plain list is one too, unless it holds only numbers, which keep their order.

    Args:
        levels: The choices.
        descriptors: A row of numbers for each level, such as its molecular properties, by which results carry over to
            similar levels. It is a data frame with the levels as its index or as a column, a dict of rows, or an array
            in the levels' order. Other rows are ignored, and units do not matter.
    """

    levels: Any
    descriptors: Any = None

    def __post_init__(self) -> None:
        self._keep(self.levels)
        if self.descriptors is not None:
            object.__setattr__(self, "descriptors", read_descriptors(self.descriptors, self.levels))

    def __repr__(self) -> str:
        described = "" if self.descriptors is None else f", with {len(self.descriptors[0])} descriptors"
        return f"Categorical({self.levels}{described})"


class Source(Levels):
    """Levels that say where a result came from. The search is for the best point of one of them, the `target`."""

    target: Any

    def _keep_target(self, target: Any) -> None:
        try:
            object.__setattr__(self, "target", self.read(plain(target)))
        except ValueError as error:
            raise ValueError(f"target is {target!r}, but {error}.") from None


@dataclass(frozen=True)
class Task(Source):
    """Which of several related campaigns a result belongs to. Only the target is suggested or recommended.

    How alike the tasks are is learned. Their values may differ in offset, scale and noise.

    Args:
        levels: The tasks' names.
        target: The task to optimise.
    """

    levels: Any
    target: Any

    def __post_init__(self) -> None:
        self._keep(self.levels)
        self._keep_target(self.target)


@dataclass(frozen=True)
class Fidelity(Source):
    """How faithfully a point is evaluated. Each suggestion takes the level that teaches the most for its cost.

    Args:
        costs: The cost of an evaluation at each level, by level, in any one unit.
        target: The level whose values count. By default the costliest.
    """

    costs: Mapping[Any, float]
    target: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.costs, Mapping) or len(self.costs) < 2:
            raise ValueError(
                "A Fidelity needs the costs of two or more levels, such as {'coarse': 1, 'fine': 20}, not "
                f"{self.costs!r}. With one level, leave the dimension out."
            )
        costs = {plain(level): plain(cost) for level, cost in self.costs.items()}
        for level, cost in costs.items():
            if not is_number(cost) or cost <= 0:
                raise ValueError(f"costs[{level!r}] is {cost!r}, but must be a number above 0.")
        object.__setattr__(self, "costs", costs)
        self._keep(list(costs))
        self._keep_target(max(costs, key=costs.__getitem__) if self.target is None else self.target)
