"""The kernel of a function's values and slopes together."""

from dataclasses import replace

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.features import Features, features
from dkgp.kernels.jets import Arrows, along, has_cusp, jet, jet_by_differences, short_step, slope_variances
from dkgp.kernels.lifted import SIMULATOR_NOISE, SIMULATOR_WIDTHS, Adapt, LiftedKernel, Prior
from dkgp.kernels.summary import DataSummary, column_label

_CHECKED_ROWS = 64
# How far a derivative may be from a difference quotient, and the fall in correlation over that quotient's step.
_MISMATCH, _LOSS = 0.05, 1e-6


def apart(x: Tensor, width: int) -> tuple[Arrows, Tensor]:
    """Return the points and directions `(..., m, width)` of `Derivative`'s inputs, and which rows are values."""
    return Arrows(x[..., :width], x[..., width : 2 * width]), x[..., 2 * width]


def require_smooth(kernel: gpytorch.kernels.Kernel, x: Tensor, column: int, spread: Tensor, what: str) -> None:
    """Refuse a kernel whose functions have no slope in a column of the rows x. `what` says what needs that slope."""
    if has_cusp(kernel, x[:: 1 + len(x) // _CHECKED_ROWS], column, spread):
        raise ValueError(
            f"{what}, but the kernel has a cusp there, as Matern(nu=0.5) does, so its functions have no slope. Use a "
            "smoother kernel, such as kernels.Matern(nu=2.5) or kernels.RBF()."
        )


class Derivative(LiftedKernel):
    """The kernel of a f(x) + v·∇f(x), where f has the kernel `base` (Rasmussen & Williams 2006, section 9.4).

    Its inputs are x, then v, then a. A value has a = 1 and v = 0, and a slope has a = 0. It ignores any later columns.

    Args:
        base: The kernel of the function.
        width: The number of columns of x.
    """

    _wraps = "base"
    typical_noise = SIMULATOR_NOISE
    # Set if the base's code has no second derivative, or a wrong one where points coincide, as GPyTorch's may.
    steps: Tensor | None

    def __init__(self, base: gpytorch.kernels.Kernel, width: int) -> None:
        super().__init__()
        self.base, self.width = base, width
        self.register_buffer("steps", None)

    def adapt_parts(self, adapt: Adapt, data: DataSummary, variance: Tensor) -> list[Prior]:
        arrows, is_value = apart(data.x, self.width)
        inputs, rows = data.select(torch.arange(self.width, device=data.x.device)), is_value > 0
        inputs = replace(inputs, x=inputs.x[rows], y=inputs.y[rows], weights=inputs.weights[rows])
        self.base = adapt(self.base, inputs, variance, SIMULATOR_WIDTHS)
        self._check(inputs, arrows.v.any(0).nonzero()[:, 0].tolist())
        return []

    def _check(self, data: DataSummary, columns: list[int]) -> None:
        """Refuse a base that has no slopes in these columns, and turn to differences if autograd misses them."""
        x, steps = data.x[:: 1 + len(data.x) // _CHECKED_ROWS], torch.ones_like(data.scale)
        for i in columns:
            require_smooth(self.base, x, i, data.scale[i], f"gradients has values for {column_label(data.columns[i])}")
            steps[i] = short_step(self.base, x, i, data.scale[i] / 100, _LOSS)
        self.steps = None if all(self._agrees(x, i, steps[i]) for i in columns) else steps

    def _agrees(self, x: Tensor, column: int, step: Tensor) -> bool:
        """Return whether the variances of slopes are those of difference quotients."""
        arrows = Arrows(x, torch.eye(self.width).to(x)[column].expand_as(x))
        try:
            found = jet(self.base, arrows, arrows)
        except RuntimeError:  # an operation that has no second derivative
            return False
        wanted, rounding = slope_variances(self.base, x, column, step), 1e-13 * found.value.diagonal() / step**2
        is_close = (found.both.diagonal() - wanted).abs() <= _MISMATCH * wanted + rounding
        return bool(found.both.isfinite().all() and is_close.all())

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        (one, a), (other, b) = apart(x1, self.width), apart(x2, self.width)
        a, b = (a, b) if diag else (a[..., :, None], b[..., None, :])
        given = self.base, one, other, diag
        found = jet(*given) if self.steps is None else jet_by_differences(*given, self.steps)
        return a * (b * found.value + found.second) + b * found.first + found.both

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return features for sample paths: the base's own, or their slopes."""
        base = features(self.base, x[:, : self.width], generator)

        def seen(query: Tensor) -> Tensor:
            arrows, is_value = apart(query, self.width)
            values, slopes = along(base.map, arrows) if arrows.v.any() else (base.map(arrows.x), 0)
            return is_value[..., None] * values + slopes

        return Features(seen, base.local)

    def extra_repr(self) -> str:
        return repr(self.base)
