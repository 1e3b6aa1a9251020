"""One pass through Vecchia's conditionals, for the evidence, the mean's coefficients and any inducing values.

Each block's factor whitens its rows' residuals, and with them any features. What is left is ordinary least squares.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.neighbors.conditionals import among, batches, factorize
from dkgp.neighbors.ordering import Blocks
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing, add_outer, root_of

_FEATURE_ENTRIES = 2**25


def with_features(basis: Inducing | None, x: Tensor, index: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
    """Yield batches of the groups of rows `index` `(b, s)` of x, each with its features `(b, s, M)` if there are any.

    A row's features are computed once for as many groups as memory allows, and are never kept.
    """
    if basis is None:
        yield from ((part, None) for part in batches(index.shape, x.device))
        return
    width, spans = len(basis.points), [slice(0, len(index))]
    while spans:
        span = spans.pop()
        rows, places = index[span].unique(return_inverse=True)
        if len(rows) * width > _FEATURE_ENTRIES and len(places) > 1:
            middle = (span.start + span.stop) // 2
            spans += [slice(middle, span.stop), slice(span.start, middle)]
            continue
        with torch.no_grad():
            table = linalg.in_rows((basis.features(x[part]).T for part in rows.split(ROWS_AT_ONCE)), len(rows))
            table = table.contiguous()
        for part in batches((len(places), math.isqrt(index.shape[1] * max(index.shape[1], width // 4))), x.device):
            yield slice(span.start + part.start, span.start + part.stop), table[places[part]]


@torch.no_grad()
def remainder_factor(
    kernel: gpytorch.kernels.Kernel, x: Tensor, noise: Tensor, present: Tensor | None, features: Tensor | None
) -> Tensor:
    """Factorise, for groups of rows x `(b, s, d)`, the noise plus the covariance that their features leave."""
    covariance = among(kernel, x)
    scale = covariance.diagonal(dim1=1, dim2=2).clone()
    if features is not None:
        covariance.baddbmm_(features, features.mT, alpha=-1)
    return factorize(covariance, noise, present, scale)


class Innovations(NamedTuple):
    """What a pass finds.

    Attributes:
        log_density: That of the blocks' rows, given any earlier ones.
        basis: The inducing values' new posterior, if there are any.
        coefficients: Those of the design's columns, by generalised least squares.
        standardized: Each row's error given the rows before it, over its standard deviation. Inducing values, if
            there are any, are taken as zero.
        variance: The variance of that error.
        information: The precision `(p, p)` of the coefficients.
    """

    log_density: float
    basis: Inducing | None
    coefficients: Tensor
    standardized: Tensor
    variance: Tensor
    information: Tensor


@torch.no_grad()
def innovations(
    kernel: gpytorch.kernels.Kernel,
    x: Tensor,
    residual: Tensor,
    noise: Tensor,
    blocks: Blocks,
    basis: Inducing | None = None,
    design: Tensor | None = None,
) -> Innovations:
    """Go through the blocks of rows x `(n, d)`, whose targets less the prior mean are `residual`.

    Args:
        kernel: The whole kernel.
        x: The inputs.
        residual: `(n,)`.
        noise: The rows' noise variances, `(n,)`.
        blocks: The rows' order and neighbours.
        basis: The inducing values, given any earlier rows.
        design: Columns `(n, p)` whose best combination is first taken from the residual.
    """
    table = residual[:, None] if design is None else torch.column_stack([design, residual])
    own, filled, width = blocks.own, blocks.filled, 0 if basis is None else len(basis.points)
    white, scale = table.new_zeros(len(x) + 1, table.shape[1]), table.new_ones(len(x) + 1)
    gram, across = table.new_zeros(width, width), table.new_zeros(width, table.shape[1])
    for part, features in with_features(basis, x, filled):
        index, present = filled[part], blocks.index[part] >= 0
        lower, counted = remainder_factor(kernel, x[index], noise[index], present, features), present[:, -own:, None]
        scale[blocks.index[part, -own:]] = lower.diagonal(dim1=1, dim2=2)[:, -own:]
        found = torch.linalg.solve_triangular(lower, table[index], upper=False)[:, -own:] * counted
        white[blocks.index[part, -own:]] = found
        if features is not None:
            last = torch.eye(lower.shape[1], dtype=x.dtype, device=x.device)[:, -own:]
            rows = torch.linalg.solve_triangular(lower.mT, last, upper=True).mT * counted
            whitened = (rows @ features).flatten(0, 1).T
            add_outer(gram, whitened)
            across.addmm_(whitened, found.flatten(0, 1))

    white, count = white[:-1], int((blocks.index[:, -own:] >= 0).sum())
    moments, log_scale = white.T @ white, scale[:-1].log().sum()
    if basis is not None:
        root = root_of(gram.addmm_(basis.root, basis.root.T))
        across[:, -1] += basis.shift
        explained = linalg.Factor(root).solve(across)
        moments -= explained.T @ explained
        moments[-1, -1] += basis.whitened.square().sum()
        log_scale += root.diagonal().log().sum() - basis.root.diagonal().log().sum()
    coefficients = torch.linalg.pinv(moments[:-1, :-1], rtol=1e-10, hermitian=True) @ moments[:-1, -1]
    mix = torch.cat([-coefficients, coefficients.new_ones(1)])
    log_density = -(mix @ moments @ mix / 2 + log_scale).item() - count * math.log(2 * math.pi) / 2
    if basis is not None:
        basis = basis.with_weights(root, across @ mix)
    return Innovations(log_density, basis, coefficients, white @ mix, scale[:-1].square(), moments[:-1, :-1])
