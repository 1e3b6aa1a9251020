"""An output layer whose posterior Adam learns directly (Hensman, Matthews & Ghahramani 2015)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp.gram import Blocks
from dkgp.kernels.gram_form import on_blocks
from dkgp.models.processes.layers import identity, jittered
from dkgp.models.processes.output import Marginals, Output

_FIRST_LOG_STD = -3.0


class FreeOutputLayer(Output):
    """A machine's output layer with q(u) = N(L μ, L S Sᵀ Lᵀ), where L Lᵀ = K_ii and the functions share S.

    It follows features that change quickly, as a resnet's do, better than `OutputLayer`.

    Args:
        n_inducing: The number of inducing points, M.
        n_outputs: The number of functions, c.
        *others: `kernel`, `level` and `scale`, as for `OutputLayer`.
        **options: The same, by name.
    """

    def __init__(self, n_inducing: int, n_outputs: int = 1, *others: Any, **options: Any) -> None:
        super().__init__(n_inducing, n_outputs, *others, **options)
        self.mean = nn.Parameter(self.level.new_zeros(n_inducing, n_outputs))
        self.raw_spread = nn.Parameter(_FIRST_LOG_STD * identity(self.mean))

    @property
    def spread(self) -> Tensor:
        """The lower triangular root S of the whitened covariance, `(M, M)`."""
        raw = self.raw_spread
        return (raw.tril(-1) / math.sqrt(len(raw)) + identity(raw)) * raw.diagonal().exp()

    def forward(self, inputs: Blocks) -> Marginals:
        """Return the functions' means and variances, and the KL divergence, at the last layer's blocks `inputs`."""
        blocks, spread, (size, count) = on_blocks(self.kernel, inputs), self.spread, self.mean.shape
        w = blocks.ti.double() @ linalg.cholesky_and_inverse(jittered(blocks))[1].T
        unexplained = (blocks.t - w.square().sum(1)).clamp_min(0)
        variance = unexplained + (w @ spread).square().sum(1) + torch.finfo(w.dtype).tiny
        kl = self.mean.square().sum() / 2 + count * ((spread.square().sum() - size) / 2 - self.raw_spread.trace())
        return Marginals(self.level + self.scale * w @ self.mean, self.scale.square() * variance, kl)

    def weights(self, lower: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean, self.spread @ self.spread.T
