"""Derivatives in the inputs, of functions that treat each point by itself: of a mean, and of a covariance.

The slope of a random function in column j has the variance ∂²C(a, b) / ∂aⱼ ∂bⱼ, at a = b = x. So it follows from the
joint prediction of a point and its twin, whatever the posterior.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.evaluation import COMBINATIONS
from dkgp.kernels.infinite_width import NNGP, NTK
from dkgp.posteriors.process import Process
from dkgp.predictive import Posterior

# Up to this many outputs take a backward pass each, however few the columns.
_FEW_OUTPUTS = 4
# The step of a difference, as a share of the column's spread, in float64 and behind a float32 network.
_STEP, _COARSE_STEP = 1e-5, 3e-3
# At a cusp, a step this many times as long divides a difference's variance by as much. A smooth kernel's stays.
_LONGER, _PROBED_ROWS = 8, 8


def jacobian(values: Tensor, x: Tensor, columns: Tensor) -> Tensor:
    """Return the slopes `(m, k, ...)` of `values` `(m, ...)`, in k `columns` of the flattened rows of x.

    It takes a pass for each output or for each column, whichever are fewer. Values that x does not reach, as through a
    network that takes integer tokens, get NaN.
    """
    flat, shape = values.reshape(len(x), -1), (len(x), len(columns), *values.shape[1:])
    if not flat.requires_grad:
        return flat.new_full(shape, math.nan)
    found = _by_column(flat, x, columns) if flat.shape[1] > max(_FEW_OUTPUTS, len(columns)) else None
    if found is None:
        found = torch.stack([_pulled(one.sum(), x)[:, columns] for one in flat.unbind(1)], -1)
    return found.reshape(shape)


def _pulled(total: Tensor, x: Tensor, again: bool = False) -> Tensor:
    """Return the gradient `(m, -1)` of a number, which is differentiable `again` if that is asked for."""
    if not total.requires_grad:
        return x.new_zeros(x.shape).reshape(len(x), -1)
    (found,) = torch.autograd.grad(total, x, retain_graph=True, create_graph=again, materialize_grads=True)
    return found.reshape(len(x), -1)


def _by_column(values: Tensor, x: Tensor, columns: Tensor) -> Tensor | None:
    """Return slopes `(m, k, c)` by differentiating a backward pass in its seed, if the operations allow that."""
    seed = torch.ones_like(values, requires_grad=True)
    try:
        pulled = _pulled((values * seed).sum(), x, again=True)[:, columns]
        found = torch.stack([_pulled(one.sum(), seed) for one in pulled.unbind(1)], 1)
    except RuntimeError:
        return None
    # A hand-written backward pass may leave part of itself out of the graph.
    return found if ((found.sum(-1) - pulled).abs() <= 1e-4 * found.abs().sum(-1)).all() else None


def latent_slope_variance(posterior: Posterior, x: Tensor, columns: Tensor) -> Tensor:
    """Return the variance `(m, k, ...)` of the latent function's slope in k `columns`, or refuse an infinite one.

    A posterior that has a method `_slope_variance(x, columns)` answers for itself.
    """
    if (own := getattr(posterior, "_slope_variance", None)) is not None:
        return own(x, columns)
    modules = list(_modules_of(posterior, set()))
    kernels = [one for one in modules if isinstance(one, gpytorch.kernels.Kernel)]
    if any(getattr(one, "nu", None) == 0.5 for one in kernels):
        raise _cusp("has a Matérn-1/2 kernel, whose cusp")
    if any(getattr(one, "is_rough", False) for one in kernels):
        raise ValueError(
            "return_std=True needs a smooth function, but under this model every input has an independent part, so "
            "the slope's variance is infinite. Leave return_std out for the slope of the mean, or fit a deep kernel."
        )
    found = _at_twins(posterior, x, columns) if all(map(_has_curvature, kernels)) else None
    if found is None:
        is_coarse = any(weight.dtype != torch.float64 for one in modules for weight in one.parameters(recurse=False))
        found = _by_differences(posterior, x, columns, _COARSE_STEP if is_coarse else _STEP)
    shape = posterior(x[:1].detach(), latent=True).mean.shape[1:]
    return found.clamp_min(0).reshape(len(x), len(columns), *shape)


def _cusp(cause: str) -> ValueError:
    return ValueError(
        f"return_std=True needs a smooth function, but this model {cause} makes the slope's variance infinite. "
        "Leave return_std out for the slope of the mean, or fit with a smoother kernel, such as kernels.Matern(2.5)."
    )


def _modules_of(thing: Any, seen: set[int]) -> Iterator[torch.nn.Module]:
    """Yield the kernels, networks and other modules that a posterior holds."""
    if isinstance(thing, torch.nn.Module):
        yield from thing.modules()
    elif isinstance(thing, Posterior | Process | list | tuple) and id(thing) not in seen:
        seen.add(id(thing))
        for part in thing if isinstance(thing, list | tuple) else list(vars(thing).values()):
            yield from _modules_of(part, seen)


def _has_curvature(kernel: gpytorch.kernels.Kernel) -> bool:
    """Whether autograd is known to give a kernel's second derivative where two points coincide.

    GPyTorch's kernels clamp their distances, which loses it. An infinite network's may have none.
    """
    if type(kernel) in (*COMBINATIONS, gpytorch.kernels.ScaleKernel):
        return True
    return type(kernel).__module__.startswith("dkgp.") and not isinstance(kernel, NNGP | NTK)


def _between(posterior: Posterior, a: Tensor, b: Tensor) -> Tensor:
    """Return the covariance `(m, c)` of each latent function between a point of a and the same point of b."""
    covariance = posterior(torch.stack([a, b], 1), joint=True, latent=True).covariance
    return covariance.diagonal(covariance.shape[-1] // 2, -2, -1)


def _at_twins(posterior: Posterior, x: Tensor, columns: Tensor) -> Tensor | None:
    """Return the variances `(m, k, c)` exactly, unless some operation has no second derivative."""
    a, b = (x.detach().clone().requires_grad_() for _ in range(2))
    each = []
    for covariance in _between(posterior, a, b).unbind(1):
        try:
            if _is_cut((first := _pulled(covariance.sum(), a, again=True)).grad_fn):
                return None
            each.append(torch.stack([_pulled(first[:, j].sum(), b)[:, j] for j in columns.tolist()], 1))
        except RuntimeError:
            return None
    return torch.stack(each, -1)


def _is_cut(root: Any) -> bool:
    """Whether a graph has a step that is `once_differentiable`. Autograd would pass over it in silence."""
    waiting, seen = [root], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node.name().endswith("::Error"):
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _by_differences(posterior: Posterior, x: Tensor, columns: Tensor, share: float) -> Tensor:
    """Return the variances `(m, k, c)` from central differences of the covariance's first derivative."""
    spreads = posterior._probe_inputs().flatten(1).double().std(0)
    steps = share * spreads.where(spreads > 0, 1.0)

    def at(rows: Tensor, factor: float) -> Tensor:
        return torch.stack([_difference(posterior, rows, j, factor * steps[j]) for j in columns.tolist()], 1)

    found = at(x, 1)
    _require_settled(found[:_PROBED_ROWS], lambda factor: at(x[:_PROBED_ROWS], factor))
    return found


def _require_settled(found: Tensor, at: Callable[[float], Tensor]) -> None:
    """Refuse variances that, in some column and at most rows, keep falling as the step grows."""
    longer, longest = at(_LONGER), at(_LONGER**2)
    falls = (found > _LONGER / 4 * longer) & (longer > longest) & (longest > 0)
    if (falls.double().mean(0) > 0.5).any():
        raise _cusp("has a kernel with a cusp, which")


def _difference(posterior: Posterior, x: Tensor, column: int, step: Tensor) -> Tensor:
    flat = x.detach().flatten(1)
    ahead, behind = flat.clone(), flat.clone()
    ahead[:, column] += step
    behind[:, column] -= step
    b = torch.cat([x, x]).detach().requires_grad_()
    covariances = _between(posterior, torch.cat([ahead, behind]).view_as(b), b)
    first = torch.stack([_pulled(one.sum(), b)[:, column] for one in covariances.unbind(1)], -1)
    return (first[: len(x)] - first[len(x) :]) / (ahead - behind)[:, column, None]
