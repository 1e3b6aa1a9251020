"""The check that an approximate posterior has not missed detail, on the residuals of all its rows."""

import torch

from dkgp.data import Dataset
from dkgp.gp.structure import Structure, slope_structure
from dkgp.kernels.summary import location_and_scale
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE
from dkgp.predictive import Posterior
from dkgp.runtime import Budget
from dkgp.solvers import sgpr

# The share of a time budget that leaves enough for the check.
BEFORE_CHECK = 0.95
# Under a budget, the check takes one patch of at least this many rows, and so many for each second that is left.
_PATCH, _ROWS_A_SECOND = 3000, 20_000


def is_unchecked(posterior: Posterior, data: Dataset) -> bool:
    """Return whether a posterior's hyperparameters came from a subset of many rows, and so may have missed detail."""
    approximate = isinstance(posterior, GPPosterior) and not isinstance(posterior, ExactPosterior)
    return approximate and min(data.collect(len(data.x))) > 0 and data.size() > sgpr.MOST_POINTS


@torch.no_grad()
def left_in_residuals(posterior: GPPosterior, data: Dataset, budget: Budget) -> Structure:
    """Test the residuals of this shard's rows. Unless the noise is Gaussian, those are the likelihood's slopes."""
    rows, likelihood = data.canonical(), posterior._likelihood
    if (most := max(_PATCH, _ROWS_A_SECOND * budget.seconds)) < len(rows.x):
        distances = ((rows.x - rows.x[len(rows.x) // 2]) / location_and_scale(rows.x, rows.weights)[1]).norm(dim=1)
        rows = rows.take(distances.topk(int(most), largest=False).indices.sort().values)

    def slopes(start: int) -> torch.Tensor:
        x, y, _, noise = rows.take(slice(start, start + ROWS_AT_ONCE))
        if likelihood.is_gaussian:
            return (y - posterior.mean(x))[:, None]
        return likelihood.newton(Beliefs(y, *posterior.latent_moments(x), noise))[0][:, : likelihood.n_shown]

    each = torch.cat([slopes(start) for start in range(0, len(rows.x), ROWS_AT_ONCE)])
    return slope_structure(likelihood, rows, each)
