"""Hashes of numbers in torch's own integer arithmetic, so that they work on any device and under `torch.func`."""

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, as signed integers.
_MIXERS = 0xFF51AFD7ED558CCD - 2**64, 0xC4CEB9FE1A85EC53 - 2**64


def bits(values: Tensor) -> Tensor:
    """Return the 64 bits of each number, as an integer."""
    return (values.detach().double() + 0.0).view(torch.long)  # adding zero turns -0.0 into 0.0


def mixed(keys: Tensor) -> Tensor:
    """Scramble integers, one to one."""
    for multiplier in _MIXERS:
        keys = (keys ^ ((keys >> 33) & (2**31 - 1))) * multiplier
    return keys


def row_hashes(x: Tensor) -> Tensor:
    """Return an integer for each row of `x` `(..., d)`. Unequal rows share one with a chance of about 2⁻⁶⁴."""
    places = mixed(torch.arange(1, x.shape[-1] + 1, device=x.device))
    return mixed(mixed(bits(x)) + places).sum(-1)
