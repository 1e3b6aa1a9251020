"""Monte Carlo estimates of Sobol indices, by pick and freeze.

A and B are two independent samples of the inputs, and Aᵢ is A with column i taken from B. A first-order index is
E[f(B) (f(Aᵢ) − f(A))] / V, and a total one E[(f(Aᵢ) − f(A))²] / 2V, for the variance V (Saltelli et al. 2010). With
several outputs, the numerators and V are each summed over them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from dkgp.linalg import blocks

# The most values that one call of the functions returns, and the most points that it takes.
_VALUES_AT_ONCE, _POINTS_AT_ONCE = 2**22, 2**14
# A sample is this many independent scrambles, whose scatter measures the Monte Carlo error.
SCRAMBLES = 8


class Functions(NamedTuple):
    """n functions of k inputs, with c outputs.

    Attributes:
        values: Maps m points of the unit cube, `(m, k)`, to `(n, m, c)`.
        center: A typical value of each, `(n, 1, c)`, which is taken off so that an offset costs no digits.
        unit: A typical spread of the values. Variances are in units of its square.
        width: How many numbers `values` works with for each function and point, which may be more than c.
    """

    values: Callable[[np.ndarray], np.ndarray]
    center: np.ndarray
    unit: float
    width: int


def sobol_pairs(count: int, inputs: int, random: np.random.Generator) -> np.ndarray:
    """Return A and B, `(2, count, inputs)`, from one scrambled Sobol sequence. `count` is a power of two."""
    points = qmc.Sobol(2 * inputs, seed=random).random(count) + 2.0**-31  # the middles of its cells, so never 0
    return np.stack([points[:, :inputs], points[:, inputs:]])


def variances(functions: Functions, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each function's variance `(n,)`, and its inputs' first-order and total variances `(n, 2, k)`."""
    (count, inputs), (n, _, outputs) = pairs.shape[1:], functions.center.shape
    level, squares = np.zeros((n, 1, outputs)), np.zeros(n)
    shifts, parts = np.zeros((n, inputs, outputs)), np.zeros((n, 2, inputs))
    for rows in blocks(count, min(_POINTS_AT_ONCE, _VALUES_AT_ONCE // (n * functions.width)) // (inputs + 2)):
        a, b = pairs[:, rows]
        values = functions.values(np.concatenate([a, b, *np.where(np.eye(inputs, dtype=bool)[:, None], b, a)]))
        values = ((values - functions.center) / functions.unit).reshape(n, inputs + 2, len(a), outputs)
        both, changes = values[:, :2], values[:, 2:] - values[:, :1]
        level[:, 0] += both.sum((1, 2)) / (2 * count)
        squares += np.einsum("nsmc,nsmc->n", both, both) / (2 * count)
        shifts += changes.sum(2) / count
        parts[:, 0] += np.einsum("nmc,nkmc->nk", values[:, 1], changes) / count
        parts[:, 1] += np.einsum("nkmc,nkmc->nk", changes, changes) / (2 * count)
    parts[:, 0] -= (level * shifts).sum(2)  # as if f(B) had been centred exactly
    return squares - np.square(level).sum((1, 2)), parts


def indices(functions: Functions, pairs: np.ndarray) -> np.ndarray:
    """Return each function's first-order and total indices, `(n, 2, k)`. A constant one's are 0."""
    whole, parts = variances(functions, pairs)
    return parts / np.where(whole > 0, whole, np.inf)[:, None, None]


def with_errors(
    function: Functions, count: int, inputs: int, random: np.random.Generator
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return one function's variance, its indices `(2, k)` from `count` pairs, and their standard errors."""
    each = [variances(function, sobol_pairs(count // SCRAMBLES, inputs, random)) for _ in range(SCRAMBLES)]
    wholes, parts = (np.concatenate(part) for part in zip(*each, strict=True))
    divisor = wholes.mean() if wholes.mean() > 0 else np.inf
    found = parts.mean(0) / divisor
    return wholes.mean(), found, (parts - found * wholes[:, None, None]).std(0, ddof=1) / (SCRAMBLES**0.5 * divisor)
