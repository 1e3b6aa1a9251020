"""The kernel of deep kernel learning (DKL): a base kernel on the features of a neural network."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import networks
from dkgp.kernels.base import Columns, Kernel
from dkgp.kernels.embedded import Embedded
from dkgp.kernels.evaluation import evaluate
from dkgp.networks.pooled import Pooled

# Standardised inputs are clamped to this size, which keeps the network's outputs finite.
_INPUT_LIMIT = 1e6


class DeepKernel(Kernel):
    """A deep kernel, `base(network(x), network(x′))` (Wilson, Hu, Salakhutdinov & Xing 2016).

    In a model, the network runs in evaluation mode and in its own precision. It sees standardised inputs, unless it has
    frozen weights, looks its inputs up in an embedding, or the model has `standardize=False`. A large network that is
    trained on the evidence of few rows overfits, and its intervals are then too narrow: `DeepKernelRegressor` guards
    against that.

    Args:
        network: Maps rows `(n, d)` to features `(n, p)`.
        base: Any kernel. Its columns and units are those of the features.
        columns: The columns that the network reads, by name or by position. `None` is all of them.
        input_shape: The shape, such as an image's, that each flat row takes on its way into the network. An estimator
            that is given images fills it in.
    """

    center: Tensor | None
    scale: Tensor | None
    # Whether the network takes only integers. It is detected at the first call.
    takes_tokens: bool | None = None
    # The input dtype of a network that mixes precisions. It is detected at the first call too.
    _row_precision: torch.dtype | None = None
    _has_column_terms = False

    def __init__(
        self,
        network: torch.nn.Module,
        base: gpytorch.kernels.Kernel,
        columns: Columns = None,
        *,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(columns)
        if not isinstance(network, torch.nn.Module):
            raise TypeError(f"DeepKernel's network must be a torch.nn.Module, not {network!r}.")
        if not isinstance(base, gpytorch.kernels.Kernel):
            raise TypeError(f"DeepKernel's base must be a kernel, such as kernels.RBF(), not {base!r}.")
        self.network, self.base = network, base
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.register_buffer("center", None)
        self.register_buffer("scale", None)

    def place(self, center: Tensor, scale: Tensor, standardize: bool) -> None:
        """Fix the standardisation of the network's inputs, unless it is already fixed or the network needs them raw.

        Args:
            center: The columns' means `(d,)`.
            scale: The columns' standard deviations `(d,)`.
            standardize: Whether the model standardises at all.
        """
        trainable = [weight.requires_grad for weight in self.network.parameters()]
        codes = networks.reads_codes(self.network, len(self.input_shape or ()) < 2)
        if self.center is None and standardize and trainable and all(trainable) and not codes:
            self.center, self.scale = center.clone(), scale.clone()

    def inputs(self, rows: Tensor) -> Tensor:
        """Turn flat `rows` `(n, d)` into the network's input: standardised, reshaped, and in its precision."""
        if self.center is not None and self.scale is not None:
            rows = ((rows - self.center) / self.scale).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
        rows = rows if self.input_shape is None else rows.unflatten(1, self.input_shape)
        if isinstance(self.network, Pooled):  # it gives each of its inputs a dtype of its own
            return rows
        if self.takes_tokens is None:
            self._row_precision = networks.mixed_row_precision(self.network, rows.shape[1:])
            self.takes_tokens = self._row_precision is None and networks.needs_tokens(self.network, rows.shape[1:])
        if self._row_precision is not None and self._row_precision in networks.precisions(self.network):
            return rows.to(self._row_precision)
        return rows.to(torch.long if self.takes_tokens else networks.precision(self.network))

    def features(self, x: Tensor) -> Tensor:
        """Compute the network's features `(..., n, p)` of `x` `(..., n, d)`, which has only the kernel's columns."""
        features = self.network(self.inputs(x.reshape(-1, x.shape[-1])))
        if x.shape[:-1].numel() == 1:  # a network that squeezes its output has lost the one row's dimension
            features = features.reshape(1, -1)
        features = features[:, None] if features.ndim == 1 else features.flatten(1)
        return features.to(x.dtype).unflatten(0, x.shape[:-1])

    def embed(self, x: Tensor) -> Tensor:
        """Map inputs `x` `(..., n, d)`, with all their columns, to the base kernel's inputs `(..., n, p)`."""
        return self.features(self.select(x))

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        z1 = self.features(x1)
        return evaluate(self.base, z1, z1 if x2 is x1 else self.features(x2), diag)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [repr(self.network), repr(self.base), super().extra_repr()]))


def peel(kernel: gpytorch.kernels.Kernel, *inputs: Tensor) -> tuple[Any, ...]:
    """Unwrap deep and embedded kernels: return the base kernel, and then each input's features, computed once."""
    while type(kernel) is DeepKernel or isinstance(kernel, Embedded):
        kernel, inputs = kernel.base, tuple(kernel.embed(x) for x in inputs)
    return kernel, *inputs
