"""Numeric dimensions. Each number has a *code*: its position in the range, from 0 to 1."""

import math
import numbers
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_choice, listing

SIMPLE = (str, int, float, bool)
# A told number matches a pending one within the first share of its range, or the second if it is that one rounded.
_SET_WITHIN, _ROUNDED_WITHIN = 0.01, 0.1


def plain(value: Any) -> Any:
    """Return a scalar of NumPy's, torch's or pandas' as Python's own, and anything else as it is."""
    if type(value) in SIMPLE:
        return value
    if type(value).__name__ == "NAType":
        return None
    return value.item() if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim else value


def is_number(value: Any) -> bool:
    """Whether a value is a finite number. `True` and `False` are not."""
    real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    return real and math.isfinite(value)


def is_missing(value: Any) -> bool:
    """Whether a value is `None` or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True, repr=False)
class Real:
    """A continuous dimension of a search space.

    Args:
        low: The smallest value.
        high: The largest value.
        log: Whether it is searched and modelled on the log scale. Then `low` must be above 0.
        step: If given, only `low`, `low + step` and so on are suggested. Results may lie between them.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        check_choice("log", self.log, [False, True])
        low, high, step, whole = plain(self.low), plain(self.high), plain(self.step), isinstance(self, Integer)
        if not (is_number(low) and is_number(high)) or (whole and (low % 1 or high % 1)):
            raise ValueError(f"The bounds must be {'whole' if whole else 'finite'} numbers, not {low!r} and {high!r}.")
        if low > high:
            raise ValueError(f"The bounds ({low}, {high}) are reversed. Give the lower one first.")
        if low == high and not whole:
            raise ValueError(f"The bounds ({low}, {high}) are empty. Widen them, or fix the value with [{low}].")
        if self.log and low <= 0:
            raise ValueError(f"log=True needs bounds above 0, not ({low}, {high}). Raise low, or drop log.")
        if step is not None and not (
            is_number(step) and 0 < step <= (high - low) * (1 + 1e-9) and not whole * step % 1
        ):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"step must be {kind} above 0 and at most the range, {high - low:g}, not {step!r}.")
        for name, value in ("low", low), ("high", high), ("step", step):
            object.__setattr__(self, name, value if value is None else int(value) if whole else float(value))

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step={self.step}"
        return f"{type(self).__name__}(low={self.low}, high={self.high}, log={self.log}{step})"

    @property
    def spacing(self) -> float:
        """The distance between neighbouring values of a regular grid, or 0."""
        return self.step or 0

    @cached_property
    def size(self) -> float:
        """The number of values that may be suggested, which is infinite for a continuous dimension."""
        return math.floor((self.high - self.low) / self.spacing + 1e-9) + 1 if self.spacing else math.inf

    @cached_property
    def span(self) -> tuple[float, float]:
        """The interval on the modelled scale that maps to codes in [0, 1]. A grid's ends get their share of it."""
        low, high = self.low - self.spacing / 2, self.high
        high = self.low + (self.size - 0.5) * self.spacing if self.spacing else high
        return (math.log(max(low, self.low / 2)), math.log(high)) if self.log else (low, high)

    def _scaled(self, numbers: Tensor) -> Tensor:
        return numbers.log() if self.log else numbers

    def _unscaled(self, line: Tensor) -> Tensor:
        return line.exp() if self.log else line

    def codes_of(self, numbers: Tensor) -> Tensor:
        """Map `numbers` to their codes, which lie outside [0, 1] for those outside the range."""
        first, last = self.span
        return (self._scaled(numbers) - first) / (last - first)

    def codes(self, values: list[Any]) -> Tensor:
        """The same for a list of n `values`."""
        return self.codes_of(torch.tensor(values, dtype=torch.float64))

    def code(self, value: Any) -> float:
        """The same for one `value`."""
        return self.codes([value]).item()

    def unclamped(self, codes: Tensor) -> Tensor:
        """Map `codes` to numbers differentiably, whether or not they lie in the range."""
        first, last = self.span
        return self._unscaled(first * (1 - codes) + last * codes)

    def numbers(self, codes: Tensor) -> Tensor:
        """Map `codes` to numbers in the range, which need not be on its grid. The bounds and zero come out exactly."""
        found = self.unclamped(codes).clamp(self.low, self.high)
        if self.low < 0 <= self.high:
            found = found.masked_fill(found.abs() < 1e-15 * (self.high - self.low), 0)
        return found.masked_fill(codes <= 0, self.low).masked_fill(codes >= 1, self.high)

    def nearest(self, numbers: Tensor, move: int = 0) -> Tensor:
        """Round `numbers` to those that may be suggested, moved on along any grid by `move` places."""
        if not self.spacing:
            return numbers.clamp(self.low, self.high)
        found = self.low + (((numbers - self.low) / self.spacing).round() + move).clamp(0, self.size - 1) * self.spacing
        digits = max(-int(Decimal(repr(one)).as_tuple().exponent) for one in (self.low, self.spacing))
        exact = 0 < digits <= 15 - math.log10(max(1, -self.low, self.high))  # so that three steps of 0.1 are 0.3
        return (found.round(decimals=digits) if exact else found).clamp(self.low, self.high)

    def snap(self, codes: Tensor, step: int = 0) -> Tensor:
        """Round `codes` to those that may be suggested, moved on along any grid by `step` places."""
        return codes if math.isinf(self.size) else self.codes_of(self.nearest(self.numbers(codes), step))

    def spread(self, uniform: Tensor) -> Tensor:
        """Map numbers that are `uniform` on [0, 1] to codes that cover the dimension as evenly."""
        return self.snap(uniform)

    def grid(self) -> Tensor:
        """Every number that a finite dimension may suggest."""
        return self.nearest(self.low + self.spacing * torch.arange(self.size, dtype=torch.float64))

    def values(self, codes: Tensor) -> list[Any]:
        """Map `codes` `(n,)` to a list of the values that they stand for, with `None` for NaN."""
        return [None if one != one else self._typed(one) for one in self.nearest(self.numbers(codes)).tolist()]

    def _typed(self, number: float) -> Any:
        return float(number)

    def read(self, value: Any) -> Any:
        """Return `value` as a plain Python number, or raise `ValueError` if it is not in this dimension."""
        below, above = (self.low, self.high) if self.log else (self.high - self.low,) * 2
        if not is_number(value) or not self.low - 1e-7 * below <= value <= self.high + 1e-7 * above:
            raise ValueError(f"must be a number from {self.low:g} to {self.high:g}")
        return float(value)

    def read_any(self, value: Any) -> Any:
        """As `read`, but also take a `value` that lies outside the dimension."""
        try:
            return self.read(value)
        except ValueError:
            if not is_number(value) or (self.log and value <= 0):
                raise ValueError("must be a number above 0" if self.log else "must be a number") from None
            return float(value) if value % 1 or type(self) is Real else int(value)

    def stands_for(self, told: Any, asked: Any) -> bool:
        """Whether the number `told` is the suggestion `asked`, up to rounding or 1% of the range."""
        if told is None or asked is None:
            return told is asked
        if self.step:
            return abs(told - asked) < self.step / 2
        gap = abs(self.code(told) - self.code(asked))
        rounded = gap <= _ROUNDED_WITHIN and any(round(asked, digits) == told for digits in range(-15, 16))
        return gap <= _SET_WITHIN or (rounded and math.isinf(self.size))


class Integer(Real):
    """An integer dimension of a search space.

    Args:
        low: The smallest value, which is included.
        high: The largest value, which is included.
        log: Whether it is searched and modelled on the log scale. Then `low` must be above 0.
        step: If given, only `low`, `low + step` and so on are suggested.
    """

    @property
    def spacing(self) -> float:
        return self.step or 1

    def _typed(self, number: float) -> Any:
        return round(number)

    def read(self, value: Any) -> Any:
        if not is_number(value) or value % 1 or not self.low <= value <= self.high:
            raise ValueError(f"must be a whole number from {self.low} to {self.high}")
        return int(value)


class Ordered(Real):
    """A list of two or more numbers. They are modelled on a logarithmic scale if that spaces them far more evenly."""

    levels: list[Any]
    _by_number: dict[float, Any]
    _grid: Tensor
    # Where the scale turns from linear to logarithmic, so that it also serves a list with 0 in it; or 0 if it does not.
    _knee: float

    def __init__(self, levels: list[Any]) -> None:
        by_number = {float(level): level for level in levels}
        if len(by_number) < len(levels):
            raise ValueError(f"The list {listing(levels)} repeats a choice. Give each once.")
        grid = torch.tensor(sorted(by_number), dtype=torch.float64)
        knee = grid.abs()[grid != 0].min().item()
        uneven, uneven_logs = (gaps.max() / gaps.min() for gaps in (grid.diff(), (grid / knee).asinh().diff()))
        super().__init__(grid[0].item(), grid[-1].item())
        knee = knee if uneven > 2 * uneven_logs else 0.0
        vars(self).update(levels=levels, _by_number=by_number, _grid=grid, _knee=knee, size=len(levels))
        vars(self)["span"] = tuple(self._scaled(grid[[0, -1]]).tolist())

    def _scaled(self, numbers: Tensor) -> Tensor:
        return (numbers / self._knee).asinh() if self._knee else numbers

    def _unscaled(self, line: Tensor) -> Tensor:
        return line.sinh() * self._knee if self._knee else line

    def nearest(self, numbers: Tensor, move: int = 0) -> Tensor:
        index = torch.bucketize(numbers.contiguous(), (self._grid[1:] + self._grid[:-1]) / 2)
        return self._grid[(index + move).clamp(0, len(self._grid) - 1)].where(~numbers.isnan(), numbers)

    def spread(self, uniform: Tensor) -> Tensor:
        return self.codes_of(self._grid[(uniform * self.size).long().clamp_max(len(self._grid) - 1)])

    def grid(self) -> Tensor:
        return self._grid

    def _typed(self, number: float) -> Any:
        return self._by_number[number]

    def read(self, value: Any) -> Any:
        try:
            number = float(value)  # a choice that went through a file may be text
        except (TypeError, ValueError):
            number = math.nan
        if number not in self._by_number and math.isfinite(number):
            near = self.nearest(torch.tensor([number], dtype=torch.float64)).item()
            number = near if abs(near - number) <= 1e-6 * (abs(near) or self._grid.diff().min().item()) else number
        if number not in self._by_number:
            raise ValueError(f"must be one of {listing(self.levels)}")
        return self._by_number[number]

    def stands_for(self, told: Any, asked: Any) -> bool:
        return told == asked
