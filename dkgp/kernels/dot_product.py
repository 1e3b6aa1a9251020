"""Kernels built on inner products, which therefore depend on where the origin is: linear and angular ones."""

import math
from typing import Any

import gpytorch
import torch
from linear_operator import to_dense
from torch import Tensor

from dkgp import gram
from dkgp._checks import as_float64, check_finite
from dkgp.kernels.base import LENGTHSCALE_WIDTH, VARIANCE_WIDTH, Columns, Hyperparameter, Kernel, Typical, Values
from dkgp.kernels.summary import DataSummary


class DotProduct(Kernel):
    """A kernel that measures its inputs from an origin, `center`."""

    center: Tensor | None

    def __init__(self, columns: Columns, center: Values, **options: Any) -> None:
        super().__init__(columns, **options)
        origin = None if center is None else as_float64("center", center).detach().flatten().clone()
        if origin is not None:
            check_finite("center", origin)
        self.register_buffer("center", origin)

    def place(self, data: DataSummary) -> None:
        """Put an origin that was left as `None` at the data's mean, if the model's mean can make up for it."""
        if self.center is None and data.standardize and data.intercept:
            self.center = data.center.clone()

    def reach(self, data: DataSummary) -> Tensor:
        """The root mean square of each column about the origin."""
        return torch.hypot(data.scale, data.center if self.center is None else data.center - self.center)

    def select(self, x: Tensor) -> Tensor:
        x = super().select(x)
        return x if self.center is None else x - self.center


class Linear(DotProduct):
    """GPyTorch's linear kernel, `Σ_j variance_j · x_j x′_j`: Bayesian linear regression.

    Args:
        variance: The prior variance of the slopes, in (target units / column units)². One for all columns,
            or one for each. `None` learns one for each.
        columns: The columns to read. For this and `**options`, see `Kernel`.
        center: The origin of x. `None` is the mean of the data in a model, but zero if the model has
            `mean="zero"` or `standardize=False`, or if the kernel is used alone.
    """

    variance = Hyperparameter(per_column=True)

    def __init__(
        self, variance: Values = None, columns: Columns = None, *, center: Values = None, **options: Any
    ) -> None:
        super().__init__(columns, center, variance=variance, **options)

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        return {"variance": Typical(variance / data.dimension / self.reach(data).square(), VARIANCE_WIDTH)}

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return to_dense(gpytorch.kernels.LinearKernel.forward(self, x1, x2, diag=diag))


class ArcCosine(DotProduct):
    """The kernel of one infinitely wide ReLU layer (Cho & Saul 2009, order 1).

    With z = x / lengthscale and G = z·z′ + bias, it is `variance · √(G_aa G_bb) (sin θ + (π − θ) cos θ) / π`,
    where cos θ = G_ab / √(G_aa G_bb). With no bias it has a cusp at the origin, where its derivatives
    are taken as zero.

    Args:
        lengthscale: One for all columns, or one for each, in the columns' units. `None` learns one for each.
        variance: The factor in front, in the target's units squared.
        columns: The columns to read. For this and `**options`, see `Kernel`.
        bias: The variance of the layer's biases. It is not fitted, since the other parameters can take
            its place. `None` is 1 in a model, and 0 if the kernel is used alone.
        center: The origin of x, as for `Linear`.
    """

    lengthscale = Hyperparameter(per_column=True)
    variance = Hyperparameter()
    map = staticmethod(gram.arc_cosine)

    def __init__(
        self,
        lengthscale: Values = None,
        variance: Values = None,
        columns: Columns = None,
        *,
        bias: float | None = None,
        center: Values = None,
        **options: Any,
    ) -> None:
        super().__init__(columns, center, lengthscale=lengthscale, variance=variance, **options)
        if bias is not None and not 0 <= bias < math.inf:
            raise ValueError(f"{type(self).__name__}'s bias must be finite and at least 0, not {bias}.")
        self.bias = bias

    def place(self, data: DataSummary) -> None:
        super().place(data)
        self.bias = 1.0 if self.bias is None else self.bias

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        return {
            "lengthscale": Typical(self.reach(data) * math.sqrt(data.dimension), LENGTHSCALE_WIDTH),
            "variance": Typical(variance, VARIANCE_WIDTH),
        }

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        z1, z2, bias = x1 / self.lengthscale, x2 / self.lengthscale, self.bias or 0.0
        g_aa, g_bb = z1.square().sum(-1) + bias, z2.square().sum(-1) + bias
        if diag:
            return self.variance * self.map(g_aa, (z1 * z2).sum(-1) + bias, g_bb)
        return self.variance * self.map(g_aa[..., :, None], z1 @ z2.mT + bias, g_bb[..., None, :])


class NormalizedGaussian(ArcCosine):
    """`variance · √(G_aa G_bb) exp(cos θ − 1)` (Shankar et al. 2020): much like `ArcCosine`, but smooth and cheaper.

    It has `ArcCosine`'s arguments.
    """

    map = staticmethod(gram.normalized_gaussian)
