"""Minimising a Python function in one call."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult
from torch import Tensor

from dkgp._checks import check_count
from dkgp._warnings import warn
from dkgp.bo.optimizer import Optimizer
from dkgp.bo.points import read_points
from dkgp.bo.ranges import Real
from dkgp.bo.rules import Rule
from dkgp.bo.space import Point, Space
from dkgp.estimators.regressor import Regressor
from dkgp.exceptions import ExhaustedError
from dkgp.training.run import Verbose, check_budget, progress_bar


def minimize(
    f: Callable[[Any], float],
    bounds: Any,
    n_calls: int = 30,
    n_initial: int = 5,
    random_state: Any = None,
    *,
    surrogate: Regressor | None = None,
    x0: Any = None,
    callback: Callable[[OptimizeResult], Any] | None = None,
    resume: OptimizeResult | Optimizer | None = None,
    verbose: Verbose = "auto",
    rules: Sequence[Rule] | None = None,
) -> OptimizeResult:
    """Minimise an expensive function by Bayesian optimisation.

    No finished evaluation is lost. After Ctrl-C, it warns and returns the result so far. Any other exception is raised
    again, with the result so far as its attribute `result`.

    Args:
        f: Takes an array `(d,)`, or a dict if `bounds` is one, and gives a number. NaN or infinity marks a failure.
        bounds: A pair `(low, high)`, a `Real` or an `Integer` for each coordinate; SciPy's `Bounds`; or a dict of those
            by name, in which a list is a choice.
        n_calls: The number of evaluations, with the initial ones and those of `resume`.
        n_initial: The size of the initial Sobol design, which is evaluated before the surrogate is used.
        random_state: A seed. `None` takes a fresh one.
        surrogate: Any dkgp regressor, which is copied. By default that of `Optimizer`.
        x0: A point, or a list of points, to evaluate first.
        callback: Gets the result after each evaluation. It ends the search by returning `True`, or by raising
            `StopIteration`.
        resume: An earlier result, or its optimiser, to go on from with the same settings. It is copied.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        rules: Rules that every suggestion obeys, as for `Optimizer`. A list of bounds has the names `x0`, `x1` and so
            on, and an inactive coordinate is then NaN.

    Returns:
        SciPy's `OptimizeResult`, with the best `x` and `fun`, `nfev`, `success` and `message`; every evaluation in
            `x_iters` `(nfev, d)` and `func_vals` `(nfev,)`; and the `optimizer`, which `dkgp.save` takes. With a dict
            of bounds, points are dicts.

    Example:
        >>> from dkgp.bo import minimize
        >>> result = minimize(lambda x: (x[0] - 2) ** 2, [(-5, 10)], 10, random_state=0)
        >>> result.x.round(1), result.nfev
        (array([2.]), 10)
    """
    if not callable(f) or not (callback is None or callable(callback)):
        raise TypeError("f, and any callback, must be functions. Pass f itself, and not its value.")
    check_budget(None, None, verbose)
    total, named, space = check_count("n_calls", n_calls), isinstance(bounds, Mapping), _space(bounds)
    optimizer = Optimizer(space.dimensions, surrogate, random_state=random_state, n_initial=n_initial, rules=rules)
    if resume is not None:
        optimizer = _resumed(resume, optimizer)
    single = isinstance(x0, list | tuple | np.ndarray) and len(x0) and np.isscalar(x0[0])
    first = [] if x0 is None else read_points(optimizer._space, [x0] if single else x0, "x0")
    known = [one.point for one in optimizer.history] + optimizer.pending
    optimizer._pending = [point for point in first if point not in known] + optimizer.pending
    bar, message = progress_bar(verbose, "Minimising", total - len(optimizer.history), "calls"), None
    try:
        while message is None and len(optimizer.history) < total:
            try:
                point = (optimizer.pending or optimizer.ask())[0]
            except ExhaustedError:
                message = "Every point of the space was evaluated."
                break
            optimizer.tell(point, _one_number(f(_argument(point, named))))
            if bar is not None:
                bar.set_postfix_str(f"best {_result(optimizer, named).fun:.4g}", refresh=False)
                bar.update()
            if callback is not None and _stops(callback, _result(optimizer, named)):
                message = "The callback ended the search."
    except KeyboardInterrupt:
        message = f"Interrupted after {len(optimizer.history)} evaluations. To go on, pass this result as resume."
        warn(message, UserWarning)
        return _result(optimizer, named, message, finished=False)
    except BaseException as error:
        error.result = _result(optimizer, named, f"The search raised {error!r}.", finished=False)  # type: ignore[attr-defined]
        error.add_note(
            f"The {len(optimizer.history)} finished evaluations are in this exception's attribute `result` "
            "(sys.last_value.result at a prompt). To go on, pass that to minimize as resume."
        )
        raise
    finally:
        if bar is not None:
            bar.close()
    return _result(optimizer, named, message or f"Made all {total} evaluations.")


def _space(bounds: Any) -> Space:
    if isinstance(bounds, Bounds):
        bounds = np.stack(np.broadcast_arrays(bounds.lb, bounds.ub), -1)
    bounds = bounds.tolist() if isinstance(bounds, np.ndarray | Tensor) else bounds
    if isinstance(bounds, Mapping) and bounds:
        return Space(bounds)
    if not isinstance(bounds, list | tuple) or not bounds:
        raise ValueError(f"bounds is {bounds!r}, but must list a pair (low, high) for each coordinate.")
    dimensions = {}
    for i, given in enumerate(bounds):
        if not isinstance(given, Real) and not (isinstance(given, list | tuple | np.ndarray) and len(given) == 2):
            raise ValueError(f"bounds[{i}] is {given!r}, but must be a pair. For one coordinate, pass [(low, high)].")
        try:
            dimensions[f"x{i}"] = given if isinstance(given, Real) else Real(*given)
        except ValueError as error:
            raise ValueError(f"bounds[{i}] cannot be searched. {error}") from None
    return Space(dimensions)


def _resumed(resume: Any, fresh: Optimizer) -> Optimizer:
    earlier = getattr(resume, "optimizer", resume)
    if not isinstance(earlier, Optimizer):
        raise TypeError(f"resume must be a result of minimize, or an Optimizer, not a {type(resume).__name__}.")
    same_rules = not fresh.rules or earlier.rules == fresh.rules
    if (earlier.space, earlier.directions, earlier.n_constraints) != (
        fresh.space,
        fresh.directions,
        0,
    ) or not same_rules:
        raise ValueError(
            "resume is of another problem. It must have these bounds and rules, and one objective to minimise."
        )
    return copy.copy(earlier)  # an optimiser replaces its lists, and never changes them


def _argument(point: Point, named: bool) -> Any:
    return dict(point) if named else np.array(list(point.values()), dtype=float)


def _one_number(value: Any) -> Any:
    if isinstance(value, str | None) or (value.numel() if isinstance(value, Tensor) else np.size(value)) != 1:
        raise TypeError(f"f must return one number, or NaN for a failure, not {value!r}.")
    return value


def _stops(callback: Callable[[OptimizeResult], Any], result: OptimizeResult) -> bool:
    try:
        answer = callback(result)
    except StopIteration:
        return True
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _result(optimizer: Optimizer, named: bool, message: str = "In progress.", finished: bool = True) -> OptimizeResult:
    history, best = optimizer.history, optimizer.best
    points = [_argument(one.point, named) for one in history]
    if best is None and finished:
        failed = all(one.failed for one in history)
        message = "Every evaluation failed." if failed else "No evaluation at full fidelity succeeded. Raise n_calls."
    return OptimizeResult(
        x=None if best is None else _argument(best.point, named),
        fun=np.nan if best is None else best.value,
        success=finished and best is not None,
        message=message,
        nfev=len(history),
        nit=len(history),
        x_iters=points if named else np.array(points).reshape(len(points), len(optimizer.space)),
        func_vals=np.array([one.value for one in history]),
        optimizer=copy.copy(optimizer),
    )
