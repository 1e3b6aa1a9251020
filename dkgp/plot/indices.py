"""The plot of Sobol indices."""

from typing import Any

import numpy as np

from dkgp.plot import canvas

_KINDS = {"first_order": "first order: alone", "total": "total: with interactions"}
_MOST_COLUMNS = 25


def sensitivity(table: Any, *, ax: Any = None) -> Any:
    """Draw each column's first-order and total Sobol index, with error bars of two standard deviations.

    The largest total comes first, and at most 25 columns are shown.

    Args:
        table: The data frame that `dkgp.sensitivity` returned.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    canvas.pyplot()
    columns = list(getattr(table, "columns", ()))
    if not all(key in columns for kind in _KINDS for key in (kind, f"{kind}_std")) or not len(table):
        raise TypeError(
            f"table must be a result of dkgp.sensitivity, with at least one row, unlike this {type(table).__name__}. "
            "Pass dkgp.sensitivity(model, inputs)."
        )
    names = list(table["column"] if "column" in columns else table.index)
    order = np.argsort(-np.array(table["total"], dtype=float), kind="stable")[:_MOST_COLUMNS]
    ax = canvas.single(ax, (5.5, 1.1 + 0.42 * len(order)))
    for offset, color, (kind, name) in zip((-0.19, 0.19), ("C0", "C1"), _KINDS.items(), strict=True):
        values, stds = (np.array(table[key], dtype=float)[order] for key in (kind, f"{kind}_std"))
        places = np.arange(len(order)) + offset
        ax.barh(places, values, height=0.36, color=color).patches[0].set_label(name)
        ax.hlines(places, (values - 2 * stds).clip(0, 1), (values + 2 * stds).clip(0, 1), color="k", linewidth=1.2)
    canvas.name_ticks(ax.yaxis, [names[i] for i in order])
    ax.set_ylim(len(order) - 0.5, -0.5)
    ax.set_xlim(left=0)
    hidden = f" ({len(names) - len(order):,} smaller columns are not shown)" if len(names) > len(order) else ""
    return canvas.label(ax, f"share of the variance{hidden}", legend=True)
