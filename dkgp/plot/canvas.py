"""Axes to draw on, and text that stays as the caller wrote it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dkgp._extras import require


def pyplot() -> Any:
    """Import and return `matplotlib.pyplot`, or say which extra to install."""
    return require("matplotlib.pyplot", "plot", "dkgp.plot")


def panels(
    ax: Any, count: int, size: tuple[float, float] = (3.2, 2.7), share: bool = False, across: int = 4
) -> np.ndarray:
    """Return a flat array of `count` axes: the caller's `ax`, or a new figure's.

    New panels are `size` inches each, at most `across` in a row, and have a common vertical scale if `share` is set.
    """
    plt = pyplot()
    if ax is None:
        rows = math.ceil(count / across)
        columns = math.ceil(count / rows)
        shape = (size[0] * columns + 0.4, size[1] * rows + 0.3)
        grid = plt.subplots(rows, columns, figsize=shape, squeeze=False, sharey=share, layout="constrained")[1].ravel()
        for spare in grid[count:]:
            spare.remove()
        return grid[:count]
    given = np.array(ax, dtype=object).ravel()
    if not all(isinstance(one, plt.Axes) for one in given):
        raise TypeError(f"ax must be matplotlib axes, not a {type(ax).__name__}. Make them with plt.subplots.")
    if len(given) < count:
        raise ValueError(f"ax has {len(given)} axes, but this plot has {count} panels. Pass that many, or None.")
    return given[:count]


def single(ax: Any, size: tuple[float, float] = (6.0, 3.8)) -> Any:
    """Return one set of axes: the caller's `ax`, or that of a new figure of `size` inches."""
    return panels(ax, 1, size)[0]


def label(ax: Any, x: str | None = None, y: str | None = None, title: str | None = None, legend: bool = False) -> Any:
    """Set the axis labels, title and legend of `ax`, and return it. A `$` in them does not start a formula."""
    for setter, text in (ax.set_xlabel, x), (ax.set_ylabel, y), (ax.set_title, title):
        if text is not None:
            setter(text, parse_math=False)
    # matplotlib hides every name that starts with an underscore, and not only those that it made up itself.
    drawn = [one for one in ax.get_children() if one in (*ax.lines, *ax.collections, *ax.patches)]
    named = [one for one in drawn if one.get_label() and not one.get_label().startswith(("_child", "_nolegend_"))]
    if legend and named:
        for text, one in zip(ax.legend(named, ["."] * len(named), fontsize="small").get_texts(), named, strict=True):
            text.set(text=one.get_label(), parse_math=False)
    return ax


def name_ticks(axis: Any, names: Sequence[Any]) -> None:
    """Put plain names at 0, 1, 2 and so on. Long ones along a horizontal axis are slanted."""
    texts = [str(name) for name in names]
    slant = {"rotation": 40, "ha": "right"} if axis.axis_name == "x" and sum(map(len, texts)) > 24 else {}
    axis.set_ticks(range(len(texts)), texts, parse_math=False, **slant)


def date_ticks(axis: Any) -> None:
    """Give an axis of dates a few ticks with short labels."""
    dates = require("matplotlib.dates", "plot", "dkgp.plot")
    axis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=6))
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def band(ax: Any, x: Any, center: Any, low: Any, high: Any, name: str, levels: Sequence[Any] | None = None) -> None:
    """Draw the curve `center` in a band from `low` to `high`; or for a category's `levels`, dots with bars."""
    if levels is None:
        ax.fill_between(x, low, high, color="C0", alpha=0.22, linewidth=0, label=name)
        ax.plot(x, center, color="C0", label="mean")
        return
    ax.vlines(x, low, high, color="C0", alpha=0.3, linewidth=7, label=name)
    ax.plot(x, center, "o", color="C0", label="mean")
    name_ticks(ax.xaxis, levels)
    ax.set_xlim(-0.6, len(levels) - 0.4)
