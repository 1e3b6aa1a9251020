"""A deep kernel machine: layers, a likelihood, and their objective."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.data import Dataset
from dkgp.gp.variational import read_batch
from dkgp.gram import Blocks
from dkgp.kernels import DeepKernel
from dkgp.kernels.gram_form import on_blocks
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.machines.convolution import ConvLayer, PatchLayer, augmented
from dkgp.models.machines.final import FinalGP
from dkgp.models.machines.graph import GraphConvLayer, NodeFeatures, NodeLayer
from dkgp.models.machines.kernel import (
    GraphMachineKernel,
    InducingFeatures,
    Inputs,
    LowRankPlusDiagonal,
    MachineKernel,
    Stage,
    first_blocks,
)
from dkgp.models.machines.layers import (
    GramLayer,
    KernelLayer,
    MachineLayer,
    check_layers,
    check_points,
    check_regularization,
    run,
)
from dkgp.models.processes.layers import InputLayer
from dkgp.models.processes.output import Output, OutputLayer, check_output
from dkgp.predictive import Posterior
from dkgp.training import FitContext

AUGMENTATIONS = [False, True, "crop", "flip"]
_LEAST_NOISE = 1e-7
# The numbers in the inputs that are evaluated at once.
_AT_ONCE = 2**16
_NATURAL_SHARE = 0.2
# With fewer rows than this, the many parameters of a dense machine slow down, so that the few of its columns lead.
_MANY_ROWS, _SLOWEST, _COLUMN_PACE = 8000, 0.1, 6.0
# With fewer rows than this for each feature, a graph machine slows down, or it would learn them by heart.
_ROWS_PER_FEATURE = 20


class DeepKernelMachine(nn.Module):
    """Layers whose Gram matrices are learned, with a GP on the last. Fit it with `dkgp.train`.

    A batch is `(x, y)` in the caller's units, optionally followed by weights and known noise variances.

    Args:
        inputs: An `InputLayer` for rows, or a `PatchLayer` for images.
        layers: The hidden layers. For images they include a `PoolLayer`.
        output: An `OutputLayer` or a `FreeOutputLayer`, with an output for each of the likelihood's functions.
        likelihood: One of `dkgp.likelihoods`; Gaussian with a learned variance by default.
        n_rows: The number of rows in the whole data, by which a minibatch is scaled up.
        column_regularization: The λ with which an `InputLayer`'s lengthscales are held to where they start. They make a
            Gram layer on the linear kernel that can only scale each column.
        augment: Train on images that are shifted (`"crop"`), mirrored (`"flip"`), or both (`True`).
        dtype: The precision of the data blocks. Those of the inducing points are always float64.

    Attributes:
        rotate: Whether to train with SOAP (Adam in the eigenbases of each matrix's gradients), which pays on many rows.

    Example:
        >>> import torch, dkgp
        >>> from dkgp import models
        >>> x = torch.linspace(-2, 2, 50, dtype=torch.float64)[:, None]
        >>> inputs, output = models.InputLayer(x[::5]), models.OutputLayer(10)
        >>> hidden = [models.KernelLayer(), models.GramLayer(10)]
        >>> model = models.DeepKernelMachine(inputs, hidden, output, n_rows=50)
        >>> history = dkgp.train(model, (x, x[:, 0].sign()), max_iter=20)
        >>> model.kernel(x)(x[:3]).shape
        torch.Size([3, 3])
    """

    optimizer, warm_up, recoveries, clip = "adam", 20, 5, 3.0

    def __init__(
        self,
        inputs: Inputs,
        layers: Sequence[MachineLayer],
        output: Output,
        likelihood: Likelihood | None = None,
        *,
        n_rows: int,
        column_regularization: float = math.inf,
        augment: bool | str = False,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        likelihood = likelihood or Gaussian()
        if not isinstance(inputs, Inputs):
            raise TypeError(f"inputs must be an InputLayer or a PatchLayer, not {inputs!r}.")
        if not isinstance(output, Output):
            raise TypeError(f"output must be an OutputLayer or a FreeOutputLayer, not {output!r}.")
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood must be an object from dkgp.likelihoods, not {likelihood!r}.")
        check_choice("augment", augment, AUGMENTATIONS if isinstance(inputs, PatchLayer) else [False])
        check_output([output], likelihood, dtype)
        self.inputs, self.layers = inputs, check_layers("layers", layers)
        self.output, self.likelihood = output, likelihood
        self.n_rows, self.augment, self.precision, self.rotate = check_count("n_rows", n_rows), augment, dtype, False

        self.column_regularization = check_regularization(column_regularization)
        if isinstance(inputs, InputLayer):
            inputs.raw_lengthscale.requires_grad_(math.isfinite(column_regularization))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameters by step size, for `dkgp.train`."""
        factors = [layer.raw_factor for layer in self.modules() if isinstance(layer, GramLayer)]
        mixers = [layer.mixing for layer in self.modules() if isinstance(layer, ConvLayer | GraphConvLayer)]
        groups: list[dict[str, Any]] = [{"params": factors + mixers, "rotate": self.rotate}]
        if isinstance(inputs := self.inputs, InputLayer):
            groups[0]["pace"] = pace = min(1.0, max(_SLOWEST, self.n_rows / _MANY_ROWS))
            groups.append({"params": [inputs.raw_points], "pace": pace * inputs.spacing})
            groups.append({"params": [inputs.raw_lengthscale], "pace": _COLUMN_PACE})
        if isinstance(inputs, NodeLayer):
            pace = min(1.0, self.n_rows / (_ROWS_PER_FEATURE * inputs.raw_points.shape[1]))
            groups[0]["pace"] = max(_SLOWEST, pace)
            groups.append({"params": [inputs.raw_points], "pace": pace})
        placed = {parameter for group in groups for parameter in group["params"]}
        return [*groups, {"params": [parameter for parameter in self.parameters() if parameter not in placed]}]

    def forward(self, x: Tensor) -> tuple[Blocks, Tensor | float]:
        """Return the last hidden layer's blocks at inputs `x`, and the sum of the layers' penalties."""
        blocks, penalty = run(self.layers, first_blocks(self.inputs, x, self.precision))
        if isinstance(self.inputs, NodeLayer):
            blocks = self.inputs.pick(blocks, x)
        if blocks.ti.ndim != 2:
            raise ValueError("layers leave a value for each location of an image. End them with a PoolLayer.")
        check_points(self.output, self.output.n_inducing, blocks)
        if isinstance(self.inputs, InputLayer) and math.isfinite(self.column_regularization):
            logs = -2 * self.inputs.raw_lengthscale
            penalty = penalty + self.column_regularization * (logs.expm1() - logs).sum() / 2
        return blocks, penalty

    def loss(self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None) -> Tensor:
        """Estimate the penalties less the ELBO, per row. In training, an `OutputLayer` takes a natural-gradient step.

        Args:
            x: Inputs `(n, d)`, or images `(n, channels, height, width)`.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, for a Gaussian likelihood.
        """
        return self._step(self.rows((x, y, weights, noise_variance)), _NATURAL_SHARE if self.training else 0)

    @torch.no_grad()
    def start(self, *batch: Tensor) -> None:
        """Fit the output layer and any normalisation to one `batch`, so that training starts from a working model."""
        self._step(self.rows(batch), 1 / self.likelihood.damping)

    @torch.no_grad()
    def match_noise(self, *batch: Tensor) -> None:
        """Set a learned Gaussian noise to what the present model misses of a `batch`, given as for `loss`.

        Too small a one would make the first gradients huge, and Adam would take tiny steps for long after.
        """
        rows, likelihood = self.rows(batch), self.likelihood
        if likelihood.is_gaussian and likelihood.is_learned and rows.noise is None:
            mean, variance = self.moments(rows.x)
            missed = rows.weights @ ((rows.y - mean[:, 0]).square() + variance[:, 0]) / rows.weights.sum()
            likelihood.get_parameter("raw_variances")[0].clamp_(min=missed.log())
            self.start(*batch)

    def _step(self, rows: Dataset, share: float) -> Tensor:
        x, weights = rows.x, rows.weights * (self.n_rows / len(rows.x))
        if self.training and self.augment:
            x = augmented(x, self.augment != "flip", self.augment != "crop")
        (blocks, penalty), noise = self(x), self.likelihood.noise(x.flatten(1)) if rows.noise is None else rows.noise
        mean, variance, kl = self.output(blocks)
        noise = None if noise is None else noise.clamp_min(_LEAST_NOISE * self.output.scale.square())
        beliefs = Beliefs(rows.y, mean, variance[:, None].expand_as(mean), noise)
        if share and isinstance(self.output, OutputLayer):
            with torch.no_grad():
                slope, curvature = (weights[:, None] * part.expand_as(mean) for part in self.likelihood.newton(beliefs))
                self.output.move(self.output.best(blocks, mean, slope, curvature), share * self.likelihood.damping)
        return (penalty + kl - weights @ self.likelihood.expected_log_prob(beliefs)) / self.n_rows

    @torch.no_grad()
    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output layer's means and variances `(n, c)` at inputs `x`, in evaluation mode."""
        was, parts = self.training, linalg.blocks(len(x), max(16, _AT_ONCE // x[0].numel()))
        each = [self.output(self.eval()(x[part])[0]) for part in parts]
        self.train(was)
        mean = torch.cat([one.mean for one in each])
        return mean, torch.cat([one.variance for one in each])[:, None].expand_as(mean)

    def validation_loss(self, *batch: Tensor) -> Tensor:
        """Return the loss of the means alone on a `batch` of validation rows. `dkgp.train` stops early on it."""
        rows = self.rows(batch)
        return self.likelihood.misfit(rows.y, self.moments(rows.x)[0], rows.weights / rows.weights.sum())

    @torch.no_grad()
    def kernel(self, x: Tensor) -> gpytorch.kernels.Kernel:
        """Return the learned kernel on flat raw rows like those of `x`. Later changes to the model do not reach it.

        It is exact for a plain stack of kernel and Gram layers. Any other machine holds no covariances between data
        points, so its kernel is the inducing points' low-rank term plus a diagonal.
        """
        own, size = copy.deepcopy(self).eval().requires_grad_(False), self.output.scale.item() ** 2
        if (stages := own._stages(x)) is not None:
            assert isinstance(own.inputs, InputLayer)
            return MachineKernel(own.inputs, stages, size)
        network = InducingFeatures(own.inputs, list(own.layers), own.output.kernel, self.precision).eval()  # type: ignore[arg-type]
        base = LowRankPlusDiagonal(size).to(x.device)
        if isinstance(own.inputs, NodeLayer):  # one pass serves every node
            return GraphMachineKernel(NodeFeatures(own.inputs.graph, network(x), network.lower(x)), base)
        kernel = DeepKernel(network, base, input_shape=x.shape[1:])
        kernel.takes_tokens = False
        return kernel

    def _stages(self, x: Tensor) -> list[Stage] | None:
        layers = list(self.layers)
        pairs = list(zip(layers[::2], layers[1::2], strict=False))
        plain = all(
            type(k) is KernelLayer and type(g) is GramLayer and g.norm is None and not g.decorrelate for k, g in pairs
        )
        if not plain or len(layers) % 2 or not isinstance(self.inputs, InputLayer):
            return None
        blocks, stages = first_blocks(self.inputs, x[:1], self.precision), []
        for first, second in pairs:
            assert isinstance(first, KernelLayer)
            assert isinstance(second, GramLayer)
            below, blocks = blocks.ii.diagonal(), on_blocks(first.kernel, blocks)
            moved = second.stochastic or second.raw_factor.any()
            update = second.update(blocks)[0]._asdict() if moved else {}
            stages.append(Stage(first.kernel, diagonal=below, **update))
            blocks = second(blocks)[0]
        return [*stages, Stage(self.output.kernel)]

    @torch.no_grad()
    def gram_matrices(self, x: Tensor) -> Tensor:
        """Return each Gram layer's matrix between the rows of `x`, `(layers, n, n)`.

        Beyond a plain stack it is the inducing points' low-rank term, and for images that of the mean over locations.
        """
        if isinstance(kernel := self.kernel(x), MachineKernel):
            x, stages = x.to(kernel.inputs.unit), list(kernel.stages)
            each = [MachineKernel(kernel.inputs, stages[:count]).forward(x, x) for count in range(1, len(stages))]  # type: ignore[arg-type]
            return torch.stack(each) if each else x.new_empty(0, len(x), len(x))
        own = copy.deepcopy(self).eval()
        found: dict[nn.Module, list[Tensor]] = {layer: [] for layer in own.modules() if isinstance(layer, GramLayer)}

        def keep(layer: nn.Module, _: Any, result: tuple[Blocks, Any]) -> None:
            ii, ti, _ = own.inputs.pick(result[0], x[part]) if isinstance(own.inputs, NodeLayer) else result[0]
            pooled = ti.double().reshape(len(ti), -1, len(ii)).mean(1)
            found[layer].append(linalg.Factor(linalg.cholesky(ii)[0]).solve(pooled.T).T)

        for layer in found:
            layer.register_forward_hook(keep)
        for part in linalg.blocks(len(x), max(16, _AT_ONCE // x[0].numel())):
            own(x[part])
        return torch.stack([(rows := torch.cat(parts)) @ rows.T for parts in found.values()])

    def posterior(self, *batch: Tensor) -> Posterior:
        """Return the GP with the learned kernel, given the tensors of a `batch` as for `loss`.

        The machine has seen those rows, so with a small regularisation it may be too sure. The estimators correct that.
        """
        rows = self.rows(batch)
        return FinalGP(self, rows, FitContext()).solve().posterior

    def rows(self, batch: Sequence[Tensor | None]) -> Dataset:
        """Return `batch`, checked and on the model's device. Images keep their type, and all else is float64."""
        return read_batch(batch, self.inputs.center, images=isinstance(self.inputs, PatchLayer))
