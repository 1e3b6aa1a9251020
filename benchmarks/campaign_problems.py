"""The problems of `campaigns.py`. They need no dkgp, so that the peers can run in an environment of their own."""

from functools import cache

import numpy as np
import pandas as pd
from common import data_file
from optimization_peer import PROBLEMS, hartmann
from scipy import optimize

REAGENTS, CONDITIONS = ["base", "ligand", "solvent"], ["concentration", "temperature"]
BATCH, CHECKPOINTS = 5, [10, 20, 30, 50]
POOLS = {"P3HT": "p3ht", "crossed barrel": "crossed_barrel"}
PARTS, MIXTURE_CALLS = list("abcde"), 30
# Beside summing to 1, each of these weighted sums of the parts is at most its bound.
MIXTURE_LIMITS = [([1, 1, 0, 0, 0], 0.6), ([0, 0, -1, 2, 0], 0.1), ([-1, 0, 0, 0, -1], -0.15)]
SPARSE_WIDTH, SPARSE_INITIAL, SPARSE_CALLS = 50, 20, 100


@cache
def arylation() -> tuple[pd.DataFrame, dict[str, pd.DataFrame], dict[tuple, float]]:
    """All reactions, each reagent's descriptors, and the yields by their settings."""
    frame = pd.read_csv(data_file("campaigns/arylation.csv"))
    descriptors = {name: pd.read_csv(data_file(f"campaigns/arylation_{name}.csv"), index_col=0) for name in REAGENTS}
    return frame, descriptors, frame.set_index(REAGENTS + CONDITIONS)["yield"].to_dict()


def yield_of(point: dict) -> float:
    """That of one reaction."""
    return arylation()[2][tuple(point[name] for name in REAGENTS + CONDITIONS)]


def best_so_far(yields: list[float]) -> list[float]:
    """The best yield at each checkpoint."""
    return [float(max(yields[:count])) for count in CHECKPOINTS]


@cache
def pool(name: str) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """A pool's settings with its repeats averaged, their values, and which are among the top 5%."""
    frame = pd.read_csv(data_file(f"campaigns/{POOLS[name]}.csv"))
    *settings, target = frame.columns
    frame = frame.groupby(settings, as_index=False)[target].mean()
    values = frame[target].to_numpy()
    return frame[settings], values, values >= np.quantile(values, 0.95)


def blend(x: np.ndarray) -> float:
    """A loss of five fractions, with a synergy, a curved valley and a ripple. One limit binds at its minimum."""
    valley = 6 * (x[0] - 0.45) ** 2 + 5 * (x[1] - 0.3) ** 2 + 8 * (x[2] - 0.1 - x[3]) ** 2 + 4 * (x[4] - 0.12) ** 2
    return float(valley - 3 * x[2] * x[3] + 0.1 * np.sin(7 * x[2] + 4 * x[0]))


def excess(x: np.ndarray) -> float:
    """By how much fractions break the worst of the rules."""
    return float(max(abs(x.sum() - 1), -x.min(), *(x @ weights - bound for weights, bound in MIXTURE_LIMITS)))


def random_blends(seed: int, count: int) -> np.ndarray:
    """Fractions that are uniform over those that obey the rules."""
    drawn = np.random.default_rng(seed).dirichlet(np.ones(5), 40 * count)
    return drawn[[excess(x) < 1e-12 for x in drawn]][:count]


@cache
def least_blend() -> float:
    """The constrained minimum, by SLSQP from many starts."""
    weights, bounds = zip(*MIXTURE_LIMITS, strict=True)
    rules = [optimize.LinearConstraint(np.ones(5), 1, 1), optimize.LinearConstraint(weights, ub=bounds)]
    options = {"bounds": [(0, 1)] * 5, "constraints": rules, "tol": 1e-13}
    return min(optimize.minimize(blend, x, **options).fun for x in random_blends(0, 20))


def sparse(x: np.ndarray, seed: int) -> float:
    """The regret of Hartmann's function on six of fifty coordinates, which the seed picks."""
    return hartmann(x[np.random.default_rng(seed).permutation(SPARSE_WIDTH)[:6]]) - PROBLEMS["hartmann"].least


def branin(x: np.ndarray) -> float:
    """The regret of Branin's function, on the unit square."""
    return PROBLEMS["branin"].function(np.array([-5, 0]) + 15 * x) - PROBLEMS["branin"].least


def hartmann3(x: np.ndarray, weights: tuple[float, ...] = (1, 1.2, 3, 3.2)) -> float:
    """The regret of Hartmann's function of three variables."""
    sharpness = [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]]
    wells = np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]) / 1e4
    return float(3.862782147820756 - np.exp(-(sharpness * (x - wells) ** 2).sum(1)) @ weights)


def unrelated(x: np.ndarray, seed: int) -> float:
    """A smooth random function."""
    rng = np.random.default_rng(seed)
    return float(np.cos(rng.normal(0, 4, (20, len(x))) @ x + rng.uniform(0, 7, 20)).sum())


# Each function with its dimension, and a cheap version that is shifted, scaled and tilted.
SMOOTH = {
    "Branin": (branin, 2, lambda x: 0.8 * branin(x + 0.02) + 10 * x[0] - 20),
    "Hartmann-3": (hartmann3, 3, lambda x: 0.8 * hartmann3(x + 0.02, (1.1, 1.1, 2.8, 3.3)) + 0.2 * x[0] - 1),
}
RELATED_ROWS, TRANSFER_CALLS = 30, 8
CHEAP_COST, COSTLY_CALLS = 0.05, 20
