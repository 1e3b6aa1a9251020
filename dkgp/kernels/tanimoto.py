"""The Tanimoto kernel, for fingerprints of molecules and other vectors of counts."""

from typing import Any

from gpytorch.kernels import Kernel as AnyKernel
from torch import Tensor

from dkgp.kernels.base import Columns, Hyperparameter, Kernel, Values
from dkgp.kernels.group import positions_read

NOT_NEGATIVE = (
    "a Tanimoto kernel compares bits or counts, which cannot be negative. Pass them unscaled and uncentred, or name "
    "the columns that hold them in columns=. For other vectors, use kernels.Matern."
)


class Tanimoto(Kernel):
    """The Tanimoto (Jaccard) similarity, `variance · a·b / (a·a + b·b − a·b)`, of two fingerprints a and b.

    For bits, that is the share that they have in common of those that are set in either (Ralaivola, Swamidass, Saigo
    & Baldi 2005). It reads bits or counts as they are, with no centring and no lengthscale, and refuses negative ones.
    A fingerprint of zeros has similarity 1 with itself, and 0 with any other.

    Args:
        columns: The columns to read, by name or by position: usually one column of vectors. `None` is all of them.
        variance: The function's prior variance, in the target's units squared. `None` starts from the data.
        **options: `fixed`, to hold the variance; `variance_prior` and `variance_constraint`. See `Kernel`.

    Example:
        >>> import torch, dkgp
        >>> bits = torch.tensor([[1.0, 1, 1, 0], [0, 1, 1, 1]])
        >>> dkgp.kernels.Tanimoto()(bits).to_dense().tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """

    variance = Hyperparameter()
    _has_column_terms = False

    def __init__(self, columns: Columns = None, *, variance: Values = None, **options: Any) -> None:
        super().__init__(columns, variance=variance, **options)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        aa, bb = x1.square().sum(-1), x2.square().sum(-1)
        ab, total = ((x1 * x2).sum(-1), aa + bb) if diag else (x1 @ x2.mT, aa[..., :, None] + bb[..., None, :])
        both_zero = (total == 0).to(ab.dtype)
        return self.variance * (ab + both_zero) / (total - ab + both_zero)

    def __call__(self, x1: Tensor, x2: Tensor | None = None, *args: Any, **options: Any) -> Any:
        """Evaluate the kernel as any other, after refusing negative counts.

        Args:
            x1: Inputs `(..., n, d)`.
            x2: Inputs `(..., m, d)`. `None` means `x1`.
            *args: As for `Kernel`, such as `diag`.
            **options: As for `Kernel`.
        """
        for x in [x1] if x2 is None else [x1, x2]:
            check_counts(self.select(x))
        return super().__call__(x1, x2, *args, **options)


def check_counts(x: Tensor) -> None:
    """Refuse the inputs of a Tanimoto kernel if any is negative.

    The formula is a valid kernel for any real vectors, so that points which a solver makes up need no such check.
    """
    if (x < 0).any():
        raise ValueError(f"The kernel's inputs go down to {x.min():.3g}, but {NOT_NEGATIVE}")


def count_positions(kernel: AnyKernel | None, names: dict[str, int], count: int) -> set[int]:
    """The positions, among `count` columns with these names, that a kernel's `Tanimoto` parts read as they are."""
    if kernel is None or kernel.active_dims is not None:
        return set()
    if isinstance(kernel, Tanimoto):
        return set(range(count)) if kernel.columns is None else positions_read(kernel, names, count)
    parts = [] if isinstance(kernel, Kernel) else getattr(kernel, "kernels", [getattr(kernel, "base_kernel", None)])
    return {position for part in parts for position in count_positions(part, names, count)}
