"""The regularised incomplete gamma and beta functions, from SciPy, with the derivatives that torch lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

_STEP = 1e-5


def _evaluate(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    values = function(*(one.detach().cpu().numpy() for one in arguments))
    return torch.from_numpy(np.asarray(values)).to(arguments[-1])


class _Incomplete(torch.autograd.Function):
    """A function of shapes and a last argument x. Its slope in x is a density; the others are numerical."""

    @staticmethod
    def forward(ctx: Any, function: Any, log_density: Any, *arguments: Tensor) -> Tensor:
        ctx.function, ctx.log_density = function, log_density
        ctx.save_for_backward(*arguments)
        return _evaluate(function, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given = ctx.saved_tensors

        def slope(i: int) -> Tensor:
            if i == len(given) - 1:
                return ctx.log_density(*given).exp()
            step = _STEP * torch.minimum(given[i], given[i].sqrt())
            up, down = (_evaluate(ctx.function, *given[:i], given[i] + s, *given[i + 1 :]) for s in (step, -step))
            return (up - down) / (2 * step)

        wanted = enumerate(ctx.needs_input_grad[2:])
        return None, None, *(grad * slope(i).nan_to_num(0, 0, 0) if needed else None for i, needed in wanted)


def _log_gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return torch.xlogy(a - 1, x) - x - a.lgamma()


def _log_beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return torch.xlogy(a - 1, x) + torch.special.xlog1py(b - 1, -x) + (a + b).lgamma() - a.lgamma() - b.lgamma()


def gamma_cdf(a: Tensor, x: Tensor) -> Tensor:
    """Return the probability that a Gamma variable of shape a and rate 1 is at most x."""
    return _Incomplete.apply(special.gammainc, _log_gamma_density, *torch.broadcast_tensors(a, x.clamp_min(0)))


def beta_cdf(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Return the probability that a Beta(a, b) variable is at most x."""
    return _Incomplete.apply(special.betainc, _log_beta_density, *torch.broadcast_tensors(a, b, x.clamp(0, 1)))
