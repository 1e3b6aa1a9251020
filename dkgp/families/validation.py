"""Scores of a posterior on the caller's validation rows."""

from dkgp.data import Dataset
from dkgp.predictive import Posterior


def scores(posterior: Posterior, data: Dataset) -> dict[str, float]:
    """Return the entries of `diagnostics_` for rows with targets `(n, c)`."""
    predictive, y = posterior(data.x), data.y.squeeze(1)
    found = {"validation_log_likelihood": predictive.log_prob(y).nansum().item() / len(y)}
    if predictive.mean.shape == y.shape:
        found["validation_rmse"] = (predictive.mean - y).square().nanmean().sqrt().item()
    return found
