"""The base of the NNGP, NTK and empirical NTK, whose entries can cost thousands of times an RBF's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_shape
from dkgp.kernels.base import Columns, Hyperparameter, Kernel
from dkgp.kernels.summary import DataSummary

# From this cost per entry up, entries go through the kernel cache, and the hyperparameters get a two-stage fit.
EXPENSIVE = 32


class NetworkKernel(Kernel):
    """A kernel that is `variance` times a network's entries. Expensive entries are cached in a fit or a prediction."""

    variance = Hyperparameter()
    tiles_itself = True
    _has_column_terms = False

    def __init__(self, input_shape: Sequence[int] | None, columns: Columns, **options: Any) -> None:
        super().__init__(columns, **options)
        self.input_shape = None if input_shape is None else check_shape("input_shape", input_shape)

    def place(self, data: DataSummary) -> None:
        """Fix the input shape and any standardisation from the training `data`, unless they are already set."""
        raise NotImplementedError

    def cost(self, shape: tuple[int, ...]) -> float:
        """Estimate the work of one entry for inputs of this `shape`, in units of one pixel's ReLU."""
        raise NotImplementedError

    def entries(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        """Compute the kernel `(batch, n, m)` without its variance, from `x1` `(batch, n, d)` and `x2` or `None`."""
        raise NotImplementedError

    def inner_parameters(self) -> list[nn.Parameter]:
        """List the parameters that the entries depend on: all but `variance`."""
        return [value for name, value in self.named_parameters() if name != "raw_variance"]

    def identity(self) -> Iterator[str | Tensor]:
        """Yield the kernel cache's key: all that the entries depend on, apart from the rows."""
        yield f"{type(self).__name__} {self.input_shape}"
        yield from self.inner_parameters()
        yield from self.buffers()

    def shape_of(self, width: int) -> tuple[int, ...]:
        """Return the shape that a flat row of `width` columns takes in the network."""
        if self.input_shape is not None and math.prod(self.input_shape) != width:
            raise ValueError(
                f"{type(self).__name__}'s input_shape is {self.input_shape}, which holds {math.prod(self.input_shape)} "
                f"numbers, but its rows have {width}. Pass flat rows, as x.flatten(1) gives, or correct input_shape."
            )
        return self.input_shape or (width,)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        shape, same = self.shape_of(x1.shape[-1]), x2 is x1
        if diag:  # each pair is a problem of its own
            x1, x2 = x1[..., None, :], x2[..., None, :]
        batch = linalg.broadcast(x1.shape[:-2], x2.shape[:-2])
        first, second = (x.expand(*batch, -1, -1).reshape(batch.numel(), *x.shape[-2:]) for x in (x1, x2))
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (x1, x2, *self.inner_parameters()))
        if batch or tracked or not x1.numel() * x2.numel() or not linalg.is_caching() or self.cost(shape) < EXPENSIVE:
            values = self.entries(first, None if same else second)
        else:
            values = linalg.cached(self.identity(), lambda a, b: self.entries(a[None], b[None])[0], x1, x2)[None]
        values = values.reshape(*batch, *values.shape[1:])
        return self.variance * (values.diagonal(dim1=-2, dim2=-1).flatten(-2) if diag else values)


def cached_parts(kernel: gpytorch.kernels.Kernel, shape: tuple[int, ...]) -> dict[NetworkKernel, float]:
    """The network kernels within a kernel that are expensive enough to cache, with their costs per entry."""
    parts = [part for part in kernel.modules() if isinstance(part, NetworkKernel)]
    costs = {part: part.cost(part.input_shape or shape) for part in parts}
    return {part: cost for part, cost in costs.items() if cost >= EXPENSIVE}
