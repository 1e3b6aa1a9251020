"""The kernel of the final GP: a term on the network's features, plus one on the inputs themselves."""

import copy
import math
from typing import Any, NamedTuple, Self

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp.kernels import DeepKernel
from dkgp.kernels.adaptation import is_logarithm
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.stationary import is_radial
from dkgp.kernels.summary import DataSummary

# The guard's lengthscale, in typical distances from the data's centre.
_GUARD_REACH = 4.0
_SKETCH_SIDE = 14


class Mix(NamedTuple):
    """Two terms, either of which may be absent.

    Attributes:
        deep: The kernel on the features.
        raw: The kernel on the sketch of the inputs.
        share: How far it has moved from the plain GP (0) to the network (1).
    """

    deep: gpytorch.kernels.Kernel | None
    raw: gpytorch.kernels.Kernel | None
    share: float

    def times(self, factor: float) -> Self:
        """Return the mix with its variance multiplied by a factor."""
        return self._replace(deep=self.deep and _times(self.deep, factor), raw=self.raw and _times(self.raw, factor))

    def stretched(self, factor: float) -> Self:
        """Return the mix with the features' lengthscale multiplied by a factor. It needs `can_stretch`."""
        deep = copy.deepcopy(self.deep)
        assert deep is not None
        deep.raw_lengthscale.data += math.log(factor)
        return self._replace(deep=deep)

    @property
    def can_stretch(self) -> bool:
        """Whether the features' lengthscale is ours to change."""
        return _is_free(self.deep, "lengthscale")

    def on_columns(self, split: int, width: int) -> gpytorch.kernels.Kernel:
        """Return the kernel of rows whose first `split` columns are the sketch, and whose others are the features."""
        parts = (self.raw, range(split)), (self.deep, range(split, width))
        first, *other = (DeepKernel(nn.Identity(), base, list(own)) for base, own in parts if base is not None)
        return first + other[0] if other else first

    def on_inputs(self, kernel: DeepKernel, sketch: DeepKernel | None) -> gpytorch.kernels.Kernel:
        """Return the kernel of flattened raw rows, given the network and the sketch that the two terms see."""
        terms = []
        for view, base in (kernel, self.deep), (sketch, self.raw):
            if view is not None and base is not None:
                term = copy.deepcopy(view)
                term.base = copy.deepcopy(base)
                terms.append(term.base if isinstance(term.network, nn.Identity) else term)
        return terms[0] + terms[1] if len(terms) > 1 else terms[0]


def mixes(deep: gpytorch.kernels.Kernel, plain: gpytorch.kernels.Kernel | None, guard: kernels.RBF | None) -> list[Mix]:
    """Return the candidates: the network's kernel with the guard; then any plain GP alone, and half of each."""
    alone = Mix(deep, guard, 1.0)
    return [alone] if plain is None else [alone, Mix(None, plain, 0.0), Mix(deep, plain, 0.5).times(0.5)]


def guard(sketch: Tensor, table: DataSummary | None, variance: float, reach: float = _GUARD_REACH) -> kernels.RBF:
    """Return a term on the inputs that is so smooth that the data pins it down, and that is free again far away."""
    if table is None:
        spread: Any = sketch.var(0, correction=0).sum().sqrt().item() or 1.0
    else:
        spread = table.scale * math.sqrt(table.dimension)
    return kernels.RBF(reach * spread, variance, fixed=["lengthscale", "variance"]).to(sketch.device)


def sketch_of(shape: tuple[int, ...]) -> DeepKernel | None:
    """Return how the second term sees a row: a table's as it is, and an image shrunk. Its base is set later."""
    if len(shape) > 3:
        return None
    sides = tuple(min(side, _SKETCH_SIDE) for side in shape[-2:])
    network = nn.Identity() if len(shape) == 1 else nn.AdaptiveAvgPool2d(sides)
    return DeepKernel(network, kernels.RBF(), input_shape=shape)


def _is_free(kernel: gpytorch.kernels.Kernel | None, name: str) -> bool:
    if kernel is None or not is_radial(kernel):
        return False
    return getattr(kernel, f"raw_{name}").requires_grad and is_logarithm(kernel, name)


def _times(kernel: gpytorch.kernels.Kernel, factor: float) -> gpytorch.kernels.Kernel:
    if factor == 1:
        return kernel
    if is_radial(kernel) and is_logarithm(kernel, "variance"):
        kernel = copy.deepcopy(kernel)
        kernel.raw_variance.data += math.log(factor)
        return kernel
    like = next(kernel.parameters(), torch.ones(())).detach().double()
    return Standardized(kernel, like.new_zeros(()), like.new_ones(()), like.new_tensor(factor))
