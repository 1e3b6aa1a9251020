"""The posterior of the default surrogate's hyperparameters: its mode, and draws from it."""

import torch
from torch import Tensor

from dkgp.bo.model.kernel import Kernel, Rows
from dkgp.training import lbfgs
from dkgp.training.objective import Objective
from dkgp.training.run import Run

# The search for the mode ends within this many nats of it, or after so many steps.
_TOLERANCE, _MOST_STEPS = 0.02, 30
_SWEEPS = 6
# The step of the differences that give the covariance's derivatives. One batch of them costs less than autograd does.
_STEP = 1e-4


class Evidence(Objective):
    """The negative log posterior of the hyperparameters, under the best of some versions of the targets.

    Args:
        kernel: The covariance and its priors.
        rows: The results' points.
        targets: Versions `(n, v)` of their standardised values, as different warps give them.
        costs: For each version, its negative log Jacobian and prior.
        noise: The known noise variances `(n,)`, with NaN where the noise is learned.

    Attributes:
        version: The version that was best where the gradient was last taken.
    """

    def __init__(self, kernel: Kernel, rows: Rows, targets: Tensor, costs: Tensor, noise: Tensor) -> None:
        super().__init__([], _TOLERANCE)
        self._kernel, self._rows, self._targets, self._costs, self._noise = kernel, rows, targets, costs, noise
        self._differences, self._theta, self.version = kernel.differences(rows), kernel.start, 0
        self._is_learned, self._information = noise.isnan(), kernel.stiffness(self._theta).diag()

    def get(self) -> Tensor:
        return self._theta

    def set(self, point: Tensor) -> None:
        self._theta = point

    def reach(self, point: Tensor) -> Tensor:
        return torch.full_like(point, 3.0)

    def _covariance(self, theta: Tensor) -> Tensor:
        covariance = self._kernel.among(theta, self._rows, self._differences)
        learned = self._kernel.noise(theta)[:, self._rows.sources]
        covariance.diagonal(dim1=1, dim2=2).add_(learned.where(self._is_learned, self._noise))
        return covariance

    def _losses(self, theta: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The losses `(s, v)` without the versions' costs, and the Cholesky factors."""
        lower, failed = torch.linalg.cholesky_ex(self._covariance(theta))
        misfits = torch.linalg.solve_triangular(lower, targets, upper=False).square_().sum(1) / 2
        common = lower.diagonal(dim1=1, dim2=2).log().sum(1) + self._kernel.penalty(theta)
        return (misfits + common[:, None]).masked_fill_(failed[:, None] > 0, torch.inf), lower

    def loss(self) -> Tensor:
        losses, lower = self._losses(self._theta[None], self._targets)
        loss, version = (losses[0] + self._costs).min(0)
        self._latest = lower[0], int(version)
        return loss

    def gradient(self, loss: Tensor) -> Tensor:
        (lower, self.version), theta = self._latest, self._theta
        moved = self._covariance(theta + _STEP * torch.eye(len(theta) + 1, len(theta), dtype=torch.float64))
        slopes, inverse = moved[:-1].sub_(moved[-1]).div_(_STEP), torch.cholesky_inverse(lower)
        alpha = torch.cholesky_solve(self._targets[:, self.version, None], lower)[:, 0]
        pushes, stiffness = slopes @ alpha, self._kernel.stiffness(theta)
        self._information = pushes @ inverse @ pushes.T / 2 + stiffness.diag()  # the average information
        return (slopes.flatten(1) @ inverse.flatten() - pushes @ alpha) / 2 + stiffness * (theta - self._kernel.start)

    def curvature(self) -> Tensor:
        return self._information

    def mode(self) -> Tensor:
        """Find the most probable hyperparameters `(p,)`."""
        with Run(_MOST_STEPS, None, False, 0) as run:
            return lbfgs.minimize(self, run).point

    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        """Draws `(count, p)`: the ends of short Crank-Nicolson chains around the Laplace approximation.

        The chains come in antithetic pairs, which steadies an average over so few.
        """
        mode = self.mode()
        if count == 1:
            return mode[None]
        values, vectors = torch.linalg.eigh(self._information)
        root, targets = vectors.T * values.clamp_min(1e-3).rsqrt()[:, None], self._targets[:, self.version, None]
        shift = min(1.0, 2 / len(mode) ** 0.5)
        z = mode.new_zeros(count, len(mode))
        excess = self._losses(mode[None], targets)[0][:, 0].expand(count)
        for _ in range(_SWEEPS):
            kicks = torch.randn((count + 1) // 2, len(mode), dtype=z.dtype, generator=generator)
            tried = (1 - shift**2) ** 0.5 * z + shift * torch.cat([kicks, -kicks])[:count]
            new = self._losses(mode + tried @ root, targets)[0][:, 0] - tried.square().sum(1) / 2
            taken = torch.rand(count, dtype=z.dtype, generator=generator).log() < excess - new
            z, excess = tried.where(taken[:, None], z), new.where(taken, excess)
        return mode + z @ root
