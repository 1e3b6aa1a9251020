"""GPyTorch's grid and index kernels, which keep state or trust their inputs in ways that a model must guard against."""

import gpytorch
import torch
from gpytorch.kernels import GridInterpolationKernel, IndexKernel
from torch import Tensor

from dkgp._checks import is_trusting

# A task code may be this far from a whole number, to allow for rounding error.
_ROUNDING = 1e-6


def has_no_bounds(kernel: torch.nn.Module) -> bool:
    """Whether a module is a `GridInterpolationKernel` without bounds, whose grid moves with each call's rows."""
    return isinstance(kernel, GridInterpolationKernel) and kernel.grid_is_dynamic


def drop_grid(kernel: GridInterpolationKernel) -> None:
    """Have `evaluate` give the kernel that a grid with no bounds approximates.

    The mark is a buffer that GPyTorch leaves unset on such a grid. So it is saved, and a model that was fitted on a
    moving grid loads as it was.
    """
    kernel.has_initialized_grid.fill_(True)


def is_grid_dropped(kernel: gpytorch.kernels.Kernel) -> bool:
    """Whether `drop_grid` has marked the kernel."""
    return has_no_bounds(kernel) and bool(kernel.has_initialized_grid)


def uncached(kernel: GridInterpolationKernel) -> GridInterpolationKernel:
    """A view of the kernel in training mode. In evaluation mode it would cache its grid's covariance for good."""
    view = object.__new__(type(kernel))
    view.__dict__.update(vars(kernel), training=True)
    return view


def check_on_grid(kernel: GridInterpolationKernel, x: Tensor) -> None:
    """Refuse rows beyond a grid that has bounds."""
    low, high = (torch.stack([axis[end] for axis in kernel.grid]) for end in (0, -1))
    if (outside := (x < low - 1e-7) | (x > high + 1e-7)).any():
        raise ValueError(
            f"X has a row outside GridInterpolationKernel's grid_bounds={kernel.grid_bounds}, with the value "
            f"{x[outside][0].item():g}. Around GPyTorch's own kernels both are in standard deviations from the mean, "
            "unless standardize=False. Widen grid_bounds, or leave it out and give num_dims."
        )


def task_codes(kernel: IndexKernel, x: Tensor, check: bool) -> Tensor:
    """Round an `IndexKernel`'s task codes, which GPyTorch would truncate. With `check`, refuse invalid ones."""
    if is_trusting():
        return x
    whole, count = x.round(), kernel.covar_factor.shape[-2]
    near = (x - whole).abs() <= _ROUNDING
    if check and not (known := near & (whole >= 0) & (whole < count)).all():
        raise ValueError(
            f"X has the task code {x[~known][0].item():g}, but {type(kernel).__name__} takes whole numbers from 0 to "
            f"{count - 1}, with none missing. Correct the codes, or the kernel's num_tasks or active_dims."
        )
    return whole.where(near, x)
