"""A kernel matrix as a `linear_operator` operator that is never stored."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_choice
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.products import KeOps, Tiles
from dkgp.runtime import ranks
from dkgp.storage import digest

BACKENDS = ["auto", "tiles", "keops"]


def matrix_free(
    kernel: gpytorch.kernels.Kernel,
    x1: Tensor,
    x2: Tensor | None = None,
    backend: str = "auto",
    distributed: bool = False,
) -> LinearOperator:
    """Return the kernel matrix k(x1, x2) as an operator whose products take memory linear in the rows.

    Products have gradients with respect to the vectors, the inputs and the kernel's parameters.

    Args:
        kernel: Any of dkgp's or GPyTorch's kernels.
        x1: Inputs `(n, d)`.
        x2: Inputs `(m, d)`. `None` means x1, and halves the work.
        backend: `"tiles"` uses torch alone. `"keops"` needs the `keops` extra and a compiler, and serves RBF
            and Matérn kernels, also on a network's features. `"auto"` takes it on a GPU where it can.
        distributed: Under `torchrun`, split each product by rows. Every rank passes the same inputs and vectors, and
            gets the whole result.

    Returns:
        A `linear_operator.LinearOperator` of shape `(n, m)`.

    Example:
        >>> import torch, dkgp
        >>> x = torch.zeros(3, 1, dtype=torch.float64)
        >>> matrix = dkgp.kernels.matrix_free(dkgp.kernels.RBF(), x)
        >>> (matrix @ torch.ones_like(x)).flatten().tolist()
        [3.0, 3.0, 3.0]
    """
    check_choice("backend", backend, BACKENDS)
    if x1.ndim != 2 or (x2 is not None and x2.shape[1:] != x1.shape[1:]):
        raise ValueError("x1 and x2 must be (rows, columns), with the same columns and no batch dimensions.")
    if backend == "auto":
        backend = "keops" if x1.is_cuda and KeOps.serves(kernel) and KeOps.works(x1.device) else "tiles"
    elif backend == "keops" and not KeOps.serves(kernel):
        raise ValueError(f"backend='keops' serves RBF and Matern kernels, not {type(kernel).__name__}. Use 'tiles'.")
    elif backend == "keops" and not KeOps.works(x1.device):
        raise ValueError(
            "backend='keops' needs dkgp's keops extra, a C++ compiler and a writable cache folder, and is off "
            "under DKGP_NATIVE=0. Provide those, or use 'tiles', which gives the same answers."
        )
    if distributed:
        with ranks.sharing(True):
            inputs = {"x1": x1, "x2": x2}
            remedy = "Give each all of the rows, since matrix_free shares out the product itself."
            ranks.check_same(lambda: {name: digest([x]) for name, x in inputs.items()}, remedy)
    parameters = [parameter for parameter in kernel.parameters() if parameter.requires_grad]
    options = {"kernel": kernel, "symmetric": x2 is None, "backend": backend, "distributed": distributed}
    return _KernelOperator(x1, x1 if x2 is None else x2, *parameters, **options)


class _KernelOperator(LinearOperator):
    """A matrix-free kernel operator. Its parameters are arguments so that `linear_operator` differentiates them."""

    def __init__(self, x1: Tensor, x2: Tensor, *parameters: Tensor, **options: Any) -> None:
        super().__init__(x1, x2, *parameters, **options)
        self.x1, self.x2, self.parameters, self.options = x1, x2, parameters, options

    def _engine(self, x1: Tensor, x2: Tensor) -> Tiles | KeOps:
        engine = KeOps if self.options["backend"] == "keops" else Tiles
        turn = (ranks.rank(), ranks.size()) if self.options["distributed"] else (0, 1)
        return engine(self.options["kernel"], x1, None if self.options["symmetric"] else x2, turn)

    def _summed(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        with ranks.sharing(self.options["distributed"]):
            parts = work()
            if self.options["distributed"]:
                ranks.add_up(*parts)
        return parts

    def _size(self) -> torch.Size:
        return torch.Size([len(self.x1), len(self.x2)])

    def _transpose_nonbatch(self) -> LinearOperator:
        return type(self)(self.x2, self.x1, *self.parameters, **self.options)

    def to_dense(self) -> Tensor:
        what = f"The kernel's matrix of {len(self.x1):,} by {len(self.x2):,} entries"
        size = 2 * self.x1.element_size() * len(self.x1) * len(self.x2)
        linalg.require_memory(size, self.x1.device, what, "Multiply by the operator, without to_dense.")
        return super().to_dense()

    def _diagonal(self) -> Tensor:
        return evaluate(self.options["kernel"], self.x1, self.x2, diag=True)

    def _matmul(self, rhs: Tensor) -> Tensor:
        columns = rhs[:, None] if rhs.ndim == 1 else rhs.movedim(-2, 0)
        (product,) = self._summed(lambda: [self._engine(self.x1, self.x2).times(columns.flatten(1))])
        return product[:, 0] if rhs.ndim == 1 else product.unflatten(1, columns.shape[1:]).movedim(0, -2)

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Tensor | None, ...]:
        left, right = (v[:, None] if v.ndim == 1 else v.movedim(-2, 0).flatten(1) for v in (left_vecs, right_vecs))
        x1, x2 = (x.detach().requires_grad_(x.requires_grad) for x in (self.x1, self.x2))
        inputs = [x1, x2, *(p for p in self.options["kernel"].parameters() if p.requires_grad)]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(self._summed(lambda: self._engine(x1, x2).gradients(left, right, wanted)) if wanted else [])
        return tuple(next(found) if tensor.requires_grad else None for tensor in inputs)
