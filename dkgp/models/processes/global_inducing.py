"""The hidden layer of a deep GP, with global inducing points (Ober & Aitchison 2021).

The posterior of the inducing values u is their prior given the layer below, times a likelihood N(v; u, Λ⁻¹) of
pseudo-data that is learned. So whatever is drawn below, the values stay where the pseudo-data asks for them.
"""

import math

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_count
from dkgp.gram.wishart import normal
from dkgp.models.limits import require_layer
from dkgp.models.processes.layers import Draw, HiddenLayer, Scatter, identity, log_diagonal, noise_after_zero


class GPLayer(HiddenLayer):
    """The hidden layer of a deep GP: `width` independent functions, whose Gram matrix has mean K.

    Args:
        n_inducing: The number of inducing points, M.
        width: How many functions there are.
        kernel: Any kernel with a Gram form; RBF by default. It is copied.
    """

    def __init__(self, n_inducing: int, width: int, kernel: gpytorch.kernels.Kernel | None = None) -> None:
        super().__init__(n_inducing, kernel)
        self.width, zeros = check_count("width", width), torch.zeros(n_inducing, n_inducing, dtype=torch.float64)
        require_layer("GPLayer", 8 * self.n_inducing * self.width, n_inducing=n_inducing, width=width)
        self.targets = nn.Parameter(zeros.new_zeros(n_inducing, width))
        self.raw_links, self.raw_strength = nn.Parameter(zeros), nn.Parameter(zeros.new_full((n_inducing,), -2.0))

    @property
    def root(self) -> Tensor:
        """The triangular root U of the pseudo-data's precision, with U Uᵀ = Λ."""
        return (self.raw_links.tril(-1) + identity(self.raw_links)) * self.raw_strength.exp()

    def paces(self) -> dict[nn.Parameter, float]:
        return {self.targets: 0.3, self.raw_links: 0.3, self.raw_strength: 3.0}

    def draw(self, lower: Tensor, n: int) -> Draw:
        root, width = self.root, self.width
        seen = lower.mT @ root
        c, spread, _ = linalg.cholesky_and_inverse(identity(seen) + seen @ seen.mT)
        noise = noise_after_zero(n, self.n_inducing, width, like=root)
        values = spread.mT @ ((pull := spread @ (seen @ (root.T @ self.targets))) + noise)
        if lower.ndim > 2:
            c, spread, pull = c[1:], spread[1:], pull[1:]
        log_det = width * log_diagonal(c)

        def log_ratio() -> Tensor:
            return (noise[1:].square() - values[1:].square()).sum((1, 2)) / 2 - log_det

        energy = (spread.mT @ pull).square().sum((-2, -1)) + width * (spread.square().sum((-2, -1)) - self.n_inducing)
        return Draw(values / math.sqrt(width), energy / 2 + log_det, log_ratio)

    def scatter(self, whitened: Tensor, rows: int, tied: bool = False) -> Scatter:
        return Scatter(normal(len(whitened), rows, self.width, like=whitened) / math.sqrt(self.width))

    def prior(self, size: int, n: int) -> Tensor:
        return normal(n, size, self.width, like=self.targets) / math.sqrt(self.width)

    @torch.no_grad()
    def start(self, lower: Tensor, rows: Tensor, precision: Tensor) -> None:
        shown = rows[:, : self.width]
        self.targets.zero_()[:, : shown.shape[1]] = shown * math.sqrt(self.width)
        self.raw_links.zero_()
        self.raw_strength.copy_((precision.diagonal() / self.width).log() / 2)
