"""Plots of a Bayesian optimisation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dkgp._checks import check_choice
from dkgp.bo import Evaluation, Optimizer
from dkgp.bo.goals import Target, gains
from dkgp.bo.levels import Levels
from dkgp.bo.ranges import Integer
from dkgp.bo.space import Point
from dkgp.plot import canvas


def _optimizer(search: Any) -> Optimizer:
    optimizer = getattr(search, "optimizer", search)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"search must be an Optimizer or a result of minimize, not a {type(search).__name__}.")
    if not optimizer.history:
        raise ValueError("search has no evaluations to draw. Tell it some results first.")
    return optimizer


def _position(argument: str, given: int | str, names: list[str]) -> int:
    check_choice(argument, given, names if isinstance(given, str) else range(len(names)))
    return names.index(given) if isinstance(given, str) else given


def _objective(optimizer: Optimizer, argument: str, given: int | str) -> int:
    return _position(argument, given, optimizer._sheet.outcomes[: len(optimizer.directions)])


def _of_target(optimizer: Optimizer) -> list[Evaluation]:
    return [one for one in optimizer.history if optimizer._space.is_target(one.point)]


def convergence(search: Any, optimum: float | None = None, *, objective: int | str = 0, ax: Any = None) -> Any:
    """Draw the best feasible value after each evaluation of the target task at full fidelity.

    Args:
        search: An `Optimizer` or a result of `minimize`; or a dict of them, by name.
        optimum: The best possible value, if it is known. The simple regret is then drawn, on a log scale.
        objective: The position or the name of the objective to draw, if there are several.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    canvas.pyplot()
    several = isinstance(search, Mapping) and not hasattr(search, "optimizer")  # SciPy's results are dicts too
    runs = {name: _optimizer(one) for name, one in (search if several else {"": search}).items()}
    ax, label = canvas.single(ax), "value"
    for name, run in runs.items():
        index, history = _objective(run, "objective", objective), _of_target(run)
        direction, label = run.directions[index], run._sheet.outcomes[index] if run._names else "value"
        values = np.array([np.nan if one.failed else one.outcomes[index] for one in history])
        feasible, steps = np.array([one.feasible for one in history], dtype=bool), 1 + np.arange(len(history))
        counted = np.where(feasible, values, np.nan)
        merits = np.nan_to_num(gains(counted[:, None], [direction])[:, 0], nan=-np.inf)
        leaders = np.maximum.accumulate(np.where(merits == np.maximum.accumulate(merits), steps - 1, 0))
        lines = np.stack([values, counted[leaders]])
        values, leading = lines if optimum is None else np.abs(lines - optimum)
        (line,) = ax.step(steps, leading, where="post", label=str(name) or "best so far")
        if len(runs) == 1:
            if isinstance(direction, Target) and optimum is None:
                ax.axhline(direction.value, color="0.6", zorder=0)
            ax.plot(steps[feasible], values[feasible], ".", color=line.get_color(), alpha=0.5, label="evaluation")
            if (barred := ~feasible & ~np.isnan(values)).any():
                ax.plot(steps[barred], values[barred], "o", color="0.5", mfc="none", ms=4, label="infeasible")
            if (failed := np.array([one.failed for one in history], dtype=bool)).any():
                edge = np.full(failed.sum(), 0.97 if direction == "minimize" else 0.03)  # the worse end of the axis
                ax.plot(steps[failed], edge, "x", color="C3", transform=ax.get_xaxis_transform(), label="failed")
    ax.xaxis.get_major_locator().set_params(integer=True)
    if optimum is not None:
        ax.set_yscale("log")
    across = "evaluations of the target" if any(run._space.targets for run in runs.values()) else "evaluations"
    return canvas.label(ax, across, label if optimum is None else "distance from the optimum", legend=True)


def front(search: Any, objectives: tuple[int | str, int | str] = (0, 1), *, ax: Any = None) -> Any:
    """Draw two objectives against each other, and mark the evaluations on the Pareto front.

    Args:
        search: An `Optimizer` or a result of `minimize`, with at least two objectives.
        objectives: The positions or the names of the objectives on the horizontal and the vertical axis.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    canvas.pyplot()
    optimizer = _optimizer(search)
    if len(optimizer.directions) < 2:
        raise ValueError("search has one objective, and so no front. Use plot.convergence.")
    indices, best = [_objective(optimizer, "objectives", one) for one in objectives], optimizer.best
    ax, good = canvas.single(ax), [one for one in _of_target(optimizer) if not one.failed]
    dominated = [one for one in good if one.feasible and one not in best]
    groups: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("infeasible", [one for one in good if not one.feasible], {"color": "0.5", "mfc": "none"}),
        ("dominated", dominated, {"color": "C0", "alpha": 0.4}),
        ("front", best, {"color": "C1"}),
    ]
    for name, group, style in groups:
        if group:
            ax.plot(*([one.value[i] for one in group] for i in indices), "o", label=name, **style)
    for line, i in zip((ax.axvline, ax.axhline), indices, strict=True):
        if isinstance(aim := optimizer.directions[i], Target):
            line(aim.value, color="0.6", zorder=0)
    names = optimizer._names or [f"objective {i}" for i in range(len(optimizer.directions))]
    across, up = (f"{names[i]} ({optimizer.directions[i]})" for i in indices)
    return canvas.label(ax, across, up, legend=True)


def surrogate(
    search: Any, dimensions: str | Sequence[str] | None = None, *, outcome: int | str = 0, ax: Any = None
) -> Any:
    """Draw the surrogate's posterior along some dimensions, with the others held at the best point.

    Two numeric dimensions give a map of the mean. Otherwise each dimension gets a panel with the function's 95% band.
    Evaluations are drawn wherever their other dimensions lie.

    Args:
        search: An `Optimizer` or a result of `minimize`.
        dimensions: The name or names of the dimensions to vary. By default all but a task or a fidelity.
        outcome: The name or the position of the outcome to draw, counting the objectives and then the constraints.
        ax: Matplotlib axes, one for each panel. By default a new figure's.

    Returns:
        The axes, or an array of them if there are several panels.
    """
    canvas.pyplot()
    optimizer = _optimizer(search)
    space, good = optimizer._space, [one for one in optimizer.history if not one.failed]
    given = [name for name in space.names if name not in space.targets] if dimensions is None else dimensions
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        check_choice("dimensions", name, list(space.dimensions))
    index = _position("outcome", outcome, optimizer._sheet.outcomes)
    optimizer._predict([])  # it refuses too short a history
    leader = optimizer.best or good[-1]
    if isinstance(leader, list):  # of the front, the best in the objective that is drawn
        leader = leader[
            gains([one.value for one in leader], optimizer.directions)[:, index % len(leader[0].value)].argmax()
        ]
    best = leader.point | space.targets
    good = [one for one in good if space.is_target(one.point)]

    def believed(points: list[Point]) -> np.ndarray:
        return optimizer._predict([best | point for point in points])[:, :, index]

    if len(names) == 2 and not any(isinstance(space.dimensions[name], Levels) for name in names):
        return _map(optimizer, names, best, believed, index, canvas.single(ax, (5.6, 4.4)))
    axes = canvas.panels(ax, len(names), (3.2, 2.7) if len(names) > 1 else (6.0, 3.8), share=True)
    for panel, name in zip(axes, names, strict=True):
        dimension = space.known[name]
        levels, grid = dimension.levels if isinstance(dimension, Levels) else None, _grid(dimension, 150)
        place: Any = dimension.index if isinstance(dimension, Levels) else float
        known = [one for one in good if one.point[name] is not None or None in (levels or ())]
        mean, std = believed([{name: value} for value in grid])
        canvas.band(
            panel,
            list(map(place, grid)),
            mean,
            mean - 1.96 * std,
            mean + 1.96 * std,
            "95% band",
            levels and list(map(_short, levels)),
        )
        seen = [place(one.point[name]) for one in known], [one.outcomes[index] for one in known]
        panel.plot(*seen, "k.", alpha=1 if len(space.kinds) == 1 else 0.3, label="evaluations")
        if best[name] is not None or None in (levels or ()):
            panel.axvline(place(best[name]), color="C1", linestyle=":", label="best")
        _scale(panel, "x", dimension)
        canvas.label(panel, name)
    canvas.label(axes[0], y=optimizer._sheet.outcomes[index], legend=True)
    return axes[0] if len(names) == 1 else axes


def _short(level: Any) -> str:
    """A level's name, without the middle of one as long as a molecule's formula."""
    return text if len(text := str(level)) <= 20 else f"{text[:9]}…{text[-9:]}"


def _grid(dimension: Any, count: int) -> list[Any]:
    if isinstance(dimension, Levels):
        return dimension.levels
    return sorted(set(dimension.values(torch.linspace(0, 1, count, dtype=torch.float64))))


def _scale(ax: Any, which: str, dimension: Any) -> None:
    if getattr(dimension, "log", False):
        ax.set(**{f"{which}scale": "log"})
    elif isinstance(dimension, Integer):
        getattr(ax, f"{which}axis").get_major_locator().set_params(integer=True)


def _map(optimizer: Optimizer, names: Sequence[str], best: Point, believed: Any, outcome: int, ax: Any) -> Any:
    (first, second), dimensions = names, optimizer._space.dimensions
    across, up = (_grid(dimensions[name], 60) for name in names)
    mean = believed([{first: a, second: b} for b in up for a in across])[0].reshape(len(up), len(across))
    colours = ax.pcolormesh(across, up, mean, shading="gouraud", cmap="viridis")
    ax.figure.colorbar(colours, ax=ax, label=f"mean of {optimizer._sheet.outcomes[outcome]}")
    if outcome >= len(optimizer.directions) and mean.min() < 0 < mean.max():
        ax.contour(across, up, mean, [0], colors="white")
    groups = [
        ("evaluations", [one.point for one in _of_target(optimizer) if not one.failed], "o", "white"),
        ("failed", [one.point for one in _of_target(optimizer) if one.failed], "X", "C3"),
        ("pending", optimizer.pending, "s", "0.7"),
        ("best", [best], "*", "C1"),
    ]
    for name, points, marker, color in groups:
        if points := [point for point in points if None not in (point[first], point[second])]:
            style = {"c": color, "edgecolors": "k", "s": 160 if name == "best" else 28, "clip_on": False}
            ax.scatter([p[first] for p in points], [p[second] for p in points], marker=marker, label=name, **style)
    for which, name in zip("xy", names, strict=True):
        _scale(ax, which, dimensions[name])
    return canvas.label(ax, first, second, legend=True)
