"""From a latent function to the scale of the predictions: the inverse link, and any exposure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.records import unwrapped
from dkgp.posteriors.recorded import recorded_layer
from dkgp.predictive import GaussianPredictive, Posterior, SamplePaths

Link = Callable[[Tensor], Tensor]


def likelihoods_of(posterior: Any) -> list[Likelihood]:
    """Return the likelihood of each output that has its own, behind any layers; of a mixture, its first member's."""
    if hasattr(posterior, "_likelihood"):
        return [unwrapped(posterior._likelihood)]
    parts = getattr(posterior, "outputs", None) or getattr(posterior, "members", [])[:1]
    parts = parts or [getattr(posterior, name) for name in ("inner", "_given") if hasattr(posterior, name)]
    return [likelihood for part in parts for likelihood in likelihoods_of(part)]


def inverse_link(posterior: Posterior) -> Link:
    """Return the map from a regressor's latent values to the mean of an observation, at unit exposure."""
    if posterior._link is None:
        return lambda f: f
    each = likelihoods_of(posterior)
    if len(each) == 1:
        return lambda f: _mean_at(each[0], f)
    return lambda f: torch.stack([_mean_at(*pair) for pair in zip(each, f.unbind(-1), strict=True)], -1)


def _mean_at(likelihood: Likelihood, f: Tensor) -> Tensor:
    if likelihood._overrides("distribution"):
        return likelihood.distribution(f).mean
    return likelihood.predictive(f[..., None], [GaussianPredictive(f, torch.full_like(f, 1e-24))]).mean


def exposure_column(posterior: Posterior) -> int | None:
    """Return the column of the inputs to which a model's mean is proportional, if it has one."""
    return None if (layer := recorded_layer(posterior)) is None else layer.column


def response_paths(posterior: Posterior, n: int, generator: torch.Generator) -> SamplePaths:
    """Draw n functions on the scale of a regressor's mean. They map `(m, d)` to `(n, m, c)`, also where c is 1."""
    paths, link, column = posterior.sample_paths(n, generator), inverse_link(posterior), exposure_column(posterior)

    def values(x: Tensor) -> Tensor:
        found = link(paths(x)).reshape(n, len(x), -1)
        return found if column is None else found * x[:, column, None]

    return SamplePaths(values, paths.error)
