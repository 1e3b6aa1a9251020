"""What the check of a fit's intervals needs to know of the estimator, to advise only what it would take."""

from typing import Any

from dkgp.data import Dataset
from dkgp.families import Family
from dkgp.families.intervals import Options
from dkgp.likelihoods import resolve
from dkgp.likelihoods.registry import NAMED


def options_of(estimator: Any, family: Family, data: Dataset) -> Options:
    """Return a regressor's choices, given its family and its rows."""
    given, likelihood = vars(estimator), resolve(family.likelihood)
    known = family.noise_variance is not None or data.noise is not None or not likelihood.is_learned
    return Options(
        likelihood=next((name for name, kind in NAMED.items() if isinstance(likelihood, kind)), None),
        takes_likelihood="likelihood" in given and not (given.get("correlated_outputs") and data.y.shape[1] > 1),
        warp=given.get("warp"),
        takes_warp=not given.get("prefit"),
        inference=given.get("inference"),
        known_noise=likelihood.is_gaussian and known,
        exposure=given.get("exposure") is not None,
    )
