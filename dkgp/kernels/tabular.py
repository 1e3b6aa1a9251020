"""The base of kernels that take their shape from a table, and the additive kernel."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from dkgp._checks import check_choice, check_count
from dkgp.kernels.base import Columns, Hyperparameter, Kernel, Values
from dkgp.kernels.basis import Basis
from dkgp.kernels.summary import DataSummary


class Tabular(Kernel):
    """A kernel on the features of a `Basis`, which its first fit places.

    Beside any declared hyperparameters it has arrays of *offsets*. They start at zero, and each has a normal prior
    about zero, so that a column departs from the others only as far as the data asks.

    Attributes:
        widths: The standard deviation of the prior on each array of offsets, by name.
    """

    widths: ClassVar[dict[str, float]] = {}
    _has_column_terms = False
    # The features of the known rows are worth computing once for all queries.
    tiles_itself = True

    def __init__(self, columns: Columns, n_pieces: int, log_skewed: bool, **options: Any) -> None:
        super().__init__(columns, **options)
        check_choice("log_skewed", log_skewed, [True, False])
        self.n_pieces, self.log_skewed = check_count("n_pieces", n_pieces, least=0), bool(log_skewed)
        self.basis = Basis()
        for name in self.widths:
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(0, dtype=torch.float64)))

    def place(self, data: DataSummary) -> None:
        """Place the features and size the offsets from `data`, unless an earlier fit has done so."""
        if not self.basis.is_placed:
            self.basis.place(data, self.n_pieces, self.log_skewed)
            for name, shape in self._shapes(data).items():
                offsets = getattr(self, name)
                offsets.data = data.x.new_zeros(shape)
                offsets.requires_grad_(offsets.numel() > 0)
        elif len(self.basis.origin) != data.x.shape[1]:
            raise ValueError(
                f"{type(self).__name__} was fitted to {len(self.basis.origin)} encoded column(s), but X has "
                f"{data.x.shape[1]}. Pass a new kernel."
            )

    def _shapes(self, data: DataSummary) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array of offsets, once the basis is placed."""
        raise NotImplementedError

    def _straight(self, x: Tensor) -> Tensor:
        if not self.basis.is_placed:
            raise ValueError(
                f"{type(self).__name__} takes its scales and knots from training data. Fit a model with it, and call "
                "that model's kernel_."
            )
        return self.basis.straight(x)

    def extra_repr(self) -> str:
        """Describe the options, for `repr`."""
        options = [f"n_pieces={self.n_pieces}"] + ["log_skewed=False"] * (not self.log_skewed)
        return ", ".join(filter(None, [*options, super().extra_repr()]))


class Additive(Tabular):
    """A sum of one function for each column, as in a generalised additive model (GAM).

    A number has a straight line, a line in its ranks, and a piecewise-linear random walk between its quantiles. A
    category has a random effect for each level. A date also has the daily, weekly and yearly seasons that the training
    rows can show. Each part has its own variance, which is shrunk towards those of the others. The functions are
    centred, so the kernel has no constant part.

    Args:
        variance: The typical prior variance of the sum, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        n_pieces: The most straight pieces in a column's function. With 0 it is one line.
        log_skewed: Draw a skewed column's line on the logarithmic scale that makes the column nearest symmetric.
        **options: `fixed`, to hold the variance; `variance_prior` and `variance_constraint`. See `Kernel`.

    Example:
        >>> import numpy as np, dkgp
        >>> random = np.random.default_rng(0)
        >>> X = random.uniform(-1, 1, (100, 3))
        >>> y = np.abs(X[:, 0]) + X[:, 1] + random.normal(0, 0.05, 100)
        >>> model = dkgp.GPRegressor(dkgp.kernels.Additive()).fit(X, y)
        >>> model.predict([[-0.5, 0.5, 0.0]]).round(1)
        array([1.])
    """

    variance = Hyperparameter()
    widths: ClassVar[dict[str, float]] = {"of_kinds": 2.0, "of_columns": 1.5, "of_parts": 1.0}

    def __init__(
        self,
        variance: Values = None,
        columns: Columns = None,
        *,
        n_pieces: int = 12,
        log_skewed: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(columns, n_pieces, log_skewed, variance=variance, **options)

    def _shapes(self, data: DataSummary) -> dict[str, tuple[int, ...]]:
        kinds, groups = 3 if self.n_pieces else 1, self.basis.n_groups
        return {"of_kinds": (kinds, 1), "of_columns": (groups,), "of_parts": (kinds, groups)}

    def features(self, x: Tensor) -> Tensor:
        """Return features `(..., n, f)` whose inner products are the kernel, for `x` with only its own columns."""
        basis, straight = self.basis, self._straight(x)
        offsets = self.of_kinds + self.of_columns + self.of_parts
        sizes = (offsets.exp() * (self.variance / 3 / basis.dimension)).sqrt()[:, basis.groups]
        if not self.n_pieces:
            return straight * sizes[0]
        ramps = basis.ramps(straight)
        ranks = (basis.warped(straight, ramps) * sizes[1])[..., basis.has_ramps]
        return torch.cat([straight * sizes[0], ranks, ramps * (basis.masses.sqrt() * sizes[2, basis.owners])], -1)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        left = self.features(x1)
        right = left if x2 is x1 else self.features(x2)
        return (left * right).sum(-1) if diag else left @ right.mT
