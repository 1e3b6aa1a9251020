"""Which solver a GP gets, and how large it is, from the rows, the likelihood and the budget."""

import math
from typing import NamedTuple

import torch

from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.classes import Classes
from dkgp.linalg.memory import free_memory
from dkgp.models.gp import sparse
from dkgp.runtime import clock

INFERENCE = ["auto", "exact", "iterative", "sparse", "variational"]

# Exact inference ends where the sparse GP has as many points as rows, so quality does not drop at the switch.
_MOST_POINTS = 5000
# Above some 40,000 rows, fewer points hold the time steady, down to this many.
_ROWS_TIMES_POINTS = 2e8
_FEWEST_POINTS = 2304
_VARIATIONAL_POINTS = 768
_VARIATIONAL_FLOPS = 4e11
_LABEL_POINTS = 1536
# Work is counted in entries of an infinite network's ReLU, each of which takes as long as this many operations.
_COSTLY_WORK, _FLOPS_PER_WORK = 6e10, 400
FEWEST_COSTLY_POINTS = 32
# The rows on which hyperparameters are fitted exactly.
SEARCH_ROWS = {"exact": None, "sparse": 4000, "iterative": 2400}


class Plan(NamedTuple):
    """A solver, and the reason for it in words."""

    inference: str
    reason: str


def check_serves(inference: str, likelihood: Likelihood) -> None:
    """Refuse a solver that needs Gaussian noise, for any other likelihood."""
    if not isinstance(likelihood, Gaussian) and inference not in ("auto", "variational"):
        raise ValueError(
            f"inference={inference!r} needs Gaussian noise, and cannot serve the {type(likelihood).__name__} "
            "likelihood. Use inference='variational' or 'auto'."
        )


def choose(
    inference: str,
    likelihood: Likelihood,
    rows: int,
    outputs: int,
    inducing: bool,
    seconds: float | None,
    device: torch.device,
    cost: float = 0.0,
) -> Plan:
    """The solver for `outputs` fits on these rows.

    `inducing` says whether the caller asked for inducing points, and `cost` is that of a costly kernel's entry.
    """
    check_serves(inference, likelihood)
    if not isinstance(likelihood, Gaussian):
        return Plan("variational", f"the likelihood is {type(likelihood).__name__}")
    if inference != "auto":
        return Plan(inference, "it was asked for")
    if inducing:
        return Plan("sparse", "inducing points were asked for")
    if rows > _MOST_POINTS:
        return Plan("sparse", f"there are over {_MOST_POINTS:,} rows")
    if cost and rows > FEWEST_COSTLY_POINTS and 0.7 * rows**2 > costly_entries(cost, seconds, device):
        return Plan("sparse", "the kernel is too costly to compute for all pairs of rows")
    if rows > 1000 and 8 * rows**2 * (outputs + 1) > free_memory(device):
        return Plan("sparse", "an exact fit would not fit in memory")
    if rows > 1000 and seconds is not None and outputs * rows**3 / clock.flops_per_second(device) > seconds:
        return Plan("sparse", "an exact fit would not fit in max_time")
    return Plan("exact", f"there are at most {_MOST_POINTS:,} rows")


def costly_entries(cost: float, seconds: float | None, device: torch.device) -> float:
    """How many entries of a costly kernel a fit can afford: some minutes' worth, or half of a budget."""
    if seconds is None:
        return _COSTLY_WORK / cost
    return seconds / 2 * clock.flops_per_second(device) / (_FLOPS_PER_WORK * cost)


def sparse_points(rows: int, seconds: float | None, device: torch.device) -> int:
    """How many inducing points a sparse GP gets: as many as the time allows, if there is a budget."""
    count = min(rows, _MOST_POINTS, math.isqrt(int(min(free_memory(device), 1e12) / 80)))
    if seconds is None:
        return min(count, max(_FEWEST_POINTS, int(_ROWS_TIMES_POINTS / rows)))
    affordable = seconds * clock.flops_per_second(device)
    while count > 16 and sparse.flops(rows, count) > affordable:
        count = int(0.97 * count)
    return count


def label_points(rows: int, seconds: float | None, device: torch.device) -> int:
    """How many inducing points regression on labels gets. It makes several passes, and an eigendecomposition."""
    count, affordable = _LABEL_POINTS, math.inf if seconds is None else seconds * clock.flops_per_second(device)
    while count > FEWEST_COSTLY_POINTS and (20 * rows + 30 * count) * count**2 > affordable:
        count = int(0.95 * count)
    return count


def can_refine(rows: int, seconds: float | None, device: torch.device) -> bool:
    """Whether an iterative step on all rows fits the time: two solves of 30 products, at 100 operations an entry."""
    return seconds is None or 6000 * rows**2 < seconds * clock.flops_per_second(device)


def variational_points(rows: int, likelihood: Likelihood, seconds: float | None, device: torch.device) -> int:
    """How many inducing points each latent function gets, so that neither a step nor a pass takes long."""
    functions = likelihood.n_latent
    # A label tells less than a number does, so a classifier can resolve less detail from the same rows.
    resolved = max(200, 3 * math.sqrt(rows)) if isinstance(likelihood, Classes) else math.inf
    count = min(
        resolved, _VARIATIONAL_POINTS / math.sqrt(functions), math.sqrt(_VARIATIONAL_FLOPS / (rows * functions))
    )
    if seconds is not None:
        # A hundred steps of a thousand rows, and three passes, at some ten operations for each entry.
        work = 10 * functions * (100 * min(rows, 1000) + 3 * rows)
        count = min(count, math.sqrt(seconds * clock.flops_per_second(device) / work))
    return max(32, int(count))
