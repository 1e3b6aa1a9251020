"""Finished evaluations, and the checking of `tell`'s arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.bo.space import Point

# A value beyond this is a penalty that stands in for infinity.
_HUGE = 1e100


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of the objective. It unpacks as `point, value`.

    Attributes:
        point: The evaluated point, as a dict by dimension.
        value: The objective's value, or a tuple of them for several. NaN if the evaluation failed.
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
        """Whether any outcome is NaN, infinite, or at least 1e100 in size."""
        return not all(abs(value) < _HUGE for value in self.outcomes)

    @property
    def feasible(self) -> bool:
        """Whether the evaluation succeeded and met every constraint."""
        return not self.failed and all(value <= 0 for value in self.constraints)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.point, self.value))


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
    if isinstance(given, list | tuple) and len(given) == count and width > 1 and any(map(np.ndim, given)):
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


def pareto_front(gains: np.ndarray) -> np.ndarray:
    """A mask of the non-dominated rows of `(n, k)`, where larger is better."""
    kept = np.ones(len(gains), dtype=bool)
    # Only a row of the front needs to strike others out, and in this order those come first.
    for i in np.lexsort(gains.T)[::-1]:
        if kept[i]:
            kept &= ~((gains <= gains[i]).all(1) & (gains < gains[i]).any(1))
    return kept
