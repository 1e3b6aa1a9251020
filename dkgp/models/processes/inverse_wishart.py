"""The inverse-Wishart layer (Aitchison, Yang & Ober 2021)."""

import math

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_positive
from dkgp.gram.wishart import bartlett, bartlett_shapes, gamma, normal
from dkgp.models.processes.layers import Draw, HiddenLayer, Scatter, from_typical, identity, log_diagonal

# The posterior starts this close to the prior. At the prior itself, V would have no gradient.
_FIRST_GAMMA, _FIRST_V = 0.01, 0.03


class InverseWishartLayer(HiddenLayer):
    """G ~ InvWishart(δ K, δ + M + 1): a Gram matrix of full rank with mean K, which no deep GP has.

    The posterior is InvWishart(δ (K + V Vᵀ), δ + γ + M + 1), as if γ more features had been seen.

    Args:
        n_inducing: The number of inducing points, M.
        kernel: Any kernel with a Gram form; RBF by default. It is copied.
        delta: Where δ starts. A large one holds G close to K.
    """

    def __init__(self, n_inducing: int, kernel: gpytorch.kernels.Kernel | None = None, delta: float = 30.0) -> None:
        super().__init__(n_inducing, kernel)
        eye = torch.eye(n_inducing, dtype=torch.float64)
        self.raw_delta = nn.Parameter(eye.new_tensor(check_positive("delta", delta)).log())
        self.raw_gamma = nn.Parameter(eye.new_tensor(_FIRST_GAMMA).log())
        self.raw_v = nn.Parameter(_FIRST_V * eye)

    @property
    def delta(self) -> Tensor:
        """The prior's concentration δ."""
        return self.raw_delta.exp()

    @property
    def gamma(self) -> Tensor:
        """The posterior's pseudo-count γ. It is stored as a share of δ."""
        return (self.raw_delta + self.raw_gamma).exp()

    def paces(self) -> dict[nn.Parameter, float]:
        return {self.raw_delta: 3.0, self.raw_gamma: 3.0}

    def draw(self, lower: Tensor, n: int) -> Draw:
        size, delta, extra = self.n_inducing, self.delta, self.gamma
        before, after = delta + size + 1, delta + extra + size + 1
        v = from_typical(lower, self.raw_v)
        root, whiten, _ = linalg.cholesky_and_inverse(identity(v) + v @ v.mT)
        t = bartlett(after, size, n)
        factors = torch.cat([(delta + extra).sqrt() * identity(v)[None], t])
        whitened = torch.linalg.solve_triangular(factors.mT, delta.sqrt() * root, upper=True, left=False)
        if lower.ndim > 2:
            root, whiten, v = root[1:], whiten[1:], v[1:]
        pull, shapes = whiten @ v, bartlett_shapes(after, size)
        fixed = (torch.lgamma(shapes) - torch.lgamma(bartlett_shapes(before, size))).sum() - before * log_diagonal(root)

        def log_ratio() -> Tensor:
            return fixed + extra * (size * math.log(2) / 2 - log_diagonal(t)) + (t.mT @ pull).square().sum((1, 2)) / 2

        kl = extra / 2 * shapes.digamma().sum() - after / 2 * pull.square().sum((-2, -1)) - fixed
        return Draw(whitened, kl, log_ratio)

    def scatter(self, whitened: Tensor, rows: int, tied: bool = False) -> Scatter:
        # This shape is that of one point given the inducing points, whatever other points come with it.
        n, delta = len(whitened), self.delta.to(whitened)
        length = (2 * gamma(((delta + self.n_inducing + 2) / 2).expand(n, 1 if tied else rows))).rsqrt()
        shared = (normal(n, rows, self.n_inducing, like=whitened) @ whitened) * length[..., None]
        return Scatter(shared, delta.sqrt() * length)

    def prior(self, size: int, n: int) -> Tensor:
        t = bartlett(self.delta + size + 1, size, n)
        return torch.linalg.solve_triangular(t.mT, self.delta.sqrt() * identity(t), upper=True)

    def start(self, lower: Tensor, rows: Tensor, precision: Tensor) -> None:
        pass  # it stays near the prior, whose mean keeps short distances as they are
