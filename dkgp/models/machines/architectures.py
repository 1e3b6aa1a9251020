"""The standard machines, built to suit data."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import infinite, kernels
from dkgp.data import Dataset
from dkgp.gp.start import function_size, variational_gp
from dkgp.graphs import Graph
from dkgp.kernels.gram_form import layer_kernel, leaves
from dkgp.kernels.summary import Column, DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.models.machines.convolution import ConvLayer, PatchLayer, PoolLayer
from dkgp.models.machines.graph import GraphConvLayer, NodeLayer
from dkgp.models.machines.kernel import Inputs, LimitKernel
from dkgp.models.machines.layers import GramLayer, KernelLayer, MachineLayer, NormLayer, SkipLayer
from dkgp.models.machines.model import DeepKernelMachine
from dkgp.models.machines.output import FreeOutputLayer
from dkgp.models.processes.layers import InputLayer
from dkgp.models.processes.output import OutputLayer
from dkgp.models.processes.start import coarse_to_fine

# Without a bias, an angular kernel's functions could only grow in proportion to the input (Milsom et al. 2023).
_BIAS = 0.1
_SAMPLED_IMAGES = 512
# The graph convolutions in a block, which are as many as a resnet's.
CONVOLUTIONS = 2
_POWER_STEPS = 4
# A stronger regularisation holds a Gram matrix too near its kernel for decorrelated features to be a good start.
_WEAK = 1.0


def _own_copy(kernel: gpytorch.kernels.Kernel) -> gpytorch.kernels.Kernel:
    kernel = layer_kernel(kernel)
    for part in leaves(kernel):
        if isinstance(part, kernels.ArcCosine) and part.bias is None:
            part.bias = _BIAS
    return kernel


def dense(
    rows: Dataset,
    likelihood: Likelihood,
    regularizations: Sequence[float],
    inducing: Tensor | int,
    kernel: gpytorch.kernels.Kernel | None,
    columns: Sequence[Column],
    standardize: bool,
    gram_options: dict[str, Any],
    **budget: Any,
) -> DeepKernelMachine:
    """Build a machine with a kernel and a Gram layer for each regularisation. It starts at its fitted NNGP."""
    sign = rows.orientation()
    rows, inducing = rows._replace(x=rows.x * sign), inducing * sign if isinstance(inducing, Tensor) else inducing
    data = DataSummary.of(*rows[:3], columns)
    center, scale = (data.center, data.scale) if standardize else (0 * data.center, torch.ones_like(data.scale))
    hidden, last = (_own_copy(kernel or default) for default in (kernels.RBF(), kernels.Matern()))
    unit = scale * math.sqrt(data.dimension)
    limit = LimitKernel(InputLayer(rows.x[:1], unit, center), [*[hidden] * len(regularizations), last])
    plain = variational_gp(*rows, likelihood=likelihood, kernel=limit, inducing=inducing, columns=columns, **budget)
    (found,) = plain.latents
    unit = unit * found.kernel.lengthscale.detach()[0]
    points = found.points[coarse_to_fine((found.points - center) / unit)]
    inputs, size = InputLayer(points * sign, unit * sign, center * sign), len(points)
    layers = [
        layer for weight in regularizations for layer in (KernelLayer(hidden), GramLayer(size, weight, **gram_options))
    ]
    output = OutputLayer(size, len(found.means), last, found.prior_mean(rows.x[:1])[0], found.kernel.variance.sqrt())
    first = next(iter(regularizations), math.inf)
    model = DeepKernelMachine(inputs, layers, output, plain.likelihood, n_rows=len(rows.x), column_regularization=first)
    return model.to(rows.x.device)


def check_images(shape: Sequence[int], stages: int) -> None:
    """Refuse rows that are not images, or are too small to be halved between each stage and the next."""
    if len(shape) not in (2, 3):
        kind = "a table" if len(shape) == 1 else f"made of rows of shape {tuple(shape)}"
        raise ValueError(
            f"architecture='resnet' takes images (n, channels, height, width), but X is {kind}. "
            "Reshape it, or use architecture='dense'."
        )
    if (side := min(shape[-2:])) < 2 ** (stages - 1):
        raise ValueError(
            f"X's images are {shape[-2]} by {shape[-1]}, but depth={stages} halves them {stages - 1} time(s). "
            f"Pass depth={side.bit_length()} or less, or larger images."
        )


def resnet(
    rows: Dataset,
    likelihood: Likelihood,
    regularizations: Sequence[float],
    sizes: Sequence[int],
    blocks: int,
    kernel: gpytorch.kernels.Kernel | None,
    standardize: bool,
    gram_options: dict[str, Any],
) -> DeepKernelMachine:
    """Build stages of residual blocks (He, Zhang, Ren & Sun 2016), with a regularisation and a size for each."""
    check_images(rows.x.shape[1:], len(sizes))
    nonlinearity = _own_copy(kernel or kernels.NormalizedGaussian(bias=0.0)).requires_grad_(kernel is not None)

    def gram(size: int, weight: float) -> GramLayer:
        return GramLayer(size, weight, decorrelate=weight <= _WEAK, normalize=True, **gram_options)

    def unit(before: int, after: int, stride: int, weight: float) -> list[MachineLayer]:
        return [KernelLayer(nonlinearity), ConvLayer(before, after, 3, stride), gram(after, weight)]

    layers: list[MachineLayer] = [NormLayer()]
    before = sizes[0]
    for stage, (size, weight) in enumerate(zip(sizes, regularizations, strict=True)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            shortcut = [ConvLayer(before, size, 1, stride)] if stride > 1 else []
            layers.append(SkipLayer([*unit(before, size, stride, weight), *unit(size, size, 1, weight)], shortcut))
            before = size
    # One bias is enough to keep the function from only scaling with the image, and it is cheapest at the end.
    last = nonlinearity if kernel else kernels.NormalizedGaussian(bias=1.0).requires_grad_(False)
    layers += [KernelLayer(last), PoolLayer(), gram(before, regularizations[-1])]
    return _under_linear_output(_patches(rows.x, sizes[0], standardize), layers, before, rows, likelihood)


def _under_linear_output(
    inputs: Inputs, layers: list[MachineLayer], size: int, rows: Dataset, likelihood: Likelihood
) -> DeepKernelMachine:
    """Build the machine whose functions are linear in the last layer's features, at its `size` inducing points."""
    scale = function_size(likelihood, rows.y, rows.weights)
    if likelihood.is_classifier:
        level = likelihood.base_rates(rows.y, rows.weights)
    else:
        level = location_and_scale(rows.y, rows.weights)[0]
        if likelihood.is_gaussian and likelihood.is_learned:
            likelihood = Gaussian(0.3 * scale**2, learned=True, floor=1e-8 * scale**2)
    output = FreeOutputLayer(size, likelihood.n_latent, kernels.Linear(), level, 2 * scale)
    return DeepKernelMachine(inputs, layers, output, copy.deepcopy(likelihood), n_rows=len(rows.x)).to(rows.x.device)


def _patches(images: Tensor, count: int, standardize: bool) -> PatchLayer:
    """Patches from random images, each with a little noise, since many of an image's patches are equal and blank."""
    sample = images[torch.randperm(len(images))[:_SAMPLED_IMAGES]].double()
    sample = sample[:, None] if sample.ndim == 3 else sample
    center, spread = sample.mean((0, 2, 3)), sample.std((0, 2, 3), correction=0)
    spread = torch.where(spread > 0, spread, 1.0)
    padded = torch.nn.functional.pad(sample[:count], [1] * 4, mode="replicate")
    windows = torch.nn.functional.unfold(padded, 3).mT.reshape(-1, sample.shape[1], 3, 3)
    picks = torch.multinomial(windows.var((2, 3)).sum(1) + 1e-9 * spread.square().sum(), count, replacement=True)
    patches = windows[picks] + 0.3 * spread[:, None, None] * torch.randn_like(windows[picks])
    return PatchLayer(patches, *((center, spread) if standardize else ()))


def on_graph(
    rows: Dataset,
    likelihood: Likelihood,
    regularizations: Sequence[float],
    graph: Graph,
    size: int,
    blocks: int,
    kernel: gpytorch.kernels.Kernel | None,
    standardize: bool,
    gram_options: dict[str, Any],
) -> DeepKernelMachine:
    """Build stages of graph convolutions on `size` inducing points, with a regularisation for each stage."""

    def nonlinearity(bias: float) -> KernelLayer:
        return KernelLayer(_own_copy(kernel) if kernel else kernels.ArcCosine(bias=bias).requires_grad_(False))

    def gram(weight: float) -> GramLayer:
        return GramLayer(size, weight, normalize=True, **gram_options)

    layers: list[MachineLayer] = [nonlinearity(_BIAS)]
    for weight in regularizations:
        for _ in range(CONVOLUTIONS * blocks):
            layers += [GraphConvLayer(graph, size), gram(weight), nonlinearity(0.0)]
    layers.append(gram(regularizations[-1]))
    inputs = NodeLayer(graph, _inducing_features(graph, size, standardize), standardize)
    return _under_linear_output(inputs, layers, size, rows, likelihood)


def _inducing_features(graph: Graph, count: int, standardize: bool) -> Tensor:
    """Random nodes' features, each with a little noise, since many are equal.

    So few points see little of wide features, so they are turned into the span of the neighbourhoods' main directions.
    """
    x = graph._inputs(standardize, torch.device("cpu"))
    points = x[torch.randint(len(x), (count,))]
    points += 0.3 * (points.square().mean().sqrt() or 1.0) * torch.randn_like(points)
    basis = points.T
    for _ in range(_POWER_STEPS):
        basis = torch.linalg.qr(x.T @ graph._adjacency.times(graph._adjacency.times(x @ basis)))[0]
    turned = points @ basis @ basis.T
    return turned * (points.norm() / turned.norm())


def graph_limit(graph: Graph, blocks: int) -> kernels.NNGP:
    """Return the NNGP kernel of `on_graph`'s default layers, with that many blocks in all, up to a factor."""
    convolution = infinite.Residual([infinite.Aggregate(), infinite.Dense()], infinite.Dense())
    hidden = [convolution, infinite.ReLU()] * (CONVOLUTIONS * blocks)
    first = infinite.Dense(bias_std=math.sqrt(_BIAS))
    return kernels.NNGP(infinite.Sequential(first, infinite.ReLU(), *hidden, infinite.Dense()), graph=graph)
