"""Expectations of log σ(f), the logistic log likelihood, and of its derivatives, under a Gaussian f of any width.

The nodes of a Gaussian rule step over the sigmoid's bend once f is wide, as it is between separable classes, and the
sites then never settle. But −log σ(f) is the mean of max(0, ε − f) over a logistic ε. So a wide f is integrated in
closed form, and ε on a grid.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dkgp.predictive.quadrature import normal_cdf, normal_rule

_NODES, _GRID, _GRID_END = 48, 61, 30.0
# At this standard deviation the two rules agree to six digits.
_WIDE = 3.0


def expected_log_sigmoid(mean: Tensor, variance: Tensor) -> Tensor:
    """Return E log σ(f), for f of that `mean` and `variance`. All are `(..., 1)`."""
    (nodes, weights), std = normal_rule(_NODES, mean), variance.sqrt()
    narrow = logsigmoid(mean + std * nodes) @ weights[:, None]
    if _is_none(wide := std > _WIDE):
        return narrow
    z, density, weights, std = _against_grid(mean, std)
    return torch.where(wide, -std * ((z * normal_cdf(z) + density) @ weights), narrow)


def sigmoid_slopes(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of `expected_log_sigmoid` in the mean, and its negative curvature. All are `(..., 1)`."""
    (nodes, weights), std = normal_rule(_NODES, mean), variance.sqrt()
    wrong = (-mean - std * nodes).sigmoid()
    slope, curvature = wrong @ weights[:, None], (wrong * (1 - wrong)) @ weights[:, None]
    if _is_none(wide := std > _WIDE):
        return slope, curvature
    z, density, weights, std = _against_grid(mean, std)
    return torch.where(wide, normal_cdf(z) @ weights, slope), torch.where(wide, density @ weights / std, curvature)


def _is_none(wide: Tensor) -> bool:
    """Whether the second rule can be skipped. An accelerator would lose more by waiting for the answer."""
    return wide.device.type == "cpu" and not wide.any()


def _against_grid(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the grid in standard deviations of f, the normal density there, the grid's weights, and that deviation."""
    grid = torch.linspace(-_GRID_END, _GRID_END, _GRID, dtype=mean.dtype, device=mean.device)
    std = std.clamp_min(_WIDE)
    z = (grid - mean) / std
    weights = (logsigmoid(grid) + logsigmoid(-grid)).softmax(0)
    return z, (-z.square() / 2).exp() / math.sqrt(2 * math.pi), weights[:, None], std
