"""Ordered classes, by the cumulative logit model (McCullagh 1980; Chu & Ghahramani 2005)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from dkgp import linalg
from dkgp._checks import as_float64, check_non_negative
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import SHARPNESSES, Classes, logistic_normal
from dkgp.predictive.quadrature import normal_rule

_NODES = 48
# Keeps apart the cut points of a class that has no rows. It is divided by the number of classes.
_LEAST_GAP = 0.01


class Ordinal(Classes):
    """Ordered classes: a label says where one latent function, plus logistic noise, falls among learned cut points.

    Args:
        order: The class indices, from the lowest class to the highest.
        counts: The rows of each class index. The cut points start where they give those frequencies, or equal ones.
    """

    def __init__(self, order: Sequence[int], counts: Sequence[float] | Tensor | None = None) -> None:
        super().__init__()
        self.order, self.n_classes = [int(index) for index in order], len(order)
        if self.n_classes < 2 or sorted(self.order) != list(range(self.n_classes)):
            raise ValueError(
                f"order must list each of at least two class indices once, as [2, 0, 1] does, not {order}."
            )
        rows = as_float64("counts", [1.0] * self.n_classes if counts is None else counts).cpu()
        check_non_negative("counts", rows)
        if rows.shape != (self.n_classes,):
            raise ValueError(f"counts must have one number for each of the {self.n_classes} classes, not {counts}.")
        totals = (rows[self.order] + 0.5).cumsum(0)
        cuts = (totals[:-1] / totals[-1]).logit()
        self.center = torch.nn.Parameter(cuts.mean())
        self.raw_gaps = torch.nn.Parameter(cuts.diff().log(), requires_grad=len(cuts) > 1)
        self.ranks: Tensor
        self.register_buffer("ranks", torch.tensor(self.order).argsort())

    @property
    def cut_points(self) -> Tensor:
        """The rising values of f `(classes - 1,)` at which a class or a lower one has even odds."""
        places = pad((self.raw_gaps.exp() + _LEAST_GAP / self.n_classes).cumsum(0), (1, 0))
        return self.center + places - places.mean()

    def base_rates(self, y: Tensor, weights: Tensor) -> Tensor:
        """Return a level of zero: the cut points give the frequencies of the labels `y` with their `weights`."""
        return weights.new_zeros(1)

    def _margins(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return how far f `(..., n, k)` is above the lower cut point of class y and below its upper, and the gap."""
        cuts, rank = self.cut_points, self.ranks[y.long()][..., None]
        low, high = pad(cuts, (1, 0), value=-math.inf)[rank], pad(cuts, (0, 1), value=math.inf)[rank]
        return f - low, high - f, high - low

    @staticmethod
    def _log_prob(above: Tensor, below: Tensor, gap: Tensor) -> Tensor:
        return logsigmoid(above) + logsigmoid(below) + (-(-gap).expm1()).log()

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        return self._log_prob(*self._margins(beliefs.y, beliefs.mean + beliefs.variance.sqrt() * nodes)) @ weights

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        nodes, weights = normal_rule(_NODES, beliefs.mean)
        above, below, _ = self._margins(beliefs.y, beliefs.mean + beliefs.variance.sqrt() * nodes)
        up, down = (-above).sigmoid(), (-below).sigmoid()
        return (up - down) @ weights[:, None], (up * (1 - up) + down * (1 - down)) @ weights[:, None]

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        factors = mean.new_tensor(SHARPNESSES)
        return -(shares @ self._log_prob(*(part * factors for part in self._margins(y, mean)))).max()

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        return linalg.pointwise(self._probabilities, mean, variance, width=128 * self.n_classes, core=1)

    def _probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        margins = mean - self.sharpness * self.cut_points
        return self._between(*logistic_normal(margins[..., None], variance[..., None]).unbind(-1))

    def link(self, logits: Tensor) -> Tensor:
        margins = logits[..., None] - self.sharpness * self.cut_points
        return self._between((-margins).sigmoid(), margins.sigmoid())

    def _between(self, below: Tensor, above: Tensor) -> Tensor:
        """Return class probabilities from those of being below and above each cut point. The smaller lose no digits."""
        below, above = pad(pad(below, (1, 0)), (0, 1), value=1.0), pad(pad(above, (1, 0), value=1.0), (0, 1))
        return torch.where(below[..., :-1] < 0.5, below.diff(), -above.diff()).clamp_min(0)[..., self.ranks]
