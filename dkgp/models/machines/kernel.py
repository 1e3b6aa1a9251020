"""A machine's learned kernel, as a kernel object on raw inputs."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import gram, linalg
from dkgp._state import standard_normal
from dkgp.graphs import LowRank
from dkgp.kernels.base import LENGTHSCALE_WIDTH, Hyperparameter, Kernel, Typical
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.features import Features, nystrom
from dkgp.kernels.gram_form import of_gram, on_blocks
from dkgp.kernels.nodes import MayReadNodes
from dkgp.kernels.summary import DataSummary
from dkgp.models.machines.convolution import PatchLayer
from dkgp.models.machines.graph import NodeFeatures, NodeLayer
from dkgp.models.machines.layers import MachineLayer, run
from dkgp.models.processes.layers import JITTER, InputLayer, jittered, waves

Inputs = InputLayer | PatchLayer | NodeLayer

_WAVES = 512
# Two images count as one if their features differ by less than this, which is far above rounding error.
_SAME = 1e-3


class Stage(nn.Module):
    """A kernel, any Gram layer's `Update` after it, and the `diagonal` of the inducing block below it."""

    whiten: Tensor | None
    mix: Tensor
    root: Tensor
    diagonal: Tensor

    def __init__(self, kernel: gpytorch.kernels.Kernel, **tensors: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        for name, tensor in ({"whiten": None} | tensors).items():
            self.register_buffer(name, tensor if tensor is None else tensor.detach().contiguous())


class MachineKernel(Kernel):
    """The output kernel of a dense machine, between any two points. Only its overall `variance` can be fitted further.

    Each hidden Gram matrix is its kernel's, with the part that the inducing points explain replaced by a learned one.
    """

    variance = Hyperparameter()
    tiles_itself: ClassVar[bool] = True

    def __init__(
        self, inputs: InputLayer, stages: Sequence[Stage], variance: float | None = 1.0, **options: Any
    ) -> None:
        super().__init__(variance=variance, **options)
        self.inputs, self.stages = inputs.requires_grad_(False), nn.ModuleList(stages).requires_grad_(False)
        self.to(inputs.unit.device)

    def _scaled(self, x: Tensor) -> gram.Features:
        return self.inputs(x)

    def _sides(self, x: Tensor) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """For the inputs and each stage: the points' own entries, and the features that the stage removes and adds."""
        features = self._scaled(x)
        _, ti, t = features.blocks()
        sides: list[tuple[Tensor, Tensor | None, Tensor | None]] = [(t, None, features.data)]
        for index, stage in enumerate(self._stages):
            if any(later.whiten is not None for later in self._stages[index:]):
                ti = of_gram(stage.kernel, t[..., None], ti, stage.diagonal)
            t, removed, added = of_gram(stage.kernel, t, t, t), None, None
            if stage.whiten is not None:
                removed, added = ti @ stage.whiten, ti @ stage.mix
                ti, t = added @ stage.root.T, t - (removed * removed).sum(-1) + (added * added).sum(-1)
            sides.append((t, removed, added))
        return sides

    @property
    def _stages(self) -> list[Stage]:
        return list(self.stages)  # type: ignore[arg-type]

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        left = self._sides(x1)
        if diag and x2 is x1:
            return self.variance * left[-1][0]
        right = left if x2 is x1 else self._sides(x2)

        def inner(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(-1) if diag else a @ b.mT

        g = inner(left[0][2], right[0][2])  # type: ignore[arg-type]
        for i, stage in enumerate(self._stages):
            (a, *_), (b, *_), (_, *ours), (_, *theirs) = left[i], right[i], left[i + 1], right[i + 1]
            g = of_gram(stage.kernel, *((a, g, b) if diag else (a[..., :, None], g, b[..., None, :])))
            if ours[0] is not None:
                g = g + inner(torch.cat([-ours[0], ours[1]], -1), torch.cat(theirs, -1))  # type: ignore[arg-type,list-item]
        return self.variance * g

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return a Nyström basis around the data, with Fourier features that make up the variance which it misses."""
        near = nystrom(self, x, generator).map
        frequencies = standard_normal(x.shape[-1], _WAVES, like=x, generator=generator)

        def features(query: Tensor) -> Tensor:
            basis, prior = near(query), diagonal(self, query)
            missed = (prior - basis.square().sum(-1)).clamp_min(0) + 1e-9 * prior
            return torch.cat([basis, missed.sqrt()[..., None] * waves(self._scaled(query).data, frequencies)], -1)

        return Features(features)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(depth={len(self.stages)}, {self.extra_repr()})"


class LimitKernel(MachineKernel):
    """The NNGP kernel of infinite regularisation, with one lengthscale for all the standardised inputs."""

    has_lengthscale = True
    lengthscale = Hyperparameter(per_column=True)

    def __init__(self, inputs: InputLayer, kernels: Sequence[gpytorch.kernels.Kernel]) -> None:
        super().__init__(inputs, [Stage(kernel) for kernel in kernels], None, lengthscale=1.0)

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        one = torch.ones_like(data.scale)
        return super().typical(data, variance) | {"lengthscale": Typical(one, LENGTHSCALE_WIDTH)}

    def _scaled(self, x: Tensor) -> gram.Features:
        inducing, data, _ = self.inputs(x)
        return gram.Features(inducing, data / self.lengthscale)


class InducingFeatures(nn.Module):
    """A machine as a network. It gives each input the whitened row L⁻¹ k of the output kernel, and then √s."""

    def __init__(
        self, inputs: Inputs, layers: Sequence[MachineLayer], kernel: gpytorch.kernels.Kernel, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.inputs, self.layers, self.kernel, self.precision = inputs, nn.ModuleList(layers), kernel, dtype

    def blocks(self, x: Tensor) -> gram.Blocks:
        """Return the output kernel's blocks at the inputs."""
        return on_blocks(self.kernel, run(self.layers, first_blocks(self.inputs, x, self.precision))[0])

    def lower(self, x: Tensor) -> Tensor:
        """Return L, given any inputs."""
        return torch.linalg.cholesky(jittered(self.blocks(x)))

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.blocks(x)
        rows = linalg.Factor(linalg.cholesky(jittered(blocks))[0]).solve(blocks.ti.double().T).T
        missed = (blocks.t - rows.square().sum(1)).clamp_min(0) + JITTER[self.precision] * blocks.ii.diagonal().mean()
        return torch.column_stack([rows, missed.sqrt()])


def first_blocks(inputs: Inputs, x: Tensor, dtype: torch.dtype) -> gram.Blocks:
    """Return the Gram blocks of raw inputs, or on a graph of all its nodes, with the data's in that precision."""
    if isinstance(inputs, NodeLayer):
        return inputs(dtype)
    if isinstance(inputs, PatchLayer):
        return inputs(x, dtype)
    features = inputs(x.to(inputs.unit))
    return features._replace(data=features.data.to(dtype)).blocks()


class LowRankPlusDiagonal(Kernel):
    """The kernel on `InducingFeatures`: the product of two rows, plus s if they are the same row."""

    variance = Hyperparameter()
    # The part s stands for white noise, so a slope has no finite variance.
    is_rough = True

    def __init__(self, variance: float = 1.0) -> None:
        super().__init__(variance=variance)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        (a, own_a), (b, own_b) = (x.tensor_split([-1], -1) for x in (x1, x2))
        if diag:
            product, scale, squared = (a * b).sum(-1), (own_a * own_b)[..., 0], (a - b).square().sum(-1)
        else:
            product, scale, squared = a @ b.mT, own_a * own_b.mT, gram.squared_distance(a, b)
        return self.variance * (product + scale * gram.RBF.of_squared_distance(squared / _SAME**2))

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return the rows as features, with Fourier features so rough that no two different rows are alike."""
        frequencies = standard_normal(x.shape[-1] - 1, _WAVES, like=x, generator=generator) / _SAME
        size = math.sqrt(self.variance.item())
        return Features(lambda q: size * torch.cat([q[..., :-1], q[..., -1:] * waves(q[..., :-1], frequencies)], -1))


class GraphMachineKernel(DeepKernel, MayReadNodes):
    """A graph machine's kernel on node numbers: its `network`'s features, under a `LowRankPlusDiagonal` `base`."""

    network: NodeFeatures
    takes_tokens = False

    def __init__(self, network: NodeFeatures, base: LowRankPlusDiagonal) -> None:
        super().__init__(network, base)
        self.graph = network.graph

    @property
    def rank(self) -> int:
        return len(self.network.factor)

    def node_matrix(self) -> LowRank:
        return LowRank(self.network.table[:, :-1], self.network.table[:, -1].square())
