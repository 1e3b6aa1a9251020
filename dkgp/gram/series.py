"""The Gram map of any activation, from its Hermite series (Daniely, Frostig & Singer 2016).

With c_k(σ) = E[f(σz) h_k(z)] for the orthonormal Hermite polynomials h_k, a pair with correlation ρ has
E[f(u) f(v)] = Σ c_k(σ_u) c_k(σ_v) ρ^k. So quadrature is needed once for each point, and not for each pair. What
lies beyond the last degree is put on the next two powers. That keeps variances exact and the kernel positive.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.gram.duals import Dual, Pair, reciprocal
from dkgp.gram.maps import safe_sqrt

# The midpoint rule covers this many standard deviations on each side.
_REACH = 11.0
_NUMBERS_AT_ONCE = 2**18
_POOR = 0.01


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _rule(degree: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return quadrature nodes `(q,)`, their weights, and the weighted Hermite polynomials `(q, degree)`."""
    half = max(256, 2 * degree)
    nodes = (torch.arange(-half, half, dtype=torch.float64, device="cpu") + 0.5) * (_REACH / half)
    weights = (-nodes.square() / 2).softmax(0)
    terms = [weights, nodes * weights]
    for k in range(2, degree):
        terms.append((nodes * terms[-1] - math.sqrt(k - 1) * terms[-2]) / math.sqrt(k))
    return nodes, weights, torch.stack(terms, 1)


@dataclass(frozen=True)
class Series(Dual):
    """The dual of any pointwise function, from the terms of its Hermite series below an even `degree`."""

    function: Callable[[Tensor], Tensor]
    degree: int
    cost = 16

    def side(self, variance: Tensor, tangent: bool) -> Tensor:
        std = safe_sqrt(variance)
        terms = self._terms(std.flatten(), tangent)
        if (error := _left_out(terms)) > _POOR:
            warn(
                f"The series of the activation {getattr(self.function, '__name__', self.function)} may be off by up "
                f"to {error:.0%} of the kernel's variance. Raise the layer's degree, scale the inputs down, "
                "or lower the weight_std before it.",
                AccuracyWarning,
            )
        return torch.cat([reciprocal(std)[None], terms.flatten(1).T.unflatten(1, std.shape)])

    def pair(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, overwrite: bool = False) -> Pair:
        correlation, count = g * a[0] * b[0], self.degree + 2

        def total(first: int) -> Tensor:
            terms = zip(a[first : first + count].unbind()[::-1], b[first : first + count].unbind()[::-1], strict=True)
            value = torch.mul(*next(terms))
            for left, right in terms:
                spare = value if overwrite else None
                value = torch.addcmul(torch.mul(value, correlation, out=spare), left, right, out=spare)
            return value

        return total(1), None if ntk is None else ntk * total(1 + count)

    def error(self, variance: Tensor) -> float:
        """Return the largest share of E[f²] or E[f′²] that lies beyond the degree, at these variances."""
        return _left_out(self._terms(variance.sqrt().flatten(), True))

    def _terms(self, std: Tensor, tangent: bool) -> Tensor:
        """Return the Hermite coefficients of f, and with `tangent` of f′, as `(n, 1 or 2, degree + 2)`."""
        nodes, weights, basis = (part.to(std) for part in _rule(self.degree))
        pieces = []
        for part in std.split(_NUMBERS_AT_ONCE // len(nodes)):
            values = self._values(part[:, None] * nodes, tangent)
            known = values @ basis
            halves = torch.stack([values + values.flip(-1), values - values.flip(-1)], -2) / 2  # even and odd
            rest = halves.square() @ weights - known.square().unflatten(-1, (self.degree // 2, 2)).sum(-2)
            pieces.append(torch.cat([known, safe_sqrt(rest)], -1))
        return torch.cat(pieces)

    def _values(self, x: Tensor, tangent: bool) -> Tensor:
        if not tangent:
            return self.function(x)[:, None]
        values, pull_back = torch.func.vjp(lambda u: self.function(u.clone()), x)[:2]  # it may work in place
        return torch.stack([values, *pull_back(torch.ones_like(values))], 1)


def _left_out(terms: Tensor) -> float:
    squares = terms.detach().square()
    return (squares[..., -2:].sum(-1) / squares.sum(-1)).nan_to_num().max().item() if len(terms) else 0.0
