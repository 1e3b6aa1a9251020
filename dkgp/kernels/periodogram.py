"""Finding the strongest cycles along one column, so that periodic kernels start near them."""

import math

import torch
from torch import Tensor

from dkgp.linalg import blocks

_OVERSAMPLING = 6
_MOST_FREQUENCIES = 30_000
_MOST_ROWS = 5000
_FEWEST_CYCLES = 2


def strongest_cycles(t: Tensor, y: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The frequencies `(count,)` of the highest periodogram peaks, and the share of y's variance in each.

    The times t may be uneven. A cubic trend is removed first, and each peak is subtracted before the
    next one is sought, so that its side lobes are not mistaken for cycles.
    """
    if len(t) > _MOST_ROWS:
        rows = torch.randperm(len(t), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
        t, y, weights = t[rows], y[rows], weights[rows]
    times = t.unique()
    if len(times) < 8:
        span = (times[-1] - times[0]).item() or 1.0
        return torch.arange(1, count + 1).to(t) / (2 * span), t.new_zeros(count)
    span = times[-1] - times[0]
    u, share = (t - times[0]) / span, weights / weights.sum()
    nyquist = max(_FEWEST_CYCLES + 1, 0.499 * (span / times.diff().median()).item())
    steps = min(_MOST_FREQUENCIES, math.ceil(_OVERSAMPLING * nyquist))
    grid = torch.linspace(_FEWEST_CYCLES, nyquist, steps, dtype=t.dtype, device=t.device)

    basis = torch.linalg.vander(2 * u - 1, N=4)
    total = share @ _residual(basis[:, :1], y, share).square()
    residual = _residual(basis, y, share)
    peaks, explained = [], []
    for _ in range(count):
        coarse = grid[_power(grid, u, share * residual).argmax()]
        fine = coarse + (grid[1] - grid[0]) * torch.linspace(-1, 1, 41).to(t)
        peaks.append(fine[_power(fine, u, share * residual).argmax()])
        phase = 2 * math.pi * peaks[-1] * u
        basis = torch.column_stack([basis, phase.cos(), phase.sin()])
        before, residual = residual, _residual(basis, y, share)
        explained.append(share @ (before.square() - residual.square()) / total)
    return torch.stack(peaks) / span, torch.stack(explained).nan_to_num(0, 0, 0).clamp(0, 1)


def _residual(basis: Tensor, y: Tensor, share: Tensor) -> Tensor:
    """The residual of y after weighted least squares on the basis."""
    root = share.sqrt()
    return y - basis @ (torch.linalg.pinv(basis * root[:, None]) @ (y * root))


def _power(frequencies: Tensor, u: Tensor, signal: Tensor) -> Tensor:
    phases = (torch.outer(2 * math.pi * frequencies[part], u) for part in blocks(len(frequencies), 2**19 // len(u)))
    return torch.cat([torch.hypot(phase.cos() @ signal, phase.sin() @ signal) for phase in phases])
