"""The probability beyond a bound, for any torch distribution, from its density alone.

Few of torch's distributions have a `cdf`, and those are not differentiable in their shapes, or underflow in the tails.
So the density is summed from the bound away from the mean, where it falls. The other side is the complement.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from dkgp.predictive.integrated import support_of

NODES = 48
# The range of the exp-sinh rule, and how many standard deviations the nodes of a sum of counts reach.
_SPAN, _REACH = 2.8, 50.0
# Replaces the logarithm of a probability of zero. It is finite, so that gradients are too.
_NEVER = -1e100
# Behind an exponential or a logistic, the real line is cut off here.
_FURTHEST = 300.0


def log_tail(given: Distribution, y: Tensor, sides: Tensor, has_atom: bool = False) -> Tensor:
    """Return log P(Y > y) where `sides` is +1, and log P(Y < y) where it is −1.

    Args:
        given: The distribution of Y, with a last batch dimension of 1.
        y: The bounds, which broadcast against its batch.
        sides: Likewise.
        has_atom: Whether Y is continuous but for a probability at 0, which `log_prob` gives there.

    Returns:
        The logarithms, without that last dimension.
    """
    support = support_of(given)
    if support.is_discrete:
        y = y + sides / 2  # between two counts, so that the two sides add up to 1
    away = torch.where(y > given.mean, 1.0, -1.0).to(y)
    far = (_sum if support.is_discrete else _integral)(given, y, away)
    if has_atom:
        far = far.where(away > 0, far.logaddexp(_density(given)(torch.zeros_like(y))))
    near = (-far.clamp_max(-1e-12).expm1()).log()
    return torch.where(away == sides, far, near)[..., 0]


def _density(given: Distribution) -> Callable[[Tensor], Tensor]:
    return lambda y: given.log_prob(y).nan_to_num(_NEVER, _NEVER, _NEVER).clamp_min(_NEVER)


def _sum(given: Distribution, y: Tensor, away: Tensor) -> Tensor:
    """Add up the counts beyond y. The nearest are taken one by one, and gaps between later ones as geometric series."""
    support, first = support_of(given), y + away / 2
    with torch.no_grad():
        room = torch.where(away > 0, getattr(support, "upper_bound", math.inf) - first, first - support.lower_bound)
        index = torch.arange(NODES, dtype=y.dtype, device=y.device)
        reach = torch.minimum(_REACH * given.variance.sqrt(), room + 1)
        offsets = (reach * (index * (5 / (NODES - 1))).sinh() / math.sinh(5)).round().maximum(index)
        gaps = offsets.minimum(room).diff()
        offsets = offsets.minimum(room).clamp_min(0)
    counts = (first + away * offsets).where(room >= 0, first - away)
    logs = _density(given)(counts)
    # From a node to the next, with the first left out. A step of one count gives exactly that count's term.
    fall = (logs.diff() / gaps.clamp_min(1)).abs().clamp(1e-9, 1e3)
    series = (-(-fall * gaps.clamp_min(1)).expm1()).log() - (-(-fall).expm1()).log()
    largest = torch.where(logs.diff() > 0, logs[..., 1:], logs[..., 1:] + fall * (gaps - 1))
    terms = torch.cat([logs[..., :1], (largest + series).where(gaps > 0, _NEVER)], -1)
    return terms.logsumexp(-1, keepdim=True).where(room >= 0, _NEVER)


def _integral(given: Distribution, y: Tensor, away: Tensor) -> Tensor:
    """Integrate beyond y by the exp-sinh rule, on the real line that the support maps to."""
    support, density = support_of(given), _density(given)
    to_y, limit = biject_to(support), math.inf if support is constraints.real else _FURTHEST

    def logs(u: Tensor) -> Tensor:
        values = to_y(inside := u.clamp(-limit, limit))
        return (density(values) + to_y.log_abs_det_jacobian(inside, values)).where(u == inside, _NEVER)

    start = to_y.inv(y).clamp(-limit, limit)
    with torch.no_grad():  # the length over which the density falls: its spread, or less far out in a light tail
        spread = given.variance.sqrt() / to_y.log_abs_det_jacobian(to_y.inv(given.mean), given.mean).exp()
        spread = spread.nan_to_num(1.0).clamp(1e-100, limit / 100)
        step = 1e-2 * spread
        length = 1 / (1 / spread + (logs(start + away * step) - logs(start)).abs() / step)
        t = torch.linspace(-_SPAN, _SPAN, NODES, dtype=y.dtype, device=y.device)
        distances = length * (math.pi / 2 * t.sinh()).exp()
        weights = distances * t.cosh() * (math.pi * _SPAN / (NODES - 1))
    return (logs(start + away * distances) + weights.log()).logsumexp(-1, keepdim=True)
