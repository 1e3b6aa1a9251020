"""The regression likelihoods that have names, and what a regressor's `likelihood=` may be."""

from dkgp._checks import check_choice
from dkgp.likelihoods.base import Likelihood
from dkgp.likelihoods.beta import Beta
from dkgp.likelihoods.binomial import Binomial
from dkgp.likelihoods.gamma import Gamma
from dkgp.likelihoods.gaussian import Gaussian
from dkgp.likelihoods.negative_binomial import NegativeBinomial
from dkgp.likelihoods.regression import Heteroscedastic, Poisson, StudentT
from dkgp.likelihoods.tweedie import Tweedie

# A line here gives a class its name for `likelihood=`, and lets files hold it under its class name, which must stay.
NAMED: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "poisson": Poisson,
    "heteroscedastic": Heteroscedastic,
    "binomial": Binomial,
    "negative_binomial": NegativeBinomial,
    "beta": Beta,
    "gamma": Gamma,
    "tweedie": Tweedie,
}


def resolve(option: str | Likelihood) -> Likelihood:
    """Return the likelihood that a regressor's `likelihood=` stands for. An instance is returned as it is."""
    if isinstance(option, Likelihood):
        if option.is_classifier:
            raise ValueError(
                f"likelihood={type(option).__name__}() is for class labels, which a regressor cannot fit. "
                "Use a classifier, such as dkgp.GPClassifier, which chooses its own likelihood."
            )
        option._require_complete()
        return option
    if any(kind.__module__.startswith("gpytorch.") for kind in type(option).__mro__):
        raise ValueError(
            f"likelihood={type(option).__name__}() is not an option: it is GPyTorch's. "
            f"Pass one of {list(NAMED)}, or an instance of a subclass of dkgp.likelihoods.Likelihood."
        )
    if isinstance(option, type) and issubclass(option, Likelihood):
        raise ValueError(f"likelihood={option.__name__} is a class. Pass an instance: {option.__name__}().")
    check_choice("likelihood", option, list(NAMED))
    return NAMED[option]()
