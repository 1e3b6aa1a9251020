"""The autoregressive model of several fidelities."""

from collections.abc import Sequence
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.base import Hyperparameter, Kernel
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.features import Features, features
from dkgp.kernels.lifted import SIMULATOR_NOISE, SIMULATOR_WIDTHS, Adapt, LiftedKernel, Prior
from dkgp.kernels.summary import DataSummary

# Prior standard deviations: of a factor, and of a level's offset in those of the targets.
_FACTOR_WIDTH, _OFFSET_WIDTH = 1.0, 2.0
# The typical variance of each part of a discrepancy, as a share of the targets'.
_DISCREPANCY = 0.2
# A simulator's levels may be all but proportional, so this weak prior is wider than usual.
_DISCREPANCY_WIDTHS = {"variance": 4.0}
# With more entries than this, it pays to evaluate a discrepancy only on the rows that see it.
_MANY_ENTRIES = 2**13


class Slopes(Kernel):
    """A linear kernel with one variance for all the standardised columns, which a few rows can learn."""

    variance = Hyperparameter()
    center: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("center", None)
        self.register_buffer("scale", None)

    def place(self, data: DataSummary) -> None:
        """Take the columns' origins and units from the data."""
        self.center, self.scale = data.center.clone(), data.scale * data.dimension**0.5

    def _features(self, x: Tensor) -> Tensor:
        return (x - self.center) * (self.variance.sqrt() / self.scale)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        a, b = self._features(x1), self._features(x2)
        return (a * b).sum(-1) if diag else a @ b.mT

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return its exact features."""
        return Features(lambda query: self._features(self.select(query)))


class Autoregressive(LiftedKernel):
    """The kernel of levels fᵢ = ρᵢ fᵢ₋₁ + δᵢ, with independent GPs δᵢ and f₀ = δ₀ (Kennedy & O'Hagan 2000).

    Its inputs are x followed by an indicator for each level. The levels have been brought to one centre and scale, and
    each has an uncertain offset too.

    Args:
        terms: The kernel of each δᵢ.
        has_trends: Whether each δᵢ but the first has a linear term too.
        is_flat: Which levels have one value only. That says nothing of their factor ρ, so it is taken to be near 1.
    """

    offset: Tensor
    trends: Any
    typical_noise = SIMULATOR_NOISE

    def __init__(self, terms: Sequence[gpytorch.kernels.Kernel], has_trends: bool, is_flat: Sequence[bool]) -> None:
        super().__init__()
        self.is_flat, self._wraps = list(is_flat), [f"term_{i}" for i in range(len(is_flat))]
        for name, term in zip(self._wraps, terms, strict=True):
            self.add_module(name, term)
        self.trends = torch.nn.ModuleList(Slopes() for _ in range(has_trends * (len(is_flat) - 1)))
        self.factors = torch.nn.Parameter(torch.tensor(self.is_flat[1:], dtype=torch.float64))
        self.register_buffer("offset", torch.tensor(_OFFSET_WIDTH, dtype=torch.float64))

    @classmethod
    def unrelated(cls, terms: Sequence[gpytorch.kernels.Kernel]) -> Self:
        """Return the kernel whose factors are fixed at 0, so that each level is an ordinary GP by itself."""
        kernel = cls(terms, False, [False] * len(terms))
        kernel.factors.requires_grad_(False)
        return kernel

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls([gpytorch.kernels.Kernel() for _ in state["is_flat"]], False, state["is_flat"])

    @property
    def terms(self) -> list[gpytorch.kernels.Kernel]:
        """The kernel of the lowest level, and that of each discrepancy beside its trend."""
        return [getattr(self, name) for name in self._wraps]

    @property
    def parts(self) -> list[list[Any]]:
        """For each δᵢ, the kernels that add up to its own."""
        trends = list(self.trends)
        return [[term, *trends[i - 1 : i]] if i else [term] for i, term in enumerate(self.terms)]

    @property
    def mixing(self) -> Tensor:
        """The lower triangular matrix whose entry (i, j) is the multiple of δⱼ in level i."""
        rows = list(torch.eye(len(self._wraps), dtype=self.factors.dtype, device=self.factors.device))
        for i, factor in enumerate(self.factors):
            rows[i + 1] = rows[i + 1] + factor * rows[i]
        return torch.stack(rows)

    def _apart(self, x: Tensor) -> list[Tensor]:
        return list(x.tensor_split([-len(self._wraps)], -1))

    def adapt_parts(self, adapt: Adapt, data: DataSummary, variance: Tensor) -> list[Prior]:
        inputs = data.select(torch.arange(data.x.shape[1] - len(self._wraps), device=data.x.device))
        self.term_0 = adapt(self.terms[0], inputs, variance, SIMULATOR_WIDTHS)
        share, widths = (_DISCREPANCY, _DISCREPANCY_WIDTHS) if self.factors.requires_grad else (1.0, {})
        for name, term in zip(self._wraps[1:], self.terms[1:], strict=True):
            setattr(self, name, adapt(term, inputs, variance * share, widths))
        for trend in self.trends:
            adapt(trend, inputs, variance * _DISCREPANCY, _DISCREPANCY_WIDTHS)
            trend.place(inputs if trend.column_index is None else inputs.select(trend.column_index))
        self.offset = _OFFSET_WIDTH * variance.sqrt()
        flat = self.factors.new_tensor(self.is_flat[1:])
        return [(self.factors, flat, _FACTOR_WIDTH * (1 - flat / 2))]

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        (x1, which1), (x2, which2), mixing = self._apart(x1), self._apart(x2), self.mixing
        total = self.offset.square() * ((which1 * which2).sum(-1) if diag else which1 @ which2.mT)
        is_large = not diag and total.ndim == 2 and total.numel() > _MANY_ENTRIES
        each = zip(self.parts, (which1 @ mixing).unbind(-1), (which2 @ mixing).unbind(-1), strict=True)
        for i, (parts, a, b) in enumerate(each):
            if i and is_large:
                rows, columns = (which[:, i:].any(1).nonzero()[:, 0] for which in (which1, which2))
                if len(rows) and len(columns):
                    block = a[rows, None] * b[columns] * sum(evaluate(one, x1[rows], x2[columns]) for one in parts)
                    total = total.index_put((rows[:, None], columns), block, accumulate=True)
            else:
                multiples = a * b if diag else a[..., None] * b[..., None, :]
                total = total + multiples * sum(evaluate(one, x1, x2, diag) for one in parts)
        return total

    def random_features(self, x: Tensor, generator: torch.Generator) -> Features:
        """Return features for sample paths: each part's, times its multiple in a row's level."""
        points, mixing = self._apart(x)[0], self.mixing
        each = [(i, features(one, points, generator)) for i, parts in enumerate(self.parts) for one in parts]

        def mixed(query: Tensor) -> Tensor:
            inputs, which = self._apart(query)
            parts = (one.map(inputs) * (which @ mixing[:, i, None]) for i, one in each)
            return torch.cat([*parts, self.offset * which], -1)

        return Features(mixed, any(one.local for _, one in each))

    def extra_repr(self) -> str:
        return ", ".join(" + ".join(map(repr, parts)) for parts in self.parts)
