"""From the symptom of a failure to the likelihood or warp that fits it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata

from dkgp.families.intervals.failures import Failures, skewness
from dkgp.families.intervals.readings import Readings
from dkgp.families.intervals.targets import Targets

# Kelly's skewness of the middle 80% of the errors, which a few outliers leave alone: a clear one, and a hint.
_SKEWED, _LEANING = 0.2, 0.08
_MANY_ZEROS = 0.15
_GAUSSIAN_SOLVERS = "exact", "sparse", "iterative"


@dataclass(frozen=True)
class Options:
    """What the caller has chosen, and what else the estimator would take.

    Attributes:
        likelihood: The name of the likelihood in use, or `None` for the caller's own.
        takes_likelihood: Whether it could be another.
        warp: The warp in use.
        takes_warp: Whether one could be set.
        inference: The option of that name.
        known_noise: Whether the noise was given.
        exposure: Whether the rows have one.
        censored: Whether some rows are censored.
    """

    likelihood: str | None
    takes_likelihood: bool = True
    warp: str | None = None
    takes_warp: bool = True
    inference: Any = "auto"
    known_noise: bool = False
    exposure: bool = False
    censored: bool = False


def advice(rows: Readings, found: Failures, outliers: bool, targets: Targets, options: Options) -> str:
    """Return the first symptom that has a remedy which is open to the caller, and that remedy."""
    for symptom, remedies in _symptoms(rows, found, outliers, targets, options):
        if each := [text for one in remedies if (text := _remedy(one, targets, options))]:
            return f"{symptom}. Try {', or '.join(each)}."
    last = "dkgp.conformalize" if targets.discrete or not found.overall else "dkgp.calibrate or dkgp.conformalize"
    if options.known_noise:
        return f"Raise noise_variance, or leave it as None to learn it; or use {last} with held-out rows."
    return f"To mend them, use {last} with held-out rows."


def _symptoms(
    rows: Readings, found: Failures, outliers: bool, targets: Targets, options: Options
) -> Iterator[tuple[str, list[str]]]:
    """Yield what the errors and the targets show, the most specific first, with what would serve each."""
    if targets.discrete:
        if options.likelihood == "poisson":
            yield "The counts scatter more than Poisson counts do", ["negative_binomial"]
        return
    if options.known_noise and found.overall and not outliers:
        return
    if targets.whole and (targets.least, targets.most) == (0, 1):
        yield "The targets are all 0 or 1", ["classifier"]
    if targets.shares and min(targets.piles) >= 0 and (targets.piles[1] or not targets.piles[0]):
        yield "The targets are shares that pile up near 0 or 1", ["beta"]
    if targets.least == 0 and (targets.piles[0] or targets.zeros >= _MANY_ZEROS) and not targets.piles[1]:
        yield f"{targets.zeros:.0%} of the targets are 0", ["negative_binomial" if targets.whole else "tweedie"]
    if any(targets.piles):
        share, limit = max(zip(targets.piles, (targets.least, targets.most), strict=True))
        yield f"{share:.0%} of the targets are at {limit:g}, which may be a limit of the measurement", ["censored"]
    bulk, skew = _bulk_skew(rows), skewness(rows)
    if options.warp:
        if bulk < -_LEANING or found.part:
            yield "The warp does not suit the errors", ["learned", "gamma"]
        return
    skewed = bulk > _SKEWED or (bulk > _LEANING and skew > 0.6 and not outliers)
    positive = ["negative_binomial"] if targets.whole and targets.least == 0 else ["log", "gamma"]
    if skewed or (found.beyond and not outliers and skew > 0.3):
        yield "The errors are skewed", positive
    if (found.part or found.beyond) and _grows_in_proportion(rows):
        yield "The scatter grows with the target", positive
    if outliers and not skewed:
        yield "They may be outliers", ["student_t"]
    if found.part:
        yield "The noise seems to vary", ["heteroscedastic"]
    if (found.heavy or found.skew) and abs(bulk) < _SKEWED and not skewed:
        yield "The errors have heavy tails", ["student_t"]


def _bulk_skew(rows: Readings) -> float:
    low, middle, high = np.quantile(rows.scores, [0.1, 0.5, 0.9])
    return float((high + low - 2 * middle) / max(high - low, 1e-300))


def _grows_in_proportion(rows: Readings) -> bool:
    """Return whether the errors grow with the prediction, and mostly cease to once they are divided by it."""
    rows = rows.take(rows.mean > 0)
    if len(rows) < 10:
        return False
    errors = np.abs(rows.y - rows.mean)
    place, plain, relative = rankdata([rows.mean, errors, errors / rows.mean], axis=1) / (len(rows) + 1) - 0.5
    return bool(12 * np.mean(place * plain) > 0.25 and place @ relative < place @ plain / 3)


def _remedy(name: str, targets: Targets, options: Options) -> str:
    """Return how to ask for a remedy, or nothing if it is in use, or the estimator or the targets rule it out."""
    inference = " with inference='auto'" if options.inference in _GAUSSIAN_SOLVERS else ""
    if name == "classifier":
        return "a classifier, such as dkgp.GPClassifier"
    if name == "censored":
        possible = options.takes_likelihood and not (options.censored or options.known_noise)
        return f"fit(..., censored=...){inference}" if possible else ""
    given = ["noise_variance"] * options.known_noise
    if name in ("log", "learned"):
        possible = options.takes_warp and targets.least > 0 and options.warp != name and not options.exposure
        text, given = f"warp={name!r}", given + ["likelihood"] * (options.likelihood != "gaussian")
    else:
        allowed = {
            "negative_binomial": targets.whole and targets.least >= 0,
            "tweedie": targets.least >= 0,
            "gamma": targets.least > 0,
            "beta": not options.exposure,
        }
        possible = options.takes_likelihood and options.likelihood != name and allowed.get(name, not options.exposure)
        text, given = f"likelihood={name!r}{inference}", given + ["warp"] * bool(options.warp)
    return (text + (f" in place of {' and '.join(given)}" if given else "")) * possible
