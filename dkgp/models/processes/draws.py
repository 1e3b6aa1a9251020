"""Draws of the hidden layers that are fixed for good, as functions of x, and the kernel that they give."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._state import seeded
from dkgp.gram import Features
from dkgp.kernels.base import Hyperparameter, Kernel
from dkgp.kernels.evaluation import diagonal, evaluate
from dkgp.kernels.gram_form import between
from dkgp.models.processes.layers import WAVES, HiddenLayer, InputLayer, Scatter, conditional, padded, scattered, waves

_ENTRIES = 2**21


class FixedLayer(nn.Module):
    """n draws of one hidden layer. The noise of the data rows is a smooth random function of the layer below."""

    _takes_saved_shapes = True
    points: Tensor
    whiten: Tensor
    whitened: Tensor
    shared: Tensor
    private: Tensor | None
    frequencies: Tensor

    def __init__(self, kernel: gpytorch.kernels.Kernel, **tensors: Tensor | None) -> None:
        super().__init__()
        self.kernel = kernel
        for name, tensor in ({"private": None} | tensors).items():
            self.register_buffer(name, tensor if tensor is None else tensor.contiguous())

    def forward(self, rows: Tensor) -> Tensor:
        """This layer's rows `(n, m, r)`, from those of the layer below."""
        below = Features(self.points, rows)
        mean, spread = conditional(self.kernel, below, self.whiten, self.whitened, twice=rows.requires_grad)
        return scattered(mean, spread, Scatter(self.shared, self.private), waves(rows, self.frequencies))


class HiddenDraws(nn.Module):
    """n functions from inputs `(..., m, d)` to the last hidden layer's rows `(..., n, m, r)`.

    Attributes:
        count: n.
    """

    def __init__(self, inputs: InputLayer, layers: Sequence[FixedLayer]) -> None:
        super().__init__()
        self.inputs, self.layers = inputs, nn.ModuleList(layers)
        self.count = len(layers[0].whitened) if layers else 1

    @classmethod
    @torch.no_grad()
    def of(cls, inputs: InputLayer, hidden: Sequence[HiddenLayer], n: int, seed: int) -> tuple[Self, Tensor]:
        """Draw from the layers' posteriors. Also gives the last layer's inducing rows `(n, M, r)`."""
        features, layers = inputs(inputs.points[:1]), []
        for depth, layer in enumerate(hidden):
            with seeded(seed + depth):
                lower, whiten = layer.factor(features)
                whitened = layer.draw(lower, n).whitened
                shared, private = layer.scatter(whitened[1:], 2 * WAVES, tied=True)
                frequencies = layer.frequencies(features.data.shape[-1], n)
            fixed = FixedLayer(
                copy.deepcopy(layer.kernel),
                points=features.inducing,
                whiten=whiten,
                whitened=whitened[1:],
                shared=shared,
                private=private,
                frequencies=frequencies,
            )
            rows = fixed(features.data)
            inducing = padded(lower @ whitened, rows)
            features = Features(inducing[1:], rows, inducing[0])
            layers.append(fixed)
        draws = cls(copy.deepcopy(inputs), layers).eval().requires_grad_(False)
        return draws, features.inducing if layers else features.inducing[None]

    def each(self, x: Tensor) -> Iterator[Tensor]:
        """Each hidden layer's rows `(n, m, r)` at points `(m, d)`."""
        rows = self.inputs(x).data
        for layer in self.layers:
            yield (rows := layer(rows))

    def forward(self, x: Tensor) -> Tensor:
        """The last hidden layer's rows; with no hidden layer, the scaled inputs."""
        if not self.layers:
            return self.inputs(x).data.unsqueeze(-3)
        flat, size = x.flatten(0, -2), self.count * len(self.inputs.raw_points)
        pieces = [[*self.each(flat[part])][-1] for part in linalg.blocks(len(flat), _ENTRIES // size)]
        return torch.cat(pieces, 1).unflatten(1, x.shape[:-1]).movedim(0, -3)


class ProcessKernel(Kernel):
    """The output layer's kernel, averaged over the draws of the hidden layers. It takes raw inputs.

    In another GP, only its overall `variance`, a factor that starts at 1, is fitted.
    """

    variance = Hyperparameter()

    def __init__(self, draws: HiddenDraws, base: gpytorch.kernels.Kernel) -> None:
        super().__init__(variance=1.0)
        self.draws, self.base = draws, base.requires_grad_(False)
        self.to(draws.inputs.unit.device)

    def typical(self, data: object, variance: Tensor) -> dict:
        return {}  # its variance is a pure factor, which gets no prior

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        a = self.draws(x1)
        b = a if x2 is x1 else self.draws(x2)
        if diag:
            return self.variance * (diagonal(self.base, a) if b is a else evaluate(self.base, a, b, True)).mean(-2)
        pairs = zip(a.unbind(-3), b.unbind(-3), strict=True)
        return self.variance * sum(between(self.base, one, other) for one, other in pairs) / self.draws.count

    def __repr__(self) -> str:
        return f"ProcessKernel({self.base!r} after {len(self.draws.layers)} hidden layers, {self.draws.count} draws)"
