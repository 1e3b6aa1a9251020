"""The periodic and spectral mixture kernels. GPyTorch evaluates them; dkgp adds units and initial values."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count
from dkgp.kernels.base import LENGTHSCALE_WIDTH, Columns, Hyperparameter, Kernel, Typical, Values, centered
from dkgp.kernels.evaluation import COMBINATIONS
from dkgp.kernels.periodogram import strongest_cycles
from dkgp.kernels.periods import starting_periods
from dkgp.kernels.summary import DataSummary

# The standard deviation of the weak prior on a mixture's weights, in natural-log units.
_WEIGHTS_WIDTH = 5.0
# For memory checks: the smallest side of a fit's tiles.
_LEAST_TILE = 160


def _cycles(data: DataSummary, count: int) -> tuple[Tensor, Tensor]:
    """Each column's strongest frequencies, and their shares of the variance, both `(count, d)`."""
    frequencies, shares = zip(*(strongest_cycles(t, data.y, data.weights, count) for t in data.x.T), strict=True)
    return torch.stack(frequencies, 1), torch.stack(shares, 1)


class Periodic(Kernel):
    """The periodic kernel, `variance · exp(−2 Σ_j sin²(π (x_j − x′_j) / period_j) / lengthscale)`.

    Multiply it by an `RBF` to let the pattern drift.

    Args:
        period: In the columns' units; days for a column of dates. One for all columns, or one for each. `None` starts
            from each column's strongest cycle that no other `Periodic` in the kernel has, at whichever multiple its
            harmonics show. Add `fixed="period"` if you know it exactly.
        lengthscale: How smooth the pattern is within a period. It has no units, and as in GPyTorch it is not squared:
            it is the square of scikit-learn's `length_scale`.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    is_stationary = True
    period = Hyperparameter(per_column=True)
    lengthscale = Hyperparameter(per_column=True)
    variance = Hyperparameter()

    def __init__(
        self,
        period: Values = None,
        lengthscale: Values = None,
        variance: Values = None,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        super().__init__(columns, period=period, lengthscale=lengthscale, variance=variance, **options)

    @property
    def period_length(self) -> Tensor:
        """GPyTorch's name for the period."""
        return self.period

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        typical = super().typical(data, variance)
        typical["lengthscale"] = Typical(torch.full_like(data.scale, data.dimension), 2 * LENGTHSCALE_WIDTH)
        if self.is_unset("period"):
            typical["period"] = Typical(starting_periods(data), None)
        return typical

    def covar_dist(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """Compute signed differences by column, `(..., d, n, m)`. GPyTorch's absolute ones lose second derivatives.

        Args:
            x1: Inputs `(..., n, d)`.
            x2: Inputs `(..., m, d)`.
            diag: Whether to pair row i of `x1` only with row i of `x2`, which gives `(..., d, n)`.
        """
        return (x1 - x2).mT if diag else x1.mT[..., :, None] - x2.mT[..., None, :]

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        size, what = 16 * x1.numel() * (1 if diag else x2.shape[-2]), f"Periodic on {x1.shape[-1]:,} columns"
        linalg.require_memory(size, x1.device, what, "Give it only the periodic ones, through columns=.")
        return self.variance * gpytorch.kernels.PeriodicKernel.forward(self, *centered(x1, x2), diag=diag)


def with_periods_of(kernel: gpytorch.kernels.Kernel, data: DataSummary) -> DataSummary:
    """The summary, with the periods that are set so far among the parts of a sum or product on these columns."""
    if type(kernel) in COMBINATIONS:
        for part in kernel.kernels:
            data = with_periods_of(part, data) if part.active_dims is None else data
    if not isinstance(kernel, Periodic) or kernel.is_unset("period"):
        return data
    columns = tuple(column for column in data.columns if column.kind != "group")
    if kernel.columns is not None:
        by_name = any(isinstance(key, str) for key in kernel.columns)
        if by_name and all(column.name is None for column in data.columns):
            return data  # a fitted kernel on the encoded tensor
        columns = data.select(data.locate(kernel.columns, type(kernel).__name__)).columns
    periods = kernel.period.flatten().tolist()
    pairs = zip(
        (one.position for one in columns), periods * len(columns) if len(periods) == 1 else periods, strict=False
    )
    return replace(data, periods=tuple(dict.fromkeys([*data.periods, *pairs])))


def cycles_over(kernel: gpytorch.kernels.Kernel, x: Tensor) -> dict[Tensor, float]:
    """For each raw period in a kernel's sums and products, the most cycles that it makes over the rows x `(n, d)`."""
    if isinstance(kernel, Periodic):
        own = kernel.select(x)
        return {kernel.raw_period: ((own.amax(0) - own.amin(0)) / kernel.period).max().item()}
    parts = kernel.kernels if type(kernel) in COMBINATIONS else []
    parts = [kernel.base_kernel] if type(kernel) is gpytorch.kernels.ScaleKernel else parts
    x = x if kernel.active_dims is None else x[:, kernel.active_dims.flatten()]
    return {raw: count for part in parts for raw, count in cycles_over(part, x).items()}


class _PerComponent(Hyperparameter):
    """A parameter with a row for each component of a mixture."""

    def shaped(self, values: Tensor, kernel: Kernel, label: str) -> Tensor:
        count = kernel.n_components
        values = values.reshape(1).expand(count) if values.numel() == 1 else values
        if len(values) != count or values.ndim > 1 + self.per_column:
            rows = "one value or one row of values" if self.per_column else "one value"
            raise ValueError(
                f"{label} must have {rows} for each of n_components={count}, not shape {tuple(values.shape)}."
            )
        return values.reshape(count, -1) if self.per_column else values


class SpectralMixture(Kernel):
    """The spectral mixture kernel (Wilson & Adams 2013), which learns several damped cycles at once.

    With τ = x − x′, it is `variance · Π_j Σ_q w_q exp(−2π² τ_j² bandwidth_qj²) cos(2π τ_j frequency_qj)`. By default
    the first component starts as a slow trend, and the others at the strongest cycles in the data.

    Args:
        n_components: The number of Gaussians in the spectral density.
        frequencies: Their means, in cycles per unit of a column: `(n_components,)` or `(n_components, d)`.
        bandwidths: Their standard deviations, in the same units and shapes.
        weights: Their relative weights, `(n_components,)`. They are scaled to sum to 1.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    is_stationary = True
    frequencies = _PerComponent(per_column=True)
    bandwidths = _PerComponent(per_column=True)
    weights = _PerComponent()
    variance = Hyperparameter()

    def __init__(
        self,
        n_components: int = 4,
        frequencies: Values = None,
        bandwidths: Values = None,
        weights: Values = None,
        variance: Values = None,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        self.n_components = check_count("n_components", n_components)
        self._require_room(1, torch.device("cpu"))  # for the parameters
        super().__init__(
            columns, frequencies=frequencies, bandwidths=bandwidths, weights=weights, variance=variance, **options
        )

    def _require_room(self, entries: int, device: torch.device) -> None:
        """Raise `TooLargeError` unless there is memory for a few copies of that many entries for each component."""
        what = f"SpectralMixture with {self.n_components:,} components"
        remedy = "Lower n_components, or give it fewer columns."
        linalg.require_memory(32 * self.n_components * entries, device, what, remedy)

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        count = self.n_components
        self._require_room(min(len(data.x), _LEAST_TILE) ** 2 * data.x.shape[1], data.x.device)
        slow = 1 / (2 * math.pi * data.scale * math.sqrt(data.dimension))
        typical = super().typical(data, variance)
        typical["bandwidths"] = Typical(slow.expand(count, -1) / 2, LENGTHSCALE_WIDTH)
        typical["weights"] = Typical(variance.new_full((count,), 1 / count), _WEIGHTS_WIDTH)
        if self.is_unset("frequencies"):
            frequencies, shares = _cycles(data, count)
            if count > 1 or shares.mean() < 0.25:
                frequencies = torch.cat([slow[None] / 2, frequencies[:-1]])
                shares = torch.cat([1 - shares[:-1].sum(0, keepdim=True), shares[:-1]])
            typical["frequencies"] = Typical(frequencies, None)
            typical["weights"] = Typical(shares.mean(1).clamp_min(1e-4), _WEIGHTS_WIDTH)
        return typical

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        # GPyTorch fixes the number of columns at construction, so each column goes in as one batch entry.
        self._require_room(x1.numel() * (1 if diag else x2.shape[-2]), x1.device)
        theirs = gpytorch.kernels.SpectralMixtureKernel
        view = SimpleNamespace(
            ard_num_dims=1,
            mixture_means=self.frequencies.T[..., None, None],
            mixture_scales=self.bandwidths.T[..., None, None],
            mixture_weights=self.weights / self.weights.sum(),
            _create_input_grid=lambda *args, **options: theirs._create_input_grid(self, *args, **options),
        )
        by_column = theirs.forward(view, *(x.mT[..., None] for x in centered(x1, x2)), diag=diag)
        return self.variance * by_column.prod(-2 if diag else -3)

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}, {super().extra_repr()}"
