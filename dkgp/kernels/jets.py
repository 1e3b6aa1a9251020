"""A kernel's derivatives along a direction at each of its two points, which are the covariances of a GP's slopes."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, ProductKernel, RBFKernel, RQKernel, ScaleKernel
from torch import Tensor

from dkgp import gram
from dkgp.kernels.base import centered
from dkgp.kernels.evaluation import COMBINATIONS, evaluate
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.stationary import RationalQuadratic, is_radial

# From squared distances to a correlation, and to its first and second derivatives in them.
Profile = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
# The most halvings of a step, and by how much the variance of a difference quotient may grow when its step is a quarter
# as long. Under a cusp it grows fourfold.
_HALVINGS, _MOST_GROWTH = 60, 1.5


class Arrows(NamedTuple):
    """Points `x` `(..., n, d)`, each with a direction `v` of the same shape."""

    x: Tensor
    v: Tensor

    def columns(self, index: Tensor | None) -> "Arrows":
        """Return the arrows in the columns at an `index`, or in all of them."""
        return self if index is None else Arrows(self.x[..., index.flatten()], self.v[..., index.flatten()])


class Jet(NamedTuple):
    """A kernel's values, and their derivatives along the first point's direction, the second's, and both."""

    value: Tensor
    first: Tensor
    second: Tensor
    both: Tensor

    def scaled(self, factor: Tensor) -> "Jet":
        """Return the jet of a multiple of the kernel."""
        return Jet(*(factor * part for part in self))

    def plus(self, other: "Jet") -> "Jet":
        """Return the jet of the sum of two kernels."""
        return Jet(*(a + b for a, b in zip(self, other, strict=True)))

    def times(self, other: "Jet") -> "Jet":
        """Return the jet of the product of two kernels."""
        (a, a1, a2, a12), (b, b1, b2, b12) = self, other
        return Jet(a * b, a1 * b + a * b1, a2 * b + a * b2, a12 * b + a1 * b2 + a2 * b1 + a * b12)


def jet(kernel: Kernel, a: Arrows, b: Arrows, diag: bool = False) -> Jet:
    """Differentiate any kernel: in closed form where it is a function of distance, and otherwise by autograd.

    Args:
        kernel: Ours or GPyTorch's.
        a: Its first points, n of them.
        b: Its second points, m of them.
        diag: Whether to pair row i of `a` only with row i of `b`.
    """
    index = kernel.active_dims
    own = a.columns(index), b.columns(index), diag
    if type(kernel) is ScaleKernel and kernel.outputscale.ndim == 0:
        if index is None or kernel.base_kernel.active_dims is not None:  # it has taken its base's active_dims
            return jet(kernel.base_kernel, a, b, diag).scaled(kernel.outputscale)
        return jet(kernel.base_kernel, *own).scaled(kernel.outputscale)
    if type(kernel) in COMBINATIONS:
        return reduce(Jet.times if type(kernel) is ProductKernel else Jet.plus, (jet(k, *own) for k in kernel.kernels))
    if isinstance(kernel, Standardized):
        a, b = (Arrows(kernel.embed(one.x), one.v / kernel.scale) for one in (a, b))
        return jet(kernel.base_kernel, a, b, diag).scaled(kernel.variance)
    if (profile := _profile(kernel)) is not None:
        a, b = (Arrows(*map(kernel.select, one)) for one in (a, b)) if hasattr(kernel, "select") else own[:2]
        found = _radial(profile, a, b, kernel.lengthscale, diag)
        return found.scaled(kernel.variance) if hasattr(kernel, "variance") else found
    return _by_autograd(kernel, a, b, diag)


def _profile(kernel: Any) -> Profile | None:
    """Return the profile of a kernel that is a known function of distance."""
    if type(kernel) in (RationalQuadratic, RQKernel):

        def rational(squared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            base, alpha = 1 + squared / (2 * kernel.alpha), kernel.alpha
            slope = (value := base**-alpha) / (-2 * base)
            return value, slope, slope * (alpha + 1) / (-2 * alpha * base)

        return rational
    if type(kernel) in (RBFKernel, MaternKernel):
        return (gram.RBF if type(kernel) is RBFKernel else gram.MATERN[kernel.nu]).with_curvature
    return kernel.map.with_curvature if is_radial(kernel) else None


def _radial(profile: Profile, a: Arrows, b: Arrows, lengthscale: Tensor, diag: bool) -> Jet:
    z1, z2, u1, u2 = (part / lengthscale for part in (*centered(a.x, b.x), a.v, b.v))
    if diag:
        gap = z1 - z2
        squared, along1, along2, parallel = ((p * q).sum(-1) for p, q in [(gap, gap), (u1, gap), (u2, gap), (u1, u2)])
    else:
        squared, parallel = gram.squared_distance(z1, z2), u1 @ u2.mT
        along1, along2 = (u1 * z1).sum(-1)[..., None] - u1 @ z2.mT, z1 @ u2.mT - (u2 * z2).sum(-1)[..., None, :]
    value, slope, curvature = profile(squared)
    slope = 2 * slope
    return Jet(value, slope * along1, -slope * along2, -slope * parallel - 4 * curvature * along1 * along2)


def _by_autograd(kernel: Kernel, a: Arrows, b: Arrows, diag: bool) -> Jet:
    def with_first(x2: Tensor) -> tuple[Tensor, Tensor]:
        return along(lambda x1: evaluate(kernel, x1, x2, diag), a)

    (value, first), (second, both) = along(with_first, b)
    return Jet(value, first, second, both)


def jet_by_differences(kernel: Kernel, a: Arrows, b: Arrows, diag: bool, steps: Tensor) -> Jet:
    """Return the jet of central differences, over `steps` `(d,)`. It needs no derivative of the kernel's code."""

    def ends(one: Arrows) -> tuple[list[Tensor], Tensor]:
        count = (one.v / steps).norm(dim=-1)
        half = one.v / (2 * count.where(count > 0, 1.0))[..., None]
        return [one.x, one.x + half, one.x - half], count

    (left, p), (right, q) = ends(a), ends(b)
    p, q = (p, q) if diag else (p[..., :, None], q[..., None, :])
    each = [[evaluate(kernel, x1, x2, diag) for x2 in right] for x1 in left]
    second, above, below = ((row[1] - row[2]) * q for row in each)
    return Jet(each[0][0], (each[1][0] - each[2][0]) * p, second, (above - below) * p)


def along(function: Callable[[Tensor], Any], arrows: Arrows) -> tuple[Any, Any]:
    """Return a function's values at some points, and its derivatives along their directions, in any autograd mode."""
    has_graph = torch.is_grad_enabled()
    with torch.inference_mode(False):
        return torch.autograd.functional.jvp(function, arrows.x.clone(), arrows.v.clone(), create_graph=has_graph)


@torch.no_grad()
def short_step(kernel: Kernel, x: Tensor, column: int, start: Tensor, loss: float) -> Tensor:
    """Return a step in a column, from `start` down, over which the kernel's correlation falls by at most `loss`."""
    step, variance = start, evaluate(kernel, x, x, diag=True).mean()
    for _ in range(_HALVINGS):
        if (slope_variances(kernel, x, column, step) * step**2).median() <= 2 * loss * variance:
            break
        step = step / 2
    return step


@torch.no_grad()
def slope_variances(kernel: Kernel, x: Tensor, column: int, step: Tensor) -> Tensor:
    """Return the prior variances `(n,)` of the difference quotients over a step in a column, centred on the rows x."""
    low, high = (x.index_add(1, x.new_tensor([column]).long(), (sign * step / 2).expand(len(x), 1)) for sign in (-1, 1))
    ends, between = (evaluate(kernel, *pair, diag=True) for pair in [(torch.cat([low, high]),) * 2, (low, high)])
    return (ends.view(2, -1).sum(0) - 2 * between) / (high - low)[:, column].square()


def has_cusp(kernel: Kernel, x: Tensor, column: int, start: Tensor) -> bool:
    """Return whether a kernel's functions have no slope in a column, going by ever shorter steps at the rows x."""
    step = short_step(kernel, x, column, start, 1e-7)
    coarse, fine = (slope_variances(kernel, x, column, one).median() for one in (step, step / 4))
    rounding = 1e-13 * evaluate(kernel, x, x, diag=True).detach().mean() / (step / 4) ** 2
    return not fine <= _MOST_GROWTH * coarse + rounding
