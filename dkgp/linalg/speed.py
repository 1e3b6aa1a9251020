"""How fast this machine multiplies matrices. It is asked only when there is a time budget to plan for."""

import time

import torch

_SIDE = 768


def flops_per_second(device: torch.device) -> float:
    """The float64 rate of a matrix product: the median of a few, which take some hundredths of a second."""
    matrix, seconds = torch.ones(_SIDE, _SIDE, dtype=torch.float64, device=device), []
    for _ in range(3):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * _SIDE**3 / max(sorted(seconds)[1], 1e-6)
