"""What the check of a fit's intervals needs to know of the estimator, to advise only what it would take."""

from typing import Any

from dkgp.data import Dataset
from dkgp.families import GP, Family
from dkgp.families.intervals import Options
from dkgp.families.observations import kind_for
from dkgp.likelihoods import resolve
from dkgp.likelihoods.censored import Censored
from dkgp.likelihoods.records import unwrapped
from dkgp.likelihoods.registry import NAMED


def options_of(estimator: Any, family: Family, data: Dataset, stopped: str, warnings: list[str]) -> Options:
    """Return a regressor's choices, given its family and its rows, why its fit stopped, and what that warned of."""
    given, outer = vars(estimator), resolve(family.likelihood)
    likelihood, censored = unwrapped(outer), isinstance(outer, Censored)
    lifted = isinstance(family, GP) and kind_for(family, data.y.shape[1]) is not None
    per_row = data.noise is not None and not censored
    known = family.noise_variance is not None or per_row or not likelihood.is_learned
    return Options(
        likelihood=next((name for name, kind in NAMED.items() if isinstance(likelihood, kind)), None),
        takes_likelihood="likelihood" in given and not lifted,
        warp=given.get("warp"),
        takes_warp=not given.get("prefit"),
        inference=given.get("inference"),
        known_noise=likelihood.is_gaussian and known,
        exposure=given.get("exposure") is not None,
        takes_censored="exposure" in given and likelihood.n_latent == 1 and not (lifted or per_row),
        censored=censored,
        explained=bool(warnings) or stopped == "max_iter" or not given.get("optimize", True),
    )
