"""The default kernel for a table that has columns of vectors beside others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.families.smoothness import is_exact_and_complete
from dkgp.kernels import Linear, Matern, Sum
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.summary import Column
from dkgp.kernels.sums import MEAN
from dkgp.solvers import FitContext, FitResult

_OTHERS, _INTERACTIONS = "other columns", "interactions"
# A simpler sum is tried between these numbers of rows. Fewer average over the hyperparameters, and more fix them well.
_FEW_ROWS, _MANY_ROWS = 100, 1000
_SAMPLED_ROWS = 256
# The mean square slope under a Matérn-5/2 kernel whose variance and lengthscale are 1.
_MATERN_SLOPE = 5 / 3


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


def solved(gp: Any, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
    """Return `gp.solve` for the `default_kernel`, or for a simpler sum if Akaike's criterion prefers that.

    The full sum has two lengthscales for each column, and on noisy data it spends the spare ones on the noise.
    """
    is_full = previous and _INTERACTIONS in getattr(previous.kernel, "names", ())
    full = gp.solve(data, context, previous if is_full else None)
    is_free = gp.optimize and context.max_iter is None and data.n_shards == 1
    if is_free and _FEW_ROWS < data.size() <= _MANY_ROWS and is_exact_and_complete(full):
        with context.stage("linear in vectors"), quietly():
            simple = replace(gp, kernel=_linear_in_vectors(gp.kernel)).solve(data, context)
        if is_exact_and_complete(simple) and _penalised_evidence(simple) > _penalised_evidence(full):
            return simple
    return full


def _linear_in_vectors(full: Sum) -> Sum:
    """Return the sum with no interactions. Were the other columns linear too, it would often win by chance."""
    columns: dict[str, Any] = {name: full[name].columns for name in full.names if name != _INTERACTIONS}
    return Sum(**{name: (Matern if name == _OTHERS else Linear)(columns=own) for name, own in columns.items()})


def _penalised_evidence(fit: FitResult) -> float:
    return fit.log_evidence - sum(raw.numel() for raw in fit.kernel.parameters())


@torch.no_grad()
def equivalent_lengthscales(kernel: Sum, x: Tensor) -> Tensor:
    """Return the lengthscales `(d,)` of one Matérn-5/2 kernel that matches either sum.

    It has the sum's mean square slope along each column, and the variance that its functions have among the rows x.
    """
    slopes, x = x.new_zeros(x.shape[1]), x[:: 1 + len(x) // _SAMPLED_ROWS]
    for term in kernel.kernels:
        if isinstance(term, Linear):
            slopes[term.column_index] += term.variance.flatten()
        else:
            slopes += _MATERN_SLOPE * term.variance / lengthscales(term, len(slopes)) ** 2  # type: ignore[operator]
    matrix = evaluate(kernel, x, x)
    variance = (matrix.diagonal().mean() - matrix.mean()).maximum(1e-12 * matrix.max())
    return (_MATERN_SLOPE * variance / slopes).sqrt()
