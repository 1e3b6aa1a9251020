"""What one layer hands to the next: a Gram matrix over M inducing points and N data points.

Data points are never paired with each other, which is what makes the cost linear in N.
"""

from typing import NamedTuple

from torch import Tensor


class Blocks(NamedTuple):
    """The parts of a Gram or kernel matrix that are kept. Leading dimensions broadcast.

    Attributes:
        ii: Between the inducing points, `(..., M, M)`.
        ti: Between each data point and the inducing points, `(..., N, M)`.
        t: Of each data point with itself, `(..., N)`.
    """

    ii: Tensor
    ti: Tensor
    t: Tensor


class Features(NamedTuple):
    """A Gram matrix as the inner products of rows, which is cheaper than its blocks while the rows are short.

    Attributes:
        inducing: `(..., M, r)`.
        data: `(..., N, r)`.
        typical: If the rows are random, the inducing rows `(M, r)` with all the randomness left out.
    """

    inducing: Tensor
    data: Tensor
    typical: Tensor | None = None

    def blocks(self) -> Blocks:
        """Return the blocks of the Gram matrix of these rows."""
        inducing, data = self.inducing, self.data
        return Blocks(inducing @ inducing.mT, data @ inducing.mT.to(data), data.square().sum(-1))
