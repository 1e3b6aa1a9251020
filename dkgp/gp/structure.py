"""A test of a large fit's residuals for detail that it has taken for noise. It takes time n log n.

True noise is unrelated between rows. So the test pairs each row with the next along every column, and rows with their
nearest in all columns, and measures the pairs' correlation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods import Likelihood
from dkgp.neighbors.search import Tree

# With many rows any flaw is significant, so a correlation must also be large enough to matter.
_MATTERS, _SIGNIFICANT = 0.15, 6.0
# So few distinct rows are fitted as quickly by their exact evidence, which has its own guard.
FEW_ROWS = 1200
_CLIP = 3.0
_MOST_COLUMNS = 64
# The most rows that are paired with their nearest, and the most work, in rows × pairs × columns, if there is no tree.
_MOST_PAIRS, _MOST_WORK = 10_000, 2e10


class Structure(NamedTuple):
    """What the test found.

    Attributes:
        correlation: The largest significant correlation between the residuals of adjacent rows, or 0.
        column: The column along which they are adjacent, or `None` for nearest rows in all columns.
        distance: How far the correlation reaches, in standard deviations of the columns.
    """

    correlation: float = 0.0
    column: int | None = None
    distance: float = math.inf

    @property
    def matters(self) -> bool:
        """Whether the fit has missed detail."""
        return self.correlation > _MATTERS


@torch.no_grad()
def structure(x: Tensor, residuals: Tensor) -> Structure:
    """Test the `residuals` `(n,)` or `(n, c)` of distinct rows x `(n, d)`."""
    if len(x) < FEW_ROWS:
        return Structure()
    values = residuals.reshape(len(x), -1)
    values = values - values.mean(0)
    values = (values / values.std(correction=0)).nan_to_num().clamp(-_CLIP, _CLIP)
    values = values - values.mean(0)
    center, scale, varies = location_and_scale(x, torch.ones_like(values[:, 0]))
    if not varies.any():
        return Structure()
    z = ((x - center) / scale)[:, varies]
    pairs = max(256, min(_MOST_PAIRS, int(_MOST_WORK / z.numel())))
    some = torch.arange(0, len(z), 1 + len(z) // pairs, device=z.device)
    distances, nearest = Tree(z).nearest(z[some], 2)
    found = [Structure(_correlation(values[some], values[nearest[:, 1]]), None, distances[:, 1].mean().item())]
    columns = varies.nonzero()[:_MOST_COLUMNS, 0].tolist()
    found += [_along(z[:, i], values, column) for i, column in enumerate(columns)]
    # Detail along one column also shows between nearest rows, and the column is the more useful answer.
    return max(found, key=lambda one: one.correlation * (0.8 if one.column is None else 1))


def _along(place: Tensor, values: Tensor, column: int) -> Structure:
    place, order = place.sort(stable=True)
    values, lag = values[order], 1
    first = _correlation(values[1:], values[:-1])
    while first > _MATTERS and 8 * lag < len(place) and _correlation(values[2 * lag :], values[: -2 * lag]) > first / 2:
        lag *= 2
    gaps = place[lag:] - place[:-lag]
    return Structure(first, column, gaps[gaps > 0].median().item())


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return the correlation of paired rows `(k, c)` of mean zero, or 0 if chance explains it."""
    products = (a * b).sum(1)
    if not products.sum() > _SIGNIFICANT * products.norm():
        return 0.0
    return (products.sum() / (a.norm() * b.norm())).item()


def slope_structure(likelihood: Likelihood, rows: Dataset, slopes: Tensor) -> Structure:
    """Test canonical rows by the slopes `(n, c)` of their log likelihoods, a generalised model's residuals."""
    x, place = rows.distinct()
    total = slopes.new_zeros(len(x), slopes.shape[1]).index_add_(0, place, slopes * rows.weights[:, None])
    found = structure(x, total / x.new_zeros(len(x)).index_add_(0, place, rows.weights).sqrt()[:, None])
    if not likelihood.is_classifier:
        return found
    # Well-separated classes leave tiny residuals along their boundary, whose signs agree. They lose no detail.
    shares = torch.bincount(rows.y.long(), rows.weights) / rows.weights.sum()
    before = (1 - shares.square().sum()) / (2 if slopes.shape[1] == 1 else 1)
    after = rows.weights @ slopes.square().sum(1) / rows.weights.sum()
    return found._replace(correlation=found.correlation * (2 * after / before).nan_to_num().clamp_max(1).item())
