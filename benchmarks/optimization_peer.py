"""The test functions of the optimisation benchmark, and BoTorch's usual loop on them."""

import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import qmc


class Problem(NamedTuple):
    """A function to minimise, its box, its least value, and the evaluations that a search may make."""

    function: Callable[[np.ndarray], float]
    bounds: list[tuple[float, float]]
    least: float
    n_initial: int
    n_calls: int

    def points(self, seed: int) -> np.ndarray:
        """A scrambled Sobol design, which every method starts with, and then the points of random search."""
        low, high = np.array(self.bounds).T
        first = qmc.Sobol(len(low), seed=seed).random(32)[: self.n_initial]
        rest = np.random.default_rng(seed).random((self.n_calls - self.n_initial, len(low)))
        return low + (high - low) * np.vstack([first, rest])


def branin(x: np.ndarray) -> float:
    """Branin's function, with three equal minima."""
    valley = x[1] - 5.1 * x[0] ** 2 / (4 * np.pi**2) + 5 * x[0] / np.pi - 6
    return float(valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10)


_SHARPNESS = [
    [10, 3, 17, 3.5, 1.7, 8],
    [0.05, 10, 17, 0.1, 8, 14],
    [3, 3.5, 1.7, 10, 17, 8],
    [17, 8, 0.05, 10, 0.1, 14],
]
_WELLS = [
    [1312, 1696, 5569, 124, 8283, 5886],
    [2329, 4135, 8307, 3736, 1004, 9991],
    [2348, 1451, 3522, 2883, 3047, 6650],
    [4047, 8828, 8732, 5743, 1091, 381],
]


def hartmann(x: np.ndarray) -> float:
    """Hartmann's function of six variables: four Gaussian wells."""
    return float(-np.exp(-(np.array(_SHARPNESS) * (x - np.array(_WELLS) / 1e4) ** 2).sum(1)) @ [1, 1.2, 3, 3.2])


def ackley(x: np.ndarray) -> float:
    """Ackley's function: a narrow funnel under ripples."""
    return float(20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.mean(np.cos(2 * np.pi * x))))


def terraces(x: np.ndarray) -> float:
    """A bowl whose floor lies just inside the edge of a pit, so the function jumps beside its minimum."""
    return float(((x - [0.62, 0.35]) ** 2).sum() + 2 * (x[0] + 0.5 * x[1] > 0.82) + 2 * (x[0] < 0.3))


PROBLEMS = {
    "branin": Problem(branin, [(-5, 10), (0, 15)], 0.39788735772973816, 5, 30),
    "hartmann": Problem(hartmann, [(0, 1)] * 6, -3.3223680114155147, 10, 60),
    "ackley": Problem(ackley, [(-32.768, 32.768)] * 10, 0.0, 20, 80),
    "terraces": Problem(terraces, [(0, 1)] * 2, 0.0, 5, 30),
}


def botorch_loop(name: str, seed: int) -> tuple[float, float]:
    """The regret and the seconds of `SingleTaskGP` with qLogNEI, as BoTorch's tutorials set them up."""
    from botorch import fit_gpytorch_mll
    from botorch.acquisition import qLogNoisyExpectedImprovement
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    problem, began = PROBLEMS[name], time.perf_counter()
    low, high = torch.tensor(problem.bounds, dtype=torch.float64).T
    x = (torch.from_numpy(problem.points(seed)[: problem.n_initial]) - low) / (high - low)
    values = [problem.function((low + (high - low) * point).numpy()) for point in x]
    cube = torch.stack([torch.zeros_like(low), torch.ones_like(low)])
    while len(values) < problem.n_calls:
        model = SingleTaskGP(x, -x.new_tensor(values)[:, None])
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        point, _ = optimize_acqf(qLogNoisyExpectedImprovement(model, x), cube, q=1, num_restarts=10, raw_samples=512)
        x = torch.cat([x, point])
        values.append(problem.function((low + (high - low) * point[0]).numpy()))
    return min(values) - problem.least, time.perf_counter() - began
