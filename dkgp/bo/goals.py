"""What a search is for: its objectives, each with a direction or a target, and perhaps a name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkgp._checks import check_choice
from dkgp.bo.ranges import is_number, plain

SIGNS = {"minimize": -1, "maximize": 1}


@dataclass(frozen=True, repr=False)
class Target:
    """The direction of an objective that should come as near as it can to a value, from either side.

    Args:
        value: The value that is wanted.
    """

    value: float

    def __post_init__(self) -> None:
        if not is_number(value := plain(self.value)):
            raise ValueError(f"A Target's value must be a finite number, not {self.value!r}.")
        object.__setattr__(self, "value", float(value))

    def __repr__(self) -> str:
        return f"Target({self.value})"


Direction = str | Target


def read_directions(given: Any) -> tuple[list[Direction], list[str] | None]:
    """Return the argument `directions` as a list, and the objectives' names if it has any."""
    names = list(given) if isinstance(given, Mapping) and given else None
    if names and not all(isinstance(name, str) for name in names):
        raise TypeError(f"The names in directions must be text, but they are {names}.")
    listed = given.values() if names else given if isinstance(given, list | tuple) and given else [given]
    for label, direction in zip(names or [None] * len(listed), listed, strict=True):
        if not isinstance(direction, Target):
            try:
                check_choice("directions" if label is None else f"directions[{label!r}]", direction, list(SIGNS))
            except ValueError as error:
                raise ValueError(f"{error} To aim at a value, pass dkgp.bo.Target(value).") from None
    return list(listed), names


def gains(values: Any, directions: Sequence[Direction]) -> np.ndarray:
    """Turn the objectives' values `(..., k)` into numbers of which larger is better."""
    columns = zip(np.moveaxis(np.asarray(values, dtype=float), -1, 0), directions, strict=True)
    return np.stack([-abs(y - one.value) if isinstance(one, Target) else SIGNS[one] * y for y, one in columns], -1)


def pareto_front(gains: np.ndarray) -> np.ndarray:
    """A mask of the non-dominated rows of `(n, k)`, where larger is better."""
    kept = np.ones(len(gains), dtype=bool)
    # Only a row of the front needs to strike others out, and in this order those come first.
    for i in np.lexsort(gains.T)[::-1]:
        if kept[i]:
            kept &= ~((gains <= gains[i]).all(1) & (gains < gains[i]).any(1))
    return kept
