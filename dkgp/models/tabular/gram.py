"""The matrix of an additive kernel plus radial terms on embeddings, with its gradient in closed form."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.gram import RadialMap
from dkgp.kernels import Sum


class Embedding(NamedTuple):
    """Rows as the terms of a kernel see them, in the precision of training and in units of the targets' spread.

    Attributes:
        features: The additive term's, `(n, f)`.
        points: For each radial term, the coordinates `(n, p)` in lengthscales.
        amplitudes: For each radial term, the prior standard deviations `(n,)`.
    """

    features: Tensor
    points: list[Tensor]
    amplitudes: list[Tensor]

    @classmethod
    def of(cls, kernel: Sum, x: Tensor, factors: Tensor, unit: Tensor, dtype: torch.dtype) -> Self:
        """Embed rows under a sum of an `Additive` and `Embedded` kernels, whose amplitudes have `factors` `(n,)`."""
        additive, *others = kernel.kernels
        return cls(
            (additive.features(additive.select(x)) / unit).to(dtype),
            [(one.embed(x) / one.base.lengthscale).to(dtype) for one in others],
            [(factors * (one.base.variance.sqrt() / unit)).to(dtype) for one in others],
        )

    @property
    def variances(self) -> Tensor:
        """The prior variances, `(n,)`."""
        return self.features.square().sum(1) + sum(one.square() for one in self.amplitudes)


class Gram:
    """The kernel's matrix between two sets of embedded rows. It keeps each term's values and slopes, and no graph."""

    @torch.no_grad()
    def __init__(self, kernel: Sum, left: Embedding, right: Embedding) -> None:
        self._rows, self.matrix = left, left.features @ right.features.T
        self._terms: list[tuple[Tensor, Tensor]] = []
        for term, a, b, sizes, other_sizes in zip(
            kernel.kernels[1:], left.points, right.points, left.amplitudes, right.amplitudes, strict=True
        ):
            squared = (a.square().sum(1)[:, None] + b.square().sum(1)).addmm_(a, b.T, alpha=-2)
            # Beyond this distance the values are negligible, and in float32 they would be subnormal, which is slow.
            values, slopes = term.base.map.consume_with_slope(squared.clamp_max_(_reach(term.base.map)))
            self.matrix.addcmul_(values * sizes[:, None], other_sizes)
            self._terms.append((values, slopes))

    def contracted(self, w: Tensor) -> Tensor:
        """Return a scalar with the gradient of Σ w∘K, for a symmetric w and the matrix of rows with themselves."""
        rows = self._rows
        total = (rows.features * (w @ rows.features.detach())).sum()
        for z, sizes, (values, slopes) in zip(rows.points, rows.amplitudes, self._terms, strict=True):
            with torch.no_grad():
                sums = slopes.mul_(w) @ torch.cat([z * sizes[:, None], sizes[:, None]], 1)
                by_points, by_sizes = 2 * sizes[:, None] * (z * sums[:, -1:] - sums[:, :-1]), values.mul_(w) @ sizes
            total = total + (z * by_points).sum() + sizes @ by_sizes
        return 2 * total

    @torch.no_grad()
    def inverse(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inverse of the matrix plus a diagonal of `noise` variances, and half its log determinant."""
        out = torch.empty_like(self.matrix)
        linalg.factorize_in_place(lambda buffer: buffer.copy_(self.matrix).diagonal().add_(noise), out)
        half = out.diagonal().log().sum()
        linalg.invert_in_place(out)
        return out, half


def _reach(profile: RadialMap) -> float:
    """Return the squared distance at which a radial profile has fallen to about 1e-12."""
    return 55.0 if math.isinf(profile.degrees_of_freedom) else 1000 / profile.degrees_of_freedom
