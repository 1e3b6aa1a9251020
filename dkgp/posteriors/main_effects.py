"""Each column's own effect on a stack's function: its partial dependence (Friedman 2001), from sample paths."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._warnings import quietly
from dkgp.kernels.summary import Column
from dkgp.kernels.sums import MEAN
from dkgp.posteriors.independent import outputs_of
from dkgp.predictive import GaussianPredictive, Posterior
from dkgp.predictive.limits import require_prediction

INTERACTIONS = "interactions"
_PATHS, _MOST_VALUES, _POINTS_AT_ONCE = 200, 100, 4096


@torch.no_grad()
@linalg.within_memory("The prediction", "Pass fewer points at a time.")
def main_effects(posterior: Posterior, x: Tensor, columns: Sequence[Column]) -> dict[str, GaussianPredictive]:
    """Return the level, the effect of each of the caller's columns, and the rest, at encoded rows x `(m, d)`."""
    background, whole = outputs_of(posterior)[0].background, posterior(x, latent=True).mean
    require_prediction(whole.numel(), 4 * _PATHS, x.device)
    dims = whole.ndim

    def moments(draws: Tensor) -> GaussianPredictive:
        return GaussianPredictive(draws.mean(0).expand_as(whole), draws.var(0).expand_as(whole), event_dims=dims)

    with quietly():  # a column's value in another row can be far from the data, where some paths are rough
        paths = posterior.sample_paths(_PATHS, torch.Generator().manual_seed(0))
        level = paths(background).mean(1, keepdim=True)
        found, rest = {MEAN: moments(level)}, paths(x) - level
        for position in dict.fromkeys(column.position for column in columns):
            index = [i for i, column in enumerate(columns) if column.position == position]
            effect = _dependence(paths, background, x, index, columns[index[0]]) - level
            name = columns[index[0]].name or f"x{position}"
            found[f"{name} (column)" if name in (MEAN, INTERACTIONS) else name], rest = moments(effect), rest - effect
    remainder = whole - sum(part.mean for part in found.values())
    return found | {INTERACTIONS: GaussianPredictive(remainder, rest.var(0), event_dims=dims)}


def _dependence(
    paths: Callable[[Tensor], Tensor], background: Tensor, x: Tensor, index: list[int], column: Column
) -> Tensor:
    """Return each path's mean `(n, m, ...)` over the background rows, when the columns at `index` are those of x."""
    others = background.index_fill(1, torch.tensor(index, device=x.device), 0)
    others = others[:1] if (others == others[0]).all() else others

    def at(values: Tensor) -> Tensor:
        pieces = []
        for part in values.split(_POINTS_AT_ONCE // len(others)):
            points = others.repeat(len(part), 1, 1)
            points[..., index] = part[:, None]
            pieces.append(paths(points).mean(2))
        return torch.cat(pieces, 1)

    values, place = x[:, index].unique(dim=0, return_inverse=True)
    if len(values) <= _MOST_VALUES or column.kind != "number" or column.is_date:
        return at(values)[:, place]
    # The sorted rows of a number and its flag for a missing cell. The flagged one and its neighbours are always nodes.
    nodes = torch.linspace(0, len(values) - 1, _MOST_VALUES).round().long().to(x.device)
    flagged = values[:, 1:].any(1).nonzero()[:, 0]
    nodes = torch.cat([nodes, flagged - 1, flagged, flagged + 1]).clamp(0, len(values) - 1).unique()
    known, after = at(values[nodes]), torch.searchsorted(nodes, place).clamp_min(1)
    low, high = values[nodes[after - 1], 0], values[nodes[after], 0]
    share = torch.where(nodes[after] == place, 1.0, ((values[place, 0] - low) / (high - low)).nan_to_num())
    return known[:, after - 1].lerp(known[:, after], share.view(-1, *[1] * (known.ndim - 2)))
