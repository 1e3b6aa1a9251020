"""Maximising an acquisition function over real, whole and categorical dimensions."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.generation.gen import gen_candidates_scipy
from torch import Tensor

from dkgp._state import lock_of, redirected
from dkgp.bo.space import Space

_FAR, _NEAR, _STARTS = 512, 256, 4
# The range of distances, as shares of each dimension, at which points near the incumbents are tried.
_REACHES = 0.003, 0.3
_LBFGS = {"maxiter": 20, "factr": 1e11}
_DISCRETE_ROUNDS = 3
_AT_ONCE = 512


@torch.no_grad()
def scores(function: Any, codes: Tensor) -> Tensor:
    """Evaluate the acquisition function at each row. NaN becomes the lowest score."""
    return torch.cat([function(part[:, None]).cpu() for part in codes.split(_AT_ONCE)]).nan_to_num(-1e300)


def maximize(
    function: Any, space: Space, incumbents: Tensor, allowed: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Search the space. Return the codes of all points tried, local maxima among them, and their scores."""
    with redirected():
        design = torch.quasirandom.SobolEngine(len(space.kinds), scramble=True).draw(_FAR, dtype=torch.float64)
        far = space.spread(design)
        near = incumbents[torch.randint(len(incumbents), (_NEAR,))]
        reach = _REACHES[0] * (_REACHES[1] / _REACHES[0]) ** torch.rand(_NEAR, 1, dtype=torch.float64)
        swapped = torch.rand_like(near) < 1 / len(space.kinds)
        moved = (near + reach * torch.randn_like(near)).clamp(0, 1)
    codes = torch.cat([far, space.snap(torch.where(space.is_level, far[:_NEAR].where(swapped, near), moved))])
    values = scores(function, codes)

    def add(more: Tensor) -> None:
        nonlocal codes, values
        codes, values = torch.cat([codes, more]), torch.cat([values, scores(function, more)])

    def best(count: int, among: slice = slice(None)) -> Tensor:
        ranked = values[among].where(allowed(codes[among]), -torch.inf)
        return codes[among][ranked.topk(count).indices]

    if not space.is_level.all():
        starts = torch.cat([best(_STARTS, slice(_FAR)), best(_STARTS, slice(_FAR, None))])
        add(space.snap(_ascend(function, space, starts, ~space.is_level)))
    if space.size > 1 and len(space.neighbours(far[:1])):
        for _ in range(_DISCRETE_ROUNDS):
            add(space.neighbours(best(_STARTS)).unique(dim=0))
        if space.is_real.any():
            add(_ascend(function, space, best(_STARTS), space.is_real))
    return codes, values


def _ascend(function: Any, space: Space, starts: Tensor, free: Tensor) -> Tensor:
    """Run L-BFGS-B from each start over the `free` dimensions. The others get no gradient, and stay where they are."""

    def moving(codes: Tensor) -> Tensor:
        if codes.requires_grad:  # a wild gradient must not cost the caller a suggestion
            codes.register_hook(lambda grad: (grad * free).nan_to_num(0, 0, 0))
        return function(codes)

    # BoTorch limits the BLAS threads of the whole process and then restores them, which two threads cannot do at once.
    with torch.enable_grad(), lock_of(gen_candidates_scipy):
        ends = gen_candidates_scipy(starts[:, None], moving, 0 * space.top, space.top, options=_LBFGS)[0]
    return ends.detach()[:, 0].where(free, starts)
