"""The metrics as scikit-learn scorers."""

from dataclasses import dataclass
from typing import Any

from dkgp._checks import check_choice, check_level
from dkgp.metrics import calibration, scores
from dkgp.metrics.inputs import predictive_of

_SCORES = {
    "log_density": lambda dist, y, _: scores.log_density(dist, y),
    "neg_crps": lambda dist, y, _: -scores.crps(dist, y),
    "neg_brier_score": lambda dist, y, _: -scores.brier_score(dist, y),
    "neg_calibration_error": lambda dist, y, _: -calibration.calibration_error(dist, y),
    "coverage": calibration.coverage,
    "neg_coverage_error": lambda dist, y, level: -abs(calibration.coverage(dist, y, level) - level),
    "neg_interval_width": lambda dist, _, level: -calibration.interval_width(dist, level),
}


@dataclass(frozen=True)
class _Scorer:
    name: str
    level: float

    def __call__(self, estimator: Any, X: Any, y: Any) -> float:
        if self.name == "pair_log_density":
            return scores.pair_log_density(estimator, X, y)
        if (dist := predictive_of(estimator, X)) is None:
            raise TypeError(
                f"{self.name} needs error bars, and {type(estimator).__name__} gives none. Use another score."
            )
        return _SCORES[self.name](dist, y, self.level)


def scorer(name: str = "log_density", level: float = 0.95) -> Any:
    """Make a scorer for scikit-learn's `scoring=`. It serves pipelines too, and any model with error bars.

    Args:
        name: `"log_density"`, `"pair_log_density"`, `"neg_crps"`, `"neg_brier_score"`, `"neg_calibration_error"`,
            `"neg_coverage_error"` or `"neg_interval_width"`, for which higher is better; or `"coverage"`, to report.
        level: The nominal probability of the intervals or class sets.

    Returns:
        A callable that maps `(estimator, X, y)` to a float.
    """
    check_choice("name", name, [*_SCORES, "pair_log_density"])
    return _Scorer(name, check_level(level))
