"""Several fidelities: Forrester's function, the borehole beside SMT's MFK, a useless cheap level, and coverage."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from common import Report, scores, standard_error
from scipy.stats import qmc

Function = Callable[[np.ndarray], np.ndarray]
TEST_ROWS = 500


class Problem(NamedTuple):
    """A function of the unit cube at each level, from the cheapest, and each level's noise as a share of its spread."""

    columns: int
    levels: list[Function]
    noise: tuple[float, ...] = (0.0, 0.0, 0.0)


def forrester(x: np.ndarray) -> np.ndarray:
    return (6 * x[:, 0] - 2) ** 2 * np.sin(12 * x[:, 0] - 4)


def borehole(x: np.ndarray, top: float = 2 * np.pi, bottom: float = 1.0) -> np.ndarray:
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    rw, r, tu, hu, tl, hl, length, kw = (low + x * (high - low)).T
    log = np.log(r / rw)
    return top * tu * (hu - hl) / (log * (bottom + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


def currin(x: np.ndarray) -> np.ndarray:
    a, b = x[:, 0], np.maximum(x[:, 1], 1e-9)
    return (1 - np.exp(-0.5 / b)) * np.polyval([2300, 1900, 2092, 60], a) / np.polyval([100, 500, 4, 20], a)


def blurred_currin(x: np.ndarray) -> np.ndarray:
    return np.mean([currin(x + np.array([a, b])) for a in (-0.05, 0.05) for b in (-0.05, 0.05)], 0)


def park(x: np.ndarray) -> np.ndarray:
    a, b, c, d = np.maximum(x, 1e-6).T
    return a / 2 * (np.sqrt(1 + (b + c**2) * d / a**2) - 1) + (a + 3 * d) * np.exp(1 + np.sin(c))


def cheap_park(x: np.ndarray) -> np.ndarray:
    return (1 + np.sin(x[:, 0]) / 10) * park(x) - 2 * x[:, 0] + x[:, 1] ** 2 + x[:, 2] ** 2 + 0.5


def branin(x: np.ndarray, change: float = 0.0) -> np.ndarray:
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    return (b - (0.1292 - 0.1 * change) * a**2 + 5 / np.pi * a - 6) ** 2 + (9.602 - 3 * change) * np.cos(a) + 10


def kinked(x: np.ndarray) -> np.ndarray:
    return np.abs(x[:, 0] - 0.4) * 3 + np.sin(4 * x[:, 1])


def waves(x: np.ndarray) -> np.ndarray:
    return np.sin(7 * x @ np.cos(np.arange(1, x.shape[1] + 1) * 2.0) + 1) + np.cos(5 * x[:, 0])


def white_noise(x: np.ndarray) -> np.ndarray:
    return np.random.default_rng(int(1e9 * x[0, 0])).normal(size=len(x))


FORRESTER = Problem(1, [lambda x: forrester(x) / 2 + 10 * (x[:, 0] - 0.5) - 5, forrester])
BOREHOLE = Problem(8, [lambda x: borehole(x, 5, 1.5), borehole])
# Each problem has its number of rows at each level.
OTHERS = {
    "Currin": (Problem(2, [blurred_currin, currin]), (30, 5)),
    "Park": (Problem(4, [cheap_park, park]), (40, 6)),
    "Branin, negative scale": (Problem(2, [lambda x: 7 - branin(x, 0.3) / 100, branin]), (30, 6)),
    "Branin, three levels": (Problem(2, [lambda x: branin(x, 1), lambda x: branin(x, 0.3), branin]), (30, 12, 4)),
    "a kink": (Problem(2, [lambda x: 0.7 * kinked(x) + x[:, 0] * x[:, 1], kinked]), (40, 8)),
    "Park, noisy": (Problem(4, [cheap_park, park], (0.2, 0.05)), (60, 10)),
    "Currin, three runs": (Problem(2, [blurred_currin, currin]), (30, 3)),
}
USELESS = {
    f"{name}, {kind}": (Problem(columns, [cheap, costly]), sizes)
    for name, costly, columns, sizes in [("Currin", currin, 2, (30, 8)), ("Park", park, 4, (40, 12))]
    for kind, cheap in [("unrelated", waves), ("noise", white_noise)]
}


class Design(NamedTuple):
    """The inputs and the targets of each level, and test rows of the highest."""

    x: list[np.ndarray]
    y: list[np.ndarray]
    x_test: np.ndarray
    y_test: np.ndarray


def design(problem: Problem, sizes: tuple[int, ...], seed: int, nested: bool = False) -> Design:
    """Latin hypercubes. In a nested design, a level has the points of those above it among its own."""
    rng, x = np.random.default_rng(seed), [np.empty((0, problem.columns))]
    for size in reversed(sizes):
        kept = x[0][: size * nested]
        x.insert(0, np.vstack([kept, qmc.LatinHypercube(problem.columns, seed=rng).random(size - len(kept))]))
    x[-1] = rng.random((TEST_ROWS, problem.columns))
    y = []
    for level, points in zip([*range(len(sizes)), len(sizes) - 1], x, strict=True):
        function = problem.levels[level]
        y.append(function(points) + problem.noise[level] * function(x[-1]).std() * rng.normal(size=len(points)))
    return Design(x[:-1], y[:-1], x[-1], y[-1])


def ours(data: Design) -> dict[str, float]:
    import dkgp

    def at(level: int, x: np.ndarray) -> np.ndarray:
        return np.column_stack([x, np.full(len(x), level)])

    began, x = time.perf_counter(), np.vstack([at(*pair) for pair in enumerate(data.x)])
    model = dkgp.GPRegressor(fidelity=-1).fit(x, np.concatenate(data.y))
    seconds = time.perf_counter() - began
    return judged(data, model, at(len(data.x) - 1, data.x_test)) | {"seconds": seconds}


def costly_alone(data: Design) -> dict[str, float]:
    import dkgp

    return judged(data, dkgp.GPRegressor().fit(data.x[-1], data.y[-1]), data.x_test)


def judged(data: Design, model: object, x: np.ndarray) -> dict[str, float]:
    """The scores of the mean and the standard deviation, as `predict` gives them."""
    return scores(data.y_test, *model.predict(x, return_std=True))


def mfk(data: Design) -> dict[str, float]:
    from smt.applications import MFK

    began, model = time.perf_counter(), MFK(theta0=[1.0] * data.x[0].shape[1], print_global=False)
    model.set_training_values(data.x[0], data.y[0], name=0)
    model.set_training_values(data.x[1], data.y[1])
    model.train()
    seconds, variance = time.perf_counter() - began, model.predict_variances(data.x_test)[:, 0].clip(1e-30)
    return scores(data.y_test, model.predict_values(data.x_test)[:, 0], variance**0.5) | {"seconds": seconds}


def compared(report: Report, designs: list[Design], peer: Callable, **labels: str) -> tuple[float, float, float]:
    """Report the means over the designs. Return the ratio of the RMSEs, its paired standard error, and the coverage."""
    mine, theirs = ([side(one) for one in designs] for side in (ours, peer))
    a, b = (np.array([one["rmse"] for one in side]) for side in (mine, theirs))
    ratio, error = a.mean() / b.mean(), standard_error(a - a.mean() / b.mean() * b) / b.mean()
    found = {f"peer_{key}": float(np.mean([one[key] for one in theirs])) for key in theirs[0] if key != "ll"}
    found |= {key: float(np.mean([one[key] for one in mine])) for key in mine[0] if key != "ll"}
    report.row(**labels, **found, ratio=float(ratio), error=float(error))
    return ratio, error, found["coverage"]


def runs(sizes: tuple[int, ...]) -> str:
    return " + ".join(map(str, sizes))


def on_forrester(report: Report, seeds: range) -> None:
    x, test = [np.linspace(0, 1, 11)[:, None], np.array([[0], [0.4], [0.6], [1]])], np.linspace(0, 1, 201)[:, None]
    data = Design(x, [level(points) for level, points in zip(FORRESTER.levels, x, strict=True)], test, forrester(test))
    compared(report, [data], mfk, function="Forrester", runs="11 + 4", design="nested")
    report.target("RMSE at most 0.2", report.content["rows"][-1]["rmse"] <= 0.2)


def on_borehole(report: Report, seeds: range) -> None:
    for sizes in (20, 5), (40, 10):
        for nested in True, False:
            designs = [design(BOREHOLE, sizes, seed, nested) for seed in seeds]
            labels = {"function": "borehole", "runs": runs(sizes), "design": "nested" if nested else "not nested"}
            report.target("RMSE within 10% of MFK's", compared(report, designs, mfk, **labels)[0] <= 1.1)


def on_useless(report: Report, seeds: range) -> None:
    for name, (problem, sizes) in USELESS.items():
        designs = [design(problem, sizes, seed, nested=seed % 2 == 0) for seed in seeds]
        ratio, error, _ = compared(report, designs, costly_alone, function=name, runs=runs(sizes))
        report.target("RMSE within two standard errors of the costly rows' alone", ratio <= 1 + 2 * error)


def on_others(report: Report, seeds: range) -> None:
    for name, (problem, sizes) in OTHERS.items():
        designs = [design(problem, sizes, seed, nested=seed % 2 == 0) for seed in seeds]
        coverage = compared(report, designs, costly_alone, function=name, runs=runs(sizes))[2]
        report.target("95% intervals cover at least 85%", coverage >= 0.85)


def main() -> None:
    parts = {"forrester": on_forrester, "borehole": on_borehole, "useless": on_useless, "others": on_others}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=20, help="the number of designs of each kind")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    report = Report(f"fidelity_{options.part}", options.write)
    parts[options.part](report, range(options.seeds))
    report.finish()


if __name__ == "__main__":
    main()
