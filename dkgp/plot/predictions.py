"""Plots of what a model predicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dkgp._checks import check_level
from dkgp._warnings import quietly
from dkgp.metrics.inputs import with_targets
from dkgp.plot import canvas
from dkgp.plot.models import Output, columns_of, fitted, held, position
from dkgp.predictive.arrays import to_array
from dkgp.tables.fields import Vector
from dkgp.tables.variables import Variable, table_of

_MOST_PANELS, _MOST_BARS = 12, 20
_SHUFFLED_ROWS, _MOST_BARRED = 500, 400


def fit(
    model: Any, X: Any, y: Any = None, *, level: float = 0.95, margin: float = 0.1, output: Any = 0, ax: Any = None
) -> Any:
    """Draw a model's predictions beside the data.

    For one column it draws the mean and the prediction band, or a classifier's probabilities. For more columns it draws
    a regressor's prediction and interval for each row against its target.

    Args:
        model: A fitted estimator.
        X: The rows. With one column, their range is drawn.
        y: Their targets or labels, to draw as points. With several columns they are required.
        level: The probability that the band holds a new observation.
        margin: How far to draw beyond each end, as a share of the range.
        output: Which output to show, by name or position, if there are several.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    (model, X), level = fitted(model, X), check_level(level)
    if model.n_features_in_ > 1 or isinstance(getattr(model._encoder, "fields", [None])[0], Vector | None):
        return _against_targets(model, X, y, level, Output(model, output), ax)
    (column,), shown = columns_of(model, X), Output(model, output)
    targets = None if y is None or hasattr(model, "classes_") else shown.targets(model.predict_dist(X), y, "plot.fit")
    ax = canvas.single(ax, (7.5, 3.8))
    _draw(ax, model, [column], 0, column.grid(600, margin), level, shown)
    if targets is not None:
        ax.plot(column.places(), targets, "k.", markersize=4 if len(targets) < 500 else 2, label="data")
    elif y is not None:
        labels = to_array(with_targets(model.predict_dist(X), y, "plot.fit")[1]).astype(int)
        ax.scatter(column.places(), 0.02 * labels - 0.01, c=[f"C{label}" for label in labels], marker="|", alpha=0.6)
    return canvas.label(ax, column.name, shown.predicted, legend=True)


def _against_targets(model: Any, X: Any, y: Any, level: float, shown: Output, ax: Any) -> Any:
    if y is None or hasattr(model, "classes_"):
        raise ValueError("With several columns, plot.fit needs a regressor and y. Otherwise use plot.slices.")
    dist = model.predict_dist(X)
    targets, (low, high) = shown.targets(dist, y, "plot.fit"), map(shown.of, dist.interval(level))
    mean, inside = shown.of(dist.mean), (low <= targets) & (targets <= high)
    ax, some = canvas.single(ax, (4.6, 4.2)), slice(None, None, 1 + len(low) // _MOST_BARRED)
    ax.vlines(targets[some], low[some], high[some], color="C0", alpha=0.2, label=f"{100 * level:g}% interval")
    for rows, color, name in (inside, "C0", "inside"), (~inside & ~np.isnan(targets), "C3", "outside"):
        ax.plot(targets[rows], mean[rows], ".", color=color, markersize=4, label=f"{name} ({rows.sum()})")
    ax.plot(*[[np.nanmin(targets), np.nanmax(targets)]] * 2, "k:", linewidth=1)
    return canvas.label(ax, shown.name, f"predicted {shown.name}", legend=True)


def _draw(ax: Any, model: Any, at: list[Variable], index: int, grid: np.ndarray, level: float, shown: Output) -> None:
    """Draw predictions along one column, with the others at their first values."""
    rows = [one.holding(grid if i == index else [one.cells.values[0]] * len(grid)) for i, one in enumerate(at)]
    with quietly():
        dist, places = model.predict_dist(table_of(rows)), rows[index].places()
    levels = at[index].levels and ["(missing)" if level is None else level for level in at[index].levels or ()]
    if not hasattr(model, "classes_"):
        low, high = map(shown.of, dist.interval(level))
        canvas.band(ax, places, shown.of(dist.mean), low, high, f"{100 * level:g}% interval", levels)
    else:
        for name, probs in zip(model.classes_, dist.probs.T, strict=True):
            ax.plot(places, probs, "o" if levels else "-", label=str(name))
        ax.set_ylim(-0.03, 1.03)
        if levels:
            canvas.name_ticks(ax.xaxis, levels)
    if at[index].cells.kind == "date":
        canvas.date_ticks(ax.xaxis)


def slices(
    model: Any,
    X: Any,
    columns: Sequence[Any] | None = None,
    *,
    at: Any = None,
    level: float = 0.95,
    output: Any = 0,
    ax: Any = None,
) -> Any:
    """Draw the prediction along each column, with the other columns held fixed.

    A dotted line marks where each column is held in the other panels.

    Args:
        model: A fitted estimator.
        X: Rows that give the columns' ranges.
        columns: The columns to vary, by name or position. By default all but vectors, an exposure or a fidelity, or the
            twelve most relevant.
        at: Where the others are held: a table of one row, or a dict with some of them. By default at their medians and
            commonest levels, the most central vector, and the highest fidelity.
        level: The probability that a band holds a new observation.
        output: Which output to show, by name or position, if there are several.
        ax: Matplotlib axes, one for each panel. By default a new figure's.

    Returns:
        An array of axes, one for each column drawn.
    """
    (model, X), level = fitted(model, X), check_level(level)
    every, shown = columns_of(model, X), Output(model, output)
    names, center = [one.name for one in every], held(model, every, at)
    if columns is not None:
        chosen = [position("columns", key, names) for key in ([columns] if isinstance(columns, str | int) else columns)]
    elif len(every) > _MOST_PANELS:
        chosen = np.argsort(-_changes(model, every, shown), kind="stable")[:_MOST_PANELS].tolist()
    else:
        chosen = list(range(len(every)))
    if columns is None:  # an exposure's straight line, or another fidelity's offset, would flatten all the others
        chosen = [index for index in chosen if not (every[index].is_exposure or every[index].fidelities)] or chosen
        chosen = [index for index in chosen if not every[index].is_vector] or chosen
    axes = canvas.panels(ax, len(chosen), share=True)
    for panel, index in zip(axes, chosen, strict=True):
        column = every[index]
        _draw(panel, model, center, index, column.grid(120), level, shown)
        if column.levels is None:
            rug = column.places()[:: 1 + len(column.cells.values) // 300]
            panel.plot(rug, np.full(len(rug), 0.02), "k|", alpha=0.25, transform=panel.get_xaxis_transform())
        if len(every) > 1:
            panel.axvline(center[index].places()[0], color="0.5", linestyle=":", linewidth=1)
        first = panel is axes[0] or getattr(panel.get_subplotspec(), "is_first_col", bool)()
        canvas.label(panel, column.name, shown.predicted if first else None, legend=panel is axes[0])
    return axes


def relevance(model: Any, X: Any, *, output: Any = 0, ax: Any = None) -> Any:
    """Draw each column's permutation importance: how far predictions move when that column is shuffled.

    That is the root mean square change of the mean, in the target's units, or for classes the probability that moves.
    It shows what the model uses, not what causes y; columns that say the same thing share their relevance.

    Args:
        model: A fitted estimator of any family.
        X: Rows like those of training. Up to 500 are used.
        output: Which output to show, by name or position, if there are several.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    model, X = fitted(model, X)
    every, shown = columns_of(model, X), Output(model, output)
    changes = _changes(model, every, shown)
    order = np.argsort(-changes, kind="stable")[:_MOST_BARS][::-1]
    ax = canvas.single(ax, (5.5, 0.7 + 0.28 * len(order)))
    ax.barh(range(len(order)), changes[order])
    canvas.name_ticks(ax.yaxis, [every[i].name for i in order])
    return canvas.label(ax, f"change in {shown.predicted} when shuffled")


def _changes(model: Any, every: list[Variable], shown: Output) -> np.ndarray:
    rows = np.random.default_rng(0).permutation(len(every[0].cells.values))[:_SHUFFLED_ROWS]
    every, classes = [one.holding(one.cells.values[rows]) for one in every], hasattr(model, "classes_")

    def predicted(shuffled: Variable | None) -> np.ndarray:
        table = table_of([one.holding(np.roll(one.cells.values, 1, 0)) if one is shuffled else one for one in every])
        with quietly():
            return model.predict_proba(table) if classes else shown.of(model.predict(table))

    usual = predicted(None)
    changes = [predicted(one) - usual for one in every]
    return np.array([np.abs(one).sum(1).mean() / 2 if classes else np.sqrt(np.mean(one**2)) for one in changes])
