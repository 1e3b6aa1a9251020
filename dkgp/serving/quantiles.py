"""Quantiles in a set number of steps, for a warp in front of a mixture. The mixture's own search stops when it can."""

from typing import Any

import torch
from torch import Tensor

from dkgp.posteriors.mixture import Mixture
from dkgp.posteriors.transformed import Adjusted, Transformed
from dkgp.posteriors.warp import Warped
from dkgp.predictive import GaussianPredictive, Posterior
from dkgp.serving.recorder import repeated
from dkgp.serving.refusals import parts_of

# By Cantelli's inequality, every quantile from 1e-15 to 1 − 1e-15 is within sinh(18) standard deviations of the mean.
_REACH, _HALVINGS = 18.0, 40


class _Bisected:
    """As much of a distribution as a warp's mean and variance need."""

    joint = False

    def __init__(self, base: Any) -> None:
        self.mean, self._std, self._cdf = base.mean, base.std, base.cdf

    def quantile(self, q: Tensor) -> Tensor:
        def place(t: Tensor) -> Tensor:
            return self.mean + self._std * (t.exp() - (-t).exp()) / 2

        def halve(ends: Tensor) -> Tensor:
            (low, high), middle = ends, ends.mean(0)
            reached = self._cdf(place(middle)) >= q
            return torch.stack([low.where(reached, middle), middle.where(reached, high)])

        reach = torch.full_like(q * self.mean, _REACH)
        return place(repeated(_HALVINGS, halve, torch.stack([-reach, reach])).mean(0))


class _Searched(Transformed):
    def changed(self, base: Any, latent: bool) -> Any:
        return base if isinstance(base, GaussianPredictive) else _Bisected(base)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner}


def has_search(posterior: Posterior) -> bool:
    """Return whether a posterior is a warp in front of a mixture."""
    kinds = {kind for part in parts_of(posterior) for kind in (Warped, Mixture) if isinstance(part, kind)}
    return len(kinds) == 2


def with_fixed_searches(posterior: Posterior) -> Posterior:
    """Return a posterior with the same means and variances, whose warps take the same steps for any rows."""
    if not isinstance(posterior, Adjusted):
        return posterior
    inner = with_fixed_searches(posterior.inner)
    return posterior.around(_Searched(inner) if isinstance(posterior, Warped) else inner)
