"""The log marginal likelihood (evidence) of an exact GP, from one Cholesky factorisation, with a closed-form gradient.

With C = K + diag(noise) and α = C⁻¹r, the gradient of −log N(r; 0, C) with respect to C is
W = (C⁻¹ − ααᵀ)/2 (Rasmussen & Williams 2006, eq. 5.9). One n-by-n buffer holds C, then its factor, then
its inverse. W exists a tile at a time, and each tile is contracted with the kernel's derivative at once.
"""

from functools import cached_property
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import gram, linalg
from dkgp.kernels.base import centered
from dkgp.kernels.deep import peel
from dkgp.kernels.evaluation import fill_lower, tile
from dkgp.kernels.stationary import Radial, is_radial
from dkgp.predictive.gaussian import gaussian_log_density


class AnyKernelTerm:
    """K for any kernel. Autograd contracts W with one tile of it at a time.

    Attributes:
        inputs: The tensors that K depends on, in the order of `contract`'s gradients.
    """

    def __init__(self, kernel: gpytorch.kernels.Kernel, x: Tensor) -> None:
        self.kernel, self.x = kernel, x
        self.inputs = [tensor for tensor in (x, *kernel.parameters()) if tensor.requires_grad]

    def fill(self, out: Tensor) -> None:
        """Write the lower triangle of K."""
        fill_lower(self.kernel, self.x.detach(), out)

    @torch.enable_grad()
    def contract(self, evidence: "Evidence") -> list[Tensor]:
        """Return the gradients of Σ W∘K."""
        x = self.x.detach().requires_grad_(self.x.requires_grad)
        leaves = [x if tensor is self.x else tensor for tensor in self.inputs]
        totals = [torch.zeros_like(leaf) for leaf in leaves]
        for rows, columns in linalg.lower_tiles(len(x), x.device):
            values = tile(self.kernel, x, rows, columns)
            if values.requires_grad:
                parts = torch.autograd.grad(values, leaves, evidence.twice_w(rows, columns), materialize_grads=True)
                for total, part in zip(totals, parts, strict=True):
                    total.add_(part, alpha=0.5 if rows == columns else 1)
        return totals


class RadialTerm:
    """K = variance · map(‖z − z′‖), fused: its slope is kept from the forward pass, and no graph is built.

    Memory is half a matrix of slopes, whatever the number of columns.
    """

    def __init__(self, kernel: Radial, x: Tensor) -> None:
        own = kernel.select(x)
        self.kernel = kernel
        self.inputs = [centered(own, own)[0] / kernel.lengthscale, kernel.variance]
        self.z, self.variance = (tensor.detach() for tensor in self.inputs)
        self.slopes: list[tuple[slice, slice, Tensor]] = []

    def fill(self, out: Tensor) -> None:
        """Write the lower triangle of K."""
        tiles = linalg.lower_tiles(len(out), out.device)
        sizes = [out[rows, columns].numel() for rows, columns in tiles]
        self.slopes = []
        # One allocation, since many would fragment the heap between the temporaries.
        for (rows, columns), storage in zip(tiles, self.z.new_empty(sum(sizes)).split(sizes), strict=True):
            values, slope = self.kernel.map.at(gram.distance(self.z[rows], self.z[columns]))
            torch.mul(values, self.variance, out=out[rows, columns])
            self.slopes.append((rows, columns, storage.view_as(slope).copy_(slope)))

    def _times_slopes(self, vectors: Tensor, evidence: "Evidence | None" = None) -> Tensor:
        """Multiply row vectors `(k, n)` by the matrix of slopes, weighted entrywise by 2W if an evidence is given.

        BLAS is twice as fast with the thin matrix on the left.
        """
        product = torch.zeros_like(vectors)
        for rows, columns, slope in self.slopes:
            block = slope if evidence is None else evidence.twice_w(rows, columns).mul_(slope)
            product[:, columns].addmm_(vectors[:, rows], block)
            if rows != columns:
                product[:, rows].addmm_(vectors[:, columns], block.T)
        return product

    def contract(self, evidence: "Evidence") -> list[Tensor]:
        """Return the gradients of Σ W∘K."""
        z = self.z.T
        sums = self._times_slopes(torch.cat([torch.ones_like(z[:1]), z]), evidence)
        by_z = (2 * self.variance) * (z * sums[:1] - sums[1:])
        # Σ W∘C = (n − rᵀα)/2, so Σ W∘K needs no pass over K.
        whole = (len(self.z) - evidence.residual @ evidence.alpha) / 2
        return [by_z.T, (whole - evidence.w_diagonal @ evidence.added) / self.variance]

    def lengthscale_responses(self, alpha: Tensor) -> Tensor:
        """Return the derivative of Kα with respect to each ARD log lengthscale, `(d, n)`."""
        z = self.z.T.contiguous()
        plain, once, twice = self._times_slopes(torch.cat([alpha[None], z * alpha, z * z * alpha])).split(
            [1, len(z), len(z)]
        )
        return (-2 * self.variance) * (z * (z * plain - 2 * once) + twice)


class Evidence:
    """One evaluation of −log N(residual; 0, k(x, x) + diag(noise)).

    Args:
        kernel: Any kernel.
        x: Inputs `(n, d)`.
        residual: Targets less the prior mean, `(n,)`.
        noise: Noise variances `(n,)`.
        dtype: The precision of the n-by-n buffer.

    Attributes:
        alpha: C⁻¹ residual.
        added: The noise and any jitter.
    """

    alpha: Tensor
    added: Tensor

    def __init__(
        self, kernel: gpytorch.kernels.Kernel, x: Tensor, residual: Tensor, noise: Tensor, dtype: torch.dtype
    ) -> None:
        kernel, x = peel(kernel, x)
        self.term = RadialTerm(kernel, x) if is_radial(kernel) else AnyKernelTerm(kernel, x)
        self._differentiable = (residual, noise, *self.term.inputs)
        self.residual, self.noise = residual.detach(), noise.detach()
        self._buffer = x.new_empty(len(x), len(x), dtype=dtype)
        self._inverted = False

    def loss(self) -> Tensor:
        """Return the negative log evidence, which autograd can differentiate once."""
        return _ClosedForm.apply(self, *self._differentiable)

    @property
    def inverse(self) -> Tensor:
        """C⁻¹. It replaces the factor when it is first needed."""
        if not self._inverted:
            linalg.invert_in_place(self._buffer)
            self._inverted = True
        return self._buffer

    def twice_w(self, rows: slice, columns: slice) -> Tensor:
        """Return a new float64 tile of 2W."""
        return torch.addcmul(self.inverse[rows, columns], self.alpha[rows, None], self.alpha[columns], value=-1)

    @cached_property
    def w_diagonal(self) -> Tensor:
        """The diagonal of W, which is the gradient with respect to the noise."""
        return (self.inverse.diagonal() - self.alpha.square()) / 2

    def _fill(self, out: Tensor) -> None:
        self.term.fill(out)
        out.diagonal().add_(self.noise)

    def _factorize(self) -> Tensor:
        self.added = self.noise + linalg.factorize_in_place(self._fill, self._buffer)
        factor = linalg.Factor(self._buffer)
        whitened = factor.solve(self.residual[:, None].to(self._buffer))
        self.alpha = factor.solve_transposed(whitened)[:, 0].double()
        return -gaussian_log_density(whitened[:, 0].double(), factor.diagonal.double())


class _ClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evidence: Evidence, *inputs: Tensor) -> Tensor:
        ctx.evidence = evidence
        ctx.save_for_backward(*inputs)
        return evidence._factorize()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        evidence: Evidence = ctx.evidence
        _, _, *inputs = ctx.saved_tensors  # raises if a parameter has changed since the forward pass
        by_kernel = evidence.term.contract(evidence) if any(ctx.needs_input_grad[3:]) else [None] * len(inputs)
        parts = [evidence.alpha, evidence.w_diagonal, *by_kernel]
        return None, *(None if part is None else part * grad for part in parts)
