"""The two back ends of matrix-free kernel products: torch tiles and KeOps."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from functools import cache

import gpytorch
import torch
from torch import Tensor

from dkgp import gram
from dkgp._native.keops import compiling, pykeops
from dkgp.kernels.base import centered
from dkgp.kernels.deep import peel
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.stationary import Radial, is_radial
from dkgp.linalg import blocks

# About a megabyte for each core, so that a tile's temporaries stay in cache.
_TILE_BYTES = {"cpu": 2**20}
_ACCELERATOR_TILE_BYTES = 2**27
# The largest error in r² that the quick formula ‖a‖² + ‖b‖² − 2a·b may make, by precision.
_DISTANCE_ERROR = {torch.float32: 1e-4, torch.float64: 1e-12}
# KeOps compiles a product for each number of columns, so vectors are cut and padded to these few.
_KEOPS_WIDTHS = 1, 16, 64


class _Products:
    """Products with k(x1, x2), where an x2 of `None` is x1.

    With `turn=(i, k)`, results are the part that comes from every k-th row, or row of tiles, starting at the i-th.
    """

    def __init__(self, kernel: gpytorch.kernels.Kernel, x1: Tensor, x2: Tensor | None, turn: tuple[int, int] = (0, 1)):
        self.rows = slice(turn[0], None, turn[1])
        self.kernel, self.x1, self.x2, self.symmetric = kernel, x1, x1 if x2 is None else x2, x2 is None


class Tiles(_Products):
    """Kernel products a tile at a time. Of a symmetric matrix, only the lower tiles are computed."""

    def _tiles(self, element_size: int) -> Iterator[tuple[slice, slice, bool]]:
        """Yield each tile's rows and columns, and whether it also stands for its transpose."""
        side = math.isqrt(_TILE_BYTES.get(self.x1.device.type, _ACCELERATOR_TILE_BYTES) // element_size)
        across = blocks(len(self.x2), side)
        for i, rows in list(enumerate(blocks(len(self.x1), side)))[self.rows]:
            for columns in across[: i + 1] if self.symmetric else across:
                yield rows, columns, self.symmetric and rows != columns

    @torch.no_grad()
    def times(self, vectors: Tensor) -> Tensor:
        """K @ vectors, in the vectors' precision."""
        tile, scale = self._tile_maker(vectors.dtype)
        thin = vectors.T.contiguous()  # BLAS is twice as fast with the thin matrix on the left
        product = thin.new_zeros(len(thin), len(self.x1))
        for rows, columns, mirrored in self._tiles(vectors.element_size()):
            block = tile(rows, columns)
            product[:, rows].addmm_(thin[:, columns], block.T)
            if mirrored:
                product[:, columns].addmm_(thin[:, rows], block)
        return product.mul_(scale).T

    def _tile_maker(self, dtype: torch.dtype) -> tuple[Callable[[slice, slice], Tensor], Tensor | float]:
        """A function that gives a tile up to a common factor, and that factor."""
        kernel, x1, x2 = peel(self.kernel, self.x1, self.x2)
        if not is_radial(kernel):
            return lambda rows, columns: evaluate(kernel, x1[rows], x2[columns]).to(dtype), 1.0
        z1, z2 = (z.to(dtype) for z in _scaled(kernel, x1, x2))
        norms1, norms2, profile = z1.square().sum(1), z2.square().sum(1), kernel.map
        error = 4 * torch.finfo(dtype).eps * max(norms1.max(), norms2.max())
        if profile.has_cusp or error > _DISTANCE_ERROR[dtype]:
            return lambda rows, columns: profile.at(gram.distance(z1[rows], z2[columns]))[0], kernel.variance
        left = torch.column_stack([z1, norms1, torch.ones_like(norms1)])
        right = torch.column_stack([-2 * z2, torch.ones_like(norms2), norms2]).T.contiguous()
        return lambda rows, columns: profile.consume(left[rows] @ right[:, columns]), kernel.variance

    @torch.enable_grad()
    def gradients(self, left: Tensor, right: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        """The gradients of Σ left ∘ (K @ right) with respect to tensors that K depends on."""
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        for rows, columns, mirrored in self._tiles(8):
            block, weights = evaluate(self.kernel, self.x1[rows], self.x2[columns]), left[rows] @ right[columns].T
            if mirrored:
                weights.addmm_(right[rows], left[columns].T)
            parts = torch.autograd.grad(block, inputs, weights.to(block), materialize_grads=True)
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals


class KeOps(_Products):
    """Products with k(x1, x2) as KeOps reductions. Each formula and precision compiles at most three times."""

    @staticmethod
    def serves(kernel: gpytorch.kernels.Kernel) -> bool:
        """Whether there is a formula for this kernel."""
        return is_radial(peel(kernel)[0])

    @staticmethod
    @cache
    def works(device: torch.device) -> bool:
        """Whether KeOps is installed, and can compile for this device."""
        if pykeops is None:
            return False
        try:
            with contextlib.redirect_stdout(io.StringIO()), compiling(device):
                one = torch.ones(2, 1, device=device)
                product = pykeops.torch.LazyTensor(one[:, None]) * pykeops.torch.LazyTensor(one[None])
                return bool(product.sum(1).sum() == 4)
        except Exception:
            return False

    @contextlib.contextmanager
    def _product(self, vectors: Tensor) -> Iterator[Tensor]:
        """Yield K @ vectors, for at most 64 vectors. Take gradients inside the block, since they too are compiled."""
        count = vectors.shape[1]
        vectors = torch.nn.functional.pad(vectors, (0, next(w for w in _KEOPS_WIDTHS if w >= count) - count))
        kernel, x1, x2 = peel(self.kernel, self.x1[self.rows], self.x2)
        z1, z2 = (z.to(vectors.dtype).contiguous() for z in _scaled(kernel, x1, x2))
        squared = ((pykeops.torch.LazyTensor(z1[:, None]) - pykeops.torch.LazyTensor(z2[None])) ** 2).sum(-1)
        formula, divisor = kernel.map.symbolic(squared)
        operands = ((part.shape[1], part.requires_grad) for part in (z1, z2, vectors))
        with compiling((kernel.map, vectors.dtype, vectors.device, torch.is_grad_enabled(), *operands)):
            yield (formula @ vectors.contiguous())[:, :count] * (kernel.variance / divisor).to(vectors)

    @torch.no_grad()
    def times(self, vectors: Tensor) -> Tensor:
        """K @ vectors, in the vectors' precision."""
        whole = vectors.new_zeros(len(self.x1), vectors.shape[1])
        for columns in blocks(vectors.shape[1], _KEOPS_WIDTHS[-1]):
            with self._product(vectors[:, columns]) as product:
                whole[self.rows, columns] = product
        return whole

    @torch.enable_grad()
    def gradients(self, left: Tensor, right: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        """The gradients of Σ left ∘ (K @ right) with respect to tensors that K depends on."""
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        for columns in blocks(right.shape[1], _KEOPS_WIDTHS[-1]):
            with self._product(right[:, columns]) as product:
                parts = torch.autograd.grad(product, inputs, left[self.rows, columns], materialize_grads=True)
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals


def _scaled(kernel: Radial, x1: Tensor, x2: Tensor) -> list[Tensor]:
    return [x / kernel.lengthscale for x in centered(kernel.select(x1), kernel.select(x2))]
