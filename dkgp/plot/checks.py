"""Plots that check predictions against held-out rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import binom

from dkgp import metrics
from dkgp._checks import check_choice
from dkgp.metrics.inputs import predictive_of, with_targets
from dkgp.plot import canvas
from dkgp.plot.models import Output, columns_of, fitted, position
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.arrays import to_array
from dkgp.predictive.counts import cdf_step
from dkgp.predictive.tensors import TensorPredictive

_MOST_CURVES = 8


def calibration(model: Any, X: Any, y: Any, *, n_bins: int = 15, ax: Any = None) -> Any:
    """Draw a reliability diagram: claimed probabilities against the frequencies in held-out rows.

    Below the diagonal, the model is overconfident. Each output has a curve, and over eight share one. The grey band is
    where chance alone would leave a perfect model of one output, 95% of the time.

    Args:
        model: A fitted model with error bars, or a dict of them by name. A prediction of X may stand in for one.
        X: Held-out rows.
        y: Their targets or labels.
        n_bins: The number of levels or bins, as in `metrics.calibration_curve`.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    canvas.pyplot()
    curves = {}
    for name, one in (model if isinstance(model, Mapping) else {"model": model}).items():
        dist = one if isinstance(one, Predictive) else predictive_of(one, X) if hasattr(one, "predict") else None
        if dist is None:
            raise TypeError(f"model must be a fitted estimator with error bars, not a {type(one).__name__}.")
        parts = [part.reshape(len(part), -1).T for part in metrics.calibration_curve(dist, y, n_bins)]
        parts = [part.mean(0, keepdims=True) for part in parts] if len(parts[0]) > _MOST_CURVES else parts
        outputs = getattr(dist, "names", None) or [f"y{i}" for i in range(len(parts[0]))]
        for output, *curve in zip(outputs, *parts, strict=False):
            whose = f"{name}: " if isinstance(model, Mapping) else ""
            curves[f"{whose}{output}" if len(parts[0]) > 1 else str(name)] = curve
    ax, (claimed, _, sizes) = canvas.single(ax, (4.2, 4.0)), next(iter(curves.values()))
    chance = (binom.ppf(q, sizes, claimed.clip(1e-9, 1 - 1e-9)) / sizes for q in (0.025, 0.975))
    ax.fill_between(claimed, *chance, color="0.88", linewidth=0, label="chance")
    ax.plot([0, 1], [0, 1], "k:", linewidth=1)
    for name, (claimed, observed, _) in curves.items():
        ax.plot(claimed, observed, ".-", label=name)
    if hasattr(dist, "probs"):
        return canvas.label(ax, "probability of the likeliest class", "share of rows that it gets right", legend=True)
    return canvas.label(ax, "level of the interval", "share of rows inside it", legend=True)


def residuals(model: Any, X: Any, y: Any, column: Any = None, *, output: Any = 0, ax: Any = None) -> Any:
    """Draw a regressor's standardised residuals. They should show no pattern, and 95% should lie inside the band.

    For predictions that are not Gaussian, each is the normal score of its target's quantile, up to ±8.

    Args:
        model: A fitted regressor.
        X: Held-out rows.
        y: Their targets.
        column: The column to draw them against, by name or position. By default the predicted mean.
        output: Which output to show, by name or position, if there are several.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    model, X = fitted(model, X)
    dist, shown = model.predict_dist(X), Output(model, output)
    scores = shown.of(_normal_scores(*with_targets(dist, y, "plot.residuals", "numbers")))
    name, places, chosen = f"predicted {shown.name}", shown.of(dist.mean), None
    if column is not None:
        every = columns_of(model, X)
        chosen = every[position("column", column, [one.name for one in every])]
        name, places = chosen.name, chosen.places()
    ax = canvas.single(ax)
    ax.axhspan(-1.96, 1.96, color="0.9", linewidth=0)
    ax.axhline(0, color="k", linestyle=":", linewidth=1)
    if chosen and chosen.levels:
        places = places + np.random.default_rng(0).uniform(-0.2, 0.2, len(places))
        canvas.name_ticks(ax.xaxis, chosen.levels)
    ax.plot(places, scores, ".", markersize=5, alpha=0.7)
    if chosen and chosen.cells.kind == "date":
        canvas.date_ticks(ax.xaxis)
    return canvas.label(ax, name, "error, in standard deviations")


def _normal_scores(dist: TensorPredictive, y: Any) -> np.ndarray:
    if isinstance(dist, GaussianPredictive):
        return to_array((y - dist.mean) / dist.std)
    below, upto = cdf_step(dist, y)
    return ndtri(to_array((below + upto) / 2)).clip(-8, 8)


def comparison(table: Any, metric: str | None = None, *, ax: Any = None) -> Any:
    """Draw each model's cross-validated scores, with bars of two standard errors.

    Args:
        table: The data frame that `dkgp.compare` returned.
        metric: The one score to draw. By default the RMSE or accuracy, log density, coverage and time get a panel each.
        ax: Matplotlib axes, one for each panel. By default a new figure's.

    Returns:
        The axes if `metric` is given, and otherwise an array of them.
    """
    canvas.pyplot()
    known = [name for name in getattr(table, "columns", ()) if f"{name}_se" in table.columns]
    if not known:
        raise TypeError(f"table must be a result of dkgp.compare, not a {type(table).__name__}.")
    check_choice("metric", metric, [None, *known])
    shown = [metric] if metric else [name for name in known if name not in ("crps", "calibration_error")]
    names = list(table["model"] if "model" in table.columns else table.index)
    names = [f"{name} (failed)" if error else name for name, error in zip(names, table["error"], strict=True)]
    axes = canvas.panels(ax, len(shown), (2.6 if len(shown) > 1 else 5.0, 0.7 + 0.33 * len(names)), share=True)
    for panel, name in zip(axes, shown, strict=True):
        values, errors = (np.array(table[key], dtype=float) for key in (name, f"{name}_se"))
        finite = np.where(np.isfinite(values), values, np.nan)
        panel.errorbar(finite, range(len(names)), xerr=2 * errors, fmt="o", markersize=5)
        for row in np.isinf(values).nonzero()[0]:
            panel.text(0.02, row, "−∞", transform=panel.get_yaxis_transform(), va="center", color="C3")
        if name in ("coverage", "accuracy"):
            panel.set_xlim(right=min(panel.get_xlim()[1], 1.005))
        if name == "coverage":
            panel.axvline(getattr(table, "attrs", {}).get("level", 0.95), color="k", linestyle=":", linewidth=1)
        canvas.name_ticks(panel.yaxis, names)
        panel.set_ylim(len(names) - 0.5, -0.5)
        hint = {"rmse": " (lower is better)", "crps": " (lower is better)", "log_density": " (higher is better)"}
        canvas.label(panel, name.replace("_", " ") + hint.get(name, ""))
    return axes[0] if metric else axes
