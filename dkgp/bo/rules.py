"""The rules that suggestions must obey. They are plain data; `rulebook` applies them to a space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkgp._checks import check_count
from dkgp.bo.ranges import is_number, plain


@dataclass(frozen=True, repr=False)
class Linear:
    """A weighted sum of numeric dimensions must equal a value, or lie within bounds. An inactive one counts as 0.

    Args:
        coefficients: The weight of each dimension, by name.
        equals: The value of the sum.
        low: Its smallest value, in place of `equals`.
        high: Its largest value, in place of `equals`.

    Example:
        >>> from dkgp import bo
        >>> mixture = bo.Linear({"oil": 1, "water": 1}, equals=1)
        >>> search = bo.Optimizer({"oil": (0, 1), "water": (0, 1)}, rules=[mixture])
        >>> round(sum(search.ask()[0].values()), 9)
        1.0
    """

    coefficients: Mapping[str, float]
    equals: float | None = None
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        weights = {name: plain(one) for name, one in _named("coefficients", self.coefficients, "{'a': 1, 'b': 1}")}
        if not all(map(is_number, weights.values())) or not any(weights.values()):
            raise ValueError(f"coefficients must be finite numbers, and not all 0, but they are {weights}.")
        object.__setattr__(self, "coefficients", weights)
        for name in "equals", "low", "high":
            object.__setattr__(self, name, value := plain(getattr(self, name)))
            if value is not None and not is_number(value):
                raise ValueError(f"{name} must be a finite number or None, not {value!r}.")
        if (self.equals is None) == (self.low is None and self.high is None):
            raise ValueError("Linear needs either equals, or else low, high or both.")
        if self.bounds[0] > self.bounds[1]:
            raise ValueError(f"low={self.low} is above high={self.high}, so the rule cannot be met. Swap them.")

    @property
    def bounds(self) -> tuple[float, float]:
        """The smallest and the largest sum, which may be infinite."""
        if self.equals is not None:
            return self.equals, self.equals
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def __repr__(self) -> str:
        given = [f"{name}={value}" for name in ("equals", "low", "high") if (value := getattr(self, name)) is not None]
        return f"Linear({self.coefficients}, {', '.join(given)})"


@dataclass(frozen=True, repr=False)
class Forbid:
    """No suggestion may match all of these conditions at once.

    Args:
        conditions: For each dimension that it names, a value, a list of values, or a closed range `(low, high)`. An
            inactive dimension matches nothing.
    """

    conditions: Mapping[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "conditions", _conditions("conditions", self.conditions))

    def __repr__(self) -> str:
        return f"Forbid({self.conditions})"


@dataclass(frozen=True, repr=False)
class AtMost:
    """No more than so many of some numeric dimensions may be above zero.

    Args:
        count: How many may be.
        of: The dimensions' names.
    """

    count: int
    of: Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_count("count", self.count, least=0))
        names = [] if isinstance(self.of, str) or not hasattr(self.of, "__iter__") else list(map(plain, self.of))
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ValueError(f"of must list the names of some dimensions, each once, not {self.of!r}.")
        object.__setattr__(self, "of", names)

    def __repr__(self) -> str:
        return f"AtMost({self.count}, of={self.of})"


@dataclass(frozen=True, repr=False)
class OnlyIf:
    """A dimension applies only under some conditions. Otherwise it is inactive, and `None` in a point.

    Args:
        name: The dimension's name.
        when: Conditions on other dimensions, as for `Forbid`. All must match.
    """

    name: str
    when: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be that of one dimension, not {self.name!r}. Give each its own OnlyIf.")
        object.__setattr__(self, "when", _conditions("when", self.when))

    def __repr__(self) -> str:
        return f"OnlyIf({self.name!r}, when={self.when})"


Rule = Linear | Forbid | AtMost | OnlyIf


def read_rules(given: Any) -> list[Rule]:
    """Return the argument `rules` as a list."""
    rules = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if odd := [rule for rule in rules if not isinstance(rule, Rule)]:
        raise TypeError(f"rules must be a list of dkgp.bo.Linear, Forbid, AtMost or OnlyIf, but it has {odd[0]!r}.")
    return rules


def _named(argument: str, given: Any, example: str) -> Any:
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"{argument} must be a dict by dimension, such as {example}, not {given!r}.")
    return given.items()


def _conditions(argument: str, given: Any) -> dict[str, Any]:
    def kept(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        several = isinstance(value, list | set | frozenset | range) or getattr(value, "ndim", 0) > 0
        return list(map(plain, value)) if several else plain(value)

    return {name: kept(value) for name, value in _named(argument, given, "{'ligand': 'L2', 'heat': (80, 120)}")}
