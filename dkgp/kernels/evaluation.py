"""Dense values of any kernel, ours or GPyTorch's, that no global setting can turn into approximations."""

import operator
from functools import reduce

import gpytorch
import torch
from gpytorch.kernels import (
    AdditiveKernel,
    AdditiveStructureKernel,
    GridInterpolationKernel,
    GridKernel,
    IndexKernel,
    NewtonGirardAdditiveKernel,
    ProductKernel,
    ProductStructureKernel,
    ScaleKernel,
)
from linear_operator import to_dense
from torch import Tensor

from dkgp.kernels import foreign
from dkgp.kernels.sums import Sum, is_plain_sum
from dkgp.linalg import blocks, broadcast, lower_tiles

_TILE_ENTRIES = {"cpu": 2**17}
_ACCELERATOR_TILE_ENTRIES = 2**24
# The sums and the product of kernels, each with the operation that joins the values of its parts.
COMBINATIONS = {AdditiveKernel: operator.add, Sum: operator.add, ProductKernel: operator.mul}


def terms(kernel: gpytorch.kernels.Kernel) -> list[gpytorch.kernels.Kernel]:
    """The modules that a kernel adds up, through any nested sums. A kernel that is no sum is its own one term."""
    return [term for part in kernel.kernels for term in terms(part)] if is_plain_sum(kernel) else [kernel]


def evaluate(
    kernel: gpytorch.kernels.Kernel, x1: Tensor, x2: Tensor, diag: bool = False, by_column: bool = False
) -> Tensor:
    """Compute k(x1, x2) densely, for inputs of equal batch shape. `by_column` is GPyTorch's `last_dim_is_batch`.

    Sums and products are formed here, entry by entry. GPyTorch may multiply through low-rank roots.
    """
    if kernel.active_dims is not None:
        x1, x2 = x1[..., kernel.active_dims.flatten()], x2[..., kernel.active_dims.flatten()]
    return _values(kernel, x1, x2, diag, by_column)


def _values(kernel: gpytorch.kernels.Kernel, x1: Tensor, x2: Tensor, diag: bool, by_column: bool) -> Tensor:
    if type(kernel) is ScaleKernel and kernel.outputscale.ndim == 0:  # it has taken its base's active_dims
        return kernel.outputscale * _values(kernel.base_kernel, x1, x2, diag, by_column)
    if kernel.ard_num_dims not in (None, 1, x1.shape[-1]):
        raise RuntimeError(f"it has ard_num_dims={kernel.ard_num_dims}, but reads {x1.shape[-1]} column(s)")
    if combine := COMBINATIONS.get(type(kernel)):
        return reduce(combine, (evaluate(part, x1, x2, diag, by_column) for part in kernel.kernels))
    if type(kernel) is GridKernel and not kernel.interpolation_mode:  # only a shortcut for rows that fill its grid
        return _values(kernel.base_kernel, x1, x2, diag, by_column)
    if type(kernel) in (AdditiveStructureKernel, ProductStructureKernel) or foreign.is_grid_dropped(kernel):
        each, axis = evaluate(kernel.base_kernel, x1, x2, diag, by_column=True), -2 if diag else -3
        return each if by_column else each.sum(axis) if type(kernel) is AdditiveStructureKernel else each.prod(axis)
    if isinstance(kernel, GridInterpolationKernel) and not kernel.grid_is_dynamic:
        foreign.check_on_grid(kernel, x1)
        foreign.check_on_grid(kernel, x2)
        kernel = foreign.uncached(kernel)
    if isinstance(kernel, IndexKernel):  # new rows always come second
        x1, x2 = foreign.task_codes(kernel, x1, check=False), foreign.task_codes(kernel, x2, check=True)
    if diag and isinstance(kernel, NewtonGirardAdditiveKernel) and x1.shape[-2] == x1.shape[-1]:
        # GPyTorch would take the diagonals of as many columns as rows for one whole matrix.
        x1, x2 = (torch.cat([x, x[..., :1, :]], -2) for x in (x1, x2))
        return _values(kernel, x1, x2, diag, by_column)[..., :-1]
    values = to_dense(kernel.forward(x1, x2, diag=diag, **{"last_dim_is_batch": True} if by_column else {}))
    ignored_diag = diag and values.ndim == x1.ndim + by_column
    return values.diagonal(dim1=-2, dim2=-1) if ignored_diag else values


def diagonal(kernel: gpytorch.kernels.Kernel, x: Tensor) -> Tensor:
    """The prior variances k(x, x), `(..., m)`, of the rows of `(..., m, d)`."""
    rows = x.reshape(-1, x.shape[-1])
    # In pieces, because a caller's own kernel may answer with the whole matrix.
    pieces = (rows[part] for part in blocks(len(rows), 2048))
    return torch.cat([evaluate(kernel, piece, piece, diag=True) for piece in pieces]).reshape(x.shape[:-1])


def cross(kernel: gpytorch.kernels.Kernel, known: Tensor, query: Tensor) -> Tensor:
    """The cross-covariance k(known, query), `(..., n, m)`, in cache-sized tiles. Batch dimensions broadcast.

    Kernels take their origin from their first argument, so no query affects another one.
    """
    if known.ndim == 2 and query.ndim > 2:
        flat = cross(kernel, known, query.reshape(-1, query.shape[-1]))
        return flat.reshape(len(known), *query.shape[:-1]).movedim(0, -2)
    batch = broadcast(known.shape[:-2], query.shape[:-2])
    known, query = known.expand(*batch, -1, -1), query.expand(*batch, -1, -1)
    width = _TILE_ENTRIES.get(known.device.type, _ACCELERATOR_TILE_ENTRIES) // max(1, known.shape[:-1].numel())
    parts = blocks(query.shape[-2], max(32, width))
    if len(parts) == 1 or any(getattr(part, "tiles_itself", False) for part in kernel.modules()):
        return evaluate(kernel, known, query)
    return torch.cat([evaluate(kernel, known, query[..., part, :]) for part in parts], -1)


def tile(kernel: gpytorch.kernels.Kernel, x: Tensor, rows: slice, columns: slice) -> Tensor:
    """One block of k(x, x)."""
    left = x[rows]
    return evaluate(kernel, left, left if rows == columns else x[columns])


def fill_lower(kernel: gpytorch.kernels.Kernel, x: Tensor, out: Tensor) -> None:
    """Write the lower triangle of k(x, x) into `out`, a tile at a time."""
    for rows, columns in lower_tiles(len(x), x.device):
        out[rows, columns] = tile(kernel, x, rows, columns)
