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
from dkgp.kernels.summary import DataSummary, vector_blocks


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
        """Set an unset `center` to the mean of `data`, if the model's mean function can absorb the shift."""
        if self.center is None and data.standardize and data.intercept:
            self.center = data.center.clone()

    def reach(self, data: DataSummary) -> Tensor:
        """Compute the root mean square `(d,)` of each column of `data` about the kernel's origin."""
        offsets = (data.center if self.center is None else data.center - self.center).clone()
        for block in vector_blocks(data.columns):
            offsets[block] = offsets[block].norm()
        return torch.hypot(data.scale, offsets)

    def select(self, x: Tensor) -> Tensor:
        x = super().select(x)
        return x if self.center is None else x - self.center


class Linear(DotProduct):
    """The linear kernel, `Σ_j variance_j · x_j x′_j`, which gives Bayesian linear regression.

    Args:
        variance: The prior variance of the slopes, in (target units / column units)²: one for all columns, or one for
            each (ARD). `None` learns one for each.
        columns: The columns to read, by name or by position. `None` is all of them.
        center: The origin of x, `(d,)`. `None` is the mean of the data in a model, but zero if the model has
            `mean="zero"` or `standardize=False`, or if the kernel is used alone.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    variance = Hyperparameter(per_column=True)
    _tied_name = "variance"

    def __init__(
        self, variance: Values = None, columns: Columns = None, *, center: Values = None, **options: Any
    ) -> None:
        super().__init__(columns, center, variance=variance, **options)

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        return {"variance": Typical(variance / data.dimension / self.reach(data).square(), VARIANCE_WIDTH)}

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return to_dense(gpytorch.kernels.LinearKernel.forward(self, x1, x2, diag=diag))


class ArcCosine(DotProduct):
    """The arc-cosine kernel of order 1: the NNGP kernel of one ReLU layer (Cho & Saul 2009).

    With z = x / lengthscale and G = z·z′ + bias, it is `variance · √(G_aa G_bb) (sin θ + (π − θ) cos θ) / π`, where cos
    θ = G_ab / √(G_aa G_bb). With no bias it has a cusp at the origin, where its derivatives are taken as zero.

    Args:
        lengthscale: In the columns' units: one for all columns, or one for each (ARD). `None` learns one for each.
        variance: The output scale, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        bias: The variance of the layer's biases. It is not fitted, since the other parameters can take its place.
            `None` is 1 in a model, and 0 if the kernel is used alone.
        center: The origin of x, `(d,)`. `None` is the mean of the data in a model, but zero if the model has
            `mean="zero"` or `standardize=False`, or if the kernel is used alone.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    lengthscale = Hyperparameter(per_column=True)
    variance = Hyperparameter()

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

    @staticmethod
    def map(g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
        """Map Gram matrix entries to the kernel's values at unit variance. The three arguments broadcast.

        Args:
            g_aa: The first points' squared norms.
            g_ab: The inner products.
            g_bb: The second points' squared norms.
        """
        return gram.arc_cosine(g_aa, g_ab, g_bb)

    def place(self, data: DataSummary) -> None:
        """Set an unset `center` to the mean of `data`, if the model's mean can absorb it, and an unset bias to 1."""
        super().place(data)
        self.bias = 1.0 if self.bias is None else self.bias

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        lengthscale = Typical(self.reach(data) * math.sqrt(data.dimension), LENGTHSCALE_WIDTH)
        return super().typical(data, variance) | {"lengthscale": lengthscale}

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        z1, z2, bias = x1 / self.lengthscale, x2 / self.lengthscale, self.bias or 0.0
        g_aa, g_bb = z1.square().sum(-1) + bias, z2.square().sum(-1) + bias
        if diag:
            return self.variance * self.map(g_aa, (z1 * z2).sum(-1) + bias, g_bb)
        return self.variance * self.map(g_aa[..., :, None], z1 @ z2.mT + bias, g_bb[..., None, :])


class NormalizedGaussian(ArcCosine):
    """The normalised Gaussian kernel (Shankar et al. 2020): much like `ArcCosine`, but smooth and cheaper.

    With z = x / lengthscale and G = z·z′ + bias, it is `variance · √(G_aa G_bb) exp(cos θ − 1)`, where cos θ = G_ab /
    √(G_aa G_bb).

    Args:
        lengthscale: In the columns' units: one for all columns, or one for each (ARD). `None` learns one for each.
        variance: The output scale, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        bias: The constant in G, which is not fitted. `None` is 1 in a model, and 0 if the kernel is used alone.
        center: The origin of x, `(d,)`. `None` is the mean of the data in a model, but zero if the model has
            `mean="zero"` or `standardize=False`, or if the kernel is used alone.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    @staticmethod
    def map(g_aa: Tensor, g_ab: Tensor, g_bb: Tensor) -> Tensor:
        return gram.normalized_gaussian(g_aa, g_ab, g_bb)
