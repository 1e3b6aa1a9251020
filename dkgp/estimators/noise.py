"""From a regressor's options and known noise to a likelihood for each output."""

from typing import Any

from dkgp._checks import as_float64, check_non_negative
from dkgp.estimators.examples import Examples
from dkgp.likelihoods import Gaussian, Likelihood, resolve
from dkgp.runtime import ranks


def check_likelihood(likelihood: Any) -> None:
    """Refuse anything but the name of a regressor's likelihood, or such an object."""
    resolve(likelihood)


def likelihoods(option: str | Likelihood, noise_variance: Any, data: Examples) -> list[Likelihood]:
    """Each output's likelihood. A known noise becomes a fixed Gaussian one: that of a new observation."""
    count = data.y.shape[1]
    likelihood = resolve(option)
    if noise_variance is None and data.noise is None:
        return [likelihood] * count
    if not isinstance(likelihood, Gaussian):
        raise ValueError(
            f"noise_variance applies to Gaussian noise, not to the {type(likelihood).__name__} likelihood. "
            "Leave it as None; to fix a Student-t scale, pass likelihood=dkgp.likelihoods.StudentT(scale=...)."
        )
    if noise_variance is not None:
        given = as_float64("noise_variance", noise_variance).reshape(-1)
        check_non_negative("noise_variance", given)
        if len(given) not in (1, count):
            raise ValueError(
                f"noise_variance has {len(given)} values, but y has {count} output(s). Give one, or one for "
                "each output. For a variance for each row, call fit(X, y, noise_variance=...)."
            )
    if data.noise is None:
        variances = given.expand(count)
    else:
        variances = ranks.mean_row(data.weights[:, None] * data.noise) / ranks.mean_row(data.weights)
    return [Gaussian(variance) for variance in variances.tolist()]
