"""Prior means, in the caller's units."""

import contextlib
import copy
import math
from collections.abc import Callable

import gpytorch
import torch
from gpytorch.means import ConstantMean, LinearMean, ZeroMean
from torch import Tensor

from dkgp._checks import check_choice
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.adaptation import WeakPrior
from dkgp.kernels.derivative import apart
from dkgp.kernels.jets import Arrows, along
from dkgp.kernels.summary import DataSummary, location_and_scale

# Beyond this many columns, and more than there are rows, slopes come from a system with a side for each row.
_MOST_COLUMNS = 4096
# The width of the weak prior on a constant or a slope, in standardised units.
_WIDTH = 2.0
# In standard deviations of the targets: a mean whose error is below the first explains them, and one whose error is
# above the second cannot be meant in standardised units.
_EXPLAINS, _ABSURD = 0.7, 10.0
_CHECKED_ROWS = 2048


class Plane(gpytorch.means.Mean):
    """`intercept + x · slopes`, or with no slopes a constant.

    GPyTorch's linear mean draws from the global generator, and its constant one imports SymPy at first use.
    """

    def __init__(self, slopes: Tensor) -> None:
        super().__init__()
        self.intercept, self.slopes = torch.nn.Parameter(slopes.new_zeros(())), torch.nn.Parameter(slopes.clone())
        self.slopes.requires_grad_(len(slopes) > 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.intercept + x @ self.slopes if len(self.slopes) else self.intercept.expand(x.shape[:-1])


def constant(level: Tensor) -> Plane:
    """Return a mean that is this number everywhere."""
    plane = Plane(level.new_zeros(0))
    plane.intercept.data = level.detach().clone()
    return plane


class StandardizedMean(gpytorch.means.Mean):
    """`y_center + y_scale · base_mean((x − center) / scale)`, with the four held fixed."""

    _wraps = "base_mean"

    def __init__(
        self, base_mean: gpytorch.means.Mean, center: Tensor, scale: Tensor, y_center: Tensor, y_scale: Tensor
    ) -> None:
        super().__init__()
        self.base_mean = base_mean
        for name, value in {"center": center, "scale": scale, "y_center": y_center, "y_scale": y_scale}.items():
            self.register_buffer(name, value)

    def forward(self, x: Tensor) -> Tensor:
        return self.y_center + self.y_scale * self.base_mean((x - self.center) / self.scale)


class DifferentiatedMean(StandardizedMean):
    """The mean of the rows of a `Derivative` kernel. A slope's row has `y_center` plus the mean's own slope."""

    def forward(self, x: Tensor) -> Tensor:
        (points, directions), is_value = apart(x, len(self.center))
        arrows = Arrows((points - self.center) / self.scale, directions / self.scale)
        if isinstance(plane := self.base_mean, Plane):
            values, slopes = plane(arrows.x), plane(arrows.v) - plane.intercept
        else:
            values, slopes = along(self.base_mean, arrows)
        return self.y_center + self.y_scale * (is_value * values + slopes)


def differentiated(mean: str | gpytorch.means.Mean, data: DataSummary) -> str | gpytorch.means.Mean:
    """Return a mean that suits the data's values, for rows that are values or slopes."""
    if is_zero(mean):
        return mean
    if isinstance(own := adapt_mean(mean, data)[0], StandardizedMean):
        return DifferentiatedMean(own.base_mean, own.center, own.scale, own.y_center, own.y_scale)
    zeros = torch.zeros_like(data.center)
    return DifferentiatedMean(own, zeros, zeros + 1, zeros.sum(), zeros.sum() + 1)


def check_mean(mean: object) -> None:
    """Refuse anything but a known name or a GPyTorch mean."""
    if isinstance(mean, str):
        check_choice("mean", mean, ["constant", "zero", "linear"])
    elif not isinstance(mean, gpytorch.means.Mean):
        raise TypeError(f"mean must be 'constant', 'zero', 'linear' or a gpytorch.means.Mean, not {mean!r}.")


def is_zero(mean: str | gpytorch.means.Mean) -> bool:
    """Whether the mean is zero everywhere, in the caller's units."""
    return mean == "zero" or type(mean) is ZeroMean


def adapt_mean(mean: str | gpytorch.means.Mean, data: DataSummary) -> tuple[gpytorch.means.Mean, list[WeakPrior]]:
    """Return a float64 mean that takes the data's raw inputs, and weak priors on its parameters."""
    if is_zero(mean):
        return ZeroMean(), []
    y_center, y_scale, _ = location_and_scale(data.y, data.weights)
    if isinstance(mean, str):
        base = Plane(data.x.new_zeros(0) if mean == "constant" else _slopes(data, (data.y - y_center) / y_scale))
    else:
        base = copy.deepcopy(mean).to(data.x.device, data.x.dtype).eval()
    is_own = isinstance(mean, str) or (isinstance(mean, DifferentiatedMean) and plane_of(mean) is not None)
    priors = [WeakPrior(raw, torch.zeros_like(raw), _WIDTH) for raw in base.parameters() if is_own]
    if isinstance(mean, str) or (data.standardize and not isinstance(mean, StandardizedMean)):
        scaled = StandardizedMean(base, data.center.clone(), data.scale.clone(), y_center, y_scale)
        base = scaled if isinstance(mean, str) or not _is_in_raw_units(scaled, data) else base
    _try_out(base, data.x[:3])
    return base, priors


@torch.no_grad()
def _is_in_raw_units(scaled: StandardizedMean, data: DataSummary) -> bool:
    """Whether a caller's mean was written for the raw columns and targets, going by its values on the data.

    Nothing in a GPyTorch mean states its units, and one that is read in the wrong ones gives no other sign of it.
    """
    scaled, rows = _at_prior_means(scaled), slice(None, None, 1 + len(data.x) // _CHECKED_ROWS)
    x, y, mean = data.x[rows], data.y[rows], scaled.base_mean
    (raw, raw_shape), (standard, standard_shape) = (_errors(one, x, y, scaled.y_scale) for one in (mean, scaled))
    if min(raw, standard) < _EXPLAINS or math.inf in (raw, standard):
        return raw < standard
    if type(mean) is LinearMean:  # its random first weights say nothing
        return False
    if standard > max(_ABSURD, 3 * raw):
        return True
    # Training cannot make up for the wrong units in a mean that has nothing to train.
    plausible = raw < max(_ABSURD, standard) and not any(parameter.requires_grad for parameter in mean.parameters())
    if plausible or (type(mean) is not ConstantMean and raw_shape < min(_EXPLAINS, standard_shape / 2)):
        warn(
            f"mean={type(mean).__name__} is given standardised columns and targets, but it might as well be meant for "
            "the raw ones. If it is written in raw units, pass standardize=False.",
            AccuracyWarning,
        )
    return False


def _at_prior_means(mean: StandardizedMean) -> StandardizedMean:
    """Return a copy whose parameters are where their priors, if they have any, expect them."""
    mean = copy.deepcopy(mean)
    for _, module, prior, read, write in mean.named_priors():
        with contextlib.suppress(NotImplementedError, RuntimeError):  # it has no mean, or the constraint forbids it
            if write is not None and prior.mean.isfinite().all():
                write(module, prior.mean.to(value := read(module)).expand_as(value))
    return mean


def _errors(mean: gpytorch.means.Mean, x: Tensor, y: Tensor, unit: Tensor) -> tuple[float, float]:
    """Return the RMSE in that unit: as the mean stands, and after the best shift and stretch of it."""
    try:
        values = mean(x)
    except (RuntimeError, IndexError, ValueError):
        return math.inf, math.inf
    if values.shape != y.shape or not values.isfinite().all():
        return math.inf, math.inf
    f, g = (values - values.mean()) / unit, (y - y.mean()) / unit
    left = g - f * ((f @ g) / (f @ f)).nan_to_num(0, 0, 0)
    return ((values - y) / unit).square().mean().sqrt().item(), left.square().mean().sqrt().item()


def _slopes(data: DataSummary, y: Tensor) -> Tensor:
    """Return the weighted least-squares slopes, with a ridge that only fixes those which the rows leave open."""
    z = (data.x - data.center) / data.scale
    weighted = z.T * (data.weights / data.weights.sum())
    if z.shape[1] > max(len(z), _MOST_COLUMNS):  # the same solution, from a system with a side for each row
        return weighted @ torch.linalg.solve(z @ weighted + 1e-10 * torch.eye(len(z)).to(z), y)
    ridge = 1e-10 * torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    return torch.linalg.solve(weighted @ z + ridge, weighted @ y)


@torch.no_grad()
def least_squares(mean: gpytorch.means.Mean, rows: Dataset) -> None:
    """Set one of dkgp's own means, which a sample has started, to its best value on the rows of all shards."""
    if (plane := plane_of(mean)) is None:
        return
    z = ((rows.x - mean.center) / mean.scale)[:, : len(plane.slopes)]
    table = torch.column_stack([torch.ones_like(rows.y), z, (rows.y - mean.y_center) / mean.y_scale])
    rows.reduce(moments := (table.T * rows.weights) @ table)
    moments = moments / moments[0, 0]
    best = torch.linalg.solve(moments[:-1, :-1] + 1e-12 * torch.eye(len(moments) - 1).to(moments), moments[:-1, -1])
    plane.intercept.copy_(best[0]), plane.slopes.copy_(best[1:])


def plane_of(mean: gpytorch.means.Mean) -> Plane | None:
    """Return the coefficients, in standardised units, of one of dkgp's own means; or `None` for any other."""
    return mean.base_mean if isinstance(mean, StandardizedMean) and isinstance(mean.base_mean, Plane) else None


def linear_form(mean: gpytorch.means.Mean, x: Tensor) -> tuple[Tensor, Callable[[Tensor], None]] | None:
    """Return the design `(n, p)` of one of dkgp's own means, and a function that adds to its coefficients."""
    if (plane := plane_of(mean)) is None:
        return None

    def move(change: Tensor) -> None:
        plane.intercept.data += change[0]
        plane.slopes.data += change[1:]

    z = ((x - mean.center) / mean.scale)[:, : len(plane.slopes)]
    return mean.y_scale * torch.column_stack([torch.ones_like(x[:, 0]), z]), move


@torch.no_grad()
def _try_out(mean: gpytorch.means.Mean, x: Tensor) -> None:
    try:
        shape = tuple(mean(x).shape)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"mean cannot be evaluated on the {x.shape[1]} encoded column(s) of X: {error}.") from error
    if shape != (len(x),):
        raise ValueError(f"mean gives shape {shape} for {len(x)} rows. Pass one that gives one value for each row.")
