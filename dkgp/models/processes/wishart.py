"""The Wishart layer, with the generalised Wishart posteriors (Ober & Aitchison 2021; Ober et al. 2023).

The inducing rows are F = chol(Σ) A T B, with Σ = ((1 − ρ) K + ρ V Vᵀ) / ν and a Bartlett factor T whose laws are
learned. G = F Fᵀ may be singular and is never formed: its determinant cancels between the two densities.
"""

import math

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.gram.wishart import bartlett_shapes, gamma, normal
from dkgp.models.processes.layers import (
    Draw,
    HiddenLayer,
    Scatter,
    from_typical,
    identity,
    log_diagonal,
    noise_after_zero,
)

APPROXIMATIONS = ["ab-gw", "a-gw", "gw"]
# A Gamma draw with a smaller shape may underflow.
_LEAST_SHAPE = 0.1
_FIRST_MIXING = -6.0


class WishartLayer(HiddenLayer):
    """G ~ Wishart(K / width, width): the Gram matrix of a deep GP's layer, with its rotations integrated out.

    If `width` is below `n_inducing`, G is singular.

    Args:
        n_inducing: The number of inducing points, M.
        width: The degrees of freedom ν, which are the equivalent deep GP's number of features.
        kernel: Any kernel with a Gram form; RBF by default. It is copied.
        approximation: `"gw"` fixes A and B at the identity, `"a-gw"` learns A, and `"ab-gw"` learns both.
    """

    def __init__(
        self, n_inducing: int, width: int, kernel: gpytorch.kernels.Kernel | None = None, approximation: str = "ab-gw"
    ) -> None:
        super().__init__(n_inducing, kernel)
        check_choice("approximation", approximation, APPROXIMATIONS)
        self.width, self.approximation = check_count("width", width), approximation
        rank, eye = min(n_inducing, width), torch.eye(n_inducing, dtype=torch.float64)
        shapes = bartlett_shapes(eye.new_tensor(width), rank)
        self.raw_mixing, self.raw_v = nn.Parameter(eye.new_tensor(_FIRST_MIXING)), nn.Parameter(eye.clone())
        self.raw_shape = nn.Parameter((shapes - _LEAST_SHAPE).log())
        self.raw_size = nn.Parameter((2 * shapes).log() / 2)
        self.mean, self.raw_std = (nn.Parameter(eye.new_zeros(n_inducing, rank)) for _ in range(2))
        self.a = None if approximation == "gw" else nn.Parameter(eye.clone())
        self.raw_b = nn.Parameter(eye.new_zeros(rank, rank)) if approximation == "ab-gw" else None

    @property
    def shape(self) -> Tensor:
        """The shapes of the Gamma laws of T's squared diagonal."""
        return _LEAST_SHAPE + self.raw_shape.exp()

    @property
    def rate(self) -> Tensor:
        """The rates of the Gamma laws of T's squared diagonal."""
        return self.shape * (-2 * self.raw_size).exp()

    @property
    def b(self) -> Tensor:
        """The lower triangular matrix B that mixes the Bartlett factor's columns."""
        raw = self.raw_b
        return identity(self.mean.T) if raw is None else raw.tril(-1) + torch.diag(raw.diagonal().exp())

    def paces(self) -> dict[nn.Parameter, float]:
        spreads = {self.raw_std: 3.0, self.raw_shape: 6.0, self.raw_mixing: 3.0}
        mixers = {self.raw_v: 0.3, self.raw_size: 0.3, self.a: 0.1, self.raw_b: 0.3}
        return spreads | {parameter: pace for parameter, pace in mixers.items() if parameter is not None}

    def draw(self, lower: Tensor, n: int) -> Draw:
        size, rank, width = self.n_inducing, self.mean.shape[1], self.width
        v, mixing = from_typical(lower, self.raw_v), self.raw_mixing.sigmoid()
        root = linalg.cholesky(torch.lerp(identity(v), v @ v.mT, mixing))[0]
        left, log_det = root, log_diagonal(root)
        if self.a is not None:
            left, log_det = root @ self.a, log_det + torch.linalg.slogdet(self.a)[1]
        shape, rate, b, std = self.shape, self.rate, self.b, self.raw_std.exp().tril(-1)
        squares, noise = gamma(shape.expand(n, rank)) / rate, noise_after_zero(n, size, rank, like=v).tril_(-1)
        typical = (torch.lgamma(shape + 0.5) - torch.lgamma(shape)).exp() * rate.rsqrt()
        diagonal = torch.cat([typical[None], squares.sqrt()])
        t = torch.addcmul(self.mean.tril(-1), std, noise).diagonal_scatter(diagonal, 0, -2, -1)
        whitened = left @ (t @ (b / math.sqrt(width)))
        if lower.ndim > 2:
            left, log_det = left[1:], log_det[1:]

        place = torch.arange(1, rank + 1, dtype=v.dtype, device=v.device)
        fixed = self._constant() + width * log_det + (width + size + 1 - 2 * place) @ b.diagonal().log()
        fixed = fixed + self.raw_std.tril(-1).sum() + (torch.lgamma(shape) - shape * rate.log()).sum()
        powers = (width - place + 1) / 2 - shape

        def log_ratio() -> Tensor:
            own = squares.log() @ powers + squares @ rate + noise[1:].square().sum((1, 2)) / 2
            return fixed + own - width / 2 * whitened[1:].square().sum((1, 2))

        variances = std.square().diagonal_scatter(shape / rate - typical.square())
        energy = (left @ (t[0] @ b)).square().sum((-2, -1)) + left.square().sum(-2) @ (variances @ b.square().sum(1))
        own = (shape.digamma() - rate.log()) @ powers + shape.sum() + self._free_entries / 2
        return Draw(whitened, energy / 2 - fixed - own, log_ratio)

    @property
    def _free_entries(self) -> int:
        """How many entries T has below its diagonal."""
        size, rank = self.mean.shape
        return size * rank - rank * (rank + 1) // 2

    def _constant(self) -> float:
        """The normalising constants of the prior and of T's normal entries, which leave those of T's prior."""
        halves = [(self.width - j) / 2 for j in range(self.mean.shape[1])]
        return -sum(math.lgamma(half) + half * math.log(2) for half in halves)

    def scatter(self, whitened: Tensor, rows: int, tied: bool = False) -> Scatter:
        n, rank = len(whitened), whitened.shape[-1]
        shared = normal(n, rows, rank, like=whitened) / math.sqrt(self.width)
        if self.width == rank:
            return Scatter(shared)
        squares = 2 * gamma(whitened.new_full((n, 1 if tied else rows), (self.width - rank) / 2))
        return Scatter(shared, (squares / self.width).sqrt())

    def prior(self, size: int, n: int) -> Tensor:
        return normal(n, size, self.width, like=self.mean) / math.sqrt(self.width)

    @torch.no_grad()
    def start(self, lower: Tensor, rows: Tensor, precision: Tensor) -> None:
        rank, gain = self.mean.shape[1], lower.T @ precision @ lower / self.width
        inverse_covariance = identity(lower) + gain
        mean = torch.linalg.solve(inverse_covariance, lower.T @ precision @ rows) / math.sqrt(self.width)
        # A rotation, which G does not notice, brings the mean to Bartlett's form.
        t = torch.linalg.qr(torch.nn.functional.pad(mean, (0, rank)).T)[1].T[:, :rank]
        t = t * torch.where(t.diagonal() < 0, -1, 1)
        variance = 1 / inverse_covariance.diagonal()
        prior_squares = 2 * bartlett_shapes(lower.new_full((), self.width), rank)
        squares = t.diagonal().square() + variance[:rank] * prior_squares
        self.mean.copy_(t.tril(-1))
        self.raw_std.copy_(variance.log()[:, None] / 2)
        self.raw_size.copy_(squares.log() / 2)
        self.raw_shape.copy_((t.diagonal().square() / (4 * variance[:rank]) + prior_squares / 2 - _LEAST_SHAPE).log())
