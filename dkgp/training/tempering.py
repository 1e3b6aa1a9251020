"""Draws from a posterior of a few parameters, with its evidence: sequential Monte Carlo (Del Moral et al. 2006)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.predictive.quadrature import normal_cdf

# Each round takes the longest step in temperature that leaves this share of the particles effective.
_EFFECTIVE, _MOST_ROUNDS, _MOVES = 0.5, 30, 3
_STEP_LENGTH = 0.6


class Particles(NamedTuple):
    """Equally weighted draws `(k, q)`, and an estimate of the log evidence."""

    points: Tensor
    log_evidence: float


@torch.no_grad()
def temper(
    log_likelihood: Callable[[Tensor], Tensor], like: Tensor, count: int, generator: torch.Generator
) -> Particles:
    """Move particles from a standard normal prior to the posterior, through powers of the likelihood.

    Args:
        log_likelihood: Maps points `(k, q)` to finite values `(k,)`.
        like: One point `(q,)`, for its size, precision and device.
        count: The number of particles.
        generator: The source of randomness.
    """
    size = len(like)

    def normal(*shape: int) -> Tensor:
        return standard_normal(*shape, like=like, generator=generator)

    points, left, evidence = normal(count, size), 1.0, 0.0
    logs, identity = log_likelihood(points), torch.eye(size).to(like)
    for turn in range(1, _MOST_ROUNDS + 1):
        step = left if turn == _MOST_ROUNDS else _longest_step(logs, left)
        evidence, left = evidence + (step * logs).logsumexp(0).item() - math.log(count), left - step
        quantiles = (torch.arange(count).to(like) + 0.5) / count
        kept = torch.searchsorted((step * logs).softmax(0).cumsum(0), quantiles).clamp_max(count - 1)
        points, logs = points[kept], logs[kept]
        # Preconditioned Crank-Nicolson steps about the particles' own Gaussian, as in `sampling`.
        center, root = points.mean(0), linalg.cholesky(points.T.cov().view(size, size) + 1e-4 * identity)[0]
        for _ in range(_MOVES):
            white = torch.linalg.solve_triangular(root.T, points - center, upper=True, left=False)
            moved = (1 - _STEP_LENGTH**2) ** 0.5 * white + _STEP_LENGTH * normal(count, size)
            new = log_likelihood(proposed := center + moved @ root.T)
            squares = points.square() - proposed.square() + moved.square() - white.square()
            accept = (1 - left) * (new - logs) + squares.sum(1) / 2 > normal_cdf(normal(count)).log()
            points, logs = proposed.where(accept[:, None], points), new.where(accept, logs)
        if left <= 0:
            break
    return Particles(points, evidence)


def _longest_step(logs: Tensor, most: float) -> float:
    steps = most * 2 ** (-torch.arange(240).to(logs) / 2)
    effective = 1 / (steps[:, None] * logs).softmax(1).square().sum(1)
    return steps[(effective >= _EFFECTIVE * len(logs)).int().argmax()].item()
