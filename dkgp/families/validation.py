"""Scores of a posterior on the caller's validation rows."""

import torch

from dkgp.data import Dataset
from dkgp.predictive import Posterior
from dkgp.predictive.counts import is_counts


def scores(posterior: Posterior, data: Dataset) -> dict[str, float]:
    """Return the entries of `diagnostics_` for rows with targets `(n, c)`."""
    predictive, y = posterior(data.x), data.y.squeeze(1)
    logs = predictive.log_prob(y)
    if data.noise is not None:  # censoring codes: such a row has the probability of its side, and no error
        sides = data.noise.squeeze(1)
        below = predictive.cdf(y - (sides < 0).to(y) * is_counts(predictive))
        tails = torch.where(sides > 0, 1 - below, below).clamp_min(1e-16).log()
        logs, y = logs.where(sides == 0, tails), y.where(sides == 0, torch.nan)
    found = {"validation_log_likelihood": logs.nansum().item() / len(y)}
    if predictive.mean.shape == y.shape:
        found["validation_rmse"] = (predictive.mean - y).square().nanmean().sqrt().item()
    return found
