"""What a member has found, in words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dkgp.kernels import Sum
from dkgp.kernels.summary import Column
from dkgp.models.tabular.spread import VaryingNoise
from dkgp.posteriors import Warped, bare, layers
from dkgp.posteriors.tails import Tailed
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# Columns are named down to this share of the largest one's pull, and at most so many.
_NOTABLE, _MOST_NAMED = 0.25, 4
# The columns are judged by about this many predictions, and on at least so many rows.
_POINTS, _FEWEST_ROWS = 800, 8
# Ratios below this are not worth a word. Nor is a weight of the tails, or a skew, below the second.
_WORTH_SAYING, _MARKED = 1.5, 0.45


def findings(result: FitResult, x: Tensor, y: Tensor, context: FitContext) -> str:
    """Return a few phrases on a member's fit, judged at some training rows in random order."""
    names = _most_relevant(result, x, context.columns) if context.budget.seconds > 0 else []
    phrases = [f"relies most on {', '.join(names)}"] if names else []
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


@torch.no_grad()
def _most_relevant(result: FitResult, x: Tensor, columns: Sequence[Column]) -> list[str]:
    """Name the caller's columns in which another row's value moves the prediction most."""
    names = {column.position: column.name or f"x{column.position}" for column in columns}
    x, posterior = x[: max(_FEWEST_ROWS, _POINTS // len(names))], bare(result.posterior)
    positions = torch.tensor([column.position for column in columns], device=x.device)
    has_classes = result.likelihood is not None and result.likelihood.is_classifier

    def mean(points: Tensor) -> Tensor:
        return posterior(points, latent=True).mean if has_classes else posterior.mean(points)

    before, pulls = mean(x), []
    for some in positions.new_tensor(list(names)).split(_POINTS // len(x)):
        swapped = x.roll(1, 0).where((positions == some[:, None])[:, None], x)
        pulls.append((mean(swapped) - before).abs().flatten(1).mean(1))
    sizes, order = torch.cat(pulls).sort(descending=True)
    return [list(names.values())[j] for j in order[sizes > _NOTABLE * sizes[0]][:_MOST_NAMED].tolist()]
