"""Sobol indices from a GP on few runs, beside those that are known in closed form."""

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
from common import Report
from scipy.stats import qmc

import dkgp

DESIGNS, DRAWN = 9, 24
RBF = dkgp.kernels.RBF


class Problem(NamedTuple):
    """A function on a cube, and its first-order and total indices `(2, d)`."""

    predict: Any
    ends: tuple[float, float]
    indices: np.ndarray

    @property
    def inputs(self) -> dict[int, tuple[float, float]]:
        return dict.fromkeys(range(self.indices.shape[1]), self.ends)


def ishigami(a: float = 7.0, b: float = 0.1) -> Problem:
    """Ishigami and Homma's function, whose third input matters only together with the first."""
    first, second, both = (1 + b * np.pi**4 / 5) ** 2 / 2, a**2 / 8, 8 * b**2 * np.pi**8 / 225
    indices = np.array([[first, second, 0], [first + both, second, both]]) / (first + second + both)
    return Problem(
        lambda x: np.sin(x[:, 0]) * (1 + b * x[:, 2] ** 4) + a * np.sin(x[:, 1]) ** 2, (-np.pi, np.pi), indices
    )


def sobol_g(a: tuple[float, ...] = (0, 1, 4.5, 9, 99, 99)) -> Problem:
    """Sobol's g function, a product with a kink in every input."""
    parts = 1 / (3 * (1 + np.array(a)) ** 2)
    indices = np.stack([parts, parts / (1 + parts) * np.prod(1 + parts)]) / (np.prod(1 + parts) - 1)
    return Problem(lambda x: np.prod((np.abs(4 * x - 2) + a) / (1 + np.array(a)), 1), (0.0, 1.0), indices)


def analysed(model: Any, problem: Problem, seed: int) -> np.ndarray:
    """The errors of the indices and their standard deviations, `(2, 2, d)`."""
    table = dkgp.sensitivity(model, problem.inputs, random_state=seed).to_numpy().T
    return np.stack([table[::2] - problem.indices, table[1::2]])


def from_runs(problem: Problem, kernel: Any, runs: int, seed: int) -> np.ndarray:
    """Analyse a GP on one design: by turns random, a Latin hypercube and a Sobol sequence."""
    width, random = problem.indices.shape[1], np.random.default_rng(seed)
    designs = random.random((runs, width)), qmc.LatinHypercube(width, seed=random).random(runs)
    x = qmc.scale([*designs, qmc.Sobol(width, seed=random).random(512)[:runs]][seed % 3], *problem.ends)
    return analysed(dkgp.GPRegressor(kernel).fit(x, problem.predict(x)), problem, seed)


def from_the_prior(seed: int) -> np.ndarray:
    """Analyse a GP on 60 runs of a function that its own kernel could have drawn."""
    random = np.random.default_rng(seed)
    waves, phases = random.normal(size=(3, 200)) / 0.35, random.uniform(0, 2 * np.pi, 200)
    weights = random.normal(size=200) / 10
    problem = Problem(lambda x: np.cos(x @ waves + phases) @ weights, (0.0, 1.0), np.zeros((2, 3)))
    truth = dkgp.sensitivity(problem, problem.inputs, n_samples=8192).to_numpy().T[::2]
    return from_runs(problem._replace(indices=truth), RBF(), 60, seed)


def described(found: list[np.ndarray]) -> dict[str, float]:
    """Over designs: the median of the worst error of each kind of index, the worst of all, and the bars' honesty."""
    errors, stds = np.abs(np.stack(found, 1))
    return {
        "first_order_error": float(np.median(errors[:, 0].max(1))),
        "total_error": float(np.median(errors[:, 1].max(1))),
        "worst_error": float(errors.max()),
        "designs_within_0.02": float((errors.max((1, 2)) <= 0.02).mean()),
        "std": float(stds.mean()),
        "within_two_std": float((errors <= 2 * stds).mean()),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", dkgp.exceptions.AccuracyWarning)
    report, rows = Report("sensitivity", write="--write" in sys.argv), {}
    problems, kernels = {"ishigami": ishigami(), "sobol_g": sobol_g()}, {"default": None, "RBF + RBF": RBF() + RBF()}
    for name, problem in problems.items():
        alone = described([analysed(problem, problem, seed) for seed in range(DESIGNS)])
        report.row(function=name, model="the function itself", runs=None, **alone)
        report.target(f"{name}'s Monte Carlo error is below 0.005", alone["worst_error"] < 0.005)
    cases = [("ishigami", "default", runs) for runs in (100, 200, 400)]
    for name, model, runs in [*cases, *[("ishigami", "RBF + RBF", n) for n in (100, 200)], ("sobol_g", "default", 200)]:
        found = described([from_runs(problems[name], kernels[model], runs, seed) for seed in range(DESIGNS)])
        report.row(function=name, model=model, runs=runs, **rows.setdefault((name, model, runs), found))
    drawn = described([from_the_prior(seed) for seed in range(DRAWN)])
    report.row(function="drawn from the prior", model="RBF", runs=60, **drawn)
    report.target("two standard deviations cover 90% where the kernel is right", drawn["within_two_std"] >= 0.9)
    for model in kernels:
        worst = rows["ishigami", model, 200]["worst_error"]
        report.target(f"{model}: Ishigami's indices are within 0.02 from 200 runs", worst <= 0.02)
        stds = [row["std"] for key, row in rows.items() if key[:2] == ("ishigami", model)]
        report.target(f"{model}: their error bars shrink with more runs", (np.diff(stds) < 0).all())
    report.finish()
