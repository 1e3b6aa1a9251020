"""The periodogram of targets along one column, and least-squares fits of the cycles that it shows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy import fft, special
from torch import Tensor

FEWEST_CYCLES = 2
_FEWEST_TIMES = 8
# Times that come in bursts would ask for any number of steps, so these limit them. Two for each time are allowed.
_MOST_STEPS, _MOST_STEPS_PER_TIME = 2**16, 256
# Bins for each step, and frequencies for each resolvable one: up to `_MOST_STEPS` steps, and beyond.
_FINE, _COARSE = (4, 8), (2, 3)
_ROWS_AT_ONCE = 8192
_MEDIAN_OF = 2000
_LEAST_WIDTH = 24
# The exponents with which noise may fall with the frequency, from white noise on, and their log prior odds.
_SLOPES = np.arange(0, 4.5, 0.5)
_SLOPE_PRIOR = np.where(_SLOPES == 0, 2.0, 0.0)


class Periodogram:
    """One column's times, which may be uneven. Frequencies are in cycles over their whole span.

    Attributes:
        span: The distance from the first time to the last; 1 if they are equal.
        count: The number of distinct times.
        nyquist: The highest frequency that the usual step between times resolves.
        step: The distance between the frequencies at which `power` is given.
    """

    def __init__(self, t: Tensor, weights: Tensor) -> None:
        values, share = as_array(t), as_array(weights)
        times = np.unique(values)
        self.count, self.span = len(times), float(times[-1] - times[0]) or 1.0
        self.u, self.share = (values - times[0]) / self.span, share / share.sum()
        steps = self.span / np.median(np.diff(times)) if self.count > 1 else 1.0
        most = min(max(_MOST_STEPS, 2 * self.count), _MOST_STEPS_PER_TIME * self.count)
        steps = min(max(steps, 2 * FEWEST_CYCLES + 3), most)
        each, oversampling = _FINE if steps <= _MOST_STEPS else _COARSE
        self._bins, self.nyquist = each * steps, 0.499 * steps
        self._length = fft.next_fast_len(round(oversampling * self._bins), real=True)
        self.step = self._bins / self._length

    @property
    def can_show_cycles(self) -> bool:
        """Whether there are enough distinct times to tell a cycle from a trend."""
        return self.count >= _FEWEST_TIMES

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Those at which `power` is given, from 0 to the Nyquist frequency."""
        return self.step * np.arange(int(self.nyquist / self.step) + 1)

    def power(self, signal: np.ndarray) -> np.ndarray:
        """The variance of a sinusoid at each frequency. Each row is shared between two bins, for one FFT."""
        part, below = np.modf(self.u * self._bins)
        index, mass, size = below.astype(np.intp), self.share * signal, int(self._bins) + 2
        binned = np.bincount(index, mass * (1 - part), size) + np.bincount(index + 1, mass * part, size)
        return 2 * np.abs(fft.rfft(binned, self._length)[: len(self.frequencies)]) ** 2

    def peak(self, power: np.ndarray, allowed: np.ndarray | bool = True) -> float | None:
        """The frequency of the highest allowed power, between the grid's points; or `None` if none is above 0."""
        heights = np.where((self.frequencies >= FEWEST_CYCLES) & allowed, power, 0)
        if not heights[i := int(heights.argmax())] > 0:
            return None
        left, middle, right = power[i - 1], power[i], power[min(i + 1, len(power) - 1)]
        bend = 2 * middle - left - right
        return self.step * (i + (float(np.clip((right - left) / (2 * bend), -0.5, 0.5)) if bend > 0 else 0))

    def height(self, power: np.ndarray, frequency: float) -> float:
        """The power at a frequency; 0 beyond the Nyquist frequency."""
        index = round(frequency / self.step)
        return float(power[index]) if index < len(power) else 0.0

    def bar(self, power: np.ndarray, frequency: float, nats: float) -> float:
        """The power that chance exceeds at a frequency with probability exp(−nats), going by the power around it.

        A local level keeps the slow wandering of most series, whose power is high but broad, from passing as a cycle.
        """
        width = max(2 * frequency / 3, _LEAST_WIDTH / 2)
        low = max(1.5, min(frequency - width / 2, self.nyquist - width))
        around = power[int(low / self.step) : int((low + width) / self.step)]
        level = np.median(around[:: 1 + len(around) // _MEDIAN_OF]) / math.log(2)
        # A median of independent exponentials is as certain as the mean of half as many, so the ratio is F-distributed.
        freedom = min(len(around) * self.step, self.count / 2, _MEDIAN_OF) / 2
        return float(level * freedom * math.expm1(nats / freedom))

    def surprise(self, rest: np.ndarray, frequency: float, height: float, fitted: int) -> float:
        """Minus the log probability that chance gives a line of this height, going by the power that is left around it.

        That power is taken to fall as an unknown power of the frequency, so that a line among the first few is not
        judged by the quieter ones above it.

        Args:
            rest: The power once the line is subtracted.
            frequency: The line's frequency.
            height: Its power before.
            fitted: How many sinusoids have been subtracted in all.
        """
        width = max(2 * frequency / 3, _LEAST_WIDTH)
        low = max(FEWEST_CYCLES, min(frequency - width / 2, self.nyquist - width))
        window = slice(int(low / self.step), int((low + width) / self.step), 1 + int(width / self.step) // _MEDIAN_OF)
        distance = np.abs(self.frequencies[window] - frequency)
        ratios, around, distance = (
            a[distance > 0.7] for a in (self.frequencies[window] / frequency, rest[window], distance)
        )
        spare = max(1, self.count - 4 - 2 * fitted)
        freedom = min(len(around) * self.step * window.step, spare / 2, _MEDIAN_OF)
        flat = around * ratios ** _SLOPES[:, None] * (self.count / spare)
        # Other lines are no part of the level, unless they are so near that this one may be their flank.
        flat = np.where(distance < 4, flat, np.minimum(flat, 8 * np.median(flat, 1, keepdims=True)))
        levels = flat.mean(1) + np.finfo(float).eps * height
        fits = special.log_softmax(freedom * (_SLOPES * np.log(ratios).mean() - np.log(levels)) + _SLOPE_PRIOR)
        return -float(special.logsumexp(fits - freedom * np.log1p(height / (freedom * levels))))

    def variance(self, signal: np.ndarray) -> float:
        """The weighted mean square."""
        return float(self.share @ signal**2)

    def residual(self, y: np.ndarray, frequencies: Sequence[float] = ()) -> np.ndarray:
        """What is left of y after weighted least squares on a cubic trend and sinusoids."""
        basis = self._basis(frequencies)
        return y - self._coefficients(basis, y) @ basis

    def sharpened(self, y: np.ndarray, frequency: float, harmonics: Sequence[int] = (1,)) -> float:
        """The nearby frequency at which a trend and those harmonics fit y best, by Gauss-Newton steps."""
        orders = np.array(harmonics)
        for _ in range(4):
            basis = self._basis(frequency * orders, spare=1)
            on_cos, on_sin = self._coefficients(basis[:-1], y)[4:].reshape(2, -1)
            slope = np.concatenate([orders * on_sin, -orders * on_cos]) @ basis[4:-1] * (2 * math.pi * (self.u - 0.5))
            if not (size := math.sqrt(self.variance(slope))) > 0:
                break
            basis[-1] = slope / size
            change = float(np.clip(self._coefficients(basis, y)[-1] / size, -0.2, 0.2))
            frequency += change
            if abs(change) < 0.01:
                break
        return frequency

    def _basis(self, frequencies: Sequence[float] | np.ndarray, spare: int = 0) -> np.ndarray:
        """Rows of four powers of time, then the cosines, then the sines, and then room for some more."""
        count, centered = len(frequencies), 2 * self.u - 1
        basis = np.empty((4 + 2 * count + spare, len(centered)))
        basis[0], basis[1], basis[2], basis[3] = 1, centered, centered**2, centered**2 * centered
        for i, frequency in enumerate(frequencies):
            turns = frequency * self.u
            phase = (2 * math.pi * (turns - np.rint(turns))).astype(np.float32)  # whose sines take a tenth of the time
            basis[4 + i], basis[4 + count + i] = np.cos(phase), np.sin(phase)
        return basis

    def _coefficients(self, basis: np.ndarray, y: np.ndarray) -> np.ndarray:
        gram, moments = np.zeros((len(basis), len(basis))), np.zeros(len(basis))
        for start in range(0, len(y), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            weighted = basis[:, rows] * self.share[rows]
            gram += weighted @ basis[:, rows].T
            moments += weighted @ y[rows]
        return np.linalg.lstsq(gram, moments, rcond=1e-9)[0]


def as_array(values: Tensor) -> np.ndarray:
    """A tensor's values, in float64 on the CPU."""
    return values.detach().to("cpu", torch.float64).numpy()


def standardized(y: Tensor, weights: Tensor) -> np.ndarray:
    """Targets with a weighted mean of 0 and a variance of 1, or zeros if they are constant."""
    values, share = as_array(y - y[0]), as_array(weights / weights.sum())
    values = values / (np.abs(values).max() or 1)
    values -= share @ values
    return values / (math.sqrt(share @ values**2) or 1)


def strongest_cycles(t: Tensor, y: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The frequencies `(count,)` of the highest periodogram peaks, and the share of y's variance in each.

    The times t may be uneven. A cubic trend is removed first, and each peak is subtracted before the
    next one is sought, so that its side lobes are not mistaken for cycles.
    """
    column = Periodogram(t, weights)
    if not column.can_show_cycles:
        return torch.arange(1, count + 1).to(t) / (2 * column.span), t.new_zeros(count)
    values = standardized(y, weights)
    residual, peaks, explained = column.residual(values), [], []
    for _ in range(count):
        peaks.append(column.peak(column.power(residual)) or FEWEST_CYCLES)
        before, residual = residual, column.residual(values, peaks)
        explained.append(column.variance(before) - column.variance(residual))
    return t.new_tensor(peaks) / column.span, t.new_tensor(explained).clamp(0, 1)
