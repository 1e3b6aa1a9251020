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
_SOME_SKEW, _MANY_ZEROS = 0.6, 0.15
_SKEWED_LAWS = "gamma", "tweedie", "beta"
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
        takes_censored: Whether rows could be censored.
        censored: Whether some rows are censored.
        explained: Whether a miss has a known cause: the caller held the fit back, or it has warned already.
    """

    likelihood: str | None
    takes_likelihood: bool = True
    warp: str | None = None
    takes_warp: bool = True
    inference: Any = "auto"
    known_noise: bool = False
    exposure: bool = False
    takes_censored: bool = True
    censored: bool = False
    explained: bool = False


def is_news(found: Failures, targets: Targets, options: Options) -> bool:
    """Return whether a failure deserves a warning. If it has a known cause, only the targets' own shape is news."""
    piled = any(targets.piles[options.likelihood == "tweedie" :])
    in_targets = found.beyond or found.skew or piled or options.likelihood in ("poisson", "binomial")
    return bool(found.first and (in_targets or not options.explained))


def advice(rows: Readings, found: Failures, outliers: bool, targets: Targets, options: Options) -> str:
    """Return the first symptom that has a remedy which is open to the caller, and that remedy."""
    symptoms = list(_symptoms(rows, found, outliers, targets, options))
    for symptom, remedies in symptoms:
        if each := [text for one in remedies if (text := _remedy(one, targets, options))]:
            return f"{symptom}. Try {', or '.join(each)}."
    return (f"{symptoms[0][0]}. " if symptoms else "") + _last_resort(found, targets, options)


def _last_resort(found: Failures, targets: Targets, options: Options) -> str:
    if options.censored:  # held-out rows would be censored too
        return "Compare other likelihoods, warps and kernels on held-out rows."
    rescales = found.overall and not targets.discrete and options.likelihood != "tweedie"
    last = "dkgp.calibrate or dkgp.conformalize" if rescales else "dkgp.conformalize"
    if options.known_noise:
        change = "Raise" if found.overall else "Check"
        return f"{change} noise_variance, or leave it as None to learn it; or use {last} with held-out rows."
    return f"To mend the intervals, use {last} with held-out rows."


def _symptoms(
    rows: Readings, found: Failures, outliers: bool, targets: Targets, options: Options
) -> Iterator[tuple[str, list[str]]]:
    """Yield what the errors and the targets show, the most specific first, with what would serve each."""
    if targets.discrete:
        if options.likelihood == "poisson" and not options.censored and targets.piles[1]:
            yield _at_limit(targets), ["censored"]
        if options.likelihood == "poisson":
            yield "The counts scatter more than Poisson counts do", ["negative_binomial"]
        if options.likelihood == "binomial":
            yield "The successes scatter more than binomial counts do", ["row_effect"]
        return
    if options.known_noise and found.overall and not outliers:
        return
    if targets.whole and (targets.least, targets.most) == (0, 1):
        yield "The targets are all 0 or 1", ["classifier"]
    if targets.shares and (targets.piles[1] or not targets.piles[0]):
        yield "The targets are shares that pile up near 0 or 1", ["beta"]
    has_zeros = targets.least == 0 and (targets.piles[0] or targets.zeros >= _MANY_ZEROS) and not targets.piles[1]
    if has_zeros and options.likelihood != "tweedie":
        yield f"{targets.zeros:.0%} of the targets are 0", ["negative_binomial", "tweedie"]
    if targets.piles[1] or (targets.piles[0] and options.likelihood != "tweedie"):
        yield _at_limit(targets), ["censored"]
    bulk, skew = _bulk_skew(rows), skewness(rows)
    if options.likelihood in _SKEWED_LAWS:  # the remedies below would leave the targets' range
        if bulk > _LEANING or skew > _SOME_SKEW:
            yield "The errors are more skewed than the likelihood allows", ["log"] * (options.likelihood != "beta")
        return
    if options.warp:
        if bulk < -_LEANING or found.part:
            yield "The warp does not suit the errors", ["learned", "gamma"]
        return
    skewed = bulk > _SKEWED or (skew > _SOME_SKEW and (targets.lognormal or (bulk > _LEANING and not outliers)))
    positive = ["negative_binomial"] if targets.whole and targets.least == 0 else ["log", "gamma"]
    if skewed or (found.beyond and not outliers and skew > _SOME_SKEW / 2):
        yield "The errors are skewed", positive
    if (found.part or found.beyond) and _grows_in_proportion(rows):
        yield "The scatter grows with the target", positive
    if outliers and not skewed:
        yield "They may be outliers", ["student_t"]
    if found.part:
        yield "The noise seems to vary", ["heteroscedastic"]
    if (found.heavy and abs(bulk) < _SKEWED) or (found.skew and abs(bulk) < _LEANING):
        yield "The errors have heavy tails", ["student_t"]


def _at_limit(targets: Targets) -> str:
    share, limit = (targets.piles[1], targets.most) if targets.piles[1] else (targets.piles[0], targets.least)
    return f"{share:.0%} of the targets are at {limit:g}, which may be a limit of the measurement"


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
    if name == "row_effect":
        return "a GP with a kernels.Group term on a column that numbers the rows"
    if name == "censored":
        possible = options.takes_censored and not options.censored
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
            "heteroscedastic": not (options.exposure or options.censored),
        }
        possible = options.takes_likelihood and options.likelihood != name and allowed.get(name, not options.exposure)
        text, given = f"likelihood={name!r}{inference}", given + ["warp"] * bool(options.warp)
    text += f" in place of {' and '.join(given)}" if given else ""
    if name == "beta" and (targets.least == 0 or targets.most == 1):
        text += ", once any exact 0 and 1 are moved a little inwards"
    return text if possible else ""
