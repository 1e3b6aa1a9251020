"""What a member has found, in words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp._state import differentiating
from dkgp.kernels import Sum
from dkgp.kernels.summary import Column
from dkgp.models.tabular.spread import VaryingNoise
from dkgp.posteriors import Warped, bare, layers
from dkgp.posteriors.tails import Tailed
from dkgp.solvers import FitResult

# Columns are named down to this share of the largest one's pull, and at most so many.
_NOTABLE, _MOST_NAMED = 0.25, 4
# Ratios below this are not worth a word. Nor is a weight of the tails, or a skew, below the second.
_WORTH_SAYING, _MARKED = 1.5, 0.45


def findings(result: FitResult, x: Tensor, y: Tensor, columns: Sequence[Column]) -> str:
    """Return a few phrases on a member's fit, judged at some training rows in random order."""
    phrases = [f"relies most on {', '.join(names)}"] if (names := _most_relevant(result, x, columns)) else []
    if isinstance(result.kernel, Sum) and "trend" in result.kernel:
        phrases += [f"has a trend and the terms {', '.join(result.kernel.names[1:])}"]
    if isinstance(result.likelihood, VaryingNoise):
        low, high = result.likelihood(x).sqrt().quantile(x.new_tensor([0.05, 0.95]))
        phrases += [f"the noise's sd varies {high / low:.1f}-fold"] * bool(high > _WORTH_SAYING * low)
    for layer in layers(result.posterior):
        if isinstance(layer, Warped):
            slopes = layer.warp.log_slope(y.quantile(y.new_tensor([0.05, 0.95])))
            if (ratio := (slopes[0] - slopes[1]).abs().exp()) > _WORTH_SAYING:
                phrases += [f"{'high' if slopes[0] > slopes[1] else 'low'} targets are compressed {ratio:.1f}-fold"]
        if isinstance(layer, Tailed):
            _, weight, skew = layer.shape.tolist()
            phrases += ["errors have heavy tails"] * (weight > _MARKED)
            phrases += [f"errors are skewed {'upwards' if skew > 0 else 'downwards'}"] * (abs(skew) > _MARKED)
    return "; ".join(phrases)


@differentiating()
def _most_relevant(result: FitResult, x: Tensor, columns: Sequence[Column]) -> list[str]:
    """Name the caller's columns in which another row's value would move the prediction most, to first order."""
    points = x.clone().requires_grad_()
    mean = bare(result.posterior).mean(points)
    if not mean.requires_grad:
        return []
    (slopes,) = torch.autograd.grad((mean if mean.ndim == 1 else mean.amax(1)).sum(), points, materialize_grads=True)
    positions = torch.tensor([column.position for column in columns], device=x.device)
    moves = x.new_zeros(len(x), int(positions.max()) + 1).index_add_(1, positions, slopes * (x.roll(1, 0) - x))
    pulls, order = moves.abs().mean(0).sort(descending=True)
    names = {column.position: column.name or f"x{column.position}" for column in columns}
    return [names[j] for j in order[pulls > _NOTABLE * pulls[0]][:_MOST_NAMED].tolist()]
