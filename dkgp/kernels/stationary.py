"""Kernels that fall with the distance between two points: RBF, Matérn and rational quadratic."""

from typing import Any

import gpytorch
from torch import Tensor

from dkgp import gram
from dkgp._checks import check_choice
from dkgp.kernels.base import LENGTHSCALE_WIDTH, Columns, Hyperparameter, Kernel, Typical, Values, centered
from dkgp.kernels.summary import DataSummary


class Stationary(Kernel):
    """A function of r, the distance between two points after each column is divided by its lengthscale."""

    has_lengthscale = True
    lengthscale = Hyperparameter(per_column=True)
    variance = Hyperparameter()

    def covar_dist(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """Compute squared distances `(..., n, m)`. GPyTorch's own method clamps, which loses second derivatives at 0.

        Args:
            x1: Inputs `(..., n, d)`.
            x2: Inputs `(..., m, d)`.
            diag: Whether to pair row i of `x1` only with row i of `x2`, which gives `(..., n)`.
        """
        return (x1 - x2).square().sum(-1) if diag else gram.squared_distance(x1, x2)


class Radial(Stationary):
    """A stationary kernel that is defined by its radial profile. The exact GP has a fused gradient for these."""

    @property
    def map(self) -> gram.RadialMap:
        """The radial profile: the correlation as a function of the scaled distance r."""
        raise NotImplementedError

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        lengthscale = self.lengthscale
        z1, z2 = (x / lengthscale for x in centered(x1, x2))
        return self.variance * self.map.of_squared_distance(self.covar_dist(z1, z2, diag))


def is_radial(kernel: gpytorch.kernels.Kernel) -> bool:
    """Whether a kernel is just its radial profile, so that fused code may stand in for its `covariance`."""
    return isinstance(kernel, Radial) and type(kernel).covariance is Radial.covariance


class RBF(Radial):
    """The squared-exponential kernel, `variance · exp(−r²/2)`, for very smooth functions.

    Here r is the distance between two points after each column is divided by its lengthscale.

    Args:
        lengthscale: In the columns' units: one for all columns, or one for each (ARD). `None` learns one for each.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.

    Example:
        >>> import torch, dkgp
        >>> x = torch.tensor([[0.0], [2.0]])
        >>> round(dkgp.kernels.RBF(lengthscale=2.0)(x).to_dense()[0, 1].item(), 4)
        0.6065
    """

    def __init__(
        self, lengthscale: Values = None, variance: Values = None, columns: Columns = None, **options: Any
    ) -> None:
        super().__init__(columns, lengthscale=lengthscale, variance=variance, **options)

    @property
    def map(self) -> gram.RadialMap:
        return gram.RBF


class Matern(Radial):
    """The Matérn kernel. With `nu=2.5`, the default of `GPRegressor`: `variance · (1 + √5 r + 5r²/3) e^(−√5 r)`.

    Here r is the distance between two points after each column is divided by its lengthscale. With `nu=0.5` it has a
    cusp at r = 0, where its derivatives are taken as zero.

    Args:
        nu: The smoothness: 0.5, 1.5 or 2.5, for functions with no, one or two derivatives. Infinity gives the RBF.
        lengthscale: In the columns' units: one for all columns, or one for each (ARD). `None` learns one for each.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    def __init__(
        self,
        nu: float = 2.5,
        lengthscale: Values = None,
        variance: Values = None,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        super().__init__(columns, lengthscale=lengthscale, variance=variance, **options)
        self.nu = nu

    @property
    def nu(self) -> float:
        """The smoothness ν: 0.5, 1.5, 2.5 or infinity."""
        return self._nu

    @nu.setter
    def nu(self, value: float) -> None:
        check_choice("nu", value, list(gram.MATERN))
        self._nu = float(value)

    @property
    def map(self) -> gram.RadialMap:
        return gram.MATERN[self.nu]

    def extra_repr(self) -> str:
        return f"nu={self.nu}, {super().extra_repr()}"


class RationalQuadratic(Stationary):
    """The rational quadratic kernel, `variance · (1 + r²/2α)^−α`: a scale mixture of RBF kernels.

    Here r is the distance between two points after each column is divided by its lengthscale.

    Args:
        lengthscale: In the columns' units: one for all columns, or one for each (ARD). `None` learns one for each.
        alpha: The mixture's shape α. A small value mixes a wide range of scales; a large one gives the RBF kernel.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    alpha = Hyperparameter()

    def __init__(
        self,
        lengthscale: Values = None,
        alpha: Values = None,
        variance: Values = None,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        super().__init__(columns, lengthscale=lengthscale, alpha=alpha, variance=variance, **options)

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        return {**super().typical(data, variance), "alpha": Typical(variance.new_ones(()), LENGTHSCALE_WIDTH)}

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return self.variance * gpytorch.kernels.RQKernel.forward(self, *centered(x1, x2), diag=diag)
