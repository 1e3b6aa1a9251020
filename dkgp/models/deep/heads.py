"""The GPs that sit on a network's features while it trains. They are built for cheap steps, and do not predict.

Both work with the kernel divided by `unit`², so that the targets' units cannot overflow float32.
"""

import math
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import gram, linalg
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.stationary import is_radial

# Relative to the prior variance. It must cover float32's error in the distances, and keeps early steps calm.
_JITTER = 1e-3


class _Correlation(torch.autograd.Function):
    """A radial map between the first `count` rows of z and all of them, with one saved matrix."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, count: int, radial: gram.RadialMap) -> Tensor:
        norms = z.square().sum(1)
        squared = torch.addmm(norms, z[:count], z.T, alpha=-2).add_(norms[:count, None])
        squared.diagonal().zero_()
        value, slope = radial.at(squared.clamp_min_(0).sqrt_())
        ctx.save_for_backward(z, slope)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        z, slope = ctx.saved_tensors
        pull = grad * slope
        first = z[: len(pull)]
        total = torch.addmm(z * pull.sum(0)[:, None], pull.T, first, beta=2, alpha=-2)
        total[: len(pull)].addcmul_(first, pull.sum(1, keepdim=True), value=2).addmm_(pull, z, alpha=-2)
        return total, None, None


class _Moments(torch.autograd.Function):
    """W φ and D φ², where φ = L⁻¹ K_zx and L Lᵀ = K_zz + jitter, from the one matrix [K_zz, K_zx].

    With L inverted once, the way back is five matrix products, where autograd would make three solves as well.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, mean: Tensor, excess: Tensor) -> tuple[Tensor, Tensor]:
        count = len(matrix)
        identity = torch.eye(count, dtype=matrix.dtype, device=matrix.device)
        own = torch.addcmul(matrix[:, :count], identity, matrix.trace(), value=_JITTER / count)
        upper, failed = torch.linalg.cholesky_ex(own, upper=True)  # these two layouts suit LAPACK best
        if not matrix.is_cpu:  # asking would make the host wait, and the trainer sees a failure in the loss
            upper = upper.masked_fill(failed > 0, math.nan)
        elif failed:
            upper = linalg.cholesky(own)[0].T
        inverse = torch.linalg.solve_triangular(upper.T, identity, upper=False, left=False)
        phi = inverse @ matrix[:, count:]
        squares = phi.square()
        ctx.save_for_backward(inverse, phi, squares, mean, excess)
        return mean @ phi, excess @ squares

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inverse, phi, squares, mean, excess = ctx.saved_tensors
        of_phi = (excess.T @ of_variance).mul_(phi).addmm_(mean.T, of_mean, beta=2)
        # Murray 2016, eq. 10. It is left unsymmetrised, since K_zz depends on its inputs symmetrically.
        of_lower = (of_phi @ phi.T).tril_()
        of_lower.diagonal().mul_(0.5)
        count = len(inverse)
        of_matrix = inverse.T @ torch.cat([torch.addmm(inverse, of_lower, inverse, beta=0, alpha=-1), of_phi], 1)
        of_matrix.diagonal().add_(of_matrix.trace(), alpha=_JITTER / count)
        return of_matrix, of_mean @ phi.T, of_variance @ squares.T


class Moments(NamedTuple):
    """Functions in units of `unit`, with means `√factor · mean` and variances `factor · variance`, both `(c, n)`.

    The factor is kept apart because a step's time goes by the number of operations, whatever their size.
    """

    mean: Tensor
    variance: Tensor
    factor: Tensor
    twice_divergence: Tensor


class Head(nn.Module):
    """A kernel on features, which are measured from where they were at the start.

    Args:
        kernel: The base kernel, in the units of the features and of the targets.
        features: A sample `(n, p)` of the first features.
        unit: The typical size of the function.
    """

    origin: Tensor

    def __init__(self, kernel: gpytorch.kernels.Kernel, features: Tensor, unit: float) -> None:
        super().__init__()
        self.kernel, self.unit = kernel, unit
        self.register_buffer("origin", features.mean(0))
        self._fused = is_radial(kernel) and kernel.columns is None

    def covariance(self, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the kernel between the first `count` rows and all, as a matrix and a factor that multiplies it."""
        if self._fused:
            scaled = offsets / self.kernel.lengthscale.to(offsets.dtype)
            return _Correlation.apply(scaled, count, self.kernel.map), self.kernel.variance / self.unit**2
        z = (offsets + self.origin).double()
        return evaluate(self.kernel, z[:count], z) / self.unit**2, z.new_ones(())


class InducingHead(Head):
    """An SVGP on the features: c functions on learned inducing points, with independent whitened weights.

    Args:
        kernel: As for `Head`, as are `features` and `unit`. The points start at the first features.
        functions: c.
        count: How many points.
    """

    def __init__(self, kernel: gpytorch.kernels.Kernel, features: Tensor, unit: float, functions: int, count: int):
        super().__init__(kernel, features, unit)
        offsets = features - self.origin
        self.spread = offsets.norm().item() / math.sqrt(len(offsets)) or 1.0
        self.points = nn.Parameter(offsets[:count] / self.spread)
        shape, dtype = (functions, len(self.points)), features.dtype if self._fused else torch.float64
        self.mean, self.log_variance = (nn.Parameter(features.new_zeros(shape, dtype=dtype)) for _ in range(2))

    @torch.no_grad()
    def start(self, features: Tensor, slope: Tensor, curvature: Tensor, repeats: float) -> None:
        """Take a Newton step on a sample, whose log likelihood has that slope and curvature `(n, c)` at zero.

        From the prior, the bound's only pull on the network would be to collapse all features into one point.
        `repeats` says how many rows each of the sample stands for.
        """
        matrix, factor = self._covariance(features)
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        phi = factor.sqrt() * _Moments.apply(matrix, identity, identity)[0].double()
        gram = (phi * curvature.T[:, None]) @ phi.T
        self.mean.copy_(torch.linalg.solve(gram + identity, (slope.T @ phi.T)[..., None])[..., 0])
        self.log_variance.copy_(-(repeats * gram.diagonal(dim1=1, dim2=2)).log1p())

    def _covariance(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.covariance(torch.cat([self.spread * self.points, features - self.origin]), len(self.points))

    def forward(self, features: Tensor) -> Moments:
        """Return the functions' moments at the features."""
        (matrix, factor), excess = self._covariance(features), self.log_variance.expm1()
        mean, change = _Moments.apply(matrix, self.mean, excess)
        prior = 1 if self._fused else evaluate(self.kernel, z := features.double(), z, diag=True) / self.unit**2
        twice = (torch.addcmul(excess, self.mean, self.mean) - self.log_variance).sum()
        return Moments(mean, prior + change, factor, twice)


class ExactHead(Head):
    """One function with Gaussian noise, solved exactly on each minibatch (Chen, Zheng, Al Kontar & Raskutti 2020)."""

    def forward(self, features: Tensor, residuals: Tensor, noise: Tensor) -> Tensor:
        """Return the negative log evidence of residuals and noise variances `(n,)`, which are in units of `unit`."""
        matrix, factor = self.covariance(features.double() - self.origin, len(features))
        covariance = factor * matrix + noise.diag()
        with torch.no_grad():
            lower = linalg.cholesky(covariance)[0]
            inverse = torch.cholesky_inverse(lower)
            alpha = inverse @ residuals
            value = alpha @ residuals / 2 + lower.diagonal().log().sum() + len(alpha) * math.log(2 * math.pi) / 2
            slope = inverse.addr_(alpha, alpha, alpha=-1) / 2
        surrogate = (slope * covariance).sum() + alpha @ residuals
        return value + (surrogate - surrogate.detach())

    @torch.no_grad()
    def predict(self, features: Tensor, residuals: Tensor, noise: Tensor) -> Tensor:
        """Return the mean at the last features, given the residuals and noise variances of the first."""
        count = len(residuals)
        matrix, factor = self.covariance(features.double() - self.origin, count)
        lower = linalg.cholesky(factor * matrix[:, :count] + noise.diag())[0]
        return factor * torch.cholesky_solve(residuals[:, None], lower)[:, 0] @ matrix[:, count:]
