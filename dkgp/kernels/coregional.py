"""The intrinsic coregionalisation model (ICM), the kernel of correlated outputs."""

import math

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.lifted import Adapt, LiftedKernel, Prior
from dkgp.kernels.summary import DataSummary

_MIXING_WIDTH = 2.0


class Coregional(LiftedKernel):
    """The ICM kernel `base(x, x′) · B[i, j] + [i = j]` for outputs i and j (Bonilla, Chai & Williams 2008).

    Its inputs are x followed by an indicator for each output. B is a learned positive definite matrix,
    and the last term lets each standardised output find its own level.
    """

    _wraps = "base"

    def __init__(self, base: gpytorch.kernels.Kernel, n_outputs: int) -> None:
        super().__init__()
        self.base, self.n_outputs = base, n_outputs
        self.raw_mixing = torch.nn.Parameter(torch.zeros(n_outputs * (n_outputs + 1) // 2, dtype=torch.float64))

    @property
    def mixing(self) -> Tensor:
        """The Cholesky factor of B: rows of free length and direction, so correlations can come close to 1."""
        size, raw = self.n_outputs, self.raw_mixing
        below = torch.ones(size, size, dtype=torch.bool, device=raw.device).tril(-1)
        rows = torch.eye(size, dtype=raw.dtype, device=raw.device).masked_scatter(below, raw[size:].sinh())
        return rows * (raw[:size] / math.sqrt(size)).exp()[:, None] / rows.norm(dim=1, keepdim=True)

    def adapt_parts(self, adapt: Adapt, data: DataSummary, variance: Tensor) -> list[Prior]:
        inputs = data.select(torch.arange(data.x.shape[1] - self.n_outputs, device=data.x.device))
        self.base = adapt(self.base, inputs, variance, {})
        return [(self.raw_mixing, torch.zeros_like(self.raw_mixing), _MIXING_WIDTH)]

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        (x1, which1), (x2, which2) = (x.tensor_split([-self.n_outputs], -1) for x in (x1, x2))

        def inner(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(-1) if diag else a @ b.mT

        between = inner(which1 @ self.mixing, which2 @ self.mixing)
        return evaluate(self.base, x1, x2, diag) * between + inner(which1, which2)

    def extra_repr(self) -> str:
        return f"{self.base!r}, n_outputs={self.n_outputs}"
