"""The default kernel for a table that has columns of vectors beside others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp.kernels import Matern, Sum
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.summary import Column
from dkgp.kernels.sums import MEAN

_OTHERS, _INTERACTIONS = "other columns", "interactions"


def default_kernel(columns: Sequence[Column]) -> Sum | None:
    """Return a term for each column of vectors, one for the other columns, and one for all; or `None` if one serves.

    Under one kernel, a column with a short lengthscale would keep distant rows from sharing what they say of a vector,
    whose many directions need all the rows.
    """
    keys = {one.position: one.position if one.name is None else one.name for one in columns}
    vectors = dict.fromkeys(keys[one.position] for one in columns if one.kind == "entry")
    if not vectors or len(keys) == 1:
        return None
    terms = {_name(key): Matern(columns=key) for key in vectors}
    if others := [key for key in keys.values() if key not in vectors]:
        terms[_OTHERS] = Matern(columns=others)
    return Sum(**terms, **{_INTERACTIONS: Matern()})


def _name(key: int | str) -> str:
    return f"x{key}" if isinstance(key, int) else f"{key} (column)" if key in (MEAN, _OTHERS, _INTERACTIONS) else key


@torch.no_grad()
def leading_lengthscales(kernel: Sum, width: int) -> Tensor:
    """Return each column's lengthscale `(width,)` in the term whose functions have the largest slopes along it."""
    variances = torch.stack([term.variance for term in kernel.kernels])
    each = torch.stack([lengthscales(term, width) for term in kernel.kernels])  # type: ignore[misc]
    return each.gather(0, (variances.sqrt()[:, None] / each).argmax(0, keepdim=True))[0]
