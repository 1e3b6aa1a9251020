"""Where a deep kernel process starts: at a fitted plain GP, with hidden layers that pass the inputs on."""

import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import kernels, linalg
from dkgp._checks import check_choice, check_count
from dkgp._state import differentiating, seeded
from dkgp.data import Dataset
from dkgp.gp.start import function_size, variational_gp
from dkgp.gp.variational import Latents, VariationalGP, Weights
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.gram_form import between, blank, gram_kernel, leaves, own, rescaled
from dkgp.kernels.summary import Column, DataSummary
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.limits import require_process, require_width
from dkgp.models.processes.global_inducing import GPLayer
from dkgp.models.processes.inverse_wishart import InverseWishartLayer
from dkgp.models.processes.layers import JITTER, HiddenLayer, InputLayer, identity, with_jitter
from dkgp.models.processes.model import DeepKernelProcess
from dkgp.models.processes.output import OutputLayer
from dkgp.models.processes.wishart import APPROXIMATIONS, WishartLayer

PRIORS = ["wishart", "inverse_wishart", "gp"]
_WIDEST, _SOME = 32, 4096
# The hidden kernels' first lengthscale, as a multiple of the data's radius. A longer one passes the inputs on more
# faithfully, and a shorter one bends more easily. It is the first of these whose blur is a small share of the noise.
_REACHES, _BLUR = (1.5, 2.5, 4.0, 7.0, 12.0), 0.3
# An inducing point adds nothing if a kernel this many times rougher leaves it this share of its variance.
_ROUGHER, _EXPLAINED = 3.0, 1e-6


def check_architecture(prior: Any, depth: Any, width: Any, n_inducing: Any, approximation: Any, kernel: Any) -> None:
    """Refuse bad values of the options that describe the layers."""
    check_choice("prior", prior, PRIORS)
    check_choice("approximation", approximation, APPROXIMATIONS)
    check_count("depth", depth)
    check_count("n_inducing", n_inducing)
    if width is not None:
        check_count("width", width)
    if kernel is not None:
        gram_kernel(kernel)


@differentiating()
def deep_kernel_process(
    x: Tensor,
    y: Tensor,
    weights: Tensor | None = None,
    noise_variance: Tensor | None = None,
    *,
    prior: str = "wishart",
    depth: int = 3,
    width: int | None = None,
    inducing: Tensor | int = 100,
    approximation: str = "ab-gw",
    kernel: gpytorch.kernels.Kernel | None = None,
    likelihood: Likelihood | None = None,
    n_rows: int | None = None,
    n_samples: int = 4,
    exact: bool = False,
    dtype: torch.dtype = torch.float64,
    columns: Sequence[Column] | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    seed: int = 0,
) -> DeepKernelProcess:
    """Build a `DeepKernelProcess` that is ready to train. The rows may be a random sample of a larger stream.

    A plain GP is fitted first, to a subset. It gives the columns' lengthscales, the noise and the output kernel.

    Args:
        x: Inputs `(n, d)`.
        y: Targets `(n,)`; class indices for a classifier.
        weights: Row weights `(n,)`.
        noise_variance: The rows' known noise variances, for a Gaussian likelihood.
        prior: As for `DeepKernelProcessRegressor`.
        depth: As for `DeepKernelProcessRegressor`.
        width: As for `DeepKernelProcessRegressor`.
        inducing: Where the inducing points start, or the most to choose among the rows.
        approximation: As for `DeepKernelProcessRegressor`.
        kernel: As for `DeepKernelProcessRegressor`.
        likelihood: One of `dkgp.likelihoods`; Gaussian by default. It is copied.
        n_rows: The number of rows in the whole data, if these are a sample.
        n_samples: As for `DeepKernelProcess`.
        exact: As for `DeepKernelProcess`.
        dtype: As for `DeepKernelProcess`.
        columns: As for `ExactGP.for_data`.
        max_iter: The most steps of the plain GP's fit.
        max_time: Its budget in seconds.
        seed: Chooses the subset and the points.
    """
    n_inducing = len(inducing) if isinstance(inducing, Tensor) else inducing
    check_architecture(prior, depth, width, n_inducing, approximation, kernel)
    rows, given = Dataset.of(x, y, weights, noise_variance), None if kernel is None else gram_kernel(kernel)
    sign = rows.orientation()
    turned = rows._replace(x=rows.x * sign)
    plain = variational_gp(
        *turned,
        likelihood=likelihood,
        kernel=given,
        inducing=inducing.to(sign) * sign if isinstance(inducing, Tensor) else inducing,
        columns=columns,
        max_iter=max_iter,
        max_time=max_time,
        seed=seed,
    )
    with torch.no_grad(), seeded(seed):
        data, first, n_rows = DataSummary.of(*turned[:3], columns), plain.latents[0], n_rows or len(rows.x)
        lengths, hidden_kernel = _lengthscales(first.kernel, data), blank(given or kernels.RBF()).to(sign.device)
        points, some = ((part - data.center) / lengths for part in (first.points, data.x[:: 1 + len(x) // _SOME]))
        radius = (data.weights @ ((data.x - data.center) / lengths).square().sum(1) / data.weights.sum()).sqrt().item()
        sharpness = _sharpness(plain, turned) / min(radius or 1.0, 1.0) ** 2
        stretch = _stretch(hidden_kernel, points, some, radius, sharpness) if data.varies.any() and depth > 1 else 1.0
        order = coarse_to_fine(points)
        if exact and not isinstance(inducing, Tensor):
            order = _thinned(hidden_kernel, points / stretch, order)
        inputs = InputLayer(first.points[order] * sign, lengths * stretch * sign, data.center * sign)
        size, width = len(order), width or max(1, min(_WIDEST, int(data.varies.sum())))
        require_process(depth - 1, size, width if prior == "gp" else min(width, size), 1, 0, sign.device)
        require_width(size, width * (depth > 1 and prior != "inverse_wishart"), sign.device)
        hidden = [_layer(prior, size, width, hidden_kernel, approximation).to(sign.device) for _ in range(depth - 1)]
        outputs = [_output(group, size, stretch, turned.x[:512]) for group in plain.latents]
        model = DeepKernelProcess(
            inputs, hidden, outputs, plain.likelihood, n_rows=n_rows, n_samples=n_samples, exact=exact, dtype=dtype
        )
        precision = sharpness * stretch**2 * rows.weights.sum().item() * n_rows / len(rows.x) / size
        model.start(rows.x, precision**-0.5, _guide(first, order) * (radius / stretch))
        model.settle(*rows.take(slice(None, None, 1 + len(rows.x) // _SOME)).tensors, passes=1, deadline=0)
    return model


def _lengthscales(kernel: gpytorch.kernels.Kernel, data: DataSummary) -> Tensor:
    """Return the ARD lengthscales of the first part of the kernel that has any, or else typical ones."""
    found = (part.lengthscale[0] for part in leaves(kernel) if "lengthscale" in part.declared)
    return next(found, data.scale * math.sqrt(data.dimension)).expand_as(data.scale)


def _guide(plain: Latents, order: Tensor) -> Tensor:
    """Return the plain GP's functions at the inducing points, with a total variance of 1: its best few features."""
    values = (plain.lower @ Weights.of(plain.sites).mean.T)[order]
    return values / (values.var(0, correction=0).sum().sqrt() + 1e-300)


def _sharpness(plain: VariationalGP, rows: Dataset) -> float:
    """The curvature of a row's log likelihood in its input, if the function changes by its size over a unit length."""
    likelihood, size = plain.likelihood, function_size(plain.likelihood, rows.y, rows.weights, rows.noise)
    mean = torch.cat([group.prior_mean(rows.x) for group in plain.latents], 1)
    noise = likelihood.noise(rows.x) if rows.noise is None else rows.noise
    if noise is not None and likelihood.is_gaussian:
        noise = noise + 1e-7 * size**2
    beliefs = Beliefs(rows.y, mean, torch.zeros_like(mean), noise)
    return (rows.weights @ likelihood.newton(beliefs)[1][:, 0] / rows.weights.sum()).item() * size**2


def _stretch(kernel: gpytorch.kernels.Kernel, points: Tensor, rows: Tensor, radius: float, sharpness: float) -> float:
    """Return how many of the plain GP's lengthscales make one of the hidden kernels'."""
    blurs = []
    for reach in _REACHES:
        near, few = points / (reach * radius), rows / (reach * radius)
        whiten = linalg.cholesky_and_inverse(with_jitter(kernel, near, JITTER[points.dtype]))[1]
        missed = own(kernel, few) - (between(kernel, few, near) @ whiten.T).square().sum(1)
        blurs.append(missed.mean().item() * sharpness * (reach * radius) ** 2)
    enough = max(_BLUR, 1.3 * min(blurs))
    return radius * next(reach for reach, blur in zip(_REACHES, blurs, strict=True) if blur <= enough)


def coarse_to_fine(points: Tensor) -> Tensor:
    """Return a farthest-point order: from the origin outwards, each as far as can be from those before it.

    The first few then carry the broad shape of a layer, which keeps its Cholesky factor steady as they move.
    """
    gaps = torch.cdist(points, points)
    order = [int(points.square().sum(1).argmin())]
    nearest = gaps[order[0]].clone()
    for _ in range(len(points) - 1):
        nearest[order[-1]] = -1
        order.append(int((nearest >= nearest.max() * (1 - 1e-9)).int().argmax()))
        nearest = torch.minimum(nearest, gaps[order[-1]])
    return torch.tensor(order, device=points.device)


def _thinned(kernel: gpytorch.kernels.Kernel, points: Tensor, index: Tensor) -> Tensor:
    """Cut an order of the points where later ones would add nothing even to a much rougher kernel."""
    matrix = between(kernel, points[index] * _ROUGHER, points[index] * _ROUGHER)
    matrix = matrix / matrix.diagonal().mean().clamp_min(1e-30)
    pivots = torch.linalg.cholesky(matrix + _EXPLAINED / 10 * identity(matrix)).diagonal().square()
    return index[: 1 + int((pivots > _EXPLAINED).nonzero().max())] if (pivots > _EXPLAINED).any() else index[:1]


def _layer(prior: str, size: int, width: int, kernel: gpytorch.kernels.Kernel, approximation: str) -> HiddenLayer:
    if prior == "inverse_wishart":
        return InverseWishartLayer(size, kernel)
    return GPLayer(size, width, kernel) if prior == "gp" else WishartLayer(size, width, kernel, approximation)


def _output(plain: Latents, size: int, stretch: float, x: Tensor) -> OutputLayer:
    """Return an output layer with the plain GP's kernel, for inputs that are `stretch` times closer together."""
    scale = diagonal(plain.kernel, x).mean().sqrt()
    kernel = rescaled(blank(plain.kernel), 1 / stretch, 1.0)
    return OutputLayer(size, len(plain.means), kernel, plain.prior_mean(x[:1])[0], scale).to(x.device)
