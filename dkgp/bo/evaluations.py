"""Finished evaluations, and the checking of `tell`'s arguments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import listing, suggestion
from dkgp.bo.points import as_records
from dkgp.bo.space import Point

# A value beyond this is a penalty that stands in for infinity.
_HUGE = 1e100


class Named(tuple[float, ...]):
    """The values of several objectives, by position or by name. `dict` takes it."""

    _names: list[str]

    @classmethod
    def of(cls, values: Sequence[float], names: list[str]) -> Self:
        """Give the values those names."""
        named = cls(values)
        named._names = names
        return named

    def keys(self) -> list[str]:
        """The objectives' names."""
        return list(self._names)

    def __getitem__(self, key: Any) -> Any:
        return dict(zip(self._names, self, strict=True))[key] if isinstance(key, str) else super().__getitem__(key)

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={self[name]!r}' for name in self._names)})"


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of the objective. It unpacks as `point, value`.

    Attributes:
        point: The evaluated point, as a dict by dimension.
        value: The objective's value, or a tuple of them for several, which their names also index. NaN where it was
            not measured, or the evaluation failed.
        constraints: The constraints' values, which are met at or below 0.
        noise_variance: The noise variance of each objective's value, if it was given.
    """

    point: Point
    value: Any
    constraints: tuple[float, ...] = ()
    noise_variance: tuple[float, ...] | None = None

    @property
    def outcomes(self) -> tuple[float, ...]:
        """The objectives' values, and then the constraints'."""
        return (*(self.value if isinstance(self.value, tuple) else [self.value]), *self.constraints)

    @property
    def failed(self) -> bool:
        """Whether every objective is NaN, or any outcome is infinite or at least 1e100 in size."""
        outcomes = self.outcomes
        objectives = outcomes[: len(outcomes) - len(self.constraints)]
        return all(map(math.isnan, objectives)) or any(abs(value) >= _HUGE for value in outcomes)

    @property
    def feasible(self) -> bool:
        """Whether the evaluation succeeded, and every constraint was measured and met."""
        return not self.failed and all(value <= 0 for value in self.constraints)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.point, self.value))


def joined(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The evaluations that have every outcome, where later ones of the same point may supply what one lacks."""
    whole, waiting = [], list[tuple[Point, np.ndarray]]()
    for one in (one for one in evaluations if not one.failed):
        if np.isnan(outcomes := np.array(one.outcomes)).any():
            for point, earlier in waiting:
                outcomes = np.where(np.isnan(outcomes) & (point == one.point), earlier, outcomes)
            waiting = [pair for pair in waiting if pair[0] != one.point] + [(one.point, outcomes)] * bool(
                np.isnan(outcomes).any()
            )
            values, limits = (
                tuple(part.tolist()) for part in np.split(outcomes, [len(outcomes) - len(one.constraints)])
            )
            one = replace(one, value=values if len(values) > 1 else values[0], constraints=limits)
        whole += [] if np.isnan(outcomes).any() else [one]
    return whole


def by_name(argument: str, given: Any, names: list[str]) -> Any:
    """Turn a dict, a list of dicts or a table into rows of the named objectives. Anything else stays as it is."""
    has_names = isinstance(given, Mapping) or hasattr(given, "columns")
    is_row = hasattr(given, "to_dict") and bool(set(names) & set(map(str, getattr(given, "index", ()))))
    if not (
        has_names or is_row or (isinstance(given, list | tuple) and any(isinstance(one, Mapping) for one in given))
    ):
        return given
    rows, is_table = as_records(given, argument)
    for row in rows:
        keys = list(row) if isinstance(row, Mapping) else []
        unknown = [key for key in keys if key not in names]
        if unknown and (not is_table or len(unknown) == len(keys)):
            raise ValueError(
                f"{argument} has the unknown name {unknown[0]!r}. The objectives are {listing(names)}."
                + suggestion(unknown[0], names)
            )
    if isinstance(given, Mapping) and any(map(np.ndim, given.values())):  # a dict of columns
        columns = {name: _numbers(argument, one).reshape(-1) for name, one in given.items()}
        if len(lengths := set(map(len, columns.values()))) > 1:
            raise ValueError(f"The entries of {argument} have different lengths, {sorted(lengths)}. Make them equal.")
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [[row.get(name) for name in names] if isinstance(row, Mapping) else row for row in rows]


def read_evaluations(
    points: Sequence[Point], values: Any, constraints: Any, noise: Any, n_objectives: int, n_constraints: int
) -> list[Evaluation]:
    """Check all of `tell`'s arguments and return them as evaluations, so that a bad one records nothing."""
    count, outcomes = len(points), n_objectives + n_constraints
    what = f"Keeping {outcomes:,} outcomes for each of {count:,} points"
    linalg.require_memory(40 * count * outcomes, torch.device("cpu"), what, "Lower n_constraints.")
    objectives = _table("values", values, count, n_objectives, "objective")
    if constraints is None:
        if n_constraints and np.isfinite(objectives).all(1).any():
            raise ValueError(f"constraints is missing. Give the {n_constraints} value(s) of each point.")
        constraints = np.full((count, n_constraints), math.nan)
    elif not n_constraints:
        raise ValueError("constraints was given, but the optimiser has n_constraints=0. Set that when making it.")
    limits = _table("constraints", constraints, count, n_constraints, "constraint")
    if noise is not None:
        noise = np.full((count, n_objectives), _numbers("noise_variance", noise)) if np.ndim(noise) == 0 else noise
        noise = _table("noise_variance", noise, count, n_objectives, "objective")
        if (noise < 0).any() or np.isinf(noise).any():
            raise ValueError("noise_variance must be finite and at least 0. Use NaN or None where it is unknown.")
    return [
        Evaluation(
            point,
            tuple(objectives[i].tolist()) if n_objectives > 1 else objectives[i].item(),
            tuple(limits[i].tolist()),
            None if noise is None else tuple(noise[i].tolist()),
        )
        for i, point in enumerate(points)
    ]


def _numbers(name: str, given: Any) -> np.ndarray:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(one) for one in value]
        if isinstance(value, Tensor):
            return value.tolist()
        if getattr(value, "ndim", 0) or hasattr(value, "to_numpy"):
            return plain(np.asarray(value).tolist())
        return None if type(value).__name__ == "NAType" else value

    try:
        return np.array(plain(given), dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, with NaN or None for a failed evaluation: {error}") from None


def _table(name: str, given: Any, count: int, width: int, what: str) -> np.ndarray:
    if isinstance(given, list | tuple) and len(given) == count and any(map(np.ndim, given)):
        given = [row if np.ndim(row) or np.isfinite(_numbers(name, row)) else [row] * width for row in given]
    values = _numbers(name, given)
    if count == 1 and values.size == 1 and not np.isfinite(values).any():
        values = np.full((1, width), values.item())
    flat = values.ndim < 2 and values.size == count * width and (1 in (count, width) or not count)
    if values.shape != (count, width) and not flat:
        each = "one value" if width == 1 else f"{width} values, one for each {what},"
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {count} point(s). Give {each} for each point."
        )
    return values.reshape(count, width)
