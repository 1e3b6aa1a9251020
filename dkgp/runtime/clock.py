"""The time, and how fast this machine multiplies matrices."""

import time

import torch

_SIDE = 768


def now() -> float:
    """Return the seconds on a clock that never goes back."""
    return time.perf_counter()


def flops_per_second(device: torch.device) -> float:
    """Return the float64 rate of a matrix product: the median of a few, which take some hundredths of a second."""
    matrix, seconds = torch.ones(_SIDE, _SIDE, dtype=torch.float64, device=device), []
    for _ in range(3):
        began = now()
        (matrix @ matrix)[0, 0].item()
        seconds.append(now() - began)
    return 2 * _SIDE**3 / max(sorted(seconds)[1], 1e-6)
