"""The periods at which a periodic kernel starts.

The evidence has a narrow optimum at each multiple and fraction of a period, and no descent leaves the one that it
starts in. So the choice among them is made here, from the periodogram of all rows.
"""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from dkgp.kernels.periodogram import FEWEST_CYCLES, Periodogram, standardized
from dkgp.kernels.summary import DataSummary

# The strongest line of a cycle is at most this harmonic of it. With 7, a day would pass for part of a week.
_HARMONICS = 6
# A line counts if chance would give it with a probability of about exp(−this).
_NATS = 8.0
# Under a looser bar, it is only fitted or looked into.
_VISIBLE_NATS = 2.0
# Shares of the strongest line's variance: that justify a longer period, and that are worth fitting as a harmonic.
_WORTH_A_MULTIPLE, _WORTH_FITTING = 0.01, 0.002
# Frequencies this close, as a share or in cycles over the span, are one cycle that drifts.
_DRIFT, _RESOLUTION = 0.015, 1.5
# A line with fewer cycles than this may be part of the trend.
_SLOW = 4.0
# The share of a line's power that is left beside it, when it is fitted a tenth of a cycle out of tune.
_OFF_TUNE = 0.02
# What is left of standardised targets below this variance is rounding.
_ROUNDING = 1e-12
# A column with no cycle starts with a period of this many spans, over which the kernel is like an RBF.
_NO_CYCLE = 2.0
_MOST_INTERACTING, _MOST_TRIED = 6, 5


class _Cycle(NamedTuple):
    """A fundamental frequency, that of its strongest harmonic, and the targets less the trend and the cycle."""

    frequency: float
    strongest: float
    residual: np.ndarray


def starting_periods(data: DataSummary) -> Tensor:
    """A period `(d,)` for each column: that of its strongest cycle which no other kernel has taken."""
    y, columns = standardized(data.y, data.weights), [Periodogram(t, data.weights) for t in data.x.T]
    taken = [
        [column.span / period for position, period in data.periods if position == origin.position]
        for column, origin in zip(columns, data.columns, strict=True)
    ]
    live = [j for j, column in enumerate(columns) if column.can_show_cycles]
    found: dict[int, _Cycle | None] = {}
    fits, left = dict.fromkeys(live, np.zeros(1)), y
    # Each column is searched with the others' fits removed, so a second sweep sees what those hid in the first.
    for j in live * min(2, len(live)):
        own = left + fits[j]
        found[j] = cycle = _new_cycle(columns[j], own, taken[j], insist=len(live) == 1)
        left = columns[j].residual(own) if cycle is None else cycle.residual
        fits[j] = own - left
    if 1 < len(live) <= _MOST_INTERACTING:
        for j in live * 2:
            others = [(columns[i], found[i]) for i in live if i != j]
            found[j] = found[j] or _modulated_cycle(columns[j], left, taken[j], others)
    if len(live) > 1 and not any(found.values()):
        j = max(live, key=lambda j: columns[j].power(left).max())
        found[j] = _new_cycle(columns[j], left, taken[j], insist=True)
    spans = [1 / cycle.frequency if (cycle := found.get(j)) else _NO_CYCLE for j in range(len(columns))]
    return data.x.new_tensor([share * column.span for share, column in zip(spans, columns, strict=True)])


def _new_cycle(column: Periodogram, y: np.ndarray, taken: Sequence[float], insist: bool) -> _Cycle | None:
    """The strongest cycle that is not taken. If none stands out, `insist` settles for the likeliest."""

    def is_free(frequency: float) -> bool:
        return all(abs(frequency - other) > _reach(other) for other in taken)

    passed: list[_Cycle] = []
    for cycle in _cycles(column, y, 1 + len(taken)):
        if is_free(cycle.frequency):
            return cycle
        passed.append(cycle)
    if not insist:
        return None
    for cycle in passed:  # one cycle may divide another, as a quarter does a year
        if is_free(cycle.strongest):
            return cycle._replace(frequency=cycle.strongest)
    power = column.power(column.residual(y))
    line = column.peak(power, _apart(column, taken, harmonics=1))
    if line is None:
        return None
    whole = _completed(column, y, line, power)
    return whole if is_free(whole.frequency) else whole._replace(frequency=line)


def _cycles(column: Periodogram, y: np.ndarray, most: int) -> Iterator[_Cycle]:
    """The cycles that stand out, strongest first. Each is removed, with its harmonics, before the next is sought."""
    residual, seen = column.residual(y), list[float]()
    while len(seen) < most and column.variance(residual) > _ROUNDING:
        power = column.power(residual)
        line = _line(column, residual, power, _apart(column, seen, _HARMONICS))
        if line is None:
            return
        yield (cycle := _completed(column, residual, line, power))
        residual, seen = cycle.residual, [*seen, cycle.frequency]


def _reach(frequency: float) -> float:
    return min(max(_RESOLUTION, _DRIFT * frequency), frequency / 4)


def _apart(column: Periodogram, frequencies: Sequence[float], harmonics: int) -> np.ndarray:
    """Which of the periodogram's frequencies are clear of these and their first harmonics."""
    allowed = np.ones(len(column.frequencies), dtype=bool)
    for frequency in frequencies:
        for order in range(1, harmonics + 1):
            low, high = (round((order * frequency + side * _reach(frequency)) / column.step) for side in (-1, 1))
            allowed[low : high + 1] = False
    return allowed


def _line(column: Periodogram, y: np.ndarray, power: np.ndarray, allowed: np.ndarray | bool = True) -> float | None:
    """The frequency of the strongest line that stands out from the power around it."""
    knots = np.geomspace(FEWEST_CYCLES, column.nyquist, 2 + int(5 * math.log(column.nyquist)))
    # Each octave holds twice the chances of the one before, so higher lines must be clearer.
    bars = [column.bar(power, knot, _NATS - 2 + math.log(knot)) for knot in knots]
    likely = allowed & (power > np.interp(column.frequencies, knots, bars))
    # Among few rows a line's own leakage is most of the power around it, so the highest is tried in any case.
    for among in [likely] * _MOST_TRIED + [allowed]:
        if (line := column.peak(power, among)) is not None:
            rest = column.power(column.residual(y, [line]))
            if column.surprise(rest, line, column.height(power, line), 1) > _NATS + 1.5 + math.log(line):
                return line
            likely &= np.abs(column.frequencies - line) > 1
    return None


def _completed(column: Periodogram, y: np.ndarray, line: float, power: np.ndarray) -> _Cycle:
    """The cycle that a line belongs to. Its period is a multiple of the line's only if lines of its own show it."""
    size = column.height(power, line)
    fit = _with_overtones(column, y, _Harmonics.of(column, y, line, [1]), size)
    while True:
        factors = range(2, _HARMONICS // fit.orders[0] + 1)
        gain, longer = max((_longer(column, y, fit, k, size) for k in factors), key=itemgetter(0), default=(0, fit))
        if not gain:
            return _Cycle(fit.frequency, fit.orders[0] * fit.frequency, fit.residual)
        fit = _with_overtones(column, y, longer, size)


class _Harmonics(NamedTuple):
    """A least-squares fit of some harmonics of a frequency, the strongest first, with what it leaves and its power."""

    frequency: float
    orders: list[int]
    residual: np.ndarray
    power: np.ndarray

    @classmethod
    def of(cls, column: Periodogram, y: np.ndarray, near: float, orders: list[int]) -> Self:
        frequency = column.sharpened(y, near, orders)
        residual = column.residual(y, [order * frequency for order in orders])
        return cls(frequency, orders, residual, column.power(residual))


def _visible(column: Periodogram, power: np.ndarray, frequency: float, orders: list[int], least: float) -> list[int]:
    """Those harmonics that are worth a closer look, the highest first. Few rows can fit only a few."""
    heights = {order: column.height(power, order * frequency) for order in orders}
    found = [h for h in orders if heights[h] > least and heights[h] > column.bar(power, h * frequency, _VISIBLE_NATS)]
    return sorted(found, key=lambda order: -heights[order])[: 1 + column.count // 32]


def _with_overtones(column: Periodogram, y: np.ndarray, fit: _Harmonics, size: float) -> _Harmonics:
    """The fit with any further harmonics that show in what it leaves. `size` is the strongest one's variance."""
    unused = [order for order in range(1, max(_HARMONICS, 2 * fit.orders[0]) + 1) if order not in fit.orders]
    more = _visible(column, fit.power, fit.frequency, unused, _WORTH_FITTING * size)
    return _Harmonics.of(column, y, fit.frequency, fit.orders + more) if more else fit


def _longer(column: Periodogram, y: np.ndarray, fit: _Harmonics, factor: int, size: float) -> tuple[float, _Harmonics]:
    """The variance in clear lines that only a period `factor` times as long has, and the fit with that period."""
    lower, orders = fit.frequency / factor, [factor * order for order in fit.orders]
    own = [order for order in range(1, 2 * orders[0]) if math.gcd(order, factor) == 1]
    if factor > 3:  # such fractions lie so close together that any slow change would match one
        own = [order for order in own if order * lower > _SLOW]
    new = _visible(column, fit.power, lower, own, _WORTH_A_MULTIPLE * size)
    if lower < FEWEST_CYCLES - 0.5 or not new:
        return 0.0, fit
    longer, gain = _Harmonics.of(column, y, lower, orders + new), 0.0
    drift = 2 * _flanks(column, fit.power, orders[0] * lower) / size
    for order in new:
        line, nats = order * longer.frequency, _NATS if order == 1 else _NATS + math.log(2 * len(own))
        height = column.height(fit.power, line)
        if height and column.surprise(longer.power, line, height, len(longer.orders)) > nats:
            # An unrelated cycle that is only near this frequency leaves power on both sides of it.
            allowed = (_OFF_TUNE + drift) * height + column.bar(longer.power, line, _NATS)
            gain += height * (_flanks(column, longer.power, line) < allowed)
    return gain, longer


def _flanks(column: Periodogram, power: np.ndarray, line: float) -> float:
    """The mean power on the two sides of a line that has been subtracted."""
    return sum(column.height(power, line + side) for side in (-0.66, 0.66)) / 2


def _modulated_cycle(
    column: Periodogram, y: np.ndarray, taken: Sequence[float], others: list[tuple[Periodogram, _Cycle | None]]
) -> _Cycle | None:
    """A cycle that shows only in a product with another column's, as those of sin(a) sin(b) do."""
    if column.variance(y) < _ROUNDING:
        return None
    for other, cycle in others:
        if cycle is None:  # a sinusoid's square has twice its frequency, whatever multiplies it
            squares = other.residual(y**2)
            frequency = (_line(other, squares, other.power(squares)) or 0) / 2
        else:
            frequency = cycle.strongest
        if frequency:
            carrier = y * np.exp(2j * math.pi * frequency * other.u)
            signal = max(carrier.real, carrier.imag, key=lambda part: column.power(part).max())
            if found := _new_cycle(column, signal, taken, insist=False):
                return found
    return None
