"""Draws from a density of a few parameters, by Markov chains that all step at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.predictive.quadrature import normal_cdf

# The first points are spread this much more widely than the Laplace approximation, so that they cover its tails.
_INFLATION = 1.3
_CANDIDATES = 4
_ACCEPTANCE = 0.35
_STEPS_A_ROUND = 6


class Chains(NamedTuple):
    """The last points `(k, q)` of k chains, and the share of their steps that were accepted."""

    points: Tensor
    acceptance: float


@torch.no_grad()
def sample(
    log_density: Callable[[Tensor], Tensor], precision: Tensor, count: int, steps: int, generator: torch.Generator
) -> Chains:
    """Run Metropolis chains that start near a mode at the origin.

    The steps are preconditioned Crank-Nicolson ones (Cotter et al. 2013) about a Gaussian that follows the chains, so
    they stay long where the density is close to that Gaussian, however many parameters there are.

    Args:
        log_density: Maps points `(k, q)` to `(k,)`.
        precision: The curvature `(q, q)` at the mode.
        count: The number of chains.
        steps: The steps of each.
        generator: The source of randomness.
    """
    size, identity = len(precision), torch.eye(len(precision)).to(precision)
    units = _INFLATION * torch.linalg.solve_triangular(linalg.cholesky(precision)[0], identity, upper=False)

    def normal(*shape: int) -> Tensor:
        return standard_normal(*shape, like=precision, generator=generator)

    # Each chain starts from one of a few candidates, or from the mode if none has any density.
    first = normal(count, _CANDIDATES, size)
    logs = log_density(first.flatten(0, 1) @ units).view(count, -1)
    gumbel = -(-normal_cdf(normal(count, _CANDIDATES)).log()).log()
    best = (torch.arange(count, device=first.device), (logs + first.square().sum(2) / 2 + gumbel).argmax(1))
    points = first[best] * logs[best].isfinite()[:, None]
    logs, center, root, length, accepted = log_density(points @ units), 0 * points[0], identity, 0.6, 0.0
    visited = [points]
    for step in range(steps):
        if step and step % _STEPS_A_ROUND == 0:
            center, root = _gaussian_like(torch.cat(visited[len(visited) // 2 :]), count)
        white = torch.linalg.solve_triangular(root.T, points - center, upper=True, left=False)
        noise = normal(count, size + 1)
        moved = (1 - length**2) ** 0.5 * white + length * noise[:, 1:]
        new = log_density((proposed := center + moved @ root.T) @ units)
        accept = new - logs + (moved.square() - white.square()).sum(1) / 2 > normal_cdf(noise[:, 0]).log()
        points, logs = proposed.where(accept[:, None], points), new.where(accept, logs)
        rate = accept.double().mean().item()
        length, accepted = min(1.0, length * 3 ** (rate - _ACCEPTANCE)), accepted + rate / steps
        visited.append(points)
    return Chains(points @ units, accepted)


def _gaussian_like(points: Tensor, chains: int) -> tuple[Tensor, Tensor]:
    """Return the mean and a root of the covariance of points, drawn towards the standard normal if they are few."""
    size = points.shape[1]
    trust = chains / (chains + size)
    covariance = trust * _INFLATION * points.T.cov().view(size, size) + (1 - trust) * torch.eye(size).to(points)
    return points.mean(0), linalg.cholesky(covariance)[0]
