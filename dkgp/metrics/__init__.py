"""Scores for predictions with error bars. Most take `(dist, y)`, where `dist = model.predict_dist(X)`."""

from dkgp.metrics.calibration import calibration_curve, calibration_error, coverage, interval_width
from dkgp.metrics.scorers import scorer
from dkgp.metrics.scores import accuracy, brier_score, crps, log_density, pair_log_density, rmse
from dkgp.metrics.unknowns import Uncertainty, shift_auroc, shift_scores, uncertainty

__all__ = [
    "Uncertainty",
    "accuracy",
    "brier_score",
    "calibration_curve",
    "calibration_error",
    "coverage",
    "crps",
    "interval_width",
    "log_density",
    "pair_log_density",
    "rmse",
    "scorer",
    "shift_auroc",
    "shift_scores",
    "uncertainty",
]
