"""Predictions over two columns, such as a map."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dkgp._checks import check_count
from dkgp._warnings import quietly
from dkgp.kernels import Geographic
from dkgp.plot import canvas
from dkgp.plot.models import Output, columns_of, fitted, held, position
from dkgp.tables.variables import Variable, table_of

_RESOLUTION = 100
_MOST_DOTS = 2000
_LATITUDES, _LONGITUDES = ("lat", "latitude"), ("lon", "long", "lng", "longitude")
# Nearer a pole than this, a map would be a sliver if it were true to scale.
_STEEPEST = 75.0


def surface(
    model: Any,
    X: Any,
    columns: Sequence[Any] | None = None,
    *,
    at: Any = None,
    latent: bool = False,
    resolution: int = _RESOLUTION,
    output: Any = 0,
    ax: Any = None,
) -> Any:
    """Draw the predicted mean over two columns, and its standard deviation beside it.

    For a classifier they are a class's probability and the mutual information. A latitude and a longitude, known by a
    `kernels.Geographic` or by their names, make a map: north is up, it is true to scale at its middle, and it may span
    the date line. Dots mark the rows of X, if there are at most 2,000.

    Args:
        model: A fitted estimator.
        X: Rows that give the columns' ranges.
        columns: The horizontal and the vertical column, by name or position. By default the longitude and the latitude,
            or the only two that there are.
        at: Where the others are held: a table of one row, or a dict with some of them. By default at their medians and
            commonest levels.
        latent: Show a regressor's function itself, and not a new noisy observation.
        resolution: The number of cells along each side. The time goes by its square, and not by the rows of X.
        output: Which output or class to show, by name or position. Of two classes it is always the second.
        ax: Two matplotlib axes. By default a new figure's.

    Returns:
        An array of the two axes.
    """
    (model, X), resolution = fitted(model, X), check_count("resolution", resolution)
    every, classes = columns_of(model, X), hasattr(model, "classes_")
    plane = Plane.of(model, every, _pair(model, every, columns), max(2, resolution))
    if classes:
        labels = model.classes_.tolist()
        index = position("output", output, labels) if len(labels) > 2 else 1
        titles, units = (f"probability of {labels[index]}", "mutual information"), ("probability", "nats")
    else:
        shown = Output(model, output)
        name = f"latent {shown.name}" if latent and model.posterior_._link else shown.name
        titles, units = ("mean", "standard deviation"), (name, name)
    rows = table_of(plane.rows(held(model, every, at)))
    with quietly():
        dist = model.predict_dist(rows, latent=latent and not classes)
    values = (dist.probs[:, index], dist.mutual_information) if classes else (shown.of(dist.mean), shown.of(dist.std))
    axes = canvas.panels(ax, 2, plane.panel_size)
    for panel, cells, title, unit, colors in zip(axes, values, titles, units, ("viridis", "magma"), strict=True):
        plane.draw(panel, cells, unit, colors=colors)
        canvas.label(panel, title=title)
    if len(plane.data[0]) <= _MOST_DOTS:
        axes[1].plot(*plane.data, ".", color="w", markersize=2.5, markeredgewidth=0, scalex=False, scaley=False)
    return axes


class Plane(NamedTuple):
    """A grid over two of the caller's columns.

    Attributes:
        positions: The horizontal and the vertical column.
        sides: Those columns, holding the grid's values. Longitudes run on past the date line.
        data: The places of the caller's rows on the two axes.
        aspect: For a map, the length of a degree north in degrees east.
        seam: The longitude from which the caller's are 360 less than those drawn.
    """

    positions: list[int]
    sides: list[Variable]
    data: list[np.ndarray]
    aspect: float | None
    seam: float

    @classmethod
    def of(cls, model: Any, every: list[Variable], pair: list[int], resolution: int = _RESOLUTION) -> Self:
        """Return the grid over the ranges of two columns. A longitude and a latitude come in that order."""
        on_map = _map_columns(model, every)
        pair, aspect, seam = on_map if sorted(on_map) == sorted(pair) else pair, None, math.inf
        across, up = (every[j] for j in pair)
        if pair == on_map:
            across, seam = _unwrapped(across)
            aspect = 1 / math.cos(math.radians(min(abs(up.grid(3)[1]), _STEEPEST)))
        sides = [one.holding(one.grid(resolution)) for one in (across, up)]
        return cls(pair, sides, [across.places(), up.places()], aspect, seam)

    @property
    def panel_size(self) -> tuple[float, float]:
        """The inches of a panel that the grid fills, with its labels and colour bar."""
        width, height = (np.ptp(side.cells.values) if self.aspect else 1 for side in self.sides)
        shape = float(np.clip(height / width * (self.aspect or 0.8), 0.3, 2))
        across = 3.6 / max(1, shape) ** 0.7
        return across + 1.6, across * shape + 0.7

    def rows(self, center: list[Variable]) -> list[Variable]:
        """Return a row for each cell, with the other columns at their values in `center`."""
        across, up = (side.cells.values for side in self.sides)
        across = np.where(across > self.seam, across - 360, across) if self.aspect else across
        return varied(center, dict(zip(self.positions, (g.ravel() for g in np.meshgrid(across, up)), strict=True)))

    def draw(self, ax: Any, values: np.ndarray, unit: str, colors: str = "RdBu_r", signed: bool = False) -> None:
        """Colour the cells by their `values`, with a bar named `unit`. If they are `signed`, 0 is its middle."""
        across, up = (side.places() for side in self.sides)
        limits = {"vmin": -np.abs(values).max(), "vmax": np.abs(values).max()} if signed else {}
        mesh = ax.pcolormesh(across, up, values.reshape(len(up), -1), cmap=colors, shading="nearest", **limits)
        mesh.set_rasterized(True)
        bar = ax.figure.colorbar(mesh, cax=ax.inset_axes([1.03, 0, 0.04, 1]))
        bar.set_label(unit, parse_math=False)
        for axis, side in zip((ax.xaxis, ax.yaxis), self.sides, strict=True):
            if side.levels is not None:
                canvas.name_ticks(axis, ["(missing)" if level is None else level for level in side.levels])
            elif side.cells.kind == "date":
                canvas.date_ticks(axis)
        if self.aspect:
            ax.set_aspect(self.aspect)
            ax.tick_params("x", labelrotation=30)  # degrees have long labels
        if math.isfinite(self.seam):
            ax.xaxis.set_major_formatter(lambda x, _: f"{x - 360 * (x > self.seam):g}".replace("-", "−"))
        canvas.label(ax, self.sides[0].name, self.sides[1].name)


def varied(center: list[Variable], values: dict[int, np.ndarray]) -> list[Variable]:
    """Return columns with equally many `values` at some positions, and the rest at their first value in `center`."""
    count = len(next(iter(values.values())))
    return [one.holding(values.get(j, np.repeat(one.cells.values[:1], count, 0))) for j, one in enumerate(center)]


def has_range(column: Variable) -> bool:
    """Return whether a column has two different values to draw between."""
    return not column.fidelities and len(set(column.grid(2).tolist())) > 1


def _pair(model: Any, every: list[Variable], columns: Sequence[Any] | None) -> list[int]:
    names = [one.name for one in every]
    if columns is None:
        pair = _map_columns(model, every) or [j for j, one in enumerate(every) if not (one.fidelities or one.is_vector)]
    else:
        pair = [position("columns", key, names) for key in ([columns] if isinstance(columns, str | int) else columns)]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(
            f"columns must be two different columns of X, not {columns!r}. Pass two names or positions; for one "
            "column, use plot.slices."
        )
    for j in pair:
        if not has_range(every[j]):
            raise ValueError(f"Column {names[j]!r} of X has no range to draw. Pass rows in which it varies.")
    return pair


def _map_columns(model: Any, every: list[Variable]) -> list[int]:
    """The positions of the longitude and the latitude, or none."""
    kernel, names = getattr(model, "kernel", None), [one.name for one in every]
    for part in kernel.modules() if kernel is not None else ():
        if isinstance(part, Geographic):
            return [names.index(key) if isinstance(key, str) else key % len(names) for key in part.columns[::-1]]
    found = [
        [j for j, one in enumerate(every) if one.name.lower() in usual and _is_within(one, limit)]
        for usual, limit in ((_LONGITUDES, 360), (_LATITUDES, 90))
    ]
    return [each[0] for each in found] if all(found) else []


def _is_within(column: Variable, limit: float) -> bool:
    return column.cells.kind == "number" and bool(np.abs(column.grid(2)).max() <= limit)


def _unwrapped(longitudes: Variable) -> tuple[Variable, float]:
    """Longitudes with no jump where a region crosses the end of their range, and that end; infinity if it does not."""
    values = longitudes.cells.values
    ordered = np.sort(values[~np.isnan(values)])
    gaps = np.diff(ordered)
    if gaps.max() <= max(360 - (ordered[-1] - ordered[0]), 90):
        return longitudes, math.inf
    return longitudes.holding(values + 360 * (values <= ordered[gaps.argmax()])), 180 if ordered[0] < 0 else 360
