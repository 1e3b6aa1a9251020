"""The slope g′(f) f′ of a function g of a Gaussian process f, such as a rate or a class's probability.

At one point f and f′ are jointly Gaussian. Given f the slope is Gaussian too, so only f needs quadrature.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.posteriors.response import Link
from dkgp.predictive.quadrature import sobol_normals

Moments = tuple[Tensor, Tensor]

# An even grid follows a logistic function's narrow slope under a wide Gaussian, where Gauss-Hermite nodes miss it.
_GRID, _REACH = 145, 9.0
_DRAWS, _ENTRIES = 1024, 2**18


class Jet(NamedTuple):
    """A function's value f = mean + std · z, and its slopes f′ = slope + tilt · z + e, for a standard normal z.

    Attributes:
        mean: `(m, ...)`.
        std: `(m, ...)`.
        slope: The slopes of `mean` in k columns, `(m, k, ...)`.
        tilt: Those of `std`.
        rest: The variances of the independent parts e.
    """

    mean: Tensor
    std: Tensor
    slope: Tensor
    tilt: Tensor
    rest: Tensor

    def scaled(self, factor: Tensor, share: Tensor) -> "Jet":
        """Return the function times a `factor`, with only a `share` of its spread about the mean."""
        wide = factor * share
        return Jet(factor * self.mean, wide * self.std, factor * self.slope, wide * self.tilt, wide**2 * self.rest)


def _grid(like: Tensor) -> tuple[Tensor, Tensor]:
    nodes = torch.linspace(-_REACH, _REACH, _GRID, dtype=like.dtype, device=like.device)
    return nodes, (-nodes.square() / 2).softmax(0)


def through_each(jet: Jet, link: Link) -> Moments:
    """Return the mean and the variance `(m, k, ...)` of the slopes, for a `link` that takes each value by itself."""
    (nodes, weights), gains = _grid(jet.mean), []
    for some in nodes.split(max(1, _ENTRIES // jet.mean.numel())):
        f = (jet.mean + jet.std * some.view(-1, *[1] * jet.mean.ndim)).requires_grad_()
        gains.append(torch.autograd.grad(link(f).sum(), f)[0])
    gain, powers = torch.cat(gains).unsqueeze(2), torch.stack([weights, weights * nodes, weights * nodes**2])
    first, second = torch.tensordot(powers, gain, 1), torch.tensordot(powers, gain.square(), 1)
    _, _, slope, tilt, rest = jet
    mean = slope * first[0] + tilt * first[1]
    square = (slope**2 + rest) * second[0] + 2 * slope * tilt * second[1] + tilt**2 * second[2]
    return mean, (square - mean.square()).clamp_min(0)


def through_logits(jet: Jet, link: Link) -> Moments:
    """Return the mean and the variance `(m, k, classes)` of the slopes of probabilities. The logits are independent."""
    if is_single := jet.mean.ndim == 1:
        jet, (nodes, weights) = Jet(*(part[..., None] for part in jet)), _grid(jet.mean)
        nodes = nodes[:, None]
    else:
        nodes, weights = sobol_normals(_DRAWS, jet.mean.shape[1]).to(jet.mean), jet.mean.new_full((_DRAWS,), 1 / _DRAWS)

    def moments(rows: slice) -> Tensor:
        mean, std, slope, tilt, rest = (part[rows, None] for part in jet)
        f = (mean + std * nodes).requires_grad_()
        probs = link(f[..., 0] if is_single else f)
        gains = torch.stack([torch.autograd.grad(one.sum(), f, retain_graph=True)[0] for one in probs.unbind(-1)], -1)
        given = (slope + tilt * nodes[:, None]) @ gains
        center = torch.tensordot(given, weights, ([1], [0]))
        spread = (given - center[:, None]).square() + rest @ gains.square()
        return torch.stack([center, torch.tensordot(spread, weights, ([1], [0]))], 1)

    size = len(nodes) * nodes.shape[1] * max(jet.slope.shape[1:])
    both = linalg.in_rows(map(moments, linalg.blocks(len(jet.mean), 4 * _ENTRIES // size)), len(jet.mean))
    return both[:, 0], both[:, 1]
