"""Preconditioned conjugate gradients with a stopping rule for each column, and Lanczos quadrature."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp._state import standard_normal
from dkgp.linalg.tiles import blocks


class LowRankPlusDiagonal:
    """The preconditioner P = FᵀF + diag(d), for F `(k, n)`, which it takes over and overwrites."""

    def __init__(self, rows: Tensor, diagonal: Tensor) -> None:
        self._root = diagonal.sqrt()[:, None]
        self._rows = rows.div_(self._root.T)
        inner = self._rows @ self._rows.T
        inner.diagonal().add_(1)
        self._lower = torch.linalg.cholesky(inner)
        self.log_determinant = 2 * self._lower.diagonal().log().sum() + diagonal.log().sum()
        for part in blocks(len(diagonal), 4096):
            self._rows[:, part] = torch.linalg.solve_triangular(self._lower, self._rows[:, part], upper=False)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return P⁻¹ vectors, for vectors `(n, k)`, by Woodbury's identity."""
        scaled = (vectors / self._root).T
        return (scaled - (scaled @ self._rows.T) @ self._rows).T / self._root

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw columns `(n, count)` from N(0, P)."""
        few, many = (standard_normal(size, count, like=self._rows, generator=generator) for size in self._rows.shape)
        return (self._rows.T @ (self._lower.T @ few) + many) * self._root


class Solve(NamedTuple):
    """The outcome of conjugate gradients on C V = B.

    Attributes:
        solution: V.
        residual: B − C V.
        error: rᵀP⁻¹r for each column. If P ⪯ C, it bounds the error of bᵀv from above.
        converged: Which columns met their goal.
        steps: The step lengths α, `(iterations, columns)`; zero once a column has stopped.
        ratios: The coefficients β, likewise.
    """

    solution: Tensor
    residual: Tensor
    error: Tensor
    converged: Tensor
    steps: Tensor
    ratios: Tensor


@torch.no_grad()
def conjugate_gradients(
    times: Callable[[Tensor], Tensor],
    rhs: Tensor,
    preconditioner: LowRankPlusDiagonal,
    goal: Callable[[Tensor], Tensor],
    keep_going: Callable[[int], bool],
) -> Solve:
    """Solve for each column of `rhs` `(n, k)`. A column stops when it is done, whatever the others do.

    `linear_operator`'s routine stops on the mean residual, which can leave single columns far off.

    Args:
        times: Multiplies columns by C.
        rhs: B.
        preconditioner: P, close to C.
        goal: The error that each column may keep, given its present value of bᵀv.
        keep_going: Given the number of iterations made, whether to make another.
    """
    solution, residual = torch.zeros_like(rhs), rhs.clone()
    direction = preconditioner.solve(residual).contiguous()
    error, energy = (residual * direction).sum(0), rhs.new_zeros(rhs.shape[1])
    open_ = error > 0
    steps: list[Tensor] = []
    ratios: list[Tensor] = []
    while open_.any() and (not steps or keep_going(len(steps))):
        live = open_.nonzero()[:, 0]
        along, before = direction[:, live], error[live]
        image = times(along)
        step = before / (along * image).sum(0)
        solution[:, live] += step * along
        residual[:, live] = left = residual[:, live] - step * image
        better = preconditioner.solve(left)
        error[live] = after = (left * better).sum(0)
        direction[:, live] = better + after / before * along
        energy[live] += step * before
        steps.append(torch.zeros_like(error).index_put_((live,), step))
        ratios.append(torch.zeros_like(error).index_put_((live,), after / before))
        open_ &= error > goal(energy)
    history = (torch.stack(values) if values else error.new_zeros(0, len(error)) for values in (steps, ratios))
    return Solve(solution, residual, error, ~open_, *history)


def log_quadrature(steps: Tensor, ratios: Tensor) -> Tensor:
    """Return e₁ᵀ log(T) e₁ for the Lanczos matrix T behind one column's coefficients (Gardner et al. 2018)."""
    made = int(steps.count_nonzero())
    steps, ratios = steps[:made], ratios[: made - 1]
    diagonal = 1 / steps + torch.nn.functional.pad(ratios / steps[:-1], (1, 0))
    values, vectors = torch.linalg.eigh(torch.diag(diagonal) + torch.diag(ratios.clamp_min(0).sqrt() / steps[:-1], -1))
    return vectors[0].square() @ values.log()
