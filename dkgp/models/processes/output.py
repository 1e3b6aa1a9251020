"""The output layer of the deep kernel processes and machines: a GP with global inducing points, integrated out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dkgp import linalg
from dkgp._checks import as_float64, check_count
from dkgp.gram import Blocks, Features
from dkgp.kernels.gram_form import between, layer_kernel, on_blocks, own
from dkgp.likelihoods import Likelihood
from dkgp.models.limits import require_layer
from dkgp.models.processes.layers import JITTER, identity, jittered, log_diagonal, with_jitter
from dkgp.models.processes.projection import project
from dkgp.predictive.gaussian import gaussian_log_density

# The pseudo-precision is singular if the rows say nothing of some direction, so this share of its mean is added.
_RIDGE = 1e-10


class Marginals(NamedTuple):
    """The output functions at the data rows, given each draw of the hidden layers.

    Attributes:
        mean: `(..., N, c)`.
        variance: `(..., N)`, the same for each function.
        kl: The divergence of the inducing values' posterior from their prior, `(...)`.
    """

    mean: Tensor
    variance: Tensor
    kl: Tensor


class Output(nn.Module):
    """c functions `level + scale · g`, where each g is a GP on the last hidden layer."""

    level: Tensor
    scale: Tensor

    def __init__(
        self,
        n_inducing: int,
        n_outputs: int = 1,
        kernel: gpytorch.kernels.Kernel | None = None,
        level: float | Tensor = 0.0,
        scale: float | Tensor = 1.0,
    ) -> None:
        super().__init__()
        self.n_inducing, self.kernel = check_count("n_inducing", n_inducing), layer_kernel(kernel)
        size = 8 * self.n_inducing * (self.n_inducing + check_count("n_outputs", n_outputs))
        require_layer(type(self).__name__, size, n_inducing=n_inducing, n_outputs=n_outputs)
        self.register_buffer("level", as_float64("level", level).detach().expand(int(n_outputs)).clone())
        self.register_buffer("scale", as_float64("scale", scale).detach().clone())

    def weights(self, lower: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean `(M, c)` and the covariance `(M, M)` of L⁻¹ u, given the factor L of K_ii as `lower`."""
        raise NotImplementedError


class OutputLayer(Output):
    """c functions `level + scale · g`, where each g is a GP on the last hidden layer.

    The posterior of the inducing values u is their prior times N(v; u, Λ⁻¹), as in `GPLayer`. They are integrated
    out and not drawn, and v and Λ take natural-gradient steps.

    Args:
        n_inducing: The number of inducing points, M.
        n_outputs: The number of functions, c. They share the kernel and Λ.
        kernel: Any kernel with a Gram form; RBF by default. It is copied.
        level: The functions' prior mean: one number, or one for each.
        scale: Their typical size.

    Attributes:
        precision: The pseudo-data's precision Λ, `(M, M)`.
        shift: The pseudo-data times that precision, Λ v, `(M, c)`.
    """

    precision: Tensor
    shift: Tensor

    def __init__(
        self,
        n_inducing: int,
        n_outputs: int = 1,
        kernel: gpytorch.kernels.Kernel | None = None,
        level: float | Tensor = 0.0,
        scale: float | Tensor = 1.0,
    ) -> None:
        super().__init__(n_inducing, n_outputs, kernel, level, scale)
        self.register_buffer("precision", self.level.new_zeros(n_inducing, n_inducing))
        self.register_buffer("shift", self.level.new_zeros(n_inducing, n_outputs))

    def weights(self, lower: Tensor) -> tuple[Tensor, Tensor]:
        covariance = torch.linalg.inv(identity(lower) + lower.T @ self.precision @ lower)
        return covariance @ lower.T @ self.shift, covariance

    def forward(self, inputs: Features | Blocks) -> Marginals:
        """Return the functions' means and variances, and the KL divergence, at the last hidden layer's `inputs`."""
        (size, count), ridge = self.shift.shape, _RIDGE * self.precision.diagonal().mean() + 1e-290
        root = linalg.cholesky(self.precision + ridge * identity(self.shift))[0]
        blocks = on_blocks(self.kernel, inputs) if isinstance(inputs, Blocks) else inputs
        seen = linalg.times(linalg.times(self._matrix(blocks), root).mT, root)
        c, spread, _ = linalg.cholesky_and_inverse(identity(root) + seen)
        whitened = spread @ torch.linalg.solve_triangular(root, self.shift, upper=False)
        if isinstance(blocks, Blocks):
            w, prior = blocks.ti.double() @ (root @ spread.mT), blocks.t
            mean, explained = w @ whitened, w.square().sum(-1)
        else:
            mean, explained = project(self.kernel, blocks.data, blocks.inducing, linalg.times(spread, root.T), whitened)
            prior = own(self.kernel, blocks.data)
        variance = (prior - explained).clamp_min(0) + 1e-14 * prior
        energy = (whitened.square() - (spread.mT @ whitened).square()).sum((-2, -1))
        kl = energy / 2 + count * ((spread.square().sum((-2, -1)) - size) / 2 + log_diagonal(c))
        return Marginals(self.level + self.scale * mean.double(), self.scale.square() * variance.double(), kl)

    def _matrix(self, inputs: Features | Blocks) -> Tensor:
        """Return K_ii, from the rows below or from this layer's own blocks."""
        if isinstance(inputs, Blocks):
            return jittered(inputs)
        return with_jitter(self.kernel, inputs.inducing, JITTER[inputs.data.dtype])

    def log_evidence(self, rows: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        """Return log N(y; level, K + noise) for each draw, `(n,)`, with no approximation.

        This is the ELBO when the inducing points are the rows themselves, with v = y and Λ = 1 / noise.

        Args:
            rows: n draws of the last hidden layer's data rows, `(n, N, r)`.
            y: Targets `(N,)`.
            noise: Noise variances `(N,)`.
        """
        rows, residual, noise = rows.double(), (y - self.level) / self.scale, noise / self.scale.square()
        each = [_Evidence.apply(between(self.kernel, one, one), noise, residual) for one in rows]
        return torch.stack(each) - len(y) * self.scale.log()

    @torch.no_grad()
    def best(self, inputs: Features | Blocks, mean: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
        """Return what some rows add to the best Λ and Λ v, side by side as `(M, M + c)`, averaged over the draws.

        A row tells of u through its interpolation weights K_ii⁻¹ k_it.

        Args:
            inputs: The last hidden layer at the rows.
            mean: The functions' means there, `(..., N, c)`.
            slope: The log likelihood's slope at those means, likewise.
            curvature: Its curvature, likewise.
        """
        if isinstance(inputs, Blocks):
            across = (inputs := on_blocks(self.kernel, inputs)).ti.double()
        else:
            across = between(self.kernel, inputs.data.double(), inputs.inducing)
        whiten = linalg.cholesky_and_inverse(self._matrix(inputs))[1]
        weights, curvature = (across @ whiten.mT @ whiten).flatten(0, -2), curvature.mean(-1, keepdim=True)
        targets = (slope + curvature * (mean - self.level)).flatten(0, -2)
        both = torch.cat([weights * (curvature.flatten(0, -2) * self.scale), targets], 1)
        return weights.T @ both * (self.scale / mean.shape[:-2].numel())

    def move(self, best: Tensor, share: float) -> None:
        """Take a natural-gradient step, `share` of the way to the pseudo-data that `best` holds."""
        precision, shift = best.tensor_split([len(best)], 1)
        self.precision, self.shift = self.precision.lerp(precision, share), self.shift.lerp(shift, share)


def check_output(outputs: Sequence[Output], likelihood: Likelihood, dtype: torch.dtype) -> None:
    """Refuse output layers that do not have the likelihood's number of functions, or rows in another precision."""
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype={dtype!r} is not an option. Choose torch.float64 or torch.float32.")
    if (count := sum(len(layer.level) for layer in outputs)) != likelihood.n_latent:
        raise ValueError(
            f"output has {count} function(s), but {type(likelihood).__name__} needs {likelihood.n_latent}. "
            f"Pass OutputLayer(..., n_outputs={likelihood.n_latent})."
        )


class _Evidence(torch.autograd.Function):
    """log N(r; 0, C) with C = K + diag(noise). Its gradient in C is (ααᵀ − C⁻¹) / 2, where α = C⁻¹ r."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
        work = matrix.new_empty(matrix.shape)
        linalg.factorize_in_place(lambda out: out.copy_(matrix).diagonal().add_(noise), work)
        factor = linalg.Factor(work)
        whitened = factor.solve(residual[:, None])
        density = gaussian_log_density(whitened[:, 0], factor.diagonal)
        if any(ctx.needs_input_grad):
            alpha = factor.solve_transposed(whitened)[:, 0]
            linalg.invert_in_place(work)
            ctx.save_for_backward(work.addr_(alpha, alpha, beta=-0.5, alpha=0.5))
        return density

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        slope = ctx.saved_tensors[0] * grad
        return slope, slope.diagonal(), None
