"""Kernels that measure distance after a learned map of a table's columns: warps, thresholds, or a linear metric."""

import math
from dataclasses import replace
from typing import ClassVar

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.base import Columns
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.stationary import RBF, Matern
from dkgp.kernels.summary import DataSummary
from dkgp.kernels.tabular import Tabular

# A metric has at most so many directions, and one for so many rows. They come from a sample of the rows.
_MOST_DIRECTIONS, _ROWS_PER_DIRECTION, _SAMPLED_ROWS = 40, 5, 2000
# A direction with less than this share of the largest standard deviation is taken for rounding.
_NEGLIGIBLE = 1e-5


class Embedded(Tabular):
    """A base kernel on coordinates without units, in which two typical rows start about one lengthscale apart."""

    def __init__(self, base: gpytorch.kernels.Kernel, columns: Columns, n_pieces: int, log_skewed: bool) -> None:
        super().__init__(columns, n_pieces, log_skewed)
        if not isinstance(base, gpytorch.kernels.Kernel):
            raise TypeError(f"{type(self).__name__}'s base must be a kernel, such as kernels.RBF(), not {base!r}.")
        self.base = base

    def coordinates(self, x: Tensor) -> Tensor:
        """Return the base kernel's inputs `(..., n, p)`, for `x` `(..., n, d)` with only this kernel's columns."""
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        """Map inputs `x` `(..., n, d)`, with all their columns, to the base kernel's inputs `(..., n, p)`."""
        return self.coordinates(self.select(x))

    def as_base_sees(self, data: DataSummary) -> DataSummary:
        """Return the summary of `data` in the coordinates, under which the base kernel has one lengthscale near 1."""
        seen = DataSummary.of(self.coordinates(data.x), data.y, data.weights, None, False, data.intercept)
        return replace(seen, scale=torch.full_like(seen.scale, seen.dimension**-0.5), isotropic=True)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        left = self.coordinates(x1)
        return evaluate(self.base, left, left if x2 is x1 else self.coordinates(x2), diag)

    def extra_repr(self) -> str:
        return f"{self.base!r}, {super().extra_repr()}"


class Warped(Embedded):
    """A kernel on a learned monotone warp of each column, which follows skew and changes of pace.

    Each warp is piecewise linear between the column's quantiles, and starts near its ranks. Each column also has a
    relevance, which takes the place of its lengthscale. See Snoek, Swersky, Zemel & Adams 2014 on input warping.

    Args:
        base: A kernel on the warped columns, with one lengthscale that has no units. By default Matérn-3/2.
        columns: The columns to read, by name or by position. `None` is all of them.
        n_pieces: The most straight pieces in a warp. With 0, only the relevances are learned.
        log_skewed: First put a skewed column on the logarithmic scale that makes it nearest symmetric.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.geomspace(0.01, 100, 60)[:, None]
        >>> model = dkgp.GPRegressor(dkgp.kernels.Warped()).fit(X, np.sin(np.log(X[:, 0])))
        >>> model.predict([[np.exp(np.pi / 2)]]).round(1)
        array([1.])
    """

    widths: ClassVar[dict[str, float]] = {"relevances": 1.0, "bends": 1.0}

    def __init__(
        self,
        base: gpytorch.kernels.Kernel | None = None,
        columns: Columns = None,
        *,
        n_pieces: int = 12,
        log_skewed: bool = True,
    ) -> None:
        super().__init__(Matern(1.5) if base is None else base, columns, n_pieces, log_skewed)

    def _shapes(self, data: DataSummary) -> dict[str, tuple[int, ...]]:
        return {"relevances": (self.basis.n_groups,), "bends": self.basis.owners.shape}

    def _scales(self) -> Tensor:
        return self.relevances[self.basis.groups].exp() / math.sqrt(self.basis.dimension)

    def coordinates(self, x: Tensor) -> Tensor:
        basis, values = self.basis, self._straight(x)
        if len(self.bends):
            values = basis.warped(values, basis.ramps(values), basis.smoothed(self.bends).exp())
        return values * self._scales()


class Thresholds(Warped):
    """A kernel in which every piece of a column's range is a direction of its own, with a learned weight.

    The squared distance between two rows adds up the weights of the quantiles that part them. So, like a tree, it can
    put a sharp change at one threshold, and treat the values on either side as alike. Under an RBF base it is rough.

    Args:
        base: A kernel on the pieces, with one lengthscale that has no units. By default RBF.
        columns: The columns to read, by name or by position. `None` is all of them.
        n_pieces: The most pieces in a column.
        log_skewed: First put a skewed column on the logarithmic scale that makes it nearest symmetric.
    """

    def __init__(
        self,
        base: gpytorch.kernels.Kernel | None = None,
        columns: Columns = None,
        *,
        n_pieces: int = 12,
        log_skewed: bool = True,
    ) -> None:
        super().__init__(RBF() if base is None else base, columns, n_pieces=n_pieces, log_skewed=log_skewed)

    def coordinates(self, x: Tensor) -> Tensor:
        basis, straight, scales = self.basis, self._straight(x), self._scales()
        if not len(self.bends):
            return straight * scales
        weights = basis.masses.sqrt() * ((self.bends + basis.smoothed(self.bends)) / 2).exp() * scales[basis.owners]
        return torch.cat([(straight * scales)[..., ~basis.has_ramps], basis.ramps(straight) * weights], -1)


class Mahalanobis(Embedded):
    """A kernel on a learned linear map of the columns, for columns that are correlated, such as a spectrum's.

    The map starts halfway to whitening, along at most 40 principal components, so that small differences between
    similar columns count. Fitting rescales each component, and mixes them.

    Args:
        base: A kernel on the mapped columns, with one lengthscale that has no units. By default Matérn-3/2.
        columns: The columns to read, by name or by position. `None` is all of them.
        log_skewed: First put a skewed column on the logarithmic scale that makes it nearest symmetric.
    """

    widths: ClassVar[dict[str, float]] = {"relevances": 1.0, "mixing": 0.1}
    components: Tensor

    def __init__(
        self, base: gpytorch.kernels.Kernel | None = None, columns: Columns = None, *, log_skewed: bool = True
    ) -> None:
        super().__init__(Matern(1.5) if base is None else base, columns, 0, log_skewed)
        self.register_buffer("components", None)

    def _shapes(self, data: DataSummary) -> dict[str, tuple[int, ...]]:
        rows = slice(None, None, 1 + len(data.x) // _SAMPLED_ROWS)
        roots = (data.weights[rows] / data.weights[rows].sum()).sqrt()
        _, spreads, directions = torch.linalg.svd(self._straight(data.x[rows]) * roots[:, None], full_matrices=False)
        most = min(_MOST_DIRECTIONS, max(2, len(data.x) // _ROWS_PER_DIRECTION))
        count = max(1, int((spreads[:most] > _NEGLIGIBLE * spreads[0]).sum()))
        spreads = spreads[:count].where(spreads[:count] > 0, 1.0)
        self.components = directions[:count].T / (spreads * spreads.sum()).sqrt()
        return {"relevances": (count,), "mixing": (count, count)}

    def coordinates(self, x: Tensor) -> Tensor:
        scaled = self._straight(x) @ self.components * self.relevances.exp()
        return scaled + scaled @ self.mixing

    def extra_repr(self) -> str:
        return super().extra_repr().replace(", n_pieces=0", "")
