"""The input layer, and what the hidden layers of all deep kernel processes share.

With L Lᵀ = K_ii, a hidden layer draws its inducing rows as L Y. A data point then follows the prior given those:
with w = L⁻¹ k_it and s = k_t − ‖w‖², its row is wᵀY plus √s times noise. Priors differ in the laws of Y and that noise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dkgp import linalg
from dkgp._checks import as_float64, check_count, check_finite
from dkgp._state import generator_from, own_generator, standard_normal
from dkgp.gram import Blocks, Features, distance
from dkgp.gram.wishart import normal
from dkgp.kernels.gram_form import between, layer_kernel, leaves, own
from dkgp.models.limits import require_layer
from dkgp.models.processes.projection import project

# The share of a kernel's diagonal that is always added to it, by the precision of the data rows.
JITTER = {torch.float64: 1e-7, torch.float32: 1e-4}
# Scaled inputs stop here, so that their squares stay finite.
_FARTHEST = 1e100
WAVES = 16


class InputLayer(nn.Module):
    """Scales each column by its ARD lengthscale, and holds the inducing points, which pass through every layer.

    Args:
        points: Where the inducing points start, `(M, d)`, in the caller's units.
        lengthscale: Where the columns' lengthscales start: one number, or one for each.
        center: The origin of the inputs. By default the mean of the points.
    """

    center: Tensor
    unit: Tensor

    def __init__(self, points: Tensor, lengthscale: Any = 1.0, center: Any = None) -> None:
        super().__init__()
        points = as_float64("points", points).detach()
        if points.ndim != 2 or not points.numel():
            raise ValueError(f"points must be (rows, columns), with at least one of each, not {tuple(points.shape)}.")
        check_finite("points", points)
        center = points.mean(0) if center is None else center
        for name, label, given in ("center", "center", center), ("unit", "lengthscale", lengthscale):
            values = as_float64(label, given, points.device).detach().flatten()
            if len(values) not in (1, points.shape[1]) or not values.isfinite().all():
                raise ValueError(f"{label} must be one finite number, or one for each of {points.shape[1]} columns.")
            self.register_buffer(name, values.expand(points.shape[1]).clone())
        if not self.unit.all():
            raise ValueError("lengthscale must not be 0.")
        self.raw_points = nn.Parameter((points - self.center) / self.unit)
        self.raw_lengthscale = nn.Parameter(torch.zeros_like(self.unit))

    @property
    def points(self) -> Tensor:
        """The inducing points in the caller's units."""
        return self.center + self.unit * self.raw_points

    @property
    def lengthscale(self) -> Tensor:
        """The columns' lengthscales in the caller's units."""
        return self.unit.abs() * self.raw_lengthscale.exp()

    @property
    def spacing(self) -> float:
        """The typical distance from an inducing point to the nearest other, along one column of `raw_points`."""
        points = self.raw_points.detach()
        nearest = distance(points, points).fill_diagonal_(math.inf).amin(1).median().nan_to_num(posinf=1).item()
        return nearest / math.sqrt(max(1, int(points.any(0).sum())))

    def forward(self, x: Tensor) -> Features:
        """Return the scaled inducing points, and the scaled rows of `x` `(..., n, d)`."""
        shrink = (-self.raw_lengthscale).exp()
        return Features(self.raw_points * shrink, ((x - self.center) / self.unit).clamp(-_FARTHEST, _FARTHEST) * shrink)


class Draw(NamedTuple):
    """n draws of a layer's inducing rows.

    Attributes:
        whitened: Y, `(1 + n, M, r)`. The first entry has all the randomness left out.
        kl: The divergence of the posterior from the prior given the layer below, `(n,)` or `()`.
        log_ratio: Computes log p − log q `(n,)` at the draws. Its mean is `−kl`.
    """

    whitened: Tensor
    kl: Tensor
    log_ratio: Callable[[], Tensor]


class Scatter(NamedTuple):
    """The noise of data rows, for s = 1.

    Attributes:
        shared: The part along the inducing rows' coordinates, `(n, rows, r)`.
        private: The length `(n, rows)`, or if tied `(n, 1)`, of any part at right angles to all the inducing rows.
    """

    shared: Tensor
    private: Tensor | None = None


class HiddenLayer(nn.Module, ABC):
    """A kernel, a prior over Gram matrices around it, and a posterior for the inducing points' block.

    Attributes:
        kernel: What it applies to the layer below.
        jitter: The largest share of the diagonal that a factorisation has needed beyond the usual one.
    """

    jitter: Tensor

    def __init__(self, n_inducing: int, kernel: gpytorch.kernels.Kernel | None) -> None:
        super().__init__()
        self.n_inducing, self.kernel = check_count("n_inducing", n_inducing), layer_kernel(kernel)
        require_layer(type(self).__name__, 8 * self.n_inducing**2, n_inducing=n_inducing)
        self.register_buffer("jitter", torch.zeros((), dtype=torch.float64))
        if len(parts := leaves(self.kernel)) == 1:  # it would only trade off against the next lengthscale
            parts[0].raw_variance.requires_grad_(False)

    @abstractmethod
    def draw(self, lower: Tensor, n: int) -> Draw:
        """Draw the inducing rows from the variational posterior.

        Args:
            lower: The kernel's Cholesky factor L `(M, M)`, or the typical one and n others `(1 + n, M, M)`.
            n: The number of draws.
        """

    @abstractmethod
    def scatter(self, whitened: Tensor, rows: int, tied: bool = False) -> Scatter:
        """Draw the noise of the data rows, given the inducing rows.

        Args:
            whitened: n draws of the whitened inducing rows Y, `(n, M, r)`.
            rows: The number of data rows.
            tied: Whether the rows of a draw share its random scale.
        """

    @abstractmethod
    def prior(self, size: int, n: int) -> Tensor:
        """Return `n` draws `(n, size, r)` from the prior of the whitened rows Y, for any number of points `size`."""

    @abstractmethod
    def start(self, lower: Tensor, rows: Tensor, precision: Tensor) -> None:
        """Start the posterior near the prior, given a noisy observation of the inducing rows.

        Args:
            lower: The kernel's Cholesky factor L, `(M, M)`.
            rows: The observed rows, `(M, r)`.
            precision: The precision `(M, M)` with which each of their columns is observed.
        """

    def paces(self) -> dict[nn.Parameter, float]:
        """Return multiples of the step size for those parameters that need their own."""
        return {}

    def factor(self, inputs: Features) -> tuple[Tensor, Tensor]:
        """Return the kernel's factor L for `draw` at the features `inputs`, and L⁻¹ without the typical one."""
        points = inputs.inducing if inputs.typical is None else torch.cat([inputs.typical[None], inputs.inducing])
        matrix = with_jitter(self.kernel, points, JITTER[inputs.data.dtype])
        lower, whiten, more = linalg.cholesky_and_inverse(matrix)
        self.jitter = torch.maximum(self.jitter, (more / matrix.detach().diagonal(dim1=-2, dim2=-1)).max())
        return lower, whiten if inputs.typical is None else whiten[1:]

    def frequencies(self, columns: int, n: int) -> Tensor:
        """Draw `n` sets of frequencies `(n, columns, J)`, whose random Fourier features turn over a lengthscale."""
        # A stream of their own keeps an added column, such as a constant one, from changing any other draw.
        first, generator = leaves(self.kernel)[0], generator_from("seed", own_generator() or torch.default_generator)
        drawn = standard_normal(columns, n, WAVES, like=self.jitter, generator=generator).movedim(1, 0)
        return drawn / first.lengthscale.detach() if "lengthscale" in first.declared else drawn

    def forward(self, inputs: Features, n: int, smooth: bool = False) -> tuple[Features, Tensor]:
        """Draw this layer's features. Each data row has its exact law.

        Args:
            inputs: The features of the layer below.
            n: The number of draws: one for each of the layer below.
            smooth: Whether close data rows are alike given the inducing rows. Otherwise they are independent.

        Returns:
            The features, and the posterior's KL divergence from the prior, `(n,)` or `()`.
        """
        lower, whiten = self.factor(inputs)
        draw = self.draw(lower, n)
        inducing, whitened, data = lower @ draw.whitened, draw.whitened[1:], inputs.data
        mean, spread = conditional(self.kernel, inputs, whiten, whitened)
        basis = waves(data.detach(), self.frequencies(data.shape[-1], n).to(data)) if smooth else None
        noise = self.scatter(whitened.to(data), 2 * WAVES if smooth else data.shape[-2], tied=smooth)
        rows = scattered(mean, spread, noise, basis)
        inducing = padded(inducing, rows)
        return Features(inducing[1:], rows, inducing[0]), draw.kl


def with_jitter(kernel: gpytorch.kernels.Kernel, points: Tensor, share: float) -> Tensor:
    """Return K_ii with that share of its mean diagonal added."""
    matrix = between(kernel, points, points)
    return matrix + identity(matrix) * (share * level(kernel, points)[..., None])


def jittered(kernel: Blocks) -> Tensor:
    """Return a kernel's inducing block with the jitter that suits the precision of its data rows."""
    return kernel.ii + identity(kernel.ii) * (JITTER[kernel.ti.dtype] * kernel.ii.diagonal().mean() + 1e-30)


def level(kernel: gpytorch.kernels.Kernel, points: Tensor) -> Tensor:
    """Return the mean of the kernel's diagonal at the points, as something that broadcasts to `(..., 1)`."""
    diagonal = own(kernel, points)
    return diagonal.mean(-1, keepdim=True) + 1e-30 if diagonal.ndim else diagonal


def conditional(
    kernel: gpytorch.kernels.Kernel, inputs: Features, whiten: Tensor, whitened: Tensor, twice: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the data rows' mean wᵀY `(n, N, r)`, and √s `(..., N, 1)`, given L⁻¹ and Y. For `twice`, see `project`."""
    data = inputs.data
    mean, explained = project(kernel, data, inputs.inducing, whiten, whitened, twice)
    least = JITTER[data.dtype] * level(kernel, inputs.inducing).to(data)
    return mean, ((own(kernel, data) - explained).clamp_min(0) + least).sqrt()[..., None]


def waves(rows: Tensor, frequencies: Tensor) -> Tensor:
    """Return random Fourier features: unit vectors `(..., N, 2J)` that turn smoothly with the rows, for J frequencies.

    Their product with standard normal weights is standard normal at each row, and alike at nearby rows.
    """
    phases = rows @ frequencies
    return torch.cat([phases.cos(), phases.sin()], -1) / math.sqrt(frequencies.shape[-1])


def scattered(mean: Tensor, spread: Tensor, noise: Scatter, basis: Tensor | None = None) -> Tensor:
    """Return data rows from noise for each row, or from noise for each entry of a basis of `waves`."""
    rows = torch.addcmul(mean, spread, noise.shared if basis is None else basis @ noise.shared)
    if noise.private is None:
        return rows
    private = spread * noise.private[..., None]
    return torch.cat([rows, private if basis is None else private * basis], -1)


def padded(inducing: Tensor, like: Tensor) -> Tensor:
    """Pad inducing rows with zeros for the private coordinates of data rows."""
    missing = like.shape[-1] - inducing.shape[-1]
    return pad(inducing, (0, missing)) if missing else inducing


def identity(like: Tensor) -> Tensor:
    """Return the identity matrix with as many rows as these matrices."""
    return torch.eye(like.shape[-2], dtype=like.dtype, device=like.device)


def log_diagonal(matrix: Tensor) -> Tensor:
    """Return the log determinant of a triangular matrix."""
    return matrix.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def noise_after_zero(n: int, *shape: int, like: Tensor) -> Tensor:
    """Return standard normal draws `(1 + n, *shape)` whose first entry is zero."""
    noise = normal(1 + n, *shape, like=like)
    noise[0] = 0
    return noise


def from_typical(lower: Tensor, matrix: Tensor) -> Tensor:
    """Return L⁻¹ V, for a parameter V that is stored whitened by the typical L, where its entries are of one size."""
    return matrix if lower.ndim == 2 else torch.linalg.solve_triangular(lower, lower[0] @ matrix, upper=False)
