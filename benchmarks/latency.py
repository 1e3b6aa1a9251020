"""The time of one row's mean and standard deviation beside scikit-learn's GP, and the time of an import."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from common import Report, Worker

# Each set's rows, columns and noise. Those of eight columns are the borehole function.
SETS = [(20, 1, 0.0), (80, 8, 0.0), (100, 20, 0.1), (500, 8, 0.0), (2000, 4, 0.1)]
# More rows than this get only a few steps of training, which changes nothing about a prediction's cost.
FULLY_FITTED = 500
ROUNDS, QUERIES = 5, 200
BOREHOLE = np.array([[0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045]])
IMPORTS = {
    "import dkgp": "import dkgp",
    "dkgp.GPRegressor": "import dkgp; dkgp.GPRegressor",
    "all of dkgp": "from dkgp import *",
    "scikit-learn's GP": "import sklearn.gaussian_process",
}


def data(rows: int, columns: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The training rows, and then those to predict."""
    random = np.random.default_rng(0)
    x = random.uniform(size=(rows + QUERIES, columns))
    if columns != 8:
        return x, np.sin(3 * x[:, 0]) + x.sum(1) ** 2 / columns + noise * random.normal(size=len(x))
    x = BOREHOLE[0] + x * (BOREHOLE[1] - BOREHOLE[0])
    well, reach, upper, high, lower, low, length, conductivity = x.T
    log = np.log(reach / well)
    resistance = log * (1 + upper / lower) + 2 * length * upper / (well**2 * conductivity)
    return x, 2 * np.pi * upper * (high - low) / resistance


@cache
def their_calls() -> dict[Any, list[Callable[[], Any]]]:
    """scikit-learn's default kernel, which is its cheapest. Its hyperparameters do not bear on the time."""
    from sklearn.gaussian_process import GaussianProcessRegressor

    calls = {}
    for rows, columns, noise in SETS:
        x, y = data(rows, columns, noise)
        x = (x - x.min(0)) / np.ptp(x, axis=0)
        model = GaussianProcessRegressor(alpha=1e-4, optimizer=None).fit(x[:rows], y[:rows])
        calls[rows, "array"] = [partial(model.predict, row, return_std=True) for row in x[rows:, None]]
    return calls


@cache
def our_calls() -> dict[Any, list[Callable[[], Any]]]:
    """The default fit to each set: as an array, and as a frame whose last column is a category of three levels."""
    import pandas as pd
    import polars as pl

    import dkgp

    calls = {}
    for rows, columns, noise in SETS:
        x, y = data(rows, columns, noise)
        frame = pd.DataFrame(x).add_prefix("x").assign(kind=pd.Categorical(np.resize(["a", "b", "c"], len(x))))
        fit = partial(dkgp.GPRegressor, max_iter=None if rows <= FULLY_FITTED else 5, verbose=False)
        on_array, on_frame = fit().fit(x[:rows], y[:rows]), fit().fit(frame[:rows], y[:rows])
        kinds = {"array": (on_array, x), "pandas": (on_frame, frame), "polars": (on_frame, pl.from_pandas(frame))}
        for kind, (model, table) in kinds.items():
            calls[rows, kind] = [partial(model.predict, table[i : i + 1], return_std=True) for i in range(rows, len(x))]
    return calls


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def medians(side: Callable[[], dict[Any, list[Callable[[], Any]]]]) -> dict[Any, float]:
    """The median microseconds of each case's calls."""
    return {case: 1e6 * float(np.median([seconds(call) for call in calls])) for case, calls in side().items()}


def import_seconds(statement: str) -> float:
    script = f"import time\nbegan = time.perf_counter()\n{statement}\nprint(time.perf_counter() - began)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("latency", parser.parse_args().write)
    with Worker() as ours, Worker() as theirs:
        rounds = [(ours(medians, our_calls), theirs(medians, their_calls)) for _ in range(1 + ROUNDS)][1:]
    for rows, columns, _ in SETS:
        peer = float(np.median([one[rows, "array"] for _, one in rounds]))
        for kind in "array", "pandas", "polars":
            own = float(np.median([one[rows, kind] for one, _ in rounds]))
            times = {"microseconds": own, "sklearn_array_microseconds": peer, "ratio": own / peer}
            report.row(rows=rows, columns=columns, input=kind, **times)
            if kind == "array":
                report.target(f"{own / peer:.2f} of scikit-learn's time; at most 1", own <= peer)
            else:
                report.target(f"{own / 1e3:.2f} ms; at most 1", own <= 1e3)
    for name, statement in IMPORTS.items():
        report.row(imported=name, seconds=import_seconds(statement))
    report.finish()


if __name__ == "__main__":
    main()
