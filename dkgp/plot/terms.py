"""The plot of a GP's additive components."""

from typing import Any

import gpytorch
import numpy as np

from dkgp._checks import check_level
from dkgp._warnings import quietly
from dkgp.kernels import Periodic
from dkgp.kernels.evaluation import COMBINATIONS
from dkgp.kernels.sums import MEAN, named_terms
from dkgp.plot import canvas, surfaces
from dkgp.plot.models import Output, columns_of, fitted, held, position
from dkgp.posteriors import Warped, layers
from dkgp.tables.variables import Variable, table_of

_POINTS, _MOST_POINTS = 400, 4000
# A cycle is drawn with this many points, and at most this many cycles fit across a panel.
_PER_CYCLE, _MOST_CYCLES = 80, 25
_CYCLES_SHOWN = 6
_EFFECT_POINTS, _MOST_EFFECTS = 50, 12


def components(model: Any, X: Any, column: Any = None, *, level: float = 0.95, output: Any = 0, ax: Any = None) -> Any:
    """Draw each term of a GP's kernel, with its band, as `predict_components` gives them.

    A term is drawn along the column that it reads, or as a map if it reads two. One that reads more is drawn along the
    column in which it varies most, with the others at their medians. A season with too many cycles to see is drawn over
    its last six. The mean function has a panel only if it varies. For an AutoGP, the panels are the columns' own
    effects, from the largest, and at most twelve.

    Args:
        model: A fitted GP or AutoGP.
        X: Rows that give the columns' ranges.
        column: The column to draw every term along, by name or position, with the others at their medians. For
            an AutoGP, the one column to draw.
        level: The probability that a band holds the term.
        output: Which output to show, or of more than two classes whose logit, by name or position.
        ax: Matplotlib axes, one for each panel. By default a new figure's.

    Returns:
        An array of axes, one for each component drawn.
    """
    (model, X), level = fitted(model, X), check_level(level)
    if not hasattr(model, "predict_components"):
        raise TypeError(
            f"plot.components needs a GPRegressor or GPClassifier, or an AutoGP, not a {type(model).__name__}."
        )
    every, (index, scale) = columns_of(model, X), _output(model, output)
    names, kernel = [one.name for one in every], model.kernel_
    chosen = None if column is None else [position("column", column, names)]
    axial = [j for j, one in enumerate(every) if not one.is_vector] or [0]
    if hasattr(model, "members_"):
        return _own_effects(model, every, chosen or axial, level, index, scale, ax)
    kernel = kernel[index] if isinstance(kernel, list) else kernel
    kernel = kernel.base if hasattr(model, "output_correlation_") else kernel
    terms, origins = named_terms(kernel), [one.position for one in model._encoder.layout()[1]]
    center = held(model, every, None)
    known: dict[tuple[Any, ...], dict[str, Any]] = {}

    def predicted(rows: list[Variable]) -> dict[str, Any]:
        with quietly():
            return model.predict_components(table_of(rows))

    def own(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1)[:, index]

    def along(j: int, grid: np.ndarray) -> dict[str, Any]:
        if (key := (j, len(grid), grid[0])) not in known:
            known[key] = predicted(surfaces.varied(center, {j: grid}))
        return known[key]

    def spread(name: str, j: int) -> float:
        return float(np.ptp(own(along(j, every[j].grid(50))[name].mean)))

    anywhere, middle = [j for j, one in enumerate(every) if not one.fidelities], predicted(center)
    reads = {name: _read_by(terms[name], origins) if name in terms else anywhere for name in middle}
    reads = {name: chosen or [j for j in columns if j in axial] for name, columns in reads.items()}
    reads[MEAN] = [j for j in reads[MEAN] if spread(MEAN, j) > 1e-9 * np.abs(middle[MEAN].mean).max()]
    reads = {name: columns for name, columns in reads.items() if columns}
    stacked = len({j for columns in reads.values() for j in columns}) == 1
    axes = canvas.panels(ax, len(reads), (7.5, 2.1) if stacked else (4.4, 3.2), across=1 if stacked else 3)
    for panel, (name, columns) in zip(axes, reads.items(), strict=True):
        if len(columns) == 2 and all(surfaces.has_range(every[j]) for j in columns):
            plane = surfaces.Plane.of(model, every, columns)
            plane.draw(panel, own(predicted(plane.rows(center))[name].mean), scale, signed=True)
            canvas.label(panel, title=name)
            continue
        j = max(columns, key=lambda j: spread(name, j)) if len(columns) > 1 else columns[0]
        grid, is_part = _grid(every[j], _periods(terms.get(name), origins, j))
        _draw(panel, every[j].holding(grid), along(j, grid)[name], level, index)
        title = f"{name} (the last {_CYCLES_SHOWN} cycles)" if is_part else name
        canvas.label(panel, names[j], scale, title, legend=panel is axes[0])
    return axes


def _draw(panel: Any, column: Variable, part: Any, level: float, index: int) -> None:
    """Draw one output of a component, with its band, at a column's values. The component may have further rows."""
    places, ticks = column.places(), column.levels and ["(missing)" if one is None else one for one in column.levels]
    mean, low, high = (one.reshape(len(one), -1)[: len(places), index] for one in (part.mean, *part.interval(level)))
    canvas.band(panel, places, mean, low, high, f"{100 * level:g}% interval", ticks)
    if column.cells.kind == "date":
        canvas.date_ticks(panel.xaxis)


def _own_effects(
    model: Any, every: list[Variable], shown: list[int], level: float, index: int, scale: str, ax: Any
) -> Any:
    """Draw an AutoGP's effects. Each depends on its own column alone, so one table that varies them all serves."""
    grids = {j: every[j].grid(_POINTS if every[j].cells.kind == "date" else _EFFECT_POINTS) for j in shown}
    count = max(map(len, grids.values()))
    rows = surfaces.varied(held(model, every, None), {j: np.resize(grid, count) for j, grid in grids.items()})
    with quietly():
        _, *parts, _ = model.predict_components(table_of(rows)).values()
    sizes = {j: np.ptp(parts[j].mean.reshape(count, -1)[:, index]) for j in shown}
    shown = sorted(shown, key=lambda j: -sizes[j])[:_MOST_EFFECTS]
    axes = canvas.panels(ax, len(shown), (4.0, 2.8), across=3)
    for panel, j in zip(axes, shown, strict=True):
        _draw(panel, every[j].holding(grids[j]), parts[j], level, index)
        canvas.label(panel, every[j].name, f"effect on {scale}", legend=panel is axes[0])
    return axes


def _output(model: Any, key: Any) -> tuple[int, str]:
    """The position of the latent function that is shown, and the name of its scale."""
    if hasattr(model, "class_order_"):
        return 0, "log odds of a higher class"
    if hasattr(model, "classes_"):
        labels = model.classes_.tolist()
        index = position("output", key, labels) if len(labels) > 2 else 0
        return index, f"logit of {labels[index]}" if len(labels) > 2 else f"log odds of {labels[1]}"
    shown, warped = Output(model, key), any(isinstance(one, Warped) for one in layers(model.posterior_))
    warped = warped and not hasattr(model, "members_")  # an AutoGP's effects are in the target's units
    return shown.index, ("warped " if warped else "latent " if model.posterior_._link else "") + shown.name


def _read_by(kernel: gpytorch.kernels.Kernel, origins: list[int]) -> list[int]:
    """The caller's columns that a kernel reads. `origins` has the caller's column behind each of its inputs."""
    if kernel.active_dims is not None:
        origins = [origins[i] for i in kernel.active_dims.flatten().tolist()]
    if type(kernel) in COMBINATIONS:
        origins = [j for part in kernel.kernels for j in _read_by(part, origins)]
    elif getattr(kernel, "column_index", None) is not None:
        origins = [origins[i] for i in kernel.column_index.tolist()]
    elif hasattr(kernel, "base_kernel") and kernel.active_dims is None:
        origins = _read_by(kernel.base_kernel, origins)
    return list(dict.fromkeys(origins))


def _periods(kernel: Any, origins: list[int], column: int) -> list[float]:
    """The periods that a term has along one of the caller's columns."""
    found = []
    for part in [] if kernel is None else kernel.modules():
        if isinstance(part, Periodic):
            index = range(len(origins)) if part.column_index is None else part.column_index.tolist()
            values = part.period.flatten().tolist()
            found += [values[k % len(values)] for k, i in enumerate(index) if origins[i] == column]
    return found


def _grid(column: Variable, periods: list[float]) -> tuple[np.ndarray, bool]:
    """The values at which to draw a term, and whether they cover only the last few of its cycles."""
    grid = column.grid(_POINTS)
    if column.levels is not None or not periods or len(grid) < 2:
        return grid, False
    start, end = grid[0], grid[-1]
    if is_part := end - start > _MOST_CYCLES * max(periods):
        start = end - _CYCLES_SHOWN * max(periods)
    count = np.clip(_PER_CYCLE * (end - start) / min(periods), 2 * _POINTS, _MOST_POINTS)
    return np.linspace(start, end, int(count)), is_part
