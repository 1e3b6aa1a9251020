"""The ways in which intervals fail. Each test needs both a miss that chance does not explain, and one that matters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import betainc
from scipy.stats import rankdata

from dkgp.families.intervals.readings import TAIL, Readings
from dkgp.families.intervals.targets import Targets

FEWEST_ROWS = 20
# What counts as beyond chance: a p-value, or so many standard errors.
_CHANCE, _ERRORS = 2e-4, 4.2
# The misses that matter: of all rows, of all rows on one side, and of the rows of a part.
_OF_ALL, _OF_TAIL, _OF_PART = 0.10, 0.065, 0.13
# A part's intervals are far too wide if the 30% ones, which end at this score, hold this share of its rows.
_CENTRAL, _OF_WIDE_PART = 0.3853, 0.7
# Below this mean squared score, the intervals are more than twice too wide on the whole.
_LEAST_SQUARE = 0.25
# The mean and the standard deviation of a squared standard normal value, and the latter of a cubed one, once clipped.
_CLIP, _SQUARE_MEAN, _SQUARE_SD, _CUBE_SD = 3.0, 0.995, 1.373, 2.2
_SKEWNESS, _MIDDLE, _FEWEST_MISSES = 1.0, 0.63, 2.5
# The probability beyond a limit of the targets that matters: at one limit, at both, and summed over the rows.
_BEYOND_ONE, _BEYOND_BOTH, _BEYOND_ROWS = 0.08, 0.11, 10
# With less noise than this share of the targets' spread, it is harmless that intervals cross a limit.
_QUIET = 0.1
# A noise-free function leaves mostly epistemic variance, and errors that are a small share of the targets' spread.
_SMOOTH_UNKNOWN, _SMOOTH_ERROR, _EXACT = 0.6, 0.4, 1e-4
# At a jump or a kink the fit learns some noise, but most of its errors and scores stay very small.
_ROUGH_UNKNOWN, _ROUGH_ERROR, _ROUGH_SCORE = 0.25, 0.07, 0.35
# Parts are quarters and halves of the rows, in the order of a column or of the predictions.
_PARTS = np.array([(i / 8, i / 8 + 0.25) for i in range(7)] + [(0, 0.5), (0.25, 0.75), (0.5, 1)])
_MOST_COLUMNS, _FLAT = 64, 0.15
# Errors whose sizes are this correlated between nearest rows come from the function, and not from the noise.
_LOCAL = 0.3


class Failures(NamedTuple):
    """For each test, what it measured if the intervals fail it, and otherwise an empty string."""

    overall: str = ""
    tail: str = ""
    part: str = ""
    skew: str = ""
    heavy: str = ""
    beyond: str = ""

    @property
    def first(self) -> str:
        """The first measurement that shows a failure."""
        return next(filter(None, self), "")


def failures(rows: Readings, targets: Targets, names: Sequence[str]) -> Failures:
    """Test some readings, whose columns have these `names`."""
    if rows.count < FEWEST_ROWS:
        return Failures()
    if not targets.discrete and _interpolates(rows):
        return Failures(_overall(rows))
    shape = _skew(rows), _heavy(rows)
    shape = ("", "") if any(shape) and _is_local(rows) else shape
    return Failures(_overall(rows), _tail(rows), _part(rows, targets, names), *shape, _beyond(rows, targets))


def _interpolates(rows: Readings) -> bool:
    """Return whether the errors are those of a function with no noise, which have no shape to keep to."""
    unknown, errors = np.median(rows.unknown), np.abs(rows.y - rows.mean) / rows.spread
    mostly_exact = np.median(errors) < _ROUGH_ERROR and np.median(np.abs(rows.scores)) < _ROUGH_SCORE
    least = _ROUGH_UNKNOWN if mostly_exact else _SMOOTH_UNKNOWN
    if rows.share(errors**2) < _EXACT**2:  # what noise it has is only its floor
        return True
    return bool(unknown > least and rows.share(errors**2) < _SMOOTH_ERROR**2)


def _is_excess(rows: Readings, marks: np.ndarray, expected: float, chance: float = _CHANCE) -> bool:
    """Return whether more rows are marked than the binomial law allows."""
    count = rows.share(marks) * rows.count
    return bool(count > 0 and betainc(count, rows.count - count + 1, expected) < chance)


def _overall(rows: Readings) -> str:
    outside, squares = np.abs(rows.scores) > 1.96, rows.scores.clip(-_CLIP, _CLIP) ** 2
    errors = (rows.share(squares) - _SQUARE_MEAN) / _SQUARE_SD * rows.count**0.5
    real = errors > _ERRORS or _is_excess(rows, outside, 2 * TAIL)
    if real and rows.share(outside) >= _OF_ALL and 1 - rows.coverage > 0.7 * _OF_ALL:
        return f"hold only {rows.coverage:.0%} of the targets"
    return ""


def _tail(rows: Readings) -> str:
    for sign, misses, side in zip((-1, 1), rows.misses, ("below", "above"), strict=True):
        if (share := rows.share(misses)) >= _OF_TAIL and _is_excess(rows, sign * rows.scores > 1.96, TAIL):
            return f"have {share:.0%} of the targets {side} them, where {TAIL:.1%} should be"
    return ""


def _part(rows: Readings, targets: Targets, names: Sequence[str]) -> str:
    """Look for a part of the rows whose errors are larger or far smaller than the others', by a rank-sum test."""
    columns = np.flatnonzero(np.ptp(rows.x, axis=0))[:_MOST_COLUMNS]
    # Predictions that hardly vary do so with the row that was left out, so their order is that of the errors.
    is_flat = np.std(rows.mean / rows.spread) < _FLAT
    values, weights = np.vstack([rows.mean * (not is_flat), rows.x.T[columns]]), rows.weights / rows.weights.sum()
    places = (rankdata(values, axis=1) - 0.5) / len(rows)
    inside = (places[:, None] > _PARTS[:, :1]) & (places[:, None] <= _PARTS[:, 1:])
    ranks = (rankdata(np.abs(rows.scores)) - 0.5) / len(rows)
    sums = np.stack([weights, weights * (ranks - weights @ ranks), weights**2, weights * rows.misses.sum(0)], 1)
    share, excess, squares, missed = np.moveaxis(inside @ sums, -1, 0)
    variance = (squares * (1 - share) ** 2 + (1 / rows.count - squares) * share**2) / 12
    errors, missed = excess / np.sqrt(variance.clip(1e-12)), missed / share.clip(1e-12)
    real = errors**2 > _ERRORS**2 - 2 + 2 * np.log(len(values))
    # A part's misses must also be more than chance gives it, since the worst of many is taken.
    fails = real & (errors > 0) & (missed >= _OF_PART) & ((missed - 2 * TAIL) * np.sqrt(share * rows.count) > 0.55)
    central = (inside @ (weights * (np.abs(rows.scores) < _CENTRAL))) / share.clip(1e-12)
    # Intervals that are too wide everywhere, as when the noise is at its floor, say nothing of how it varies.
    comparable = not targets.discrete and rows.share(rows.scores**2) > _LEAST_SQUARE
    wide = real & (errors < 0) & (central >= _OF_WIDE_PART) & comparable
    if not (fails.any() or wide.any()):
        return ""
    worst = np.where(fails, missed, 0) if fails.any() else np.where(wide, central, 0)
    column, part = np.unravel_index(worst.argmax(), worst.shape)
    some = (rows.x[:, columns[column - 1]] if column else targets.shown(rows.mean))[inside[column, part]]
    low, high = _distinct(some.min(), some.max())
    where = f"{names[columns[column - 1]]} is " if column else "the prediction is "
    where += low if some.min() == some.max() else f"from {low} to {high}"
    if not fails.any():
        return f"are far too wide where {where}: the 30% ones hold {central[column, part]:.0%} of the targets there"
    return f"hold only {1 - missed[column, part]:.0%} of the targets where {where} ({rows.coverage:.0%} overall)"


def _distinct(low: float, high: float) -> list[str]:
    """Format two numbers with the digits that tell them apart."""
    digits = 3 if low == high else 2 + max(1, int(np.log10(max(abs(low), abs(high)) / (high - low))) + 1)
    return [f"{float(f'{value:.{digits}g}'):.15g}" for value in (low, high)]


def skewness(rows: Readings) -> float:
    """Return that of the clipped scores."""
    centered = (clipped := rows.scores.clip(-_CLIP, _CLIP)) - rows.share(clipped)
    return rows.share(centered**3) / max(rows.share(centered**2) ** 1.5, 1e-300)


def _skew(rows: Readings) -> str:
    skew = skewness(rows)
    if abs(skew) < max(_SKEWNESS, _ERRORS * _CUBE_SD / rows.count**0.5):
        return ""
    short, long = (rows.share(misses) for misses in rows.misses[:: 1 if skew > 0 else -1])
    if long < max(1.2 * TAIL, _FEWEST_MISSES / rows.count) or short > long / 4:
        return ""
    below, above = map(rows.share, rows.misses)
    return f"have {above:.1%} of the targets above them and {below:.1%} below, where each should be {TAIL:.1%}"


def _heavy(rows: Readings) -> str:
    middle, remote = np.abs(rows.scores) < 0.6745, np.abs(rows.scores) > 3.29
    wild = _is_excess(rows, remote, 1e-3, 0.01) or _is_excess(rows, np.abs(rows.scores) > 4.9, 1e-6, 0.01)
    if rows.share(middle) < _MIDDLE or not (wild and _is_excess(rows, middle, 0.5, 10 * _CHANCE)):
        return ""
    return (
        f"are too wide for most targets and too narrow for a few: the 50% ones hold {rows.share(middle):.0%}, yet "
        f"the 99.9% ones miss {rows.share(remote):.1%}"
    )


def _is_local(rows: Readings) -> bool:
    """Return whether large errors lie next to one another, as at a jump or a kink."""
    if not (varies := np.ptp(rows.x, axis=0) > 0).any() or varies.sum() > _MOST_COLUMNS:
        return False
    x, index = rows.x[:, varies] / rows.x[:, varies].std(0), np.arange(len(rows))
    pairs = KDTree(x).query(x, 2)[1]
    ranks = rankdata(np.abs(rows.scores)) / len(rows) - 0.5
    return bool(12 * np.mean(ranks * ranks[np.where(pairs[:, 1] == index, pairs[:, 0], pairs[:, 1])]) > _LOCAL)


def _beyond(rows: Readings, targets: Targets) -> str:
    """Test whether much of the probability lies past a limit that no target passes."""
    under, over = rows.share(rows.under), rows.share(rows.over)
    matters = max(under, over) > _BEYOND_ONE or under + over > _BEYOND_BOTH
    noisy = rows.share(((rows.y - rows.mean) / rows.spread) ** 2) > _QUIET**2
    if not (matters and noisy and (under + over) * rows.count > _BEYOND_ROWS):
        return ""
    side, limit, chances = ("below", targets.low, rows.under) if under > over else ("above", targets.high, rows.over)
    return f"reach {side} {limit:g} for {rows.share(chances > TAIL):.0%} of the rows, though no target does"
