"""Kernels that depend on two points only through their inner products, and so can follow a Gram matrix."""

import copy
from functools import reduce
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, MaternKernel, ProductKernel, RBFKernel, RQKernel, ScaleKernel
from gpytorch.kernels import Kernel as AnyKernel
from torch import Tensor

from dkgp.gram import Blocks
from dkgp.kernels.base import Kernel
from dkgp.kernels.dot_product import ArcCosine, Linear, NormalizedGaussian
from dkgp.kernels.evaluation import COMBINATIONS, cross, diagonal
from dkgp.kernels.stationary import RBF, Matern, RationalQuadratic, is_radial
from dkgp.kernels.sums import is_sum

_OWN = (RBF, Matern, RationalQuadratic, ArcCosine, NormalizedGaussian, Linear)


def gram_kernel(kernel: Any) -> AnyKernel:
    """Copy a kernel as dkgp's own, in float64. Refuse one that is not a function of inner products alone."""
    if not isinstance(kernel, AnyKernel):
        raise TypeError(f"kernel must be a kernel object, such as dkgp.kernels.RBF(), not {kernel!r}.")
    if getattr(kernel, "columns", None) is not None or kernel.active_dims is not None:
        raise ValueError(
            f"kernel {type(kernel).__name__} reads only some columns, so it has no Gram form: a hidden layer has no "
            "columns. Remove columns= or active_dims=, and choose the columns in X."
        )
    if type(kernel) in COMBINATIONS:
        return (AdditiveKernel if is_sum(kernel) else ProductKernel)(*(gram_kernel(part) for part in kernel.kernels))
    if type(kernel) in _OWN:
        return copy.deepcopy(kernel).double()
    if type(kernel) is ScaleKernel:
        return gram_kernel(kernel.base_kernel)
    # A GPyTorch kernel's parameters have no known units, so only its form is kept.
    if type(kernel) is MaternKernel:
        return Matern(kernel.nu)
    if type(kernel) in (RBFKernel, RQKernel):
        return RBF() if type(kernel) is RBFKernel else RationalQuadratic()
    raise ValueError(
        f"kernel {type(kernel).__name__} has no Gram form: it depends on more than the inner products of two points. "
        "Use RBF, Matern, RationalQuadratic, ArcCosine, NormalizedGaussian or Linear, or a sum or product of them."
    )


def leaves(kernel: AnyKernel) -> list[Kernel]:
    """The kernels that a sum or product is made of."""
    return [part for part in kernel.modules() if isinstance(part, Kernel)]


def layer_kernel(kernel: Any) -> AnyKernel:
    """Copy a kernel for a hidden layer; RBF for `None`. It must be isotropic, so ARD is refused."""
    kernel = gram_kernel(RBF() if kernel is None else kernel)
    for part in leaves(kernel):
        per_column = any(getattr(part, name).numel() > 1 for name in part.declared)
        if per_column or getattr(part, "center", None) is not None:
            raise ValueError(
                f"kernel {type(part).__name__} has a value for each column, so it has no Gram form. Give it single "
                "values, and give the columns' lengthscales and centre to the InputLayer."
            )
    return kernel


def blank(kernel: AnyKernel) -> AnyKernel:
    """A kernel of the same form with parameters of about 1. The terms of a sum share the variance, and differ."""
    if is_sum(kernel):
        count = len(kernel.kernels)
        return AdditiveKernel(*(rescaled(blank(part), 2.0**-i, 1 / count) for i, part in enumerate(kernel.kernels)))
    if type(kernel) is ProductKernel:
        return ProductKernel(*(blank(part) for part in kernel.kernels))
    if isinstance(kernel, ArcCosine):
        return type(kernel)(bias=1.0 if kernel.bias is None else kernel.bias)
    return Matern(kernel.nu) if isinstance(kernel, Matern) else type(kernel)()


@torch.no_grad()
def rescaled(kernel: AnyKernel, length: float, variance: float) -> AnyKernel:
    """A copy of k that is `variance · k(a / length, b / length)`."""
    if is_sum(kernel):
        return AdditiveKernel(*(rescaled(part, length, variance) for part in kernel.kernels))
    if type(kernel) is ProductKernel:  # its first factor carries the variance
        return ProductKernel(*(rescaled(part, length, 1.0 if i else variance) for i, part in enumerate(kernel.kernels)))
    kernel = copy.deepcopy(kernel)
    if isinstance(kernel, Linear):
        variance /= length**2
    elif length != 1:
        kernel.lengthscale = kernel.lengthscale * length
    kernel.variance = kernel.variance * variance
    return kernel


def between(kernel: AnyKernel, rows: Tensor, points: Tensor) -> Tensor:
    """The cross-covariance k(rows, points), `(..., n, m)`, in the rows' precision. Batch dimensions broadcast."""
    if not is_smooth_radial(kernel):
        return cross(kernel, points, rows.to(points)).mT.to(rows)
    left, right = distance_factors(kernel, rows, points)
    return kernel.map.scaled(left @ right.mT, kernel.variance.to(rows))


def is_smooth_radial(kernel: AnyKernel) -> bool:
    """Whether a kernel is a function of r² with no cusp, so that rounding errors near zero are not magnified."""
    return is_radial(kernel) and not kernel.map.has_cusp


def distance_factors(kernel: AnyKernel, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Factors A and B with `A @ B.mT` equal to r², the scaled squared distances between rows and points."""
    origin, lengthscale = points.detach().mean(-2, keepdim=True), kernel.lengthscale
    b = (points - origin) / lengthscale
    a = b if rows is points else (rows - origin.to(rows)) / lengthscale.to(rows)
    a_a = (a * a).sum(-1, keepdim=True)
    b_b = a_a if a is b else (b * b).sum(-1, keepdim=True)
    return torch.cat([a, a_a, torch.ones_like(a_a)], -1), torch.cat([-2 * b, torch.ones_like(b_b), b_b], -1).to(rows)


def own(kernel: AnyKernel, rows: Tensor) -> Tensor:
    """The prior variance k(x, x) of each row, in a shape that broadcasts to `(..., n)`."""
    return (kernel.variance if is_radial(kernel) else diagonal(kernel, rows)).to(rows)


def of_gram(kernel: AnyKernel, g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
    """Evaluate a layer's kernel from Gram matrix entries, in the shape and precision of `g_ab`."""
    if combine := COMBINATIONS.get(type(kernel)):
        return reduce(combine, (of_gram(part, g_aa, g_ab, g_bb) for part in kernel.kernels))
    same = g_aa is g_ab is g_bb  # an angular kernel keeps each point's length
    variance, g_aa, g_bb = kernel.variance.to(g_ab).squeeze(), g_aa.to(g_ab), g_bb.to(g_ab)
    if isinstance(kernel, Linear):
        return variance * g_ab
    squared_length = kernel.lengthscale.to(g_ab).squeeze().square()
    if isinstance(kernel, ArcCosine):  # its map is homogeneous, so the scales can be moved to the end, or left out
        if kernel.bias:
            g_aa, g_ab, g_bb = (g + kernel.bias * squared_length for g in (g_aa, g_ab, g_bb))
        factor, value = variance / squared_length, g_ab if same else kernel.map(g_aa, g_ab, g_bb)
        return value if factor.is_cpu and not factor.requires_grad and factor == 1 else factor * value
    squared = torch.addcmul(g_aa / squared_length + g_bb / squared_length, g_ab, -2 / squared_length)
    if isinstance(kernel, RationalQuadratic):
        return variance * (1 + squared / (2 * kernel.alpha.to(g_ab))).clamp_min(0.5) ** -kernel.alpha.to(g_ab)
    if is_smooth_radial(kernel):
        return kernel.map.scaled(squared, variance)
    return variance * kernel.map.of_squared_distance(squared)


def on_blocks(kernel: AnyKernel, g: Blocks) -> Blocks:
    """Apply a layer's kernel to each entry of a Gram matrix's blocks."""
    own = g.ii.diagonal()
    ii, ti = of_gram(kernel, own[:, None], g.ii, own), of_gram(kernel, g.t[..., None], g.ti, own)
    return Blocks(ii, ti, of_gram(kernel, g.t, g.t, g.t))
