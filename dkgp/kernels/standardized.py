"""The adapter that lets a kernel with no notion of units take raw inputs."""

from typing import Any

import gpytorch
from torch import Tensor

from dkgp.kernels.evaluation import evaluate


class Standardized(gpytorch.kernels.Kernel):
    """`variance · base_kernel((x − center) / scale)`, with all three held fixed.

    A model puts this around each GPyTorch kernel, so that its `kernel_` as a whole is in the caller's units.
    """

    # `dkgp.load` names objects by the caller's parameters, in which this wrapper does not appear.
    _wraps = "base_kernel"

    def __init__(self, base_kernel: gpytorch.kernels.Kernel, center: Tensor, scale: Tensor, variance: Tensor):
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("center", center)
        self.register_buffer("scale", scale)
        self.register_buffer("variance", variance)

    def embed(self, x: Tensor) -> Tensor:
        """Standardise raw inputs for the base kernel."""
        return (x - self.center) / self.scale

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any) -> Tensor:
        values = evaluate(self.base_kernel, self.embed(x1), self.embed(x2), diag, last_dim_is_batch)
        return (self.variance * values).to(x1.dtype)
