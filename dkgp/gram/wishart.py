"""Bartlett's factor T, with which T Tᵀ is a Wishart matrix of identity scale (Bartlett 1933; Srivastava 2003).

The draws come from the stream of the enclosing `seeded` block, or outside one from torch's global generator.
"""

import torch
from torch import Tensor

from dkgp._state import own_generator


def normal(*shape: int, like: Tensor) -> Tensor:
    """Draw standard normal noise, typed and placed as `like`. It is drawn in float32, which is five times as fast."""
    return torch.randn(shape, dtype=torch.float32, device=like.device, generator=own_generator(like.device)).to(
        like.dtype
    )


def gamma(shape: Tensor) -> Tensor:
    """Draw Gamma variables of rate 1, differentiable in their shape parameter."""
    return torch._standard_gamma(shape, generator=own_generator(shape.device))


def bartlett_shapes(freedom: Tensor, size: int) -> Tensor:
    """Return the shapes `(size,)` of the Gamma laws, of rate 1/2, that the squares of T's diagonal follow."""
    return (freedom - torch.arange(size, dtype=freedom.dtype, device=freedom.device)) / 2


def bartlett(freedom: Tensor, size: int, n: int) -> Tensor:
    """Draw n Bartlett factors `(n, size, size)`, for more than `size − 1` degrees of freedom."""
    diagonal = (2 * gamma(bartlett_shapes(freedom, size).expand(n, size))).sqrt()
    return normal(n, size, size, like=freedom).tril_(-1) + torch.diag_embed(diagonal)
